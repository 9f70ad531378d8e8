"""What --replay found: the self-check that gives one trace alone a verdict."""

from tracetui.comparison.replays import replayed_calls as replayed_calls
from tracetui.diagnose.hazards import STRICT_MODE, Call, Mode, advice, hazard_of, rows_for
from tracetui.diagnose.result import CauseKind, Confidence
from tracetui.job.traces import Trace

from ..summary import Cause, Unstable
from ..words import count


def skipped_note(side: str, trace: Trace) -> list[str]:
    names = sorted({n for t in trace.ranks.values() if t.replays for n in t.replays.skipped})
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return [f"Not replayed in {side}: {', '.join(names[:5])}{more}."] if names else []


def proven_race(unstable: Unstable, call: Call | None = None) -> Cause:
    op, source = unstable.finding.op or "", unstable.finding.source
    evidence = (
        f"Run twice on the same inputs, {op}{f' at {source}' if source else ''} gave two results "
        f"in {unstable.mismatches:,} of {count(unstable.calls, 'call')}."
    )
    return Cause(CauseKind.NONDETERMINISTIC_OP, Confidence.SHOWN, evidence, *race_fix(op, call))


def race_fix(op: str, call: Call | None) -> tuple[str, str]:
    """For an op that was seen to race. Without the call, only its name can be looked up."""
    repro = "tracetui repro TRACE -o repro"
    if call is None:
        rows = rows_for(op)
        row = rows[0] if len({each.remedy for each in rows}) == 1 else None
    else:
        row = hazard_of(call)
    if row is not None:
        return advice(row, call.mode if call else Mode.OFF)
    if call is not None and call.mode is Mode.ON:
        return "It ran under deterministic mode: replace the op, or suspect the device.", repro
    if not op.startswith("aten.") and not rows_for(op):
        return "Deterministic mode may not reach this kernel: look for atomics in it.", repro
    return "Turn on deterministic mode before training.", STRICT_MODE
