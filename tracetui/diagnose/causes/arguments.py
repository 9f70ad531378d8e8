"""An op or an optimizer got equal tensors and another number."""

import re

from tracetui.comparison.step.align import Pair, Values
from tracetui.comparison.step.judgement import full_name
from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause
from tracetui.report.verdict.accounts import subject
from tracetui.report.words import change, shown
from tracetui.trace.records import ADDS_TO_EARLIER, Kind, Phase, Record

from ..result import CauseKind, Confidence
from .case import Case, both_ways, name_of, placed
from .over_time import past_of
from .starting import save_and_load

# Arguments that a model's definition sets, unlike the scalars that a loop computes.
_OPTIONS = re.compile(
    r"eps|momentum|p|dropout_p|approximate|reduction|ignore_index|dtype|train(ing)?|is_causal"
    r"|align_corners|padding|stride|dilation|dim|keepdim|correction|memory_format|config"
    r"|(mkl|cu)dnn\.enabled"
)
_GROUPING = re.compile(r"optimizer\..*\.(groups|group\d+\.parameters)")
_IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")
SAVE_COUNTER = """\
checkpoint["counter"] = counter  # when saving
counter = checkpoint["counter"]  # on resume"""


def is_an_option(name: str) -> bool:
    return bool(_OPTIONS.fullmatch(name))


def hyperparameters(case: Case) -> Cause | None:
    if case.finding.phase is not Phase.OPTIMIZER or case.record.kind is Kind.GRADIENT:
        return None
    groups = [
        pair
        for pair in case.before
        if pair.record.kind is Kind.CONTEXT and pair.record.phase is Phase.OPTIMIZER
    ]
    if (cause := _other_optimizer(groups) or _other_groups(case)) is not None:
        return cause
    # The optimizer that stepped last comes first.
    changes = [(pair, both) for pair in reversed(groups) for both in _changes(pair)]
    if not changes:
        return None
    group, both = changes[0]
    named = dict.fromkeys(change(each) for pair, each in changes if pair is group)
    evidence = f"In {group.record.name}, {'; '.join(list(named)[:3])}."
    is_update = (
        case.record.kind in (Kind.OP, Kind.UPDATE) and case.finding.inputs_match is not False
    )
    sure = Confidence.SHOWN if is_update else Confidence.LIKELY
    name = name_of(both)
    if not case.resumed or name in _IMPLEMENTATIONS:
        if name in _IMPLEMENTATIONS:
            evidence += " The implementations round differently."
        key, _, index = name.partition("[")
        at = group.record.name.rpartition(" ")[2]
        snippet = f"optimizer.param_groups[{at}][{key!r}] = {shown(both[0])}"
        if index:
            snippet = f"# give {name} the value {shown(both[0])} in both runs"
        return Cause(CauseKind.CONFIG, sure, evidence, "Give both runs the same value.", snippet)
    past, is_seen = past_of(case, group.record, both)
    is_scheduled = bool(past) or any(v.slot.name == "initial_lr" for v in group.event.values)
    if is_scheduled:
        fix = "Restore the scheduler: build it, then load it, and load the optimizer after that."
        evidence += f"{past} The schedule was not restored"
        evidence += "." if is_seen else ", or was built with other settings, such as its length."
        sure = sure if is_seen else Confidence.LIKELY
        snippet = (
            f'{save_and_load("scheduler")}\noptimizer.load_state_dict(checkpoint["optimizer"])'
        )
        return Cause(CauseKind.STATE, sure, evidence, fix, snippet)
    fix = "Restore the optimizer's groups, and whatever sets this value, such as a scheduler."
    return Cause(CauseKind.STATE, sure, evidence, fix, save_and_load("optimizer"))


def _changes(group: Pair) -> list[Values]:
    """`initial_lr` and the like only say where a schedule began."""
    found: list[Values] = list(group.differing)
    return sorted(found, key=lambda both: name_of(both).endswith("_lr"))


def _other_optimizer(groups: list[Pair]) -> Cause | None:
    a, b = (
        next((p.record.name for p in groups if not p.is_shared and (p.a, p.b)[side]), None)
        for side in (0, 1)
    )
    if a is None or b is None:
        return None
    ours, theirs = (name.partition(" group")[0] for name in (a, b))
    evidence = f"A steps {ours}, and B {theirs}."
    snippet = f"optimizer = torch.optim.{ours.partition('#')[0]}(model.parameters())"
    return Cause(CauseKind.CONFIG, Confidence.SHOWN, evidence, "Use one optimizer.", snippet)


