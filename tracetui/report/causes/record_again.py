"""The commands that record a run once more, or both runs around the step in question."""

import re
import shlex
from typing import NamedTuple

from tracetui.diagnose.facts import Facts
from tracetui.diagnose.history import History
from tracetui.diagnose.result import Relevance
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Level

_VARIABLE = re.compile(r"env\.([A-Za-z_]\w*)", re.ASCII)
_ONE_RANK = "# These are one rank's commands: start them with your launcher.\n"


class RerunAdvice(NamedTuple):
    sentence: str
    snippet: str
    as_comment: str  # for below other code


def record_again(trace: RankTrace, output: str, flags: list[str]) -> str:
    """The command for one run. Without the deterministic mode that it had, it would be another."""
    mode = trace.fingerprint.get("deterministic_mode")
    if mode in [each.value for each in Guarantee]:
        flags = [*flags, "--deterministic"]
        flags += [f"--guarantee {mode}"] if mode != Guarantee.RERUN.value else []
    command = trace.fingerprint.get("command") or "COMMAND"
    return f"tracetui record -o {output} {' '.join(flags)} -- {command}"


def closer_look(facts: Facts, since: int | None = None, *, replay: bool = False) -> RerunAdvice:
    """How to record the ops of the origin's step, or of the two steps from `since` on."""
    # Both runs are given one numbering: A's, unless B would then start below 0.
    shift = max(0, -facts.original.first)
    start = facts.step if since is None else since
    stop = min(start + 1, facts.step) + 1
    window = f"--level {Level.KERNEL.label} --steps {start + shift}:{stop + shift}"
    window += " --replay" if replay else ""
    purpose = "replay" if replay else "step"
    names = {side: f"{side.name.lower()}-{purpose}{start + shift}.trace" for side in facts.sides}
    lines = [_record_line(facts, side, name, window, shift) for side, name in names.items()]
    commands = "\n".join([*lines, f"tracetui {' '.join(names.values())}"])
    trace = facts.sides[0].trace
    is_one_rank = trace.header.world_size > 1 and "command.process" not in trace.fingerprint
    note = _ONE_RANK if is_one_rank else ""
    commented = "\n".join(f"# {line}" for line in commands.splitlines())
    sentence = f"Record both runs again with `{window}`."
    return RerunAdvice(sentence, note + commands, f"# To check this guess:\n{note}{commented}")


def _record_line(facts: Facts, side: History, name: str, window: str, shift: int) -> str:
    flags = [window]
    if first := side.first + shift:
        flags.append(f"--first-step {first}")
    flags.append(f"--max-steps {facts.step + 1 - side.first}")
    if side.trace.header.world_size > 1 and facts.place.rank is not None:
        flags.append(f"--ranks {facts.place.rank}")
    # Variables in which the runs differ are no part of the command, and may be the cause.
    variables = []
    for each in facts.settings:
        value, variable = each.a if side.name == "A" else each.b, _VARIABLE.fullmatch(each.key)
        if variable and value is not None and each.relevance is not Relevance.HARMLESS:
            variables.append(f"{variable[1]}={shlex.quote(str(value))}")
    return " ".join([*variables, record_again(side.trace, name, flags)])
