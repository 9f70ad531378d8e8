"""The fix for a change that was made on purpose: ask whether the runs differ by rounding alone."""

import shlex
from dataclasses import replace

from tracetui.diagnose.intent import IntendedChange
from tracetui.job.traces import Trace

from ..summary import Cause

_CHANGES = {
    IntendedChange.WORLD_SIZE: "Another world size",
    IntendedChange.COMPILE: "Compiling",
    IntendedChange.PRECISION: "Another precision",
    IntendedChange.BACKEND: "Another backend",
    IntendedChange.BATCH_SPLIT: "Another split of the batch",
}


def with_hunt(cause: Cause, change: IntendedChange, a: Trace, b: Trace) -> Cause:
    """The rule's own fix stays, for a change that was a mistake."""
    fix = (
        f"{_CHANGES[change]} changes the bits. If it is intended, `tracetui hunt --guarantee "
        f"equivalent` tells rounding from a bug. If not: {cause.fix}"
    )
    # As comments, so that the whole can be pasted into a shell.
    lines = ["If it is not intended:", *cause.snippet.splitlines()] if cause.snippet else []
    otherwise = (line if line.startswith("#") else f"# {line}" for line in lines)
    snippet = "\n".join([hunt_command(a, b), *otherwise])
    return replace(cause, fix=fix, snippet=snippet, intended_change=change)


def hunt_command(a: Trace, b: Trace) -> str:
    versus = shlex.quote(_command(b) or "COMMAND B")
    return f"tracetui hunt --guarantee equivalent --versus {versus} -- {_command(a) or 'COMMAND A'}"


def _command(trace: Trace) -> str:
    """Empty where the trace knows only what one rank ran, and not the launcher."""
    settings = trace.first_rank.fingerprint
    is_one_rank = trace.world_size > 1 and "command.process" not in settings
    return "" if is_one_rank else str(settings.get("command") or "")
