"""For each way in which a difference is born: what the level can know, and the sentence."""

from dataclasses import dataclass

from tracetui.comparison.step.align import TENSOR_KINDS, Pair
from tracetui.comparison.step.exchanges import exchange_of
from tracetui.comparison.step.judgement import StepDiff, full_name
from tracetui.comparison.step.origin import Origin, OriginKind
from tracetui.trace.records import STATE_KINDS, Kind, Level, Phase, Record

from ..words import change, count, module_words


@dataclass(frozen=True)
class Account:
    phase: Phase | None
    module: str | None
    inputs_match: bool | None
    explanation: str


def tensor_name(origin: Origin) -> str | None:
    record = origin.pair.record
    slot = origin.value.slot.name if origin.value else None
    if record.kind is Kind.STATE:
        return record.name
    if record.kind is Kind.MARK:
        return record.name + (slot or "").removeprefix("value")
    if record.kind in TENSOR_KINDS:
        return record.name if slot in (None, "parameter") else f"{record.name} {slot}"
    if record.kind in (Kind.INPUT, Kind.GRAD_OUTPUT) and record.nested and origin.reader is None:
        return f"{slot} of {module_words(record.model, record.module)}"
    return slot


def subject(record: Record) -> str:
    """The record, as a sentence names it."""
    if record.kind in (Kind.OP, Kind.COLLECTIVE):
        return record.name
    if record.kind is Kind.REDUCTION:
        return f"the reduce of {full_name(record)}"
    if record.kind is Kind.LOCAL_GRADIENT:
        return f"the local gradient of {full_name(record)}"
    if record.kind is Kind.BATCH:
        return "the loader"
    if record.kind in (Kind.INPUT, Kind.OUTPUT, Kind.GRAD_INPUT, Kind.GRAD_OUTPUT):
        return module_words(record.model, record.module)
    if record.kind is Kind.GRAD_PARAMETER:
        return f"the backward pass of {full_name(record)}"
    if record.kind in (Kind.MARK, Kind.LOSS):
        return f"mark {record.name}" if record.kind is Kind.MARK else "the loss"
    is_loose = record.module is None and record.model
    return f"{record.model}'s {record.name}" if is_loose else full_name(record)


def account_of(diff: StepDiff, origin: Origin) -> Account:
    record = origin.pair.record
    name = subject(record)
    tensor = origin.value.slot.name if origin.value else "its result"
    module = owner(diff, origin).module

    if origin.birth is OriginKind.COMPUTED:
        arguments = [change(values) for values in origin.pair.differing_arguments()[:2]]
        but = f", but {' and '.join(arguments)}" if arguments else " and arguments"
        return Account(
            record.phase, module, True, f"{name} got equal tensors{but}. Its results differ."
        )
    if origin.birth is OriginKind.RECEIVED:
        ranks = exchange_of(origin.pair.event).group
        text = f"The result of {name}, over ranks {ranks}, is the first to differ."
        return Account(record.phase, module, True, text)
    if origin.birth is OriginKind.GAP and origin.reader is not None:
        reader = origin.reader[0].event.record
        text = (
            f"The bits of {tensor} were equal at {name}, and differed when next read, "
            f"{_reading_place(reader)}. No recorded op wrote them in between."
        )
        return Account(record.phase, module, False, text)
    if origin.birth is OriginKind.UNWRITTEN:
        text = f"Memory from {name} differed when it was read, and no recorded op had filled it."
        return Account(record.phase, module, False, text)
    if origin.birth is OriginKind.INHERITED:
        text = f"Input {tensor} of {name} already differed, and no op in this step made it so."
        return Account(record.phase, module, False, text)
    if origin.birth is OriginKind.ONE_SIDED:
        side = origin.side
        phase: Phase | None = record.phase
        if record.kind is Kind.GRAD_INPUT:
            text = f"The runs' backward graphs differ in {name}: only {side} has its {tensor}."
        elif record.kind in (Kind.OP, Kind.OUTPUT):
            text = f"Only {side} ran {name} here, and its result feeds the first difference."
        elif record.kind is not Kind.GRADIENT:
            text = f"Only {side} has {name}."
        elif any(share.is_shared for share in _backward_shares(diff, record)):
            text = f"Both runs computed a gradient for {name}, and only {side}'s optimizer got it."
        else:
            text = f"Only {side}'s optimizer got a gradient for {name}."
            phase = Phase.BACKWARD if diff.covers(record.module) else None
        return Account(phase, module, None, text)
    return _observed(diff, origin)


def _reading_place(reader: Record) -> str:
    if reader.kind in (Kind.OUTPUT, Kind.GRAD_INPUT):
        return f"on the way out of {subject(reader)}"
    if reader.kind in (Kind.INPUT, Kind.GRAD_OUTPUT):
        return f"on the way into {subject(reader)}"
    if reader.kind in STATE_KINDS:
        return "at the end of the step"
    if reader.kind is Kind.GRAD_PARAMETER:
        return f"as the gradient of {full_name(reader)}"
    if reader.kind in (Kind.LOCAL_GRADIENT, Kind.REDUCTION):
        return "on the way into the reduce"
    if reader.kind in (Kind.GRADIENT, Kind.UPDATE):
        return "at the optimizer"
    return f"by {subject(reader)}"


