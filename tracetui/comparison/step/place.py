"""Where an origin is, as far as the recorded level can know, and what was observed there."""

from dataclasses import dataclass
from enum import Enum, auto

from tracetui.trace.records import Kind, Level, Phase, Record
from tracetui.trace.vocabulary import SlotName, split_name

from .align import TENSOR_KINDS, Pair
from .events import Value
from .judgement import StepDiff
from .origin import Origin, OriginKind


@dataclass(frozen=True)
class Place:
    """Where the runs first differ. A field that the recorded level cannot know is None."""

    step: int  # in A's numbering
    rank: int | None
    phase: Phase | None
    model: str | None
    module: str | None  # "" is the root
    tensor: str | None
    op: str | None = None
    kernels: tuple[str, ...] = ()
    source: str | None = None
    inputs_match: bool | None = None
    healed: bool = False  # the difference did not reach the state
    earliest_step: int | None = None  # --every left steps unread, so it may have begun from here on

    @property
    def is_window(self) -> bool:
        """Whether no more is known of it than the steps from `earliest_step` to `step`."""
        return self.earliest_step is not None and self.phase is None


class Seen(Enum):
    """What the traces show at an origin whose kind alone does not say it."""

    # Only one run has the record.
    EXTRA_GRAPH_EDGE = auto()
    EXTRA_CALL = auto()
    EXTRA_RECORD = auto()
    GRADIENT_DROPPED = auto()  # both runs computed it
    GRADIENT_MISSING = auto()
    # The ops before the record were not recorded.
    STARTING_STATE = auto()
    BATCH = auto()
    MARK = auto()
    FINAL_STATE = auto()
    SAVED = auto()
    SENT = auto()
    LOCAL_GRADIENT = auto()
    MODEL_INPUT = auto()
    INPUT_FROM_CALLER = auto()
    OUTSIDE_INPUT = auto()
    LOSS = auto()
    RESULT = auto()  # of a call whose inputs were not recorded
    EQUAL_INPUTS = auto()  # and a different result
    UNEQUAL_INPUTS = auto()
    BACKWARD_RESULT = auto()
    GRADIENT_NOT_CLEARED = auto()
    GRADIENT_CHANGED = auto()
    STATE_CHANGED = auto()
    # Nor was its module, so the first tensor to differ need not be where the difference began.
    STEP_OUTPUT = auto()
    STEP_GRADIENT = auto()
    STEP_STATE = auto()
    STEP_OPTIMIZER_STATE = auto()


_BY_RECORD_KIND = {
    Kind.BATCH: Seen.BATCH,
    Kind.MARK: Seen.MARK,
    Kind.FINAL: Seen.FINAL_STATE,
    Kind.SAVE: Seen.SAVED,
    Kind.COLLECTIVE: Seen.SENT,
    Kind.REDUCTION: Seen.SENT,
    Kind.LOCAL_GRADIENT: Seen.LOCAL_GRADIENT,
    Kind.LOSS: Seen.LOSS,
}
_AT_STEP_LEVEL = {
    Kind.OUTPUT: Seen.STEP_OUTPUT,
    Kind.GRADIENT: Seen.STEP_GRADIENT,
    Kind.OPTIMIZER_STATE: Seen.STEP_OPTIMIZER_STATE,
}
_INPUTS_MATCH: dict[OriginKind | Seen, bool] = {
    **dict.fromkeys([OriginKind.COMPUTED, OriginKind.RECEIVED], True),
    **dict.fromkeys([Seen.INPUT_FROM_CALLER, Seen.EQUAL_INPUTS, Seen.BACKWARD_RESULT], True),
    **dict.fromkeys([OriginKind.GAP, OriginKind.UNWRITTEN, OriginKind.INHERITED], False),
    **dict.fromkeys([Seen.UNEQUAL_INPUTS, Seen.GRADIENT_NOT_CLEARED, Seen.STATE_CHANGED], False),
}
_IN_NO_MODULE = {Seen.BATCH, Seen.OUTSIDE_INPUT, Seen.LOSS, Seen.STEP_OUTPUT, Seen.STEP_GRADIENT}


def locate(
    diff: StepDiff, origin: Origin, rank: int | None = None, *, healed: bool = False
) -> Place:
    record, seen, owner = origin.pair.record, observe(diff, origin), _owner(diff, origin)
    by_collective = record.kind is Kind.COLLECTIVE and origin.kind is not OriginKind.OBSERVED
    return Place(
        step=diff.number,
        rank=rank,
        phase=_phase(diff, origin, seen),
        model=owner.model,
        module=_module(diff, owner, seen),
        tensor=tensor_name(origin),
        op=record.name if record.kind is Kind.OP or by_collective else None,
        kernels=tuple(kernel.name for kernel in record.kernels),
        source=record.source,
        inputs_match=_INPUTS_MATCH.get(seen),
        healed=healed,
    )


