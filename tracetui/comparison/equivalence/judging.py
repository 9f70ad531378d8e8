"""Walks two runs and their noise step by step, and finds a difference, a doubt or neither."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean, median
from typing import Any

from tracetui.job.traces import Trace
from tracetui.store.progress import Progress
from tracetui.trace.errors import DamagedStep

from .dropout import other_masks
from .floors import SIDES, Floors
from .locating import FAR, JUDGED, locate, other_data
from .modules import ModuleKeys
from .own_updates import leave_to_updates, with_gradients_as_used
from .pairing import Matching, units
from .parts import elements, parts_of
from .reading import Name
from .request import EquivalenceRequest
from .result import (
    NEAR,
    THRESHOLD,
    Difference,
    Doubt,
    DoubtCode,
    Equivalence,
    Grade,
    MeanLoss,
    Measurement,
    Quantity,
    Sensitivity,
)
from .runs import SketchedRun
from .spans import Span, aligned
from .steps import MeasuredStep, measure_step

# The floors that call a difference a bug, with one noise run, with two, and with more.
SURE = 2 * THRESHOLD, 1.5 * THRESHOLD, THRESHOLD
SURE_IF_COMPILED = 8 * THRESHOLD  # noise reaches only a compiled model's output
SURE_AFTER_LONG_SUM = 32 * THRESHOLD
LARGEST_FLOOR = 0.1  # of a typical gradient or output; above it, even a missing one could pass
STEPS_SHOWN_AFTER = 10


def judge(a: Trace, b: Trace, request: EquivalenceRequest, progress: Progress) -> Equivalence:
    lacking = [s for s, t in zip(SIDES, (a, b), strict=True) if not t.first_rank.header.sketch]
    if lacking:
        side = lacking[0] if len(lacking) == 1 else None
        return Equivalence(doubts=(Doubt(DoubtCode.NO_SKETCHES, side),), maps=tuple(request.maps))
    return _Walk((SketchedRun(a), SketchedRun(b)), request).run(progress)


class _Walk:
    def __init__(self, sides: tuple[SketchedRun, SketchedRun], request: EquivalenceRequest) -> None:
        self.sides, self.request, self.window = sides, request, request.window or (0, None)
        self.floors = Floors(sides, request.noise)
        self.waived: dict[tuple[str, str], None] = {}
        self.matching = Matching([], [])
        self.started: set[object] = set()
        self.steps: list[int] = []
        self.measurements: list[Measurement] = []
        self.losses: list[MeanLoss] = []
        self.doubts: dict[object, Doubt] = {}
        self.difference: Difference | None = None
        self.unconfirmed: list[Difference] = []  # of near cases, which a later step may bear out
        self.had_large_floor = False  # after which the runs may part by chance, and show no bug
        self.settled_at: int | None = None  # in `steps`: no later one can be judged

    def run(self, progress: Progress) -> Equivalence:
        try:
            spans, doubts = aligned(self.sides, self.window[1])
            self.doubts |= {each: each for each in doubts}
            for at, span in enumerate(spans):
                progress(at, len(spans))
                self._take(span, is_first=not at)
                if self.settled_at is not None and at >= self.settled_at + STEPS_SHOWN_AFTER:
                    break
        except DamagedStep:  # the trace now lists it as damage, which rules out `equivalent`
            pass
        if not any(m.decides and m.quantity is not Quantity.START for m in self.measurements):
            self._doubt(DoubtCode.NOTHING_DECIDES)
        floors, order = self.floors, list(DoubtCode)
        wholes = [each[0].a for each in units(self.matching.pairings)]
        return Equivalence(
            tuple(self.measurements),
            self.difference,
            tuple(sorted(self.doubts.values(), key=lambda each: order.index(each.code))),
            tuple(_sensitivity(self.measurements)),
            tuple(self.steps),
            tuple(self.losses),
            sum(len({part.stored for part in group}) for group in wholes),
            sum(map(elements, wholes)),
            tuple((SIDES[each.side], each.run.trace.path) for each in floors.noise),
            floors.precision,
            SIDES[floors.best_side],
            any(each.gain > 1 for each in floors.noise),
            tuple(self.request.maps),
            self.matching.unused_maps,
            tuple(self.waived),
        )

    def _doubt(self, code: DoubtCode, side: str | None = None, **details: Any) -> None:
        self.doubts.setdefault((code, side), Doubt(code, side, **details))

    def _take(self, span: Span, *, is_first: bool) -> None:
        for side, (run, numbers) in enumerate(zip(self.sides, span, strict=True)):
            if is_first and (earlier := [each for each in run.steps if each < numbers[0]]):
                noise = (each.run for each in self.floors.noise if each.side == side)
                for each in (run, *noise):  # the other run resumes here
                    each.open([n for n in earlier[-1:] if n in each.steps])
            run.open(numbers, as_start=is_first)
        self.floors.open(span, as_start=is_first)
        if is_first or any(run.has(Quantity.START) for run in self.sides):
            self.matching = Matching(
                parts_of(self.sides[0]), parts_of(self.sides[1]), self.request.maps
            )
        weights, number = units(self.matching.pairings), span[0][0]
        new = [u for u in weights if (u[0].a[0].stored, u[0].a[0].ranks) not in self.started]
        self.started |= {(p.stored, p.ranks) for u in new for each in u for p in each.a}
        keys = ModuleKeys(self.sides, self.matching.pairings)
        measure = partial(measure_step, number, self.floors, keys, weights, new)
        step = with_gradients_as_used(measure, self.floors)
        if number < self.window[0]:
            return
        step.waive(self._is_waived)
        self.steps.append(number)
        a, b = map(_loss, self.sides)
        self.losses += [MeanLoss(number, a, b)] if a is not None and b is not None else []
        if self.settled_at is None:
            self._note_gaps(step)
            _leave_to_outputs(step)
            if (by_hand := leave_to_updates(step)) is not None:
                self._doubt(DoubtCode.UPDATED_BY_HAND, SIDES[by_hand], step=number)
            if self._judge(step):
                self.settled_at = len(self.steps)
        self.measurements += step.measurements

    def _note_gaps(self, step: MeasuredStep) -> None:
        if outputs := step.unmatched_outputs:
            self._doubt(DoubtCode.OUTPUTS_UNMATCHED, step=step.number, names=tuple(outputs))
        for side, run, parts in zip(
            SIDES, self.sides, (self.matching.a, self.matching.b), strict=True
        ):
            trained = [
                part.name.full
                for part in self.matching.unmatched(parts)
                if any(_is_trained(run, rank, part.stored) for rank in part.ranks)
            ]
            unsketched = sorted({n.full for each in run.ranks.values() for n in each.unsketched})
            unsketched += [p.a[0].name.full for at, p in step.gauge.unseen if SIDES[at] == side]
            for code, names in (DoubtCode.UNMATCHED, trained), (DoubtCode.UNSKETCHED, unsketched):
                if left := [name for name in dict.fromkeys(names) if not self._is_waived(name)]:
                    self._doubt(code, side, names=tuple(left))

    def _is_waived(self, name: str) -> bool:
        if glob := self.request.waiver(name):
            self.waived[glob, name] = None
        return glob is not None

    def _judge(self, step: MeasuredStep) -> bool:
        """Returns whether the later steps are past judging."""
        floors, deciding = self.floors, [each for each in step.measurements if each.decides]
        noise_side = SIDES[floors.best_side]
        worst = max(deciding, key=lambda each: each.ratio or 0, default=None)
        if worst is None:
            return False
        if any(m.quantity is Quantity.START and m.grade is Grade.BEYOND for m in deciding):
            self.difference = locate(step)
            return True
        has_floors = all(each.floor is not None for each in deciding)
        floor = median([each.floor or 0 for each in deciding if each.quantity in JUDGED] or [0])
        # A script that does not seed its data gives its noise runs other data too.
        if (floor > LARGEST_FLOOR or not has_floors) and (found := other_data(step)):
            self.difference = found
            return True
        if not has_floors:
            code = DoubtCode.NOISE_TOO_SHORT if floors.noise else DoubtCode.NO_NOISE
            self._doubt(code, noise_side, step=step.number)
            return True
        is_within = worst.grade is Grade.WITHIN
        if is_within or self.had_large_floor:
            self.had_large_floor |= floor > LARGEST_FLOOR
            is_later = len(self.steps) > 1
            if is_within and (floor <= LARGEST_FLOOR or (is_later and _passes(deciding, floor))):
                return False
            self._doubt(DoubtCode.FLOOR_TOO_LARGE, step=step.number)
            return True
        if floors.is_too_fine:
            self._doubt(DoubtCode.NOISE_TOO_FINE, noise_side, step=step.number)
            return True
        noise = floors.open_noise
        sure = SURE[min(len(noise), len(SURE)) - 1]
        sure = SURE_IF_COMPILED if all(each.run.is_compiled for each in noise) else sure
        found, is_beyond = locate(step), worst.grade is Grade.BEYOND
        earlier = self.unconfirmed
        is_repeated = any(each.deciding.grade is Grade.BEYOND for each in earlier)
        if modules := other_masks(step, found):
            self._doubt(DoubtCode.DROPOUT, step=step.number, names=tuple(modules))
        elif found.first.may_be_flip:
            self._doubt(DoubtCode.FLIP, noise_side, step=step.number, about=found.first)
        elif found.first.may_be_long_sum and (worst.ratio or 0) < SURE_AFTER_LONG_SUM:
            self._doubt(DoubtCode.LONG_SUM, step=step.number, about=found.first)
        elif (worst.ratio or 0) >= sure or (is_beyond and is_repeated and sure <= SURE[0]):
            self.difference = (*earlier, found)[0]
            self.doubts.pop((DoubtCode.NEAR, noise_side), None)
            for side in SIDES:
                self.doubts.pop((DoubtCode.UPDATED_BY_HAND, side), None)
        else:
            earlier += [found] * (found.first.grade is Grade.BEYOND)
            self._doubt(DoubtCode.NEAR, noise_side, step=step.number, about=worst)
            return False
        return True


def _leave_to_outputs(step: MeasuredStep) -> None:
    """In inference, other weights may give the same results: a folded norm, a merged adapter."""
    outputs = [m for m in step.measurements if m.decides and m.quantity is Quantity.OUTPUT]
    is_apart = (m.distance > FAR if m.floor is None else m.grade is Grade.BEYOND for m in outputs)
    if outputs and not any(is_apart):
        for each in step.measurements:
            if each.quantity is Quantity.START and each.grade is not Grade.WITHIN:
                step.revised(each, decides=False)


def _passes(deciding: Sequence[Measurement], typical: float) -> bool:
    """Whether the runs would also pass if the floors had grown only to LARGEST_FLOOR."""
    excess = typical / LARGEST_FLOOR
    return all(max(e.ratio or 0, 1) * excess < NEAR for e in deciding if e.quantity in JUDGED)


def _is_trained(run: SketchedRun, rank: int, name: Name) -> bool:
    before, after = run.before[rank].get(name), run.ranks[rank].tables[Quantity.UPDATE].get(name)
    has_changed = bool(before and after and before.digest != after.digest)
    return has_changed or run.get(Quantity.GRADIENT, rank, name) is not None


def _loss(run: SketchedRun) -> float | None:
    sums = [
        sum(each.sketch.total for each in boundary.calls.values())
        for step in run.ranks.values()
        for site, boundary in step.boundaries.items()
        if site.quantity is Quantity.LOSS
    ]
    return fmean(sums) if sums else None


def _sensitivity(measurements: Sequence[Measurement]) -> Iterator[Sensitivity]:
    for quantity in (*JUDGED, Quantity.UPDATE):
        found = [m for m in measurements if m.decides and m.quantity is quantity and m.floor]
        if first := [each for each in found if each.step == found[0].step]:
            worst = max(first, key=lambda each: each.floor or 0)
            typical = median(each.floor or 0 for each in first)
            yield Sensitivity(
                quantity, THRESHOLD * typical, THRESHOLD * (worst.floor or 0), worst.name
            )
