"""A diagnosis in words: the evidence, the fix, and lines to paste."""

import re
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from tracetui.comparison.step.events import Value
from tracetui.diagnose.diagnosis import Diagnosis
from tracetui.diagnose.facts import Facts
from tracetui.diagnose.hazards import Hazard
from tracetui.diagnose.result import Confidence, Evidence
from tracetui.trace.records import Phase, Record

from ..summary import Cause, Message
from ..words import shown
from . import control_flow, data, kernels, randomness, ranks, state, values
from .record_again import closer_look
from .wording import Wording, placed

MOST_ITEMS = 20  # of a list in the evidence's data

# Each words the evidence that it knows, and gives None for the rest.
_WITHOUT_FACTS = ranks.word, kernels.word, values.word_optimizer, control_flow.word_mode
_WITH_FACTS = (
    state.word_start,
    state.word_memory,
    data.word,
    randomness.word_draw,
    randomness.word_generator,
    values.word_number,
    control_flow.word_path,
    control_flow.word_unknown,
)


def cause_of(diagnosis: Diagnosis) -> Cause | None:
    if not diagnosis.causes:
        return None
    (rule, found), *others = diagnosis.causes
    facts = diagnosis.facts
    worded = [word(each, facts) or _in_general(each) for each in found.evidence]
    fix = " ".join(each.fix for each in worded if each.fix)
    lines = list(dict.fromkeys(each.snippet for each in worded if each.snippet))
    # A guess that was made without the ops comes with the commands that record them.
    can_be_checked = found.confidence is Confidence.LIKELY and not any(
        w.records_again for w in worded
    )
    if facts and can_be_checked and not facts.has_ops and facts.place.phase is not Phase.INIT:
        lines.append(closer_look(facts).as_comment)
    details = tuple(
        Message(each.code, words.text, _data(each))
        for each, words in zip(found.evidence, worded, strict=True)
    )
    return Cause(
        found.kind,
        found.confidence,
        " ".join(each.text for each in worded if each.text),
        fix or "Make this the same in both runs, and compare them again.",
        "\n".join(lines),
        rule,
        details,
        tuple(each.rule for each in others),
    )


def word(evidence: Evidence, facts: Facts | None) -> Wording | None:
    """None for evidence that has no wording of its own."""
    found = [each(evidence) for each in _WITHOUT_FACTS]
    found += [each(evidence, facts) for each in _WITH_FACTS if facts]
    return next(filter(None, found), None)


def _in_general(evidence: Evidence) -> Wording:
    """A sentence made of the code and the fields: "Saturated: module is act, and share is 0.9." """
    parts = [f"{name.replace('_', ' ')} is {_spelled(x)}" for name, x in _fields(evidence).items()]
    listing = ", and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    title = re.sub(r"[-_]|(?<=[a-z])(?=[A-Z])", " ", evidence.code).capitalize()
    return Wording(f"{title}: {listing}." if parts else f"{title}.")


def _spelled(value: object) -> str:
    if isinstance(value, Record):
        return placed(value)
    if isinstance(value, Value):
        return shown(value)
    if type(value) is tuple:
        return f"({', '.join(map(_spelled, value[:MOST_ITEMS]))})"
    return str(_plain(value))


def _fields(value: Any) -> dict[str, object]:
    return {each.name: getattr(value, each.name) for each in fields(value) if each.repr}


def _data(value: object) -> dict[str, object]:
    """A dataclass as plain JSON values. A list that is cut short has its length beside it."""
    found = {}
    for name, each in _fields(value).items():
        found[name] = _plain(each)
        if type(each) is tuple and len(each) > MOST_ITEMS:
            found[f"{name}_count"] = len(each)
    return found


def _plain(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Record):
        names = "kind", "phase", "name", "model", "module", "source"
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, Value):
        slot = value.slot
        return {
            "name": slot.name,
            "dtype": slot.dtype,
            "shape": [*slot.shape],
            "value": shown(value),
        }
    if isinstance(value, Hazard):
        return {"device": value.device, "remedy": value.remedy.value}
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value[:MOST_ITEMS]]
    if is_dataclass(value):
        return _data(value)
    return value if value is None or isinstance(value, int | float | str) else str(value)
