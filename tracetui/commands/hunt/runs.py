"""Record the command once more, and tell a usable run from one that failed."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from tracetui.job.secrets import mask_command
from tracetui.job.traces import Trace, open_trace
from tracetui.report.words import count
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import EndKind
from tracetui.trace.records import Level
from tracetui.trace.window import Window, spell_window

from ..launch import Recording
from .arguments import Request
from .folder import COMMANDS_FILE
from .process import run_guarded
from .progress import RunningLine, remark

PACE_VARIABLE = "TRACETUI_PACE"  # read by recorder/probes/step_times.py


@dataclass(frozen=True)
class Recipe:
    """How to record one run. Steps are in that run's own numbering."""

    level: Level = Level.LAYER
    steps: Window | None = None
    max_steps: int | None = None
    replay: bool = False
    deterministic: bool = False
    against: Path | None = None  # the run stops where it differs from this trace

    @property
    def words(self) -> str:
        window = f" in steps {spell_window(self.steps)}" if self.steps else ""
        return f"{self.level.label} level{window}{', deterministic' * self.deterministic}"


@dataclass(frozen=True)
class Run:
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

    def ended_by(self, kind: EndKind) -> bool:
        ranks = self.trace.ranks.values() if self.trace else ()
        return any(rank.ending is not None and rank.ending.kind is kind for rank in ranks)

    def step_seconds(self) -> list[float]:
        try:
            return [float(each) for each in json.loads(_pace_file(self.path).read_bytes())]
        except (OSError, ValueError):
            return []


class Runner:
    def __init__(self, request: Request, folder: Path) -> None:
        self.request = request
        self.guarantee = request.guarantee
        self.runs: list[Run] = []
        self._folder = folder

    def record(self, side: str, recipe: Recipe) -> Run:
        number = len(self.runs) + 1
        path = self._folder / trace_name(number, side)
        command = self.request.command_of(side)
        with (self._folder / COMMANDS_FILE).open("a", errors="backslashreplace") as file:
            file.write(f"{path.name}: {recipe.words}: {mask_command(command)}\n")
        environment = {
            **self._recording(path, recipe).environment(os.environ, command),
            **run_variables(number, side, str(self._folder.absolute())),
            PACE_VARIABLE: str(_pace_file(path).absolute()),
        }
        title = f"run {number}, side {side.upper()}, {recipe.words}"
        line = RunningLine(title, path)
        try:
            code = run_guarded(command, environment, path.with_suffix(".log"), line.tick)
        finally:
            line.clear()
        run = Run(number, side, path, code, _open(path))
        self.runs.append(run)
        stopped = ", stopped where it parts from A" * run.ended_by(EndKind.DIVERGED)
        outcome = f", exit code {code}" if run.has_failed else stopped
        remark(f"{title}: {count(run.steps, 'step')} in {line.seconds:.0f} s{outcome}")
        return run

    def _recording(self, path: Path, recipe: Recipe) -> Recording:
        return Recording(
            str(path.absolute()),
            recipe.level.label,
            steps=recipe.steps,
            max_steps=recipe.max_steps,
            replay=recipe.replay,
            guarantee=self.guarantee.value if self.guarantee else None,
            deterministic=recipe.deterministic,
            against=str(recipe.against.absolute()) if recipe.against else None,
            stop_on_divergence=recipe.against is not None,
            run_id=os.urandom(8).hex(),
        )


def trace_name(number: int, side: str) -> str:
    return f"{number}-{side}.trace"


def run_variables(number: int, side: str, folder: str) -> dict[str, str]:
    return {"TRACETUI_HUNT": folder, "TRACETUI_RUN": str(number), "TRACETUI_SIDE": side}


def _pace_file(trace: Path) -> Path:
    return trace.with_suffix(".times.json")


def _open(path: Path) -> Trace | None:
    try:
        trace = open_trace(path)
    except TraceError:
        return None
    return trace if any(len(rank.index) for rank in trace.ranks.values()) else None
