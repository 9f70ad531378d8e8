"""How evidence becomes sentences: rows of templates, and the spelling of each kind of value.

A table has a row for each code. A row under `(code, name)` is a variant: where the evidence has
that value set, it replaces the parts that it gives, and `{text}` and `{fix}` are those so far.
`{name:how}` spells a value by the function of that name in `SPELLINGS`.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from string import Formatter
from typing import Any, NamedTuple

from tracetui.comparison.step.events import Value
from tracetui.comparison.step.judgement import full_name
from tracetui.diagnose.facts import name_of
from tracetui.diagnose.generators import LOADER_OP, Draw
from tracetui.diagnose.result import Evidence, SettingDifference
from tracetui.diagnose.rules.kernels import scopes_of
from tracetui.trace.records import Kind, Record, Role
from tracetui.trace.vocabulary import without_ordinal

from ..guarantees import REQUIREMENT_WORDS, wanted
from ..hazards import HAZARDS, race_advice
from ..words import (
    change,
    count,
    module_words,
    ranks_words,
    shown,
    slot_words,
    steps_words,
    subject,
    type_words,
)
from . import suspects

_NAMES = {"torch": "torch's generator", "python": "Python's `random`", "numpy": "`numpy.random`"}
_SEEDING = {
    "torch": "torch.manual_seed(0)",
    "python": "random.seed(0)",
    "numpy": "np.random.seed(0)",
}
_OWN_GENERATOR = {"python": "random.Random(0)", "numpy": "np.random.default_rng(0)"}
# By the values of Slip and Variation.
_PHRASES = {
    "started-over": "started over",
    "one-step-ahead": "stepped once too often",
    "one-step-behind": "missed a step",
    "irregular": "It changes irregularly from step to step",
    "too-few-steps": "It is new in each step (too few are recorded to rule out a schedule)",
    "new-tensor": "It does so from the first step on, and is new in each step",
}


class Wording(NamedTuple):
    """Templates, or their results. Evidence that only leads up to a cause has no fix."""

    text: str = "{text}"
    fix: str = "{fix}"
    snippet: str = "{snippet}"


WordingTable = Mapping[str | tuple[str, str], Wording]


def fill(table: WordingTable, evidence: Evidence, **context: object) -> Wording:
    values: dict[str, Any] = {**context, **evidence.data}
    if isinstance(values.get("tensor"), str):
        values["tensor"] = slot_words(values["tensor"])
    if "hazard" in values:
        values["race"] = race_advice(values.get("op", ""), values["hazard"], values["mode"])
    # Step 0 is set, and False is not.
    names = [name for name, x in values.items() if x is not False and x not in (None, (), "")]
    keys = {evidence.code, *((evidence.code, name) for name in names)}
    found = Wording("", "", "")
    for row in (row for key, row in table.items() if key in keys):
        found = Wording(*(_Speller().vformat(part, (), values | found._asdict()) for part in row))
    return found


class _Speller(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec in SPELLINGS:
            return SPELLINGS[format_spec](value)
        return format(value, format_spec) if format_spec else spelled(value)


def spelled(value: object) -> str:
    """A value as a sentence names it, where the template does not say how."""
    match value:
        case Record(source=source):
            return f"{subject(value)} at {source}" if source else subject(value)
        case Value():
            return shown(value)
        case SettingDifference(key):
            a, b = ("not set" if each is None else each for each in (value.a, value.b))
            return f"{key.removeprefix('env.')} is {a} in A and {b} in B"
        case Draw(op, module, source):
            what = f"{module_words(*module)}, in the pass" if module else op or "the DataLoader"
            why = ", as each new DataLoader iterator does for its seed" if op == LOADER_OP else ""
            return f"{what} at {source}{why}" if source else what
        case tuple():
            return ", ".join(map(spelled, value))
    return str(value)


def listed(names: Iterable[str], most: int = 3) -> str:
    some = list(dict.fromkeys(names))
    if len(some) > most:
        some = [*some[:most], f"{len(some) - most:,} more"]
    return " and ".join(filter(None, [", ".join(some[:-1]), *some[-1:]]))


def first_few(names: Sequence[object], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def _both(values: Sequence[Value | None]) -> str:
    return f"{shown(values[0])} in A and {shown(values[1])} in B"


def _scaler_changes(changes: Sequence[Any]) -> str:
    return ", and ".join(f"its {(a or b).event.record.name} is {_both((a, b))}" for a, b in changes)


def _assignable(parameter: str) -> str:
    """A parameter's dotted name as an expression that can be assigned to."""
    module, _, own = parameter.rpartition(".")
    if all(part.isidentifier() for part in parameter.split(".")):
        return f"model.{parameter}"
    index = f"[{own}]" if own.isdecimal() else f"[{own!r}]"
    return f"model.get_submodule({module!r}){f'.{own}' if own.isidentifier() else index}"


