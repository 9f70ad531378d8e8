"""Gives B's records the names that A has for the same modules, before the two are aligned."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache

from tracetui.trace.records import Kind, Record, Role
from tracetui.trace.vocabulary import tie_text, tied_to

from .events import Event
from .twins import ModuleName, State, TensorName, Twins, enclosing, find_twins

BOUNDARY_KINDS = frozenset({Kind.INPUT, Kind.OUTPUT, Kind.GRAD_OUTPUT, Kind.GRAD_INPUT})


@dataclass
class Renamed:
    """What was renamed in one step."""

    # A's name, B's name, and whether only their place pairs them. The outermost modules only.
    modules: list[tuple[str, str, bool]] = field(default_factory=list)
    # A's models whose root is called through another wrapper in B, which may do work of its own.
    wrapped: set[str | None] = field(default_factory=set)


class Renaming:
    """For one rank. A model is paired in the step where it starts, and stays so from there on."""

    def __init__(self) -> None:
        self._since: dict[str | None, dict[int, Twins]] = defaultdict(dict)  # by B's model

    def apply(self, number: int, a: list[Event], b: list[Event]) -> Renamed:
        self._learn(number, State(a), State(b))
        twins = Twins()
        for model, history in self._since.items():
            latest = max((each for each in history if each <= number), default=min(history))
            _take_model(twins, history[latest], model)
        ours, theirs = _calls(a), _calls(b)
        is_plain = all(old == new for old, new in twins.tensors.items())
        in_a, in_b = ({(name, each.kind) for name, each in side.items()} for side in (ours, theirs))
        if is_plain and (in_a <= in_b or in_b <= in_a):
            return Renamed()
        return _Step(Twins() if is_plain else twins, ours, theirs).rename(b)

    def _learn(self, number: int, a: State, b: State) -> None:
        models = {name[0] for name in b.shapes}
        new = {model for model in models if model in b.starting or model not in self._since}
        # Names that only one run has: without one on each side, names can only have been swapped.
        has_other_names = a.shapes.keys() - b.shapes.keys() and b.shapes.keys() - a.shapes.keys()
        is_reordered = list(a.shapes) != list(b.shapes) and a.shapes.keys() == b.shapes.keys()
        # Layers that are built in another order start alike too, but then train otherwise.
        is_swapped = is_reordered and (not new or a.trains_like(b))
        if not (has_other_names or is_swapped):
            for model in models & self._since.keys():  # it has the name of one that was freed
                if list(self._since[model].values())[-1].tensors:
                    self._since[model][number] = Twins()
        elif new:
            twins = find_twins(a, b)
            for model in new:
                self._since[model][number] = twins


def _take_model(into: Twins, twins: Twins, model: str | None) -> None:
    into.tensors |= {old: new for old, new in twins.tensors.items() if old[0] == model}
    into.modules |= {old: new for old, new in twins.modules.items() if old[0] == model}
    into.wrapped |= {old: new for old, new in twins.wrapped.items() if old == model}
    into.guessed |= twins.guessed & {model}


@dataclass
class _Calls:
    """A module's class, and the tensors that went in and out of it."""

    kind: str
    bits: list[int] = field(default_factory=list)


def _calls(events: list[Event]) -> dict[ModuleName, _Calls]:
    found: dict[ModuleName, _Calls] = {}
    for event in events:
        record = event.record
        if record.kind in (Kind.INPUT, Kind.OUTPUT) and record.module is not None:
            calls = found.setdefault((record.model, record.module), _Calls(record.name))
            calls.bits += (v.digest for v in event.values if v.slot.role is Role.TENSOR)
    return found


class _Step:
    """The names for one step: modules with no weights are known only by what they were given."""

    def __init__(
        self, twins: Twins, ours: dict[ModuleName, _Calls], theirs: dict[ModuleName, _Calls]
    ) -> None:
        self._twins = twins
        self._inside = cache(self._through_parents)
        self._wrapped: set[str | None] = set()
        self._called: dict[ModuleName, ModuleName] = {}
        for old, new in twins.wrapped.items():
            if (old, "") in theirs and (new, "") in ours:  # at step level, nothing else is there
                self._called[old, ""] = new, ""
                self._wrapped.add(new)
        self._pair_calls(ours, theirs)

    def _through_parents(self, name: ModuleName) -> ModuleName:
        """The same path, from the nearest module around it that is paired."""
        model, module = name
        for outer in enclosing(module):
            if new := self._twins.modules.get((model, outer)):
                return new[0], ".".join(filter(None, (new[1], module[len(outer) :].lstrip("."))))
        return name

    def _pair_calls(self, ours: dict[ModuleName, _Calls], theirs: dict[ModuleName, _Calls]) -> None:
        called, taken = self._called, set(self._called.values())
        holders = [
            {(model, each) for model, module, _ in names for each in enclosing(module or "")}
            for names in (self._twins.tensors.values(), self._twins.tensors)
        ]

        def claim(old: ModuleName, new: ModuleName) -> None:
            if old not in called and new not in taken:
                called[old] = new
                taken.add(new)

        for old, new in self._twins.modules.items():
            claim(old, new)
        taken |= holders[0]
        plain = {old: self._inside(old) for old in theirs if old not in holders[1]}
        for old, new in plain.items():
            if new in ours and ours[new].kind == theirs[old].kind:
                claim(old, new)
        waiting: dict[Hashable, deque[ModuleName]] = defaultdict(deque)
        for new, calls in ours.items():
            if new not in taken:
                waiting[new[0], calls.kind, tuple(calls.bits)].append(new)
        for old, new in plain.items():
            alike = waiting[new[0], theirs[old].kind, tuple(theirs[old].bits)]
            if alike and old not in called:
                claim(old, alike.popleft())
        for old, new in plain.items():
            claim(old, new)
        for old in theirs.keys() - called.keys():
            model = self._twins.wrapped.get(old[0]) or self._inside(old)[0]
            claim(old, (model, old[1]))
            called.setdefault(old, (model, f"{old[1]} of B".lstrip()))

    def rename(self, events: list[Event]) -> Renamed:
        for event in events:
            record = event.record
            if record.model is None:
                continue
            name, new = (record.model, record.module, record.name), self._new_name(record)
            if new != name:
                event.record = record._replace(model=new[0], module=new[1], name=new[2])
            for value in event.values if record.kind is Kind.STATE else ():
                module, _, tensor = (tied_to(value.slot) or "").rpartition(".")
                if first := self._twins.tensors.get((record.model, module, tensor)):
                    text = tie_text(".".join(filter(None, first[1:])))
                    value.slot = value.slot._replace(text=text)
        return Renamed(list(self._outermost()), self._wrapped)

    def _new_name(self, record: Record) -> TensorName:
        name = record.model, record.module, record.name
        if record.kind not in BOUNDARY_KINDS and record.kind is not Kind.OP:
            return self._twins.tensors.get(name, name)
        if record.module is None:
            return name
        old = record.model, record.module
        is_inside_twin = record.kind is Kind.OP and old in self._twins.modules
        new = None if is_inside_twin else self._called.get(old)
        return *(new or self._inside(old)), record.name

    def _outermost(self) -> Iterator[tuple[str, str, bool]]:
        """The renamings that those of the modules around them do not imply."""
        twins = self._twins
        for (model, module), new in twins.modules.items():
            parent, _, own = module.rpartition(".")
            implied = self._inside((model, parent)) if module else (model, "")
            if new != (implied[0], ".".join(filter(None, (implied[1], own)))):
                yield new[1] or new[0] or "", module or model or "", model in twins.guessed
