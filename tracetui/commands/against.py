"""`record --against`: the verdict, once the command has ended."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from tracetui.comparison.result import Verdict
from tracetui.job.traces import Trace, open_trace
from tracetui.report.comparison import Comparison
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import EndKind, Guarantee
from tracetui.trace.options import RecordingOptions

from .console import say
from .exits import Exit
from .record_report import own_ranks


def conclude(options: RecordingOptions, golden: str, name: str, code: int) -> int:
    """Compare in full, say the verdict, and return the exit code. Never raises.

    The recorder's live check sees one rank and no coverage, and cannot stop a run that has
    already ended.
    """
    try:
        if (ours := own_ranks(options, 0.0)) is None:
            return code
        theirs = open_trace(golden)
        # Other nodes' ranks may still be running, and their own `record` judges them.
        is_part = len(ours.ranks) < ours.world_size and ours.ranks.keys() <= theirs.ranks.keys()
        if is_part:
            theirs = replace(theirs, ranks={rank: theirs.ranks[rank] for rank in ours.ranks})
        summary = compare_shared_steps(theirs, ours, options.guarantee, options.ignore).summary
    except TraceError as error:
        if code == 0:
            say(f"not compared with {golden}: {error}")
        return code
    except Exception as error:
        say(f"not compared with {golden}: {type(error).__name__}: {error}")
        return code
    waivers = [f"--ignore={glob}" for glob in options.ignore]
    whole = f"`tracetui {shlex.join([golden, name, *waivers])}`"
    if summary.verdict is not Verdict.DIVERGED:
        found = f"no difference was found on this task's ranks; {whole} judges them all"
        say(f"against {golden}: {found if is_part else summary.headline}")
        return code
    say(f"against {golden}: {summary.headline}")
    say(f"{whole} shows where and why")
    # A launcher may hide the stopped rank's exit code, or report the signal that ended the rest.
    was_stopped = any(r.ending and r.ending.kind is EndKind.DIVERGED for r in ours.ranks.values())
    return Exit.DIVERGED if was_stopped or (options.stop_on_divergence and not code) else code


def compare_shared_steps(
    a: Trace, b: Trace, guarantee: Guarantee | None, ignore: Sequence[str] = ()
) -> Comparison:
    """Where --max-steps cut a run off, the steps that only the other holds are no gap."""
    whole = Comparison(a, b, ignore=ignore, guarantee=guarantee)
    summary = whole.summary
    first, last = summary.compared.first_step, summary.compared.last_step
    if summary.verdict is not Verdict.INCONCLUSIVE or first is None or last is None:
        return whole
    sides = (a, 0), (b, summary.compared.offset)
    if any(_was_cut_off_after(trace, last - offset) for trace, offset in sides):
        return Comparison(a, b, steps=(first, last + 1), ignore=ignore, guarantee=guarantee)
    return whole


def _was_cut_off_after(trace: Trace, step: int) -> bool:
    return all(
        rank.ending is not None
        and rank.ending.kind is EndKind.MAX_STEPS
        and rank.index["step"][-1:].tolist() == [step]
        for rank in trace.ranks.values()
    )
