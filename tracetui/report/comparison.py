"""The entry point: compare two traces, or look at one."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracetui.comparison.rank import RankDiff
from tracetui.comparison.reshard import Resharding
from tracetui.comparison.result import RankRole, Status, Stretch, Verdict
from tracetui.comparison.resume import Resume, find_resume
from tracetui.comparison.shared_steps import held_by
from tracetui.comparison.step.align import Pair, align
from tracetui.comparison.step.events import events_of
from tracetui.comparison.step.judgement import StepDiff
from tracetui.comparison.step.verdict_cache import VerdictCache
from tracetui.comparison.stretches import code, fold
from tracetui.job.traces import Trace
from tracetui.store.progress import Progress, share, silent
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import DamagedStep
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import STATE_KINDS, Kind
from tracetui.trace.window import Window, spell_window

from .summary import Node, NodeKind, Summary
from .verdict.alone import summarise_alone
from .verdict.notes import Notes
from .verdict.replays import disagreed, steps_caught
from .verdict.reshard_summary import summarise_resharding
from .verdict.summary import Evidence, summarise
from .views.tree import diff_tree, step_tree

THOROUGH_RANKS = 4
_STARTS = {
    Verdict.IDENTICAL: Status.EQUAL,
    Verdict.DIVERGED: Status.ORIGIN,
    Verdict.INCONCLUSIVE: Status.UNREADABLE,
}


class Comparison:
    summary: Summary
    ranks: tuple[int, ...]

    def __init__(
        self,
        a: Trace,
        b: Trace | None = None,
        *,
        steps: Window | None = None,
        ignore: Sequence[str] = (),
        verify: bool = False,
        guarantee: Guarantee | None = None,
        progress: Progress = silent,
    ) -> None:
        self._a, self._b, self._window = a, b, steps
        self._stretches: dict[int, tuple[Stretch, ...]] = {}
        self._diffs: dict[int, RankDiff] = {}
        self._resume = Resume()
        self._start: StepDiff | None = None
        theirs = {} if b is None else b.ranks
        self.ranks = tuple(sorted({*a.ranks, *theirs}))
        files = [*a.ranks.values(), *theirs.values()]
        for at, trace in enumerate(files if verify else ()):
            trace.verify(share(progress, at, len(files)))
        recorded = (each.header.guarantee for each in reversed(files))
        guarantee = guarantee or next(filter(None, recorded), None)

        if b is None:
            self.summary = summarise_alone(a, steps)
        elif guarantee is Guarantee.RESHARD:
            resharding = Resharding(a, b, ignore)
            self.ranks, self._start = (0,), resharding.diff
            self.summary = summarise_resharding(resharding, ignore)
        else:
            notes = self._compare_ranks(a, b, ignore, progress)
            is_resumed = any(diff.is_resumed for diff in list(self._diffs.values())[:1])
            guarantee = guarantee or (Guarantee.RESUME if is_resumed else Guarantee.RERUN)
            self.summary = summarise(
                Evidence(a, b, self._diffs, self._resume, steps, notes, ignore, guarantee)
            )

        flags = ["--steps", spell_window(steps)] if steps else []
        flags += [word for glob in ignore for word in ("--ignore", glob)]
        self.summary = replace(self.summary, compared_with=shlex.join(flags))

    def _compare_ranks(
        self, a: Trace, b: Trace, ignore: Sequence[str], progress: Progress
    ) -> Notes:
        shared = [rank for rank in self.ranks if rank in a.ranks and rank in b.ranks]
        if shared:
            self._resume = find_resume(a.ranks[shared[0]], b.ranks[shared[0]])
        notes, verdict_cache = Notes(), VerdictCache()
        for at, rank in enumerate(shared):
            progress(at, len(shared))
            self._diffs[rank] = RankDiff(
                a.ranks[rank],
                b.ranks[rank],
                self._resume.offset,
                self._window,
                ignore,
                notes,
                verdict_cache,
                thorough=at < THOROUGH_RANKS,
                progress=share(progress, at, len(shared)),
            )
        return notes

    def traces(self, rank: int) -> tuple[RankTrace | None, RankTrace | None]:
        """A's and B's. B's step number plus `summary.compared.offset` is A's."""
        return self._a.ranks.get(rank), self._b.ranks.get(rank) if self._b else None

    def step_diff(self, step: int, rank: int) -> StepDiff:
        """Raises KeyError unless both sides hold the step, and DamagedStep."""
        if self._start is not None and step == self._start.number:
            return self._start
        return self._diffs[rank].step(step)

    def stretches(self, rank: int) -> tuple[Stretch, ...]:
        """Every step of either side, in order, with runs of one status folded."""
        if rank not in self._stretches:
            self._stretches[rank] = self._fold(rank)
        return self._stretches[rank]

    def _fold(self, rank: int) -> tuple[Stretch, ...]:
        if (start := self._start) is not None:
            status = _STARTS[self.summary.verdict]
            return (Stretch(start.number, start.number + 1, status),)
        if rank in self._diffs:
            return self._diffs[rank].stretches()
        status = self._lone_status(is_a=rank in self._a.ranks)
        trace, offset = self._side(status, rank)
        steps = held_by(trace, self._window, offset).steps
        is_origin = np.isin(steps, self._failed_checks(rank) if self._b is None else [])
        return fold(steps, np.where(is_origin, code(Status.ORIGIN), code(status)))

    def _failed_checks(self, rank: int) -> list[int]:
        first = self.summary.first
        is_odd = any(
            row.role is RankRole.ORIGIN and rank in row.ranks for row in self.summary.ranks
        )
        return [*steps_caught(self._a.ranks[rank]), *([first.step] if first and is_odd else [])]

    def tree(self, step: int, rank: int) -> Node:
        """Decode one step. Damage gives an UNREADABLE node, never an exception."""
        status = next(
            each.status for each in self.stretches(rank) if each.start <= step < each.stop
        )
        try:
            if self._b is None or status in (Status.ONLY_A, Status.ONLY_B):
                return self._lone_tree(step, rank, status)
            diff = self.step_diff(step, rank)
        except DamagedStep as error:
            facts = (("damage", str(error)),)
            return Node(NodeKind.STEP, f"step {step}", Status.UNREADABLE, facts=facts)
        is_downstream = status is Status.DOWNSTREAM
        return diff_tree(diff, is_downstream=is_downstream, is_received=status is Status.RECEIVED)

    def _lone_status(self, *, is_a: bool) -> Status:
        if self._b is None:
            return Status.RECORDED
        return Status.ONLY_A if is_a else Status.ONLY_B

    def _side(self, status: Status, rank: int) -> tuple[RankTrace, int]:
        if status is Status.ONLY_B and self._b is not None:
            return self._b.ranks[rank], self._resume.offset
        return self._a.ranks[rank], 0

    def _lone_tree(self, number: int, rank: int, status: Status) -> Node:
        trace, offset = self._side(status, rank)
        step = trace.read(number - offset)
        events = events_of(trace, step)
        pairs = align([], events) if status is Status.ONLY_B else align(events, [])
        if status is not Status.ORIGIN:
            return step_tree(number, step.level, pairs, lambda _: status)
        return step_tree(
            number,
            step.level,
            pairs,
            lambda pair: Status.ORIGIN if self._failed(pair, number) else Status.RECORDED,
        )

    def _failed(self, pair: Pair, step: int) -> bool:
        """Whether the op disagreed with its replay, or the tensor with its replicas."""
        record, first = pair.record, self.summary.first
        if first is None or first.op is not None or step != first.step:
            return disagreed(record)
        name = record.name if record.kind is Kind.STATE else None
        names = {name, *(f"{record.name} {slot.name}" for slot in record.outputs)}
        is_there = (record.phase, record.module) == (first.phase, first.module)
        return record.kind in STATE_KINDS and is_there and first.tensor in names
