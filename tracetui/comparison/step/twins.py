"""Finds which of A's weights and modules each of B's is, where the runs name them differently."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from tracetui.trace.records import Kind, Phase

from .events import Event

TensorName = tuple[str | None, str | None, str]  # model, module, tensor
ModuleName = tuple[str | None, str]  # model, module
_Bits = tuple[Hashable, ...]


@dataclass
class Twins:
    """A's name for each of B's tensors, and for each module that holds the same ones."""

    tensors: dict[TensorName, TensorName] = field(default_factory=dict)
    modules: dict[ModuleName, ModuleName] = field(default_factory=dict)
    # B's root with A's, where they hold the same weights and one has more wrappers around them.
    wrapped: dict[str | None, str | None] = field(default_factory=dict)
    guessed: set[str | None] = field(default_factory=set)  # B's models, paired by place alone


class State:
    """One run's state in a step: each tensor's bits at the start and at the end, in their order."""

    def __init__(self, events: list[Event]) -> None:
        self.shapes: dict[TensorName, Hashable] = {}
        self.starting: set[str | None] = set()  # the models whose starting state is here
        self._start: dict[TensorName, _Bits] = {}
        self._end: dict[TensorName, _Bits] = {}
        for event in events:
            record = event.record
            if record.kind is Kind.STATE:
                name = record.model, record.module, record.name
                bits = tuple((v.slot.dtype, v.slot.shape, v.digest) for v in event.values)
                self.shapes[name] = tuple(slot.shape for slot in record.outputs)
                self._start.setdefault(name, bits)
                self._end[name] = bits
                if record.phase is Phase.INIT:
                    self.starting.add(record.model)

    def trains_like(self, other: "State") -> bool:
        """Whether the step changes the state, and both have the same bits in the same order."""
        ours, theirs = ([*each._start.values(), *each._end.values()] for each in (self, other))
        return ours == theirs and self._start != self._end

    def keys(self) -> Iterator[Callable[[TensorName], Hashable]]:
        """From the strictest. Many tensors start as zeros or ones, so their modules come first."""
        start, end = self._start, self._end
        starts: dict[Hashable, list[_Bits]] = defaultdict(list)
        ends: dict[Hashable, list[_Bits]] = defaultdict(list)
        for name in self.shapes:
            starts[name[:2]].append(start[name])
            ends[name[:2]].append(end[name])
        yield lambda name: (name[2], *starts[name[:2]], *ends[name[:2]])
        yield lambda name: (name[2], *starts[name[:2]])
        yield lambda name: (start[name], end[name])
        yield lambda name: start[name]
        yield lambda name: name


def find_twins(a: State, b: State) -> Twins:
    """By the starting bits, and by the order of the tensors where those are alike or differ."""
    twins = Twins()
    found = twins.tensors
    for key_a, key_b in zip(a.keys(), b.keys(), strict=True):
        ours, theirs = _unpaired(a, b, found, key_a, key_b)
        for key in ours.keys() & theirs.keys():
            found |= _in_order(ours[key], theirs[key])
    ours, theirs = _unpaired(a, b, found, lambda name: name[0], lambda name: name[0])
    for model, names in theirs.items():
        shapes = [b.shapes[name] for name in names]
        alike = [key for key, other in ours.items() if [a.shapes[n] for n in other] == shapes]
        if alike:
            found |= zip(names, ours.pop(model if model in alike else alike[0]), strict=True)
            twins.guessed.add(names[0][0])
    _drop_chance_matches(a, b, found)
    _pair_modules(twins)
    return twins


def _unpaired(
    a: State,
    b: State,
    found: dict[TensorName, TensorName],
    *keys: Callable[[TensorName], Hashable],
) -> list[dict[Hashable, list[TensorName]]]:
    groups: list[dict[Hashable, list[TensorName]]] = [{}, {}]
    taken = set(found.values()), found
    for state, key, paired, group in zip((a, b), keys, taken, groups, strict=True):
        for name in state.shapes:
            if name not in paired:
                group.setdefault(key(name), []).append(name)
    return groups


def _in_order(ours: list[TensorName], theirs: list[TensorName]) -> dict[TensorName, TensorName]:
    """Equal names come first, unless all have moved up, as behind a layer put into a list."""
    same = set(ours) & set(theirs)
    if len(same) < len(ours) == len(theirs):
        same = set()
    rest = ([name for name in names if name not in same] for names in (theirs, ours))
    return {name: name for name in theirs if name in same} | dict(zip(*rest, strict=False))


def _drop_chance_matches(a: State, b: State, found: dict[TensorName, TensorName]) -> None:
    """Two unrelated models may both have a norm of ones. One of the two must pair up whole."""
    taken = set(found.values())
    partly_a = {name[0] for name in a.shapes if name not in taken}
    partly_b = {name[0] for name in b.shapes if name not in found}
    for theirs, ours in list(found.items()):
        if theirs[0] != ours[0] and theirs[0] in partly_b and ours[0] in partly_a:
            del found[theirs]


def enclosing(module: str) -> Iterator[str]:
    """The module, and each one around it, out to the root."""
    while module:
        yield module
        module = module.rpartition(".")[0]
    yield ""


def _pair_modules(twins: Twins) -> None:
    """Those that hold the same tensors. Of several around one another, the innermost first."""
    chains: list[dict[tuple[int, ...], list[ModuleName]]] = []
    for names in twins.tensors, twins.tensors.values():
        held: dict[ModuleName, list[int]] = defaultdict(list)
        for number, (model, module, _) in enumerate(names):
            for each in enclosing(module) if module is not None else ():
                held[model, each].append(number)
        chains.append(defaultdict(list))
        for name, numbers in held.items():
            chains[-1][tuple(numbers)].append(name)
    for content, theirs in chains[0].items():
        ours = chains[1].get(content, [])
        twins.modules |= zip(theirs, ours, strict=False)
        if ours and len(ours) != len(theirs) and ours[-1][1] == theirs[-1][1] == "":
            twins.wrapped[theirs[-1][0]] = ours[-1][0]
