"""What `tracetui record` says of the results of --replay and --against, once the run has ended."""

import shlex
from collections.abc import Sequence

from tracetui.comparison.result import Verdict

from .summary import ComparisonSummary
from .words import count


def replay_words(trace: str, caught: int, calls: int, *, can_repeat: bool) -> str:
    if not caught:
        if not calls:
            return "no op was replayed"
        return (
            f"0 ops disagreed with themselves in {count(calls, 'replayed call')}; "
            "a rare race may need more steps, or a second run to compare with"
        )
    typed = shlex.quote(trace)
    who, them = ("itself", "it") if caught == 1 else ("themselves", "them")
    line = f"{count(caught, 'op')} disagreed with {who}: run `tracetui {typed}` to see {them}"
    return line + f", and `tracetui repro {typed} -o repro` for a script" * can_repeat


def against_lines(
    summary: ComparisonSummary, golden: str, trace: str, ignore: Sequence[str], *, is_part: bool
) -> list[str]:
    """`is_part` if only this task's ranks were compared."""
    whole = f"`tracetui {shlex.join([golden, trace, *(f'--ignore={glob}' for glob in ignore)])}`"
    if summary.verdict is Verdict.DIVERGED:
        return [f"against {golden}: {summary.headline}", f"{whole} shows where and why"]
    found = f"no difference was found on this task's ranks; {whole} judges them all"
    return [f"against {golden}: {found if is_part else summary.headline}"]