def _tensor_types(record: Record) -> str:
    slots = [slot for slot in record.inputs if slot.role is not Role.VALUE] or record.outputs
    return listed(type_words(slot.dtype, slot.shape) for slot in slots)


def _autocast_arguments(value: Value) -> str:
    dtype, device = value.slot.dtype, value.slot.device.partition(":")[0]
    return f"{device!r}, {f'dtype=torch.{dtype}' if '16' in dtype else 'enabled=False'}"


def _set_as_in_a(setting: SettingDifference) -> str:
    key, value = setting.key, setting.a
    # A trace may hold any text, and this line is meant to be pasted.
    is_plain = re.fullmatch(r"[\w.:+,-]*", f"{key}{value}", re.ASCII)
    template = scopes_of(key)[0].snippet
    if key.startswith("env.") and is_plain:
        name = key.removeprefix("env.")
        return f"unset {name}" if value is None else f"export {name}={value}"
    if template and is_plain and value is not None:
        return template.format(key=key, value=repr(value), bare=value)
    return f"# {key} = {value}, in both runs"


SPELLINGS: dict[str, Callable[[Any], str]] = {
    # Of records.
    "name": subject,
    "names": lambda records: listed(map(subject, records), most=2),
    "full_name": full_name,
    "quoted_name": lambda record: repr(full_name(record)),
    "line": lambda record: record.source or subject(record),
    "pass": lambda record: record.source or "validate",
    "use": lambda record: spelled(record) if record.kind is Kind.OP else "its next use",
    "attention": lambda record: spelled(record) if record else "separate ops",
    "tensors": _tensor_types,
    "assignable": lambda it: _assignable(it if isinstance(it, str) else subject(it)),
    "module": lambda both: module_words(*both),
    # Of values, and of A's and B's together.
    "shown": shown,
    "type": lambda value: type_words(value.slot.dtype, value.slot.shape),
    "autocast": _autocast_arguments,
    "strides": lambda strides: f"has strides {list(strides)}" if strides else "is contiguous",
    "slot": name_of,
    "input": lambda value: slot_words(value.slot.name),
    "both": _both,
    "change": change,
    "changes": lambda changes: "; ".join(list(dict.fromkeys(map(change, changes)))[:3]),
    "aside": lambda both: f" ({change(both)})" if both else "",
    "scaler": _scaler_changes,
    # Of settings.
    "two_settings": lambda some: "; ".join(map(spelled, some[:2])),
    "settings": lambda some: "; ".join(map(spelled, some[:3])),
    "whole_keys": lambda some: "; ".join(f"{x.key} is {x.a} in A and {x.b} in B" for x in some[:3]),
    "as_in_a": lambda some: "\n".join(dict.fromkeys(map(_set_as_in_a, some[:3]))),
    "loader": lambda some: "\n".join(
        f"# {x.key.removeprefix('loader.')}={x.a!r}" for x in some[:4]
    ),
    "setting": lambda value: "unset" if value is None else str(value),
    "mode": lambda mode: ("off", "on with warn_only", "on")[mode],
    "threads": lambda threads: "a GPU" if threads is None else count(threads, "thread"),
    # Of hazards and requirements.
    "races": lambda hazard: HAZARDS[hazard.id].how,
    "wanted": wanted,
    "why": lambda requirement: REQUIREMENT_WORDS[requirement.id].why,
    "fix": lambda requirement: REQUIREMENT_WORDS[requirement.id].fix,
    # Of generators.
    "generator": _NAMES.__getitem__,
    "code": lambda draw: f"the code at {draw.source}" if draw.source else "that code",
    "seeding": _SEEDING.__getitem__,
    "own": lambda name: _OWN_GENERATOR.get(name, ""),
    **suspects.SPELLINGS,
    "call_sites": lambda some: listed(map(suspects.call_site, some)),
    # Of names and numbers.
    "listed": listed,
    "few": lambda names: first_few(names, 3),
    "five": lambda names: first_few(names, 5),
    "subscripts": lambda keys: "".join(f'["{key}"]' for key in keys),
    "either": " or ".join,
    "phrase": _PHRASES.__getitem__,
    "class": without_ordinal,
    "ranks": ranks_words,
    "steps": steps_words,
    "next": lambda step: str(step + 1),
    "calls": lambda calls: count(calls, "call"),
    "batches": lambda batches: f"{batches:,} {'batch' if batches == 1 else 'batches'}",
    "epochs": lambda epochs: count(epochs, "epoch"),
    "times": lambda calls: count(calls, "time"),
    "op_calls": lambda calls: count(calls, "op call"),
    "state_records": lambda records: count(records, "state record"),
    "differ": lambda it: "differs" if (it if isinstance(it, int) else len(it)) == 1 else "differ",
    "buffers": lambda are_statistics: "running statistics" if are_statistics else "buffers",
}