def owner(diff: StepDiff, origin: Origin) -> Record:
    """An op of the optimizer phase belongs to the module whose tensors it changed."""
    record = origin.pair.record
    if record.kind is not Kind.OP or record.module is not None:
        return record
    reached = [
        pair.record
        for pair, found in diff.counted.items()
        if found.pair is origin.pair and pair.record.kind is not Kind.OP
    ]
    # An op over all parameters at once is placed by the first of them.
    is_one = len({each.module for each in reached}) == 1 or record.name.startswith("aten._foreach")
    return reached[0] if reached and is_one and record.phase is Phase.OPTIMIZER else record


def _backward_shares(diff: StepDiff, record: Record) -> list[Pair]:
    """What each backward pass added to this parameter's gradient."""
    wanted = Kind.GRAD_PARAMETER, record.model, record.module, record.name
    return [
        p for p in diff.pairs for r in [p.record] if (r.kind, r.model, r.module, r.name) == wanted
    ]


def _observed(diff: StepDiff, origin: Origin) -> Account:
    pair, record = origin.pair, origin.pair.record
    name, kind, phase = subject(record), record.kind, record.phase
    tensor = tensor_name(origin)
    if phase is Phase.INIT:
        others = sum(each.record.phase is Phase.INIT for each in diff.counted) - 1
        also = f", and {count(others, 'other tensor')} too" if others else ""
        what = f"The optimizer's state for {name}" if kind is Kind.OPTIMIZER_STATE else name
        return Account(phase, record.module, None, f"{what} differs before the step begins{also}.")
    if kind is Kind.BATCH:
        return Account(phase, None, None, f"The loader gave different data in {tensor}.")
    if kind is Kind.MARK:
        return Account(phase, record.module, None, f"The marked value {tensor} differs.")
    if kind in (Kind.COLLECTIVE, Kind.REDUCTION):
        text = f"This rank's {tensor} differs as it goes into {name}."
        return Account(phase, record.module if diff.covers(record.module) else None, None, text)
    if kind is Kind.LOCAL_GRADIENT:
        text = f"This rank's own gradient of {full_name(record)} differs before the reduce."
        return Account(phase, record.module if diff.covers(record.module) else None, None, text)
    if kind is Kind.INPUT and not record.nested:
        module = record.module if phase is Phase.DATA else None
        return Account(phase, module, None, f"{name} was called with a different {tensor}.")
    if kind in (Kind.INPUT, Kind.GRAD_OUTPUT):
        if not diff.covers(record.caller):
            return Account(
                phase, None, None, f"{tensor} differs, from code outside the modules recorded."
            )
        caller = module_words(record.model, record.caller)
        text = f"The first to differ is {tensor}, which the code of {caller} computed."
        return Account(phase, record.caller, True, text)
    if kind is Kind.LOSS:
        where = "every module's output is equal" if diff.covers("") else "the batch is equal"
        return Account(phase, None, None, f"The loss differs, though {where}.")
    if kind is Kind.UPDATE:
        return _through(pair, pair, f"The update of {name}")
    if not diff.covers(record.module):
        return _unseen(diff, origin)
    if kind is Kind.OUTPUT:
        return _through(diff.entry_of(pair), pair, name)
    if kind is Kind.GRADIENT and any(
        p.differing_arguments() for p in _backward_shares(diff, record) if p.is_shared
    ):
        text = f"One run added to an earlier gradient of {name}, and the other had cleared it."
        return Account(Phase.BACKWARD, record.module, False, text)
    if kind is Kind.GRADIENT:
        text = f"The gradient of {name} was equal in backward, and differs at the optimizer."
        return Account(phase, record.module, None, text)
    if kind in (Kind.GRAD_INPUT, Kind.GRAD_PARAMETER):
        module = module_words(record.model, record.module)
        text = f"Equal gradients went into {module}, and its {tensor} differs."
        return Account(phase, record.module, True, text)
    return Account(
        phase, record.module, False, f"{name} was changed outside the optimizer's update."
    )


def _through(entry: Pair | None, pair: Pair, name: str) -> Account:
    record = pair.record
    if entry is None:
        return Account(record.phase, record.module, None, f"{name} gave a different result.")
    unequal = [a for a, _ in entry.differing_tensors(outputs=False)]
    unequal += [value for value in entry.unshared if value.is_tensor and not value.is_output]
    if unequal:
        text = f"{name} gave a different result, and its {unequal[0].slot.name} already differed."
    else:
        text = f"{name} got equal tensors and gave a different result."
    return Account(record.phase, record.module, not unequal, text)


def _unseen(diff: StepDiff, origin: Origin) -> Account:
    """At step level, the first tensor to differ need not be where the difference began."""
    record = origin.pair.record
    name = subject(record)
    if record.kind is Kind.OUTPUT:
        return Account(record.phase, None, None, f"The result of {name} differs.")
    if record.kind is Kind.GRADIENT:
        text = f"The loss is equal, and the gradient of {name} differs."
        return Account(record.phase if record.nested else None, None, None, text)
    is_buffer = origin.value is not None and "buffer" in origin.value.slot.name
    phase = None if is_buffer and diff.level is Level.STEP else record.phase
    text = f"The gradients are equal, and {name} differs at the end of the step."
    if record.kind is Kind.OPTIMIZER_STATE:
        text = f"The gradients are equal, and the optimizer's state for {name} differs."
    return Account(phase, record.module, None, text)
