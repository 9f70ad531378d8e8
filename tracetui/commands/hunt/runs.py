"""Record the command once more, and tell a usable run from one that failed."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from tracetui.job.secrets import mask_command
from tracetui.job.traces import Trace, open_trace
from tracetui.report.words import count
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import EndKind
from tracetui.trace.options import RecordingOptions
from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.window import Window, spell_window

from ..launch import recording_environment
from .arguments import HuntRequest
from .process import remark, run_logged

COMMANDS_FILE = "commands.txt"
STEP_TIMES_VARIABLE = "TRACETUI_PACE"  # read by recorder/probes/step_times.py


@dataclass(frozen=True)
class HuntRun:
    """One recorded run of the command."""

    number: int
    side: str
    path: Path
    code: int
    trace: Trace | None  # None if no step was recorded

    @property
    def log(self) -> Path:
        return self.path.with_suffix(".log")

    @property
    def name(self) -> str:
        return f"run {self.number} (side {self.side.upper()})"

    @property
    def steps(self) -> int:
        ranks = self.trace.ranks.values() if self.trace else ()
        return max((int(rank.index["complete"].sum()) for rank in ranks), default=0)

    @property
    def has_failed(self) -> bool:
        return self.code != 0 and not self.ended_by(EndKind.DIVERGED)

    @property
    def first_rank(self) -> RankTrace | None:
        """None if it holds no step."""
        rank = self.trace.first_rank if self.trace else None
        return rank if rank is not None and len(rank.index) else None

    @property
    def starts_with_optimizer_state(self) -> bool:
        rank = self.first_rank
        step = rank.get(int(rank.index["step"][0])) if rank else None
        return any(
            record.phase is Phase.INIT and record.kind is Kind.OPTIMIZER_STATE and record.outputs
            for record in (step.records if step else ())
        )

    def ended_by(self, kind: EndKind) -> bool:
        ranks = self.trace.ranks.values() if self.trace else ()
        return any(rank.ending is not None and rank.ending.kind is kind for rank in ranks)

    def step_seconds(self) -> list[float]:
        try:
            return [float(each) for each in json.loads(_times_file(self.path).read_bytes())]
        except (OSError, ValueError):
            return []


class Runner:
    """Records runs into the hunt's folder, and numbers them."""

    def __init__(self, request: HuntRequest, folder: Path) -> None:
        self.request = request
        self.guarantee = request.guarantee
        self.runs: list[HuntRun] = []
        self._folder = folder

    def options(self, side: str, window: Window | None) -> RecordingOptions:
        """For the next run: kernel level with replay inside `window`, or else layer level."""
        path = (self._folder / trace_name(len(self.runs) + 1, side)).absolute()
        level = Level.KERNEL if window else Level.LAYER
        return RecordingOptions(path, level, window, replay=bool(window), guarantee=self.guarantee)

    def record(self, side: str, options: RecordingOptions) -> HuntRun:
        number, path = len(self.runs) + 1, self._folder / options.path.name
        command = self.request.command_of(side)
        window = f" in steps {spell_window(options.steps)}" if options.steps else ""
        how = f"{options.level.label} level{window}{', deterministic' * options.deterministic}"
        with (self._folder / COMMANDS_FILE).open("a", errors="backslashreplace") as file:
            file.write(f"{path.name}: {how}: {mask_command(command)}\n")
        environment = {
            **recording_environment(options, os.environ, command),
            **run_variables(number, side, str(self._folder.absolute())),
            STEP_TIMES_VARIABLE: str(_times_file(options.path)),
        }
        title, started = f"run {number}, side {side.upper()}, {how}", time.monotonic()
        code = run_logged(title, command, environment, path)
        run = HuntRun(number, side, path, code, _open(path))
        self.runs.append(run)
        stopped = ", stopped where it parts from A" * run.ended_by(EndKind.DIVERGED)
        outcome = f", exit code {code}" if run.has_failed else stopped
        seconds = time.monotonic() - started
        remark(f"{title}: {count(run.steps, 'step')} in {seconds:.0f} s{outcome}")
        return run


def trace_name(number: int, side: str) -> str:
    return f"{number}-{side}.trace"


def run_variables(number: int, side: str, folder: str) -> dict[str, str]:
    return {"TRACETUI_HUNT": folder, "TRACETUI_RUN": str(number), "TRACETUI_SIDE": side}


def _times_file(trace: Path) -> Path:
    return trace.with_suffix(".times.json")


def _open(path: Path) -> Trace | None:
    try:
        trace = open_trace(path)
    except TraceError:
        return None
    return trace if any(len(rank.index) for rank in trace.ranks.values()) else None
