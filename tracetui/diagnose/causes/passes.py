"""A pass that one run alone made, with a module in training mode."""

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause
from tracetui.report.verdict.accounts import subject
from tracetui.trace.records import Kind, Phase

from ..result import CauseKind, Confidence
from .case import Case, placed
from .draws import is_on
from .modes import stray_mode_fix


def extra_pass(case: Case) -> Cause | None:
    """One run alone ran a module in training mode, and so moved its buffers."""
    moved = " ".join(
        f"{pair.record.name} {a.slot.name}"
        for pair in case.diff.pairs
        if pair.record.module == case.finding.module
        for a, _ in pair.differing
    )
    are_statistics = "running_" in moved
    if case.origin.birth is OriginKind.COMPUTED or not (are_statistics or "buffer" in moved):
        return None
    what = "running statistics" if are_statistics else "buffers"
    sure = Confidence.SHOWN if are_statistics else Confidence.LIKELY
    calls = _lone_calls(case)
    place = case.finding.model, case.finding.module
    own = [(head, call) for head, call in calls if (call.record.model, call.record.module) == place]
    for head, call in own:
        if not is_on(call.event, "training"):
            continue
        if call.record.phase is Phase.BACKWARD:
            return _recomputed(call, what, sure)
        if not head.is_shared:
            return _in_training_mode(head, call, what, sure)
    # Only a module's own flag says its mode. Without its calls, the outermost ones stand in.
    if own or (are_statistics and case.diff.covers(case.finding.module)):
        return None
    heads = [head for head, call in calls if head is call]
    for head in heads:
        if is_on(head.event, "training"):
            return _in_training_mode(head, head, what, sure)
    heads = [head for head in heads if head.record.model == case.finding.model]
    return _maybe_in_training_mode(case, heads[0]) if heads and are_statistics else None


def _lone_calls(case: Case) -> list[tuple[Pair, Pair]]:
    """Module calls of one run alone, each after the record that began its pass; latest first."""
    found, head = [], case.diff.pairs[0]
    for pair in case.diff.pairs[: case.origin.pair.position + 1]:
        head = head if pair.record.nested else pair
        if pair.record.kind is Kind.INPUT and not pair.is_shared:
            found.append((head, pair))
    return found[::-1]


def _only(call: Pair) -> str:
    return f"Only {'A' if call.a else 'B'}"


def _in_training_mode(head: Pair, call: Pair, what: str, sure: Confidence) -> Cause:
    source, mode = head.record.source, "It was in training mode"
    fix, snippet = (
        "Switch to eval mode for that pass.",
        f"model.eval()\n...  # {source}\nmodel.train()",
    )
    if not is_on(head.event, "training"):
        mode = f"It was in eval mode, but {subject(call.record)} was in training mode"
        fix, snippet = stray_mode_fix(subject(call.record), source)
    evidence = (
        f"{_only(head)} ran {placed(head.record)}. {mode}, so the pass updated {what}, "
        "even under `no_grad`."
    )
    return Cause(CauseKind.CONTROL_FLOW, sure, evidence, fix, snippet)


def _maybe_in_training_mode(case: Case, head: Pair) -> Cause | None:
    if not case.finding.module:
        return None
    evidence = (
        f"{_only(head)} ran {placed(head.record)}. It was in eval mode, but the running statistics "
        f"of {case.finding.module} differ, so suspect that this module was left in training mode."
    )
    fix, snippet = stray_mode_fix(case.finding.module, head.record.source)
    return Cause(CauseKind.CONTROL_FLOW, Confidence.LIKELY, evidence, fix, snippet)


def _recomputed(call: Pair, what: str, sure: Confidence) -> Cause:
    module = subject(call.record)
    return Cause(
        CauseKind.CONTROL_FLOW,
        sure,
        f"{_only(call)} ran {module} again in backward, as activation checkpointing does. It was "
        f"in training mode, so it updated its {what} twice.",
        f"Checkpoint the same modules in both runs, or keep {module} out of the checkpointed part.",
        "checkpoint(block, x, use_reentrant=False)  # in both runs, or in neither",
    )
