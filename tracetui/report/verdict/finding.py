"""Words a place where the runs differ: what was observed there, and the values that show it."""

from dataclasses import replace
from itertools import zip_longest

from tracetui.comparison.ranks.origin_rank import Divergence
from tracetui.comparison.ranks.replicas import ReplicaMismatch
from tracetui.comparison.recomputation import Recomputation
from tracetui.comparison.replays import ReplayMismatch
from tracetui.comparison.step.align import Pair, Values
from tracetui.comparison.step.collectives import collective_id
from tracetui.comparison.step.judgement import StepDiff, full_name
from tracetui.comparison.step.origin import Origin, OriginKind
from tracetui.comparison.step.place import Place, Seen, observe, unequal_inputs
from tracetui.trace.records import STATE_KINDS, Kind, Phase, Role
from tracetui.trace.vocabulary import SlotName

from ..rows import kept_difference, origin_rows, row
from ..summary import Cell, Finding, Row, Unstable
from ..words import (
    change,
    count,
    first_names,
    launch_words,
    module_words,
    ranks_words,
    slot_words,
    subject,
    tensor_words,
    type_words,
)

_EXPLANATIONS: dict[OriginKind | Seen, str] = {
    OriginKind.COMPUTED: "{name} gave different results{from_inputs}",
    OriginKind.RECEIVED: "The result of {name}, over ranks {group}, is the first to differ.",
    OriginKind.GAP: (
        "The bits of {slot} were equal at {name}, and differed when next read, {next_read}. "
        "No recorded op wrote them in between."
    ),
    OriginKind.UNWRITTEN: (
        "Memory from {name} differed when it was read, and no recorded op had filled it."
    ),
    OriginKind.INHERITED: (
        "{name} was given a different {slot}, and no op in this step had written it."
    ),
    Seen.EXTRA_GRAPH_EDGE: (
        "The runs' backward graphs differ in {name}: only {side} has its {slot}."
    ),
    Seen.EXTRA_CALL: "Only {side} ran {name} here, and its result feeds the first difference.",
    Seen.EXTRA_RECORD: "Only {side} has {name}.",
    Seen.GRADIENT_DROPPED: (
        "Both runs computed a gradient for {name}, and only {side}'s optimizer got it."
    ),
    Seen.GRADIENT_MISSING: "Only {side}'s optimizer got a gradient for {name}.",
    Seen.STARTING_STATE: "{state_of}{name} differs before the step begins{others}.",
    Seen.BATCH: "The loader gave different data in {tensor}.",
    Seen.MARK: "The marked value {tensor} differs.",
    Seen.FINAL_STATE: "{model} ends with a different {name}.",
    Seen.SAVED: "The runs save different bits: {name} differs.",
    Seen.SENT: "This rank's {tensor} differs as it goes into {name}.",
    Seen.LOCAL_GRADIENT: "This rank's own gradient of {parameter} differs before the reduce.",
    Seen.MODEL_INPUT: "{name} was called with a different {tensor}.",
    Seen.INPUT_FROM_CALLER: (
        "The first tensor to differ is {tensor}. {caller} computes it in its own code."
    ),
    Seen.OUTSIDE_INPUT: "{tensor} differs, from code outside the modules recorded.",
    Seen.LOSS: "The loss differs, though {before_loss} is equal.",
    Seen.RESULT: "{name} gave a different result.",
    Seen.EQUAL_INPUTS: "{call} gave a different result{from_inputs}",
    Seen.UNEQUAL_INPUTS: (
        "{call} gave a different result, and its {unequal_input} already differed."
    ),
    Seen.BACKWARD_RESULT: "Equal gradients went into {module}, and its {tensor} differs.",
    Seen.GRADIENT_NOT_CLEARED: (
        "One run added to an earlier gradient of {name}, and the other had cleared it."
    ),
    Seen.GRADIENT_CHANGED: (
        "The gradient of {name} was equal in backward, and differs at the optimizer."
    ),
    Seen.STATE_CHANGED: "{state_of}{name} was changed outside the optimizer's update.",
    Seen.STEP_OUTPUT: "The result of {name} differs.",
    Seen.STEP_GRADIENT: "The loss is equal, and the gradient of {name} differs.",
    Seen.STEP_STATE: "The gradients are equal, and {name} differs at the end of the step.",
    Seen.STEP_OPTIMIZER_STATE: (
        "The gradients are equal, and the optimizer's state for {name} differs."
    ),
}
_NEXT_READ = {
    **dict.fromkeys([Kind.OUTPUT, Kind.GRAD_INPUT], "on the way out of {name}"),
    **dict.fromkeys([Kind.INPUT, Kind.GRAD_OUTPUT], "on the way into {name}"),
    **dict.fromkeys([Kind.LOCAL_GRADIENT, Kind.REDUCTION], "on the way into the reduce"),
    **dict.fromkeys([Kind.GRADIENT, Kind.UPDATE], "at the optimizer"),
    **dict.fromkeys(STATE_KINDS, "at the end of the step"),
    Kind.GRAD_PARAMETER: "as the gradient of {parameter}",
}


def origin_finding(diff: StepDiff, origin: Origin, place: Place, more: str = "") -> Finding:
    place = replace(place, tensor=tensor_words(origin))
    parts = _kernel_change(origin.pair), _explanation(diff, origin), more
    text = " ".join(filter(None, parts))
    return Finding(**vars(place), explanation=text, rows=origin_rows(diff, origin))


def divergence_finding(found: Divergence) -> Finding:
    more = "No rank's input differs." if found.is_collective else ""
    if found.unread_ranks:
        more = f"It may have come from {ranks_words(found.unread_ranks)}."
    return origin_finding(found.diff, found.origin, found.place, more)


