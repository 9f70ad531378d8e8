"""The optimizer got other hyperparameters or other gradients, or is another optimizer."""

import re

from tracetui.comparison.step.align import Pair, Values, one_side
from tracetui.trace.records import Kind, Phase
from tracetui.trace.vocabulary import (
    ParameterGroup,
    SlotName,
    ValueType,
    parameter_group,
    split_name,
)

from ..arguments import Slip, earlier_value
from ..checkpoint import option_fate, schedule_fate
from ..facts import Facts, fact, name_of, side_of
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown, shown_if

_GROUPING = re.compile(r"optimizer\..*\.(groups|group\d+\.parameters)")
_IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")


def _is_in_update(facts: Facts) -> bool:
    return facts.place.phase is Phase.OPTIMIZER and facts.record.kind is not Kind.GRADIENT


@fact
def _groups(facts: Facts) -> dict[Pair, ParameterGroup]:
    """The parameter groups of the optimizers that stepped up to the origin."""
    pairs = (pair for pair in facts.before if pair.record.phase is Phase.OPTIMIZER)
    return {pair: group for pair in pairs if (group := parameter_group(pair.record))}


def _is_option(facts: Facts, group: ParameterGroup, name: str) -> bool:
    """Whether the optimizer declares this key, as far as is known. A script may add any other."""
    prefix, settings = f"optimizer.{group.optimizer}.", facts.sides[0].trace.fingerprint
    declared = {key.removeprefix(prefix) for key in settings if key.startswith(prefix)}
    return not declared - {"class", "groups"} or name.partition("[")[0] in declared


def _changes(facts: Facts, pair: Pair) -> tuple[Values, ...]:
    """The group's differing values that its optimizer may read."""
    group, settings = _groups(facts)[pair], facts.sides[0].trace.fingerprint
    options = tuple(both for both in pair.differing if _is_option(facts, group, name_of(both)))
    is_torchs = str(settings.get(f"optimizer.{group.optimizer}.class")).startswith("torch.optim.")
    if options or is_torchs or facts.place.inputs_match is False:
        return options
    # Another class may read any key, though a text is a label.
    return tuple(both for both in pair.differing if both[0].slot.dtype != ValueType.TEXT)


@rule("hyperparameter", Directness.INPUT, Specificity.FEW_FAULTS, _is_in_update)
def hyperparameter(facts: Facts) -> Explanation | None:
    pair = next((each for each in reversed(_groups(facts)) if _changes(facts, each)), None)
    if pair is None:
        return None
    changes = _changes(facts, pair)
    differ = Evidence("hyperparameters-differ", pair.record, changes=changes)
    is_exact = facts.record.kind in (Kind.OP, Kind.UPDATE) and facts.place.inputs_match is not False
    is_exact = is_exact and _is_option(facts, _groups(facts)[pair], name_of(changes[0]))
    is_switch = name_of(changes[0]) in _IMPLEMENTATIONS
    if is_switch or not facts.is_resumed:
        apart = Evidence(
            "hyperparameter-set-differently",
            group=_groups(facts)[pair].number,
            change=changes[0],
            picks_implementation=is_switch,
            is_item=bool(split_name(name_of(changes[0])).path),
        )
        return shown_if(is_exact, CauseKind.CONFIG, differ, apart)
    earlier = earlier_value(facts, pair.record, changes[0])
    if earlier is None and not _has_scheduler(pair):
        return shown_if(is_exact, CauseKind.STATE, differ, Evidence("groups-not-restored"))
    slip = earlier.data["slip"] if earlier else None
    why = _lost_schedule(facts, pair, changes[0], slip)
    return shown_if(is_exact and slip, CauseKind.STATE, *filter(None, [differ, earlier, *why]))


def _lost_schedule(facts: Facts, group: Pair, both: Values, slip: object) -> list[Evidence | None]:
    lost = Evidence("schedule-not-restored", may_be_rebuilt=slip is None)
    if not _has_scheduler(group):
        return [lost]
    saved = schedule_fate(facts)
    if saved is not None and not saved.data["key"]:
        return [lost, saved]
    end = option_fate(facts, _groups(facts)[group].number, both)
    # A file from another run, with another schedule, also holds another value.
    if end is not None and (slip or end.code == "schedule-overwritten"):
        return [end]
    if saved is not None and slip in (Slip.AHEAD, Slip.BEHIND):
        return [saved, Evidence("schedule-one-step-off", is_ahead=slip is Slip.AHEAD)]
    return [lost, saved]