def observe(diff: StepDiff, origin: Origin) -> OriginKind | Seen:
    record, kind = origin.pair.record, origin.pair.record.kind
    if origin.kind is OriginKind.ONE_SIDED:
        return _observe_one_sided(diff, record)
    if origin.kind is not OriginKind.OBSERVED:
        return origin.kind
    if record.phase is Phase.INIT:
        return Seen.STARTING_STATE
    if kind in _BY_RECORD_KIND:
        return _BY_RECORD_KIND[kind]
    if kind is Kind.INPUT and not record.nested:
        return Seen.MODEL_INPUT
    if kind in (Kind.INPUT, Kind.GRAD_OUTPUT):
        return Seen.INPUT_FROM_CALLER if diff.covers(record.caller) else Seen.OUTSIDE_INPUT
    if kind is not Kind.UPDATE and not diff.covers(record.module):
        return _AT_STEP_LEVEL.get(kind, Seen.STEP_STATE)
    if kind in (Kind.UPDATE, Kind.OUTPUT):
        if (unequal := unequal_inputs(diff, origin.pair)) is None:
            return Seen.RESULT
        return Seen.UNEQUAL_INPUTS if unequal else Seen.EQUAL_INPUTS
    if kind is Kind.GRADIENT:
        added = any(pair.differing_arguments() for pair in _shared_backward_passes(diff, record))
        return Seen.GRADIENT_NOT_CLEARED if added else Seen.GRADIENT_CHANGED
    if kind in (Kind.GRAD_INPUT, Kind.GRAD_PARAMETER):
        return Seen.BACKWARD_RESULT
    return Seen.STATE_CHANGED


def _observe_one_sided(diff: StepDiff, record: Record) -> Seen:
    if record.kind is Kind.GRAD_INPUT:
        return Seen.EXTRA_GRAPH_EDGE
    if record.kind in (Kind.OP, Kind.OUTPUT):
        return Seen.EXTRA_CALL
    if record.kind is not Kind.GRADIENT:
        return Seen.EXTRA_RECORD
    return Seen.GRADIENT_DROPPED if _shared_backward_passes(diff, record) else Seen.GRADIENT_MISSING


def unequal_inputs(diff: StepDiff, result: Pair) -> list[Value] | None:
    """Of the call or the update that gave this result. None if its inputs were not recorded."""
    entry = diff.entry_of(result) if result.record.kind is Kind.OUTPUT else result
    if entry is None:
        return None
    differing = [a for a, _ in entry.differing_tensors(outputs=False)]
    return differing + [each for each in entry.unshared if each.is_tensor and not each.is_output]


def _shared_backward_passes(diff: StepDiff, record: Record) -> list[Pair]:
    """What each backward pass that both runs made added to this parameter's gradient."""
    wanted = Kind.GRAD_PARAMETER, record.model, record.module, record.name
    shared = ((pair, pair.record) for pair in diff.pairs if pair.is_shared)
    return [pair for pair, r in shared if (r.kind, r.model, r.module, r.name) == wanted]


def _phase(diff: StepDiff, origin: Origin, seen: OriginKind | Seen) -> Phase | None:
    record = origin.pair.record
    if seen is Seen.GRADIENT_NOT_CLEARED:
        return Phase.BACKWARD
    if seen is Seen.GRADIENT_MISSING:
        return Phase.BACKWARD if diff.covers(record.module) else None
    if seen is Seen.STEP_GRADIENT and not record.nested:
        return None
    held = origin.value.state_type if origin.value else None
    if seen is Seen.STEP_STATE and held and held.is_buffer and diff.level is Level.STEP:
        return None  # any phase may have written it
    return record.phase


def _module(diff: StepDiff, record: Record, seen: OriginKind | Seen) -> str | None:
    if seen is Seen.INPUT_FROM_CALLER:
        return record.caller
    if seen in (Seen.SENT, Seen.LOCAL_GRADIENT):
        return record.module if diff.covers(record.module) else None
    if seen is Seen.MODEL_INPUT:
        return record.module if record.phase is Phase.DATA else None
    return None if seen in _IN_NO_MODULE else record.module


def tensor_name(origin: Origin) -> str | None:
    record = origin.pair.record
    slot = origin.value.slot.name if origin.value else None
    if record.kind in (Kind.STATE, Kind.FINAL, Kind.SAVE):
        return record.name or slot
    if record.kind is Kind.MARK:
        return record.name + split_name(slot or "").path
    if record.kind in TENSOR_KINDS:
        return record.name if slot in (None, SlotName.PARAMETER) else f"{record.name} {slot}"
    return slot


def _owner(diff: StepDiff, origin: Origin) -> Record:
    """An op of the optimizer phase belongs to the module whose tensors it changed."""
    record = origin.pair.record
    # ZeRO's last write to a weight is the gather of a whole flat buffer.
    is_gather = record.kind is Kind.COLLECTIVE and origin.kind is OriginKind.GAP
    if not (record.kind is Kind.OP or is_gather) or record.module is not None:
        return record
    pairs = (pair for pair, found in diff.counted.items() if found.pair is origin.pair)
    reached = [pair.record for pair in pairs if pair.record.kind is not Kind.OP]
    # An op over all parameters at once is placed by the first of them.
    is_one = len({each.module for each in reached}) == 1 or record.name.startswith("aten._foreach")
    return reached[0] if reached and is_one and record.phase is Phase.OPTIMIZER else record
