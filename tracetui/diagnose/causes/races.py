"""The op itself gives different bits for equal inputs."""

from tracetui.comparison.step.events import Event
from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause
from tracetui.report.verdict.replays import proven_race
from tracetui.report.words import count
from tracetui.trace.records import Kind

from ..hazards import Call, advice, hazard_of, rows_for
from ..hazards.call import values_of
from ..result import CauseKind, Confidence
from .case import Case, placed
from .history import History


def caught_by_replay(case: Case) -> Cause | None:
    first = case.finding
    for each in case.unstable if case.origin.birth is OriginKind.COMPUTED else ():
        there = each.finding
        if (there.op, there.module, there.phase) == (first.op, first.module, first.phase):
            return proven_race(each, _calls(case)[each.side == "B"])
    return None


def known_race(case: Case) -> Cause | None:
    """Only if it can race in both runs. Otherwise a setting differs, and that is the cause."""
    if case.origin.birth is not OriginKind.COMPUTED or case.record.kind is not Kind.OP:
        return None
    calls = _calls(case)
    rows = [hazard_of(call) if call else None for call in calls]
    call, row = calls[0], rows[0]
    if call is None or row is None or rows[1] is None:
        return None
    where = count(call.threads, "thread") if call.device == "cpu" else "a GPU"
    evidence = (
        f"{placed(case.record)} got equal tensors and arguments, and {row.why}. "
        f"It ran on {where}, with deterministic mode {call.mode.label}."
    )
    fix, snippet = advice(row, call.mode)
    return Cause(CauseKind.NONDETERMINISTIC_OP, Confidence.LIKELY, evidence, fix, snippet)


def acquittal(case: Case) -> str:
    """Why a suspect op is not blamed, as a sentence that follows another."""
    calls = [call for call in _calls(case) if call is not None]
    if case.origin.birth is not OriginKind.COMPUTED or not rows_for(case.record.name) or not calls:
        return ""
    if all(call.mode for call in calls):
        return " It ran under deterministic mode, so no race is assumed."
    return " It is not known to race on this device, at this size and thread count."


def _calls(case: Case) -> list[Call | None]:
    events = case.origin.pair.a, case.origin.pair.b
    return [_call(event, side, case.step) for event, side in zip(events, case.sides, strict=True)]


def _call(event: Event | None, side: History, step: int) -> Call | None:
    if event is None:
        return None
    arguments = values_of(event.record, [value.digest for value in event.values])
    return Call(event.record, arguments, side.context(step, "settings"))