def _has_scheduler(group: Pair) -> bool:
    return any(value.slot.name == "initial_lr" for value in group.event.values)


@rule("optimizer-class", Directness.INPUT, Specificity.ONE_FAULT, refines=hyperparameter)
def optimizer_class(facts: Facts) -> Explanation | None:
    unshared = [pair for pair in _groups(facts) if not pair.is_shared]
    a, b = ([parameter_group(each.record) for each in one_side(unshared, side)] for side in (0, 1))
    if not (a and a[0] and b and b[0]):
        return None
    seen = Evidence("optimizers-differ", a=a[0].optimizer, b=b[0].optimizer)
    return shown(CauseKind.CONFIG, seen)


@rule("parameter-groups", Directness.SETTING, Specificity.ONE_FAULT, refines=hyperparameter)
def parameter_groups(facts: Facts) -> Explanation | None:
    if facts.place.inputs_match is False or facts.is_resumed:
        return None
    for each in facts.settings:
        if _GROUPING.fullmatch(each.key) and None not in (each.a, each.b):
            return likely(CauseKind.CONFIG, Evidence("grouping-differs", setting=each))
    return None


@rule("stale-gradient", Directness.INPUT, Specificity.FEW_FAULTS)
def stale_gradient(facts: Facts) -> Explanation | None:
    is_sum = facts.record.kind is Kind.GRADIENT or facts.record.name in ("aten.add", "aten.add_")
    if facts.place.phase is not Phase.BACKWARD or not is_sum:
        return None
    pairs = (pair for pair in facts.diff.pairs if pair.record.kind is Kind.GRAD_PARAMETER)
    for record, flag in ((pair.record, a) for pair in pairs for a, _ in pair.differing):
        if flag.slot.name == SlotName.ADDS_TO_EARLIER:
            side = "A" if flag.digest else "B"
            is_resume = facts.is_resumed and facts.step == facts.restored.first
            is_unsaved = is_resume and side == facts.original.name
            seen = Evidence(
                "gradient-not-cleared", record, side=side, is_from_before_checkpoint=is_unsaved
            )
            return shown(CauseKind.STATE if is_unsaved else CauseKind.CONTROL_FLOW, seen)
    return None


@rule("zero-gradient", Directness.INPUT, Specificity.MANY_FAULTS)
def zero_gradient(facts: Facts) -> Explanation | None:
    """An optimizer skips a parameter with no gradient, and moves one whose gradient is zero."""
    wanted = Kind.GRADIENT, facts.place.model, facts.place.module
    for pair in facts.diff.pairs if facts.place.phase is Phase.OPTIMIZER else ():
        is_it = (pair.record.kind, pair.record.model, pair.record.module) == wanted
        if is_it and not pair.is_shared and not any(value.digest for value in pair.event.values):
            seen = Evidence("zero-gradient-in-one-run", pair.record, side=side_of(pair))
            return likely(CauseKind.CONFIG, seen)
    return None


def _is_one_sided_gradient(facts: Facts) -> bool:
    return facts.is_one_sided and facts.record.kind is Kind.GRADIENT


@rule("out-of-batches", Directness.INPUT, Specificity.MANY_FAULTS, _is_one_sided_gradient)
def out_of_batches(facts: Facts) -> Explanation | None:
    """Under DDP's `join`, a rank with no batch left still takes part in the step."""
    idle = [
        side.name
        for side in facts.sides
        if not any(record.kind in (Kind.INPUT, Kind.LOSS) for record, _ in side.records(facts.step))
    ]
    if len(idle) != 1:
        return None
    return likely(CauseKind.DATA, Evidence("no-forward-pass", side=idle[0]))


@rule("frozen-parameter", Directness.INPUT, Specificity.ANY_FAULT, _is_one_sided_gradient)
def frozen_parameter(facts: Facts) -> Explanation:
    kind = CauseKind.STATE if facts.is_resumed else CauseKind.CONFIG
    return likely(kind, Evidence("gradient-in-one-run", facts.record, side=facts.origin.side))