def _other_groups(case: Case) -> Cause | None:
    changed = [each for each in case.fingerprint if _GROUPING.fullmatch(each.key)]
    changed = [each for each in changed if None not in (each.a, each.b)]
    if not changed or case.finding.inputs_match is False or case.resumed:
        return None
    return Cause(
        CauseKind.CONFIG,
        Confidence.LIKELY,
        f"The parameters are grouped differently: {both_ways(changed[0])}.",
        "Put each parameter in the same group in both runs, as for weight decay.",
        'print([len(group["params"]) for group in optimizer.param_groups])  # and compare the two',
    )


def differing_numbers(case: Case) -> list[Values]:
    """The Python values that the origin got, as arguments or to make a tensor of."""
    if case.origin.birth not in (OriginKind.COMPUTED, OriginKind.OBSERVED):
        return []
    changes = case.arguments()
    if not changes and _is_number_from_python(case):
        return list(case.origin.pair.differing)
    return changes


def changes_words(record: Record, changes: list[Values]) -> str:
    return f"In {placed(record)}, {'; '.join(list(dict.fromkeys(map(change, changes)))[:3])}."


def scalars(case: Case) -> Cause | None:
    changes = differing_numbers(case)
    if not changes:
        return None
    record = (case.entry or case.origin.pair).record
    evidence = changes_words(record, changes)
    # A module's arguments need not be what changed its result.
    is_exact = record.kind is Kind.OP and case.finding.inputs_match
    sure = Confidence.SHOWN if is_exact else Confidence.LIKELY
    past, is_seen = past_of(case, record, changes[0]) if case.resumed else ("", False)
    if past or (case.resumed and not is_an_option(name_of(changes[0]))):
        fix = "Restore the Python value that this comes from, such as a step counter or a schedule."
        sure = sure if is_seen else Confidence.LIKELY
        return Cause(CauseKind.STATE, sure, evidence + past, fix, SAVE_COUNTER)
    snippet = same_value(record, changes[0])
    return Cause(CauseKind.CONFIG, sure, evidence, "Give both runs the same value.", snippet)


def same_value(record: Record, both: Values) -> str:
    return f"# {record.source or subject(record)}: {name_of(both)} = {shown(both[0])}, in both runs"


def _is_number_from_python(case: Case) -> bool:
    record = case.record
    return record.name == "aten.lift_fresh" and not any(slot.shape for slot in record.outputs)


def zeroed_gradients(case: Case) -> Cause | None:
    """An optimizer skips a parameter with no gradient, and moves one whose gradient is zero."""
    if case.finding.phase is not Phase.OPTIMIZER:
        return None
    for pair in case.diff.pairs:
        record, place = pair.record, (case.finding.model, case.finding.module)
        if record.kind is not Kind.GRADIENT or (record.model, record.module) != place:
            continue
        if not pair.is_shared and not any(value.digest for value in pair.event.values):
            return Cause(
                CauseKind.CONFIG,
                Confidence.LIKELY,
                f"{full_name(record)} has a gradient of zeros in {'A' if pair.a else 'B'}, and "
                "none in the other run. Momentum and weight decay move it only where it has one.",
                "Clear the gradients in the same way in both runs.",
                "optimizer.zero_grad(set_to_none=True)",
            )
    return None


def stale_gradients(case: Case) -> Cause | None:
    if case.finding.phase is not Phase.BACKWARD:
        return None
    stale = (
        (pair, a)
        for pair in case.diff.pairs
        if pair.record.kind is Kind.GRAD_PARAMETER
        for a, _ in pair.differing
        if a.slot.name == ADDS_TO_EARLIER
    )
    pair, flag = next(stale, (None, None))
    is_sum = case.record.kind is Kind.GRADIENT or case.record.name in ("aten.add", "aten.add_")
    if pair is None or flag is None or not is_sum:
        return None
    side = "A" if flag.digest else "B"
    evidence = f"Only {side} added to an earlier gradient of {full_name(pair.record)}."
    if case.resumed and case.step == case.restored.first and side == case.original.name:
        fix = "Save the checkpoint where no gradient has been accumulated."
        snippet = "optimizer.step()\noptimizer.zero_grad()\ntorch.save(checkpoint, path)"
        return Cause(CauseKind.STATE, Confidence.SHOWN, evidence, fix, snippet)
    fix = "Clear the gradients at the same point in both runs."
    return Cause(CauseKind.CONTROL_FLOW, Confidence.SHOWN, evidence, fix, "optimizer.zero_grad()")
