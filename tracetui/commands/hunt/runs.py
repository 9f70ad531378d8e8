"""Record the command in pairs of runs, compare them, and tell a usable run from a failed one."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tracetui.comparison.resume import find_resume
from tracetui.job.secrets import mask_command
from tracetui.job.traces import Trace, open_trace
from tracetui.job.trainings import with_models
from tracetui.report.changes import changes_words
from tracetui.report.comparison import Comparison
from tracetui.report.hunt import checkpoint_reused
from tracetui.report.summary import ComparisonSummary, Finding, Message
from tracetui.report.words import count
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.changes import EXPERIMENT_VARIABLE, Change, ChangeKind
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import EndKind, Guarantee
from tracetui.trace.options import RecordingOptions
from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.selections import format_window

from ..launch import OPTIONS_VARIABLE, recording_environment
from ..record_report import compare_shared_steps
from .process import remark, run_logged

COMMANDS_FILE = "commands.txt"
_TIMES_SUFFIX = ".times.json"
STEP_TIMES_VARIABLE = "TRACETUI_PACE"  # read by recorder/probes/step_times.py
# Enough for a race that was seen once to show again, and for timing the steps.
LEAST_STEPS = 100
STEPS_FACTOR = 4
DEFAULT_EXPERIMENTS = 20
_NO_STEP = (
    "recorded no step: it never stepped an optimizer, or its training ran elsewhere "
    "(for a scheduler or a container, --plan prints the commands)"
)


@dataclass(frozen=True)
class HuntRequest:
    """What the user asked for."""

    command: tuple[str, ...]
    versus: tuple[str, ...] | None
    output: str | None
    max_steps: int | None
    guarantee: Guarantee | None
    export: str | None
    plan: bool
    map: Sequence[str] = ()
    experiments: int = DEFAULT_EXPERIMENTS  # the most pairs of runs that may test suspects

    def command_of(self, side: str) -> tuple[str, ...]:
        return self.versus if side == "b" and self.versus else self.command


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
    def trainings(self) -> tuple[Trace, ...]:
        return self.trace.each_training if self.trace else ()

    @property
    def steps(self) -> int:
        return sum(
            max(int(rank.index["complete"].sum()) for rank in training.ranks.values())
            for training in self.trainings
        )

    @property
    def has_failed(self) -> bool:
        return self.code != 0 and not self.ended_by(EndKind.DIVERGED)

    @property
    def first_rank(self) -> RankTrace | None:
        """None if it holds no step."""
        rank = with_models(self.trainings)[0].first_rank if self.trace else None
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
        ranks = (rank for training in self.trainings for rank in training.ranks.values())
        return any(rank.ending is not None and rank.ending.kind is kind for rank in ranks)

    def step_seconds(self) -> list[float]:
        try:
            return [*map(float, json.loads(self.path.with_suffix(_TIMES_SUFFIX).read_bytes()))]
        except (OSError, ValueError):
            return []


class RunFailed(Exception):
    """A run exited with an error, or recorded no step."""

    def __init__(self, run: HuntRun) -> None:
        what = f"failed with exit code {run.code}" if run.code else _NO_STEP
        super().__init__(f"run {run.number} (side {run.side.upper()}) {what}; see {run.log}")
        self.run = run
        self.data = {"run": run.number, "exit_code": run.code, "log": str(run.log)}


class CheckpointReused(Exception):
    """A run went on from an earlier run's checkpoint instead of starting over."""

    def __init__(self, run: HuntRun, evidence: str) -> None:
        super().__init__(
            f"Run {run.number} (side {run.side.upper()}) {evidence} Give each run its own output "
            "folder, such as $TRACETUI_HUNT/out-$TRACETUI_RUN, or turn resuming off."
        )
        self.run = run

    def note(self, *, was_seen: bool = False) -> Message:
        return checkpoint_reused(str(self), self.run.number, was_seen=was_seen)


@dataclass(frozen=True)
class RunPair:
    a: HuntRun
    b: HuntRun
    comparison: Comparison

    @property
    def summary(self) -> ComparisonSummary:
        return self.comparison.summary

    @property
    def first(self) -> Finding | None:
        return self.summary.first


