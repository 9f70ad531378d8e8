"""The commands that record both runs again, around the step in question."""

import re
import shlex
from dataclasses import replace

from tracetui.report.record_again import record_again
from tracetui.report.summary import Cause
from tracetui.trace.records import Level, Phase

from ..result import Confidence, Relevance
from .case import Case
from .history import History

_VARIABLE = re.compile(r"env\.([A-Za-z_]\w*)", re.ASCII)


def closer_look(case: Case, since: int | None = None, *, replay: bool = False) -> tuple[str, str]:
    """The advice in a sentence, and the lines to paste."""
    # Both runs are given one numbering: A's, unless B would then start below 0.
    shift = max(0, -case.original.first)
    start = case.step if since is None else since
    stop = min(start + 1, case.step) + 1
    window = f"--level {Level.KERNEL.label} --steps {start + shift}:{stop + shift}"
    window += " --replay" if replay else ""
    purpose = "replay" if replay else "step"
    names = [f"{side.name.lower()}-{purpose}{start + shift}.trace" for side in case.sides]
    lines = [
        _record_line(case, side, name, window, shift)
        for side, name in zip(case.sides, names, strict=True)
    ]
    trace = case.sides[0].trace
    if trace.header.world_size > 1 and "command.process" not in trace.fingerprint:
        lines.insert(0, "# These are one rank's commands: start them with your launcher.")
    return f"Record both runs again with `{window}`.", "\n".join(
        [*lines, f"tracetui {names[0]} {names[1]}"]
    )


def with_a_check(case: Case, cause: Cause) -> Cause:
    """A guess that was made without the ops comes with the commands that record them."""
    if cause.confidence is not Confidence.LIKELY or case.sees_ops:
        return cause
    if case.finding.phase is Phase.INIT or "tracetui record" in cause.snippet:
        return cause
    commands = closer_look(case)[1].splitlines()
    comments = [f"# {line.removeprefix('# ')}" for line in ("To check this guess:", *commands)]
    return replace(cause, snippet="\n".join([cause.snippet, *comments]))


def _record_line(case: Case, side: History, name: str, window: str, shift: int) -> str:
    words = [window]
    if first := side.first + shift:
        words.append(f"--first-step {first}")
    words.append(f"--max-steps {case.step + 1 - side.first}")
    if side.trace.header.world_size > 1 and case.finding.rank is not None:
        words.append(f"--ranks {case.finding.rank}")
    return " ".join([*_variables(case, side), record_again(side.trace, name, words)])


def _variables(case: Case, side: History) -> list[str]:
    """Those in which the runs differ are no part of the command, and may be the cause."""
    found = []
    for each in case.fingerprint:
        value, name = each.a if side.name == "A" else each.b, _VARIABLE.fullmatch(each.key)
        if name and value is not None and each.relevance is not Relevance.HARMLESS:
            found.append(f"{name[1]}={shlex.quote(str(value))}")
    return found
