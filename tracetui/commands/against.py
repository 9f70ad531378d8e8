"""`record --against`: the verdict, once the command has ended."""

import shlex

from tracetui.diff.comparison import Comparison
from tracetui.diff.result import Verdict
from tracetui.store.errors import TraceError
from tracetui.store.metadata import EndKind, Guarantee
from tracetui.store.trace import Trace, open_trace

from .console import say
from .exits import Exit
from .launch import Recording


def conclude(recording: Recording, golden: str, name: str, code: int) -> int:
    """Compare in full, say the verdict, and return the exit code. Never raises.

    The recorder's own check leaves doubtful differences to this one, and cannot stop a run that
    has already ended.
    """
    try:
        ours = open_trace(recording.path)
        if any(rank.header.run_id != recording.run_id for rank in ours.ranks.values()):
            return code
        guarantee = Guarantee(recording.guarantee) if recording.guarantee else None
        summary = compare_shared_steps(open_trace(golden), ours, guarantee).summary
    except TraceError as error:
        if code == 0:
            say(f"not compared with {golden}: {error}")
        return code
    except Exception as error:
        say(f"not compared with {golden}: {type(error).__name__}: {error}")
        return code
    say(f"against {golden}: {summary.headline}")
    if summary.verdict is not Verdict.DIVERGED:
        return code
    say(f"`tracetui {shlex.join([golden, name])}` shows where and why")
    return Exit.DIVERGED if recording.stop_on_divergence and code == 0 else code


def compare_shared_steps(a: Trace, b: Trace, guarantee: Guarantee | None) -> Comparison:
    """Where --max-steps cut a run off, the steps that only the other holds are no gap."""
    whole = Comparison(a, b, guarantee=guarantee)
    summary = whole.summary
    first, last = summary.compared.first_step, summary.compared.last_step
    if summary.verdict is not Verdict.INCONCLUSIVE or first is None or last is None:
        return whole
    sides = (a, 0), (b, summary.compared.offset)
    if any(_was_cut_off_after(trace, last - offset) for trace, offset in sides):
        return Comparison(a, b, steps=(first, last + 1), guarantee=guarantee)
    return whole


def _was_cut_off_after(trace: Trace, step: int) -> bool:
    return all(
        rank.ending is not None
        and rank.ending.kind is EndKind.MAX_STEPS
        and rank.index["step"][-1:].tolist() == [step]
        for rank in trace.ranks.values()
    )