class PairRunner:
    """Records pairs of runs. Steps are given in A's numbering, and each side is told its own."""

    def __init__(self, request: HuntRequest, folder: Path) -> None:
        self.request, self.guarantee, self._folder = request, request.guarantee, folder
        self._runs: list[HuntRun] = []
        self.offset: int | None = None  # B's step number plus this is A's, once it is known

    def well_past(self, step: int) -> int:
        """The step before which later runs end, if the first two diverged at `step`."""
        start = max(self.offset or 0, 0)
        return start + max(LEAST_STEPS, STEPS_FACTOR * (step + 1 - start))

    def run(
        self,
        *,
        window: range | None = None,
        until: int | None = None,
        deterministic: bool = False,
        stop_early: bool = True,
        changes: Sequence[Change] = (),
    ) -> RunPair:
        """At kernel level, with replay, inside `window`; at layer level if there is none."""
        if any(run.trainings[1:] for run in self._runs):
            until = None  # a later training may start from what an earlier one ends with
        deterministic |= any(each.kind is ChangeKind.DETERMINISTIC_MODE for each in changes)
        states = (self._folder / f"{len(self._runs) + 1}-a.states").absolute()
        shared = {"changes": changes, "text": changes_words(changes), "states": str(states)}

        def record(side: str, offset: int, against: HuntRun | None) -> HuntRun:
            limits = [self.request.max_steps, None if until is None else max(until - offset, 1)]
            own = (max(window.start - offset, 0), max(window.stop - offset, 1)) if window else None
            options = RecordingOptions(
                (self._folder / trace_name(len(self._runs) + 1, side)).absolute(),
                Level.KERNEL if window else Level.LAYER,
                steps=own,
                replay=bool(window),
                max_steps=min(filter(None, limits), default=None),
                against=against.path.absolute() if against else None,
                stop_on_divergence=against is not None,
                guarantee=self.guarantee,
                deterministic=deterministic,
            )
            experiment = shared | {"side": side, "offset": offset} if changes else None
            return self._checked(self._record(side, options, experiment))

        a = record("a", 0, None)
        b = record("b", self.offset or 0, a if stop_early else None)
        pair = RunPair(a, b, self._compare(a, b))
        if b.has_failed and pair.first is None:
            raise RunFailed(b)
        if self.offset is not None and (offset := pair.summary.compared.offset) > self.offset:
            starts = f"starts at A's step {offset}, and before at step {self.offset}"
            raise CheckpointReused(b, f"{starts}: it picked up a later checkpoint.")
        return pair

    def sketch(self, side: str, steps: int, jitter_seed: int | None = None) -> HuntRun:
        """One run for the `equivalent` guarantee. With a seed, it is a noise run."""
        options = RecordingOptions(
            (self._folder / trace_name(len(self._runs) + 1, side)).absolute(),
            Level.LAYER,
            max_steps=steps,
            guarantee=self.guarantee,
            sketch=True,
            jitter=jitter_seed is not None,
            jitter_seed=jitter_seed,
        )
        if (run := self._checked(self._record(side, options))).has_failed:
            raise RunFailed(run)
        return run

    def _record(
        self, side: str, options: RecordingOptions, experiment: Mapping[str, object] | None = None
    ) -> HuntRun:
        number, path = len(self._runs) + 1, self._folder / options.path.name
        command = self.request.command_of(side)
        window = f" in steps {format_window(options.steps)}" if options.steps else ""
        how = f"{options.level.label} level{window}{', deterministic' * options.deterministic}"
        how += ", with jitter" * options.jitter
        with (self._folder / COMMANDS_FILE).open("a", errors="backslashreplace") as file:
            changed = f", changed by {experiment['text']}" if experiment else ""
            file.write(f"{path.name}: {how}{changed}: {mask_command(command)}\n")
        environment = recording_environment(options, os.environ, command)
        environment |= run_variables(number, side, str(self._folder.absolute()))
        environment[STEP_TIMES_VARIABLE] = str(options.path.with_suffix(_TIMES_SUFFIX))
        if experiment:
            recording = {"recording": environment[OPTIONS_VARIABLE]}
            environment[EXPERIMENT_VARIABLE] = json.dumps({**experiment, **recording})
        title, started = f"run {number}, side {side.upper()}, {how}", time.monotonic()
        code = run_logged(title, command, environment, path)
        run = HuntRun(number, side, path, code, _open(path))
        stopped = ", stopped where it parts from A" * run.ended_by(EndKind.DIVERGED)
        outcome = f", exit code {code}" if run.has_failed else stopped
        seconds = time.monotonic() - started
        remark(f"{title}: {count(run.steps, 'step')} in {seconds:.0f} s{outcome}")
        return run

    def _checked(self, run: HuntRun) -> HuntRun:
        earlier, self._runs = self._runs, [*self._runs, run]
        if self.request.versus and run.steps:  # one side may be meant to resume from the other
            earlier = [other for other in earlier if other.side == run.side]
        if earlier and (evidence := _evidence_of_resume(run, earlier)):
            raise CheckpointReused(run, evidence)
        # Side B may have diverged from A before it failed, and perhaps failed for that reason.
        if not run.steps or (run.has_failed and run.side == "a"):
            raise RunFailed(run)
        return run

    def _compare(self, a: HuntRun, b: HuntRun) -> Comparison:
        assert a.trace is not None and b.trace is not None
        comparison = compare_shared_steps(a.trace, b.trace, self.guarantee)
        if self.guarantee is None and comparison.summary.compared.offset:
            self.guarantee = Guarantee.RESUME
            return self._compare(a, b)
        return comparison


def trace_name(number: int, side: str) -> str:
    return f"{number}-{side}.trace"


def run_variables(number: int, side: str, folder: str) -> dict[str, str]:
    return {"TRACETUI_HUNT": folder, "TRACETUI_RUN": str(number), "TRACETUI_SIDE": side}


def _open(path: Path) -> Trace | None:
    try:
        trace = open_trace(path)
    except TraceError:
        return None
    ranks = (rank for training in trace.each_training for rank in training.ranks.values())
    return trace if any(len(rank.index) for rank in ranks) else None


def _evidence_of_resume(run: HuntRun, earlier: Sequence[HuntRun]) -> str | None:
    """What shows that the run did not start as the `earlier` ones did. It follows its name."""
    first = earlier[0]
    if not run.steps:
        took = f"took no step, although run {first.number} took {first.steps:,}"
        return None if run.code else f"{took}: most likely it picked up that run's last checkpoint."
    for other in reversed(earlier):
        if (ours := run.first_rank) is None or (theirs := other.first_rank) is None:
            continue
        resume = find_resume(theirs, ours)
        done = int(ours.index["step"][0]) + resume.offset - int(theirs.index["step"][0])
        if done > 0 and not resume.by_batches:
            state = f"the state that run had after step {int(theirs.index['step'][done - 1])}"
            return f"picked up a checkpoint of run {other.number}: it starts from {state}."
    if run.starts_with_optimizer_state and not first.starts_with_optimizer_state:
        state = f"starts with optimizer state, and run {first.number} had none"
        return f"{state}: most likely it picked up a checkpoint."
    return None
