"""Find a difference between two steps that the full comparison would count too.

Nothing is aligned here. Values are pooled by what they are, and a pool differs only if each side
holds a value that the other lacks, so whatever one run does in addition passes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from tracetui.trace.records import STATE_KINDS, Kind, Level, Phase, Record, Role, Step, decides
from tracetui.trace.window import name_matches

_SUBJECTS = {
    Kind.STATE: "{tensor}",
    Kind.OPTIMIZER_STATE: "the optimizer's state of {tensor}",
    Kind.BATCH: "the batch",
    Kind.INPUT: "an input of {module}",
    Kind.OUTPUT: "an output of {module}",
    Kind.LOSS: "the loss",
    Kind.GRAD_OUTPUT: "the gradient that enters {module}",
    Kind.GRAD_INPUT: "the gradient that leaves {module}",
    Kind.GRAD_PARAMETER: "the gradient of {tensor}",
    Kind.LOCAL_GRADIENT: "this rank's gradient of {tensor}",
    Kind.REDUCTION: "the reduced gradient of {tensor}",
    Kind.GRADIENT: "the gradient of {tensor}",
    Kind.UPDATE: "the update of {tensor}",
    Kind.MARK: "the mark {name!r}",
}
_CALLS = Kind.INPUT, Kind.OUTPUT


@dataclass(frozen=True)
class Difference:
    subject: str
    may_be_undone: bool  # only the closing weights differ: an eval pass may have swapped them in


@dataclass
class _Pool:
    record: Record
    values: Counter[Hashable]


def find_difference(ours: Step, golden: Step, only: Sequence[Sequence[str]]) -> Difference | None:
    level = min(ours.level, golden.level)
    layouts = _layouts(ours), _layouts(golden)
    shared = set(layouts[0].values()) & set(layouts[1].values())
    # Ordinals follow the order of first use, so a model goes by its tensors' names and shapes.
    numbers = {layout: number for number, layout in enumerate(shared)}
    mine, theirs = (
        _pools(step, level, only, {m: numbers[x] for m, x in own.items() if x in shared})
        for step, own in zip((ours, golden), layouts, strict=True)
    )
    differing = [
        pool.record
        for key, pool in mine.items()
        if key in theirs and pool.values - theirs[key].values and theirs[key].values - pool.values
    ]
    # Starting state counts only through what it feeds, and hyperparameters are mere evidence.
    counted = [r for r in differing if r.phase is not Phase.INIT and r.kind is not Kind.CONTEXT]
    if not counted:
        return None
    first = next(record for record in differing if record.kind is not Kind.CONTEXT)
    weights_only = all(r.kind is Kind.STATE and r.phase is not Phase.INIT for r in differing)
    return Difference(_subject(first), weights_only)


def has_other_calls(ours: Step, golden: Step) -> bool:
    """Whether one side called a model more often, as an eval pass does."""
    mine, theirs = (
        sum(record.kind is Kind.INPUT and not record.nested for record in step.records)
        for step in (ours, golden)
    )
    return mine != theirs


def _subject(record: Record) -> str:
    subject = _SUBJECTS[record.kind].format(
        name=record.name,
        module=record.module or record.model or "the model",
        tensor=".".join(filter(None, (record.module, record.name))),
    )
    return f"{subject} as the run starts" if record.phase is Phase.INIT else subject


def _layouts(step: Step) -> dict[str | None, frozenset[Hashable]]:
    found: dict[str | None, set[Hashable]] = defaultdict(set)
    for record in step.records:
        if record.kind is Kind.STATE:
            found[record.model].add(
                (record.module, record.name, *(s.shape for s in record.outputs))
            )
    return {model: frozenset(layout) for model, layout in found.items()}


def _pools(
    step: Step, level: Level, only: Sequence[Sequence[str]], models: dict[str | None, int]
) -> dict[Hashable, _Pool]:
    pools: dict[Hashable, _Pool] = {}
    digests = step.digests.tolist()
    garbage = _maybe_garbage(step) if level is Level.KERNEL else set()
    within: Hashable = None  # the outermost call or backward pass
    for start, record in _placed(step):
        model = models.get(record.model, record.model)
        slots = list(enumerate((*record.inputs, *record.outputs), start))
        if not record.nested:
            flags = [digests[at] for at, slot in slots if slot.name == "grad enabled"]
            within = record.kind, model, record.module, *flags
        is_hyperparameters = record.kind is Kind.CONTEXT and record.phase is Phase.OPTIMIZER
        if not (is_hyperparameters or record.kind in _SUBJECTS) or not _both(record, level, only):
            continue
        name = None if record.kind in _CALLS else record.name  # a wrapper has its own class
        phase = record.phase if record.nested or record.kind in STATE_KINDS else None
        for at, slot in slots:
            is_output = at - start >= len(record.inputs)
            if not (is_hyperparameters or decides(record, slot, is_output=is_output)):
                continue
            if slot.role is Role.HELD or slot.name.startswith("unsaved buffer"):
                continue
            if record.kind in _CALLS and at in garbage:
                continue
            key = within, record.kind, phase, model, record.module, name, is_output, slot.name
            pool = pools.get(key) or pools.setdefault(key, _Pool(record, Counter()))
            pool.values[digests[at], slot.dtype, slot.shape, slot.text] += 1
    return pools


def _placed(step: Step) -> Iterator[tuple[int, Record]]:
    start = 0
    for record in step.records:
        yield start, record
        start += len(record.inputs) + len(record.outputs)


def _both(record: Record, level: Level, only: Sequence[Sequence[str]]) -> bool:
    """Whether both sides were told to record this."""
    if record.level is Level.STEP:
        return True
    module = record.module
    return record.level <= level and all(
        module is not None and name_matches(module, globs) for globs in only
    )


def _maybe_garbage(step: Step) -> set[int]:
    """The slots whose memory came from `empty`, and that no one op has filled since."""
    unfilled: dict[int, float] = {}  # by slot: how many elements an op must write to fill it
    for start, record in _placed(step):
        needed: float = 0
        for at, slot in enumerate(record.inputs, start):
            if slot.writer and at - slot.writer in unfilled:
                unfilled[at] = unfilled[at - slot.writer]
                needed = max(needed, unfilled[at] if slot.role is Role.UNREAD else math.inf)
        for at, slot in enumerate(record.outputs, start + len(record.inputs)):
            size = math.prod(slot.shape)
            if slot.writer and at - slot.writer in unfilled:  # a part of it was written, or seen
                unfilled[at] = unfilled[at - slot.writer]
            elif record.kind is not Kind.OP:
                continue
            elif "empty" in record.name:
                unfilled[at] = size
            elif needed and (slot.role is Role.UNREAD or size < needed):
                unfilled[at] = needed
    return set(unfilled)
