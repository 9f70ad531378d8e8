"""A diagnosis in words: the evidence, the fix, lines to paste, and commands to record again."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import NamedTuple

from tracetui.comparison.step.events import Value
from tracetui.diagnose.diagnosis import Diagnosis
from tracetui.diagnose.facts import Facts, History
from tracetui.diagnose.hazards import Hazard
from tracetui.diagnose.result import CauseKind, Confidence, Evidence, Relevance, SettingDifference
from tracetui.diagnose.sources import are_all_seen, live_generators
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Level, Phase, Record

from ..settings import setting_row
from ..summary import Cause, Message
from ..words import shown
from . import computation, inputs, sources, state, yields
from .templates import Wording, fill, spelled

_VARIABLE = re.compile(r"env\.([A-Za-z_]\w*)", re.ASCII)
_ONE_RANK = "# These are one rank's commands: start them with your launcher.\n"
MOST_ITEMS = 20  # of a list in the evidence's data
# Texts have no final full stop, so that a variant can continue them.
WORDING = {
    **state.WORDING,
    **inputs.WORDING,
    **sources.WORDING,
    **computation.WORDING,
    **yields.WORDING,
    "began-in-unread-steps": Wording(
        "It began in what --every left unread",
        "{again.sentence}",
        "{again.snippet}",
    ),
}


def cause_of(diagnosis: Diagnosis) -> Cause | None:
    if not diagnosis.causes:
        return None
    (rule, found), *others = diagnosis.causes
    facts = diagnosis.facts
    worded = [_word(each, facts) for each in found.evidence]
    details = tuple(
        Message(each.code, words.text and f"{words.text}.", _data(each.data))
        for each, words in zip(found.evidence, worded, strict=True)
    )
    fix = " ".join(each.fix for each in worded if each.fix)
    lines = list(dict.fromkeys(each.snippet for each in worded if each.snippet))
    if any(re.search(r"(?m)^[^#]*\brecorder\.\w+\(", each) for each in lines):
        lines.insert(0, "import recorder")
    # A guess that was made without the ops comes with the commands that record them.
    if facts and found.confidence is Confidence.LIKELY and facts.place.phase is not Phase.INIT:
        offered = (closer_look(facts, _since(each)).snippet for each in found.evidence)
        codes = {each.code for each in found.evidence}
        is_settled = found.kind is CauseKind.DATA and bool(codes & sources.BEFORE_ANY_OP)
        if not (facts.has_ops or is_settled) and not any(commands in lines for commands in offered):
            lines.append(closer_look(facts).as_comment)
    return Cause(
        found.kind,
        found.confidence,
        " ".join(each.text for each in details if each.text),
        fix or "Make this the same in both runs, and compare them again.",
        "\n".join(lines),
        rule,
        details,
        tuple(each.rule for each in others),
    )


def _word(evidence: Evidence, facts: Facts | None) -> Wording:
    if evidence.code not in WORDING:
        title = evidence.code.replace("-", " ").replace("_", " ").capitalize()
        parts = [f"{name.replace('_', ' ')} is {spelled(x)}" for name, x in evidence.data.items()]
        return Wording(f"{title}: {'; '.join(parts)}" if parts else title, "", "")
    if facts is None:
        return fill(WORDING, evidence)
    return fill(
        WORDING,
        evidence,
        original=facts.original.name,
        restored=facts.restored.name,
        resumed=facts.is_resumed,
        has_ops=facts.has_ops,
        lacks_ops=not facts.has_ops,
        lacks_objects=are_all_seen(facts) and not live_generators(facts),
        has_streams=any(slot.device not in ("", "cpu") for slot in facts.record.outputs),
        previous_step=facts.step - 1,
        again=closer_look(facts, _since(evidence)),
        replay=closer_look(facts, replay=True),
    )


def _since(evidence: Evidence) -> int | None:
    """The step to record again from, where that is not the origin's."""
    step = evidence.data.get("equal_at")
    return step if isinstance(step, int) else None


def _data(values: Mapping[str, object]) -> dict[str, object]:
    """As plain JSON values. A list that is cut short has its length beside it."""
    found = {name: _plain(each) for name, each in values.items()}
    lists = {name: each for name, each in values.items() if isinstance(each, tuple | list)}
    return found | {f"{name}_count": len(x) for name, x in lists.items() if len(x) > MOST_ITEMS}


def _plain(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Record):
        names = "kind", "phase", "name", "model", "module", "source"
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, Value):
        name, _, dtype, shape, *_ = value.slot
        return {"name": name, "dtype": dtype, "shape": list(shape), "value": shown(value)}
    if isinstance(value, SettingDifference):
        return _plain(setting_row(value))
    if isinstance(value, Hazard):
        return {"device": value.device, "remedy": value.remedy.value}
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value[:MOST_ITEMS]]
    if is_dataclass(value):
        return _data({each.name: getattr(value, each.name) for each in fields(value) if each.repr})
    return value if value is None or isinstance(value, int | float | str) else str(value)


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
    level = Level.KERNEL
    if facts.place.is_window:
        level, start, stop = Level.LAYER, facts.place.earliest_step or 0, facts.step + 1
    window = f"--level {level.label} --steps {start + shift}:{stop + shift}"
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
    first = side.first + shift
    flags = [window, f"--first-step {first}"] if first else [window]
    if not facts.has_other_trainings:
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