def _explanation(diff: StepDiff, origin: Origin) -> str:
    pair, record = origin.pair, origin.pair.record
    name, unequal = subject(record), unequal_inputs(diff, pair)
    others = sum(each.record.phase is Phase.INIT for each in diff.counted) - 1
    does = "does" if others == 1 else "do"
    reader = origin.reader[0].event.record if origin.reader else record
    next_read = _NEXT_READ.get(reader.kind, "by {name}")
    return _EXPLANATIONS[observe(diff, origin)].format(
        name=name,
        call=f"The update of {name}" if record.kind is Kind.UPDATE else name,
        state_of="The optimizer's state for " if record.kind is Kind.OPTIMIZER_STATE else "",
        model=record.model,
        parameter=full_name(record),
        module=module_words(record.model, record.module),
        caller=module_words(record.model, record.caller),
        side=origin.side,
        slot=slot_words(origin.value.slot.name) if origin.value else "its result",
        tensor=tensor_words(origin),
        from_inputs=_inputs_words(diff, pair),
        unequal_input=slot_words(unequal[0].slot.name) if unequal else "",
        group=collective_id(pair.event).group,
        next_read=next_read.format(name=subject(reader), parameter=full_name(reader)),
        others=f", as {does} {count(others, 'other tensor')}" if others else "",
        before_loss="every module's output" if diff.covers("") else "the batch",
    )


def _inputs_words(diff: StepDiff, result: Pair) -> str:
    """What follows "gave a different result", where no input tensor was seen to differ."""
    entry = diff.entry_of(result) if result.record.kind is Kind.OUTPUT else None
    values = (each for both in (entry or result).values for each in both if each)
    inputs = [each for each in values if not each.is_output]
    unread = tuple(dict.fromkeys(v.slot.name for v in inputs if v.slot.role is Role.UNREAD))
    has_read = any(each.is_tensor and each.slot.name not in unread for each in inputs)
    changes = " and ".join(map(_argument_change, _telling_arguments(entry, result)[:2]))
    if has_read and not unread:
        equal = " and arguments" * (result.record.kind is Kind.OP)
        return " from equal input tensors" + (f", but {changes}." if changes else f"{equal}.")
    text = f", and {changes}." if changes else "."
    if unread:
        text += f" Not read, and so not compared: {first_names(tuple(map(slot_words, unread)), 3)}."
    return text + " Its other input tensors are equal." * has_read


def _telling_arguments(entry: Pair | None, result: Pair) -> list[Values]:
    """A module's values may differ and play no part, as may a generator that it left alone."""
    if entry is None:
        return result.differing_arguments() if result.record.kind is Kind.OP else []
    before, after = (each.event.added(SlotName.RNG) for each in (entry, result))
    has_drawn = before and after and before.digest != after.digest
    return [both for both in entry.differing_arguments() if has_drawn and before in both]


def _argument_change(values: Values) -> str:
    either = values[0] or values[1]
    is_generator = either and either is either.event.added(SlotName.RNG)
    return "the random generator's state differs" if is_generator else change(values)


def _kernel_change(pair: Pair) -> str:
    if not pair.ran_other_kernels or pair.a is None or pair.b is None:
        return ""
    both = zip_longest(pair.a.record.kernels, pair.b.record.kernels)
    first = next((a, b) for a, b in both if a is None or b is None or a[:3] != b[:3])
    # Template names run to hundreds of characters; the tree has them whole.
    short = (k._replace(name=k.name[:57] + "...") if k and k.name[60:] else k for k in first)
    ours, theirs = (launch_words(kernel) if kernel else "nothing more" for kernel in short)
    return f"The runs launched different kernels: A {ours}, and B {theirs}."


def unstable_op(found: ReplayMismatch) -> Unstable:
    place, results = found.place, found.results
    rows: tuple[Row, ...] = ()
    if results is not None:
        a, b = (Cell(type_words(key.dtype, key.shape), f"{key.digest:016x}") for key in results)
        measures = kept_difference(found.trace, results[0], found.trace, results[1])
        rows = (Row(place.tensor or "", True, a, b, True, *measures),)
    text = f"{place.op} ran twice on the same inputs, and its results differ."
    finding = Finding(**vars(place), explanation=text, rows=rows)
    return Unstable(found.side, finding, found.calls, found.mismatches)


def recomputation_finding(found: Recomputation) -> Finding:
    seen = found.values[1].event.record
    what = f"the input of {subject(seen)}" if seen.kind is Kind.INPUT else "its result"
    return Finding(
        **vars(found.place),
        explanation=f"{subject(found.record)} ran again in backward, and {what} differs.",
        rows=(row(found.values, found.place.tensor),),
        sides=("forward", "recomputed"),
    )


def replica_words(found: ReplicaMismatch) -> tuple[str, str]:
    """Which tensor differs on which ranks, and when."""
    name = ".".join(filter(None, (found.record.module, found.place.tensor)))
    when = f"{'before' if found.at_start else 'after'} step {found.step}"
    if found.minority:
        return f"{name} on {ranks_words(found.minority)} differs from the other ranks' copies", when
    return f"{name} differs between {ranks_words(found.copies)}", when


def replica_finding(found: ReplicaMismatch) -> Finding:
    place, (ours, theirs), (what, when) = found.place, found.example, replica_words(found)
    also = f", like {count(found.tensors - 1, 'other tensor')}" if found.tensors > 1 else ""
    guess = " They are taken for copies, as the first update left them equal."
    return Finding(
        **vars(place),
        explanation=f"{what} {when}{also}.{'' if found.is_declared else guess}",
        rows=(row((found.copies[ours], found.copies[theirs]), place.tensor),),
        sides=(f"rank {ours}", f"rank {theirs}"),
    )
