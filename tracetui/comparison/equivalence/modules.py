"""Pairs modules: by the weights that they hold, and those without any by their names."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from .layouts import Part, is_complete
from .pairing import Pairing
from .reading import Module
from .runs import Run

Weights = frozenset[object]
_ROOT = "root"


def enclosing(module: Module) -> Iterator[Module]:
    """Itself, and so on out to the root."""
    model, name = module
    while name:
        yield model, name
        name = name.rpartition(".")[0]
    yield model, ""


class ModuleKeys:
    """A key for each module of each rank. Modules with equal keys do the same on paper."""

    def __init__(self, sides: tuple[Run, Run], pairings: Sequence[Pairing]) -> None:
        self._held: dict[tuple[int, int], dict[Module, Weights]] = {}
        self._innermost: dict[tuple[int, int], dict[Weights, Module]] = {}
        inner: list[set[Weights]] = [set(), set()]
        roots: list[set[Weights]] = [set(), set()]
        numbers = _numbered(pairings)
        for side, run in enumerate(sides):
            for rank, step in run.ranks.items():
                held = self._held[side, rank] = _held(pairings, numbers, side, rank)
                called = sorted(
                    (m for m in held if m[1] and m in step.called), key=lambda m: len(m[1])
                )
                self._innermost[side, rank] = {held[module]: module for module in called}
                inner[side] |= self._innermost[side, rank].keys()
                roots[side] |= {weights for module, weights in held.items() if not module[1]}
        self._inner, self._roots = inner[0] & inner[1], roots[0] & roots[1]
        # A's modules whose weights have rows or columns in another order in B, as their results do.
        reordered = (each for each in pairings if not is_complete(each.a, each.layout))
        self.reordered = {p.name[:2] for e in reordered for p in e.a if p.start.sketch.height > 1}

    def key(self, side: int, rank: int, module: Module) -> Hashable:
        held, innermost = self._held[side, rank], self._innermost[side, rank]
        for outer in enclosing(module):
            weights, below = held.get(outer), module[1].removeprefix(outer[1]).lstrip(".")
            if weights in self._inner and innermost.get(weights) == outer:
                return weights, below, module in held
        # A pipeline's stage has only a part of the weights, and the whole model's names.
        return _ROOT, weights if weights in self._roots else None, below, module in held

    def stage(self, side: int, rank: int) -> Weights:
        """Equal on ranks that hold the same layers."""
        held = self._held[side, rank]
        return frozenset().union(*(weights for module, weights in held.items() if not module[1]))


def _numbered(pairings: Sequence[Pairing]) -> dict[Pairing, int]:
    """The pairings of one weight's replicas share a number."""
    numbers: dict[Pairing, int] = {}
    known: dict[Part, int] = {}
    for pairing in pairings:
        parts = *pairing.a, *pairing.b
        numbers[pairing] = next((known[part] for part in parts if part in known), len(numbers))
        known |= dict.fromkeys(parts, numbers[pairing])
    return numbers


def _held(
    pairings: Sequence[Pairing], numbers: dict[Pairing, int], side: int, rank: int
) -> dict[Module, Weights]:
    found: dict[Module, set[object]] = defaultdict(set)
    for pairing in pairings:
        owners = [part.name[:2] for part in (pairing.a, pairing.b)[side] if rank in part.ranks]
        chains = [set(enclosing(each)) for each in owners]
        common = set.intersection(*chains) if chains else set()
        for module in set().union(*chains):
            # A module with one piece of a fused weight has no like on the other side.
            found[module].add(numbers[pairing] if module in common else (side, module))
    return {module: frozenset(weights) for module, weights in found.items()}
