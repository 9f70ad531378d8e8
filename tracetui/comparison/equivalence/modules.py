"""Pairs modules: by the weights that they hold, and those without any by their names."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from .layouts import Part, is_complete
from .pairing import Pairing
from .reading import Module
from .runs import SketchedRun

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

    def __init__(self, sides: tuple[SketchedRun, SketchedRun], pairings: Sequence[Pairing]) -> None:
        self._held: dict[tuple[int, int], dict[Module, Weights]] = {}
        self.stages: dict[tuple[int, int], int] = {}  # the first rank with the same layers
        numbers = _numbered(pairings)
        called: dict[tuple[int, int], list[tuple[Weights, Module]]] = {}
        names: list[dict[Weights, set[str]]] = [defaultdict(set), defaultdict(set)]
        roots: list[set[Weights]] = [set(), set()]
        for side, run in enumerate(sides):
            firsts: dict[Weights, int] = {}
            for rank, step in run.ranks.items():
                held = self._held[side, rank] = _held(pairings, numbers, side, rank)
                called[side, rank] = [(held[m], m) for m in held if m[1] and m in step.called]
                for weights, (_, name) in called[side, rank]:
                    names[side][weights].add(name)
                whole = {weights for module, weights in held.items() if not module[1]}
                mine: Weights = frozenset().union(*whole)
                # Shards of one stage share its replicated weights, and two stages one tied weight.
                shared = (first for other, first in firsts.items() if len(other & mine) > 1)
                self.stages[side, rank] = firsts.setdefault(mine, next(shared, rank))
                roots[side] |= whole
        self._inner, self._roots = names[0].keys() & names[1].keys(), roots[0] & roots[1]
        # Of nested modules with the same weights: one that both sides name alike, or the innermost.
        self._chosen = {
            (side, rank): dict(
                sorted(found, key=lambda e: (e[1][1] in names[1 - side][e[0]], len(e[1][1])))
            )
            for (side, rank), found in called.items()
        }
        # A's modules whose weights have rows or columns in another order in B, as their results do.
        reordered = (each for each in pairings if not is_complete(each.a, each.layout))
        self.reordered = {p.name[:2] for e in reordered for p in e.a if p.start.sketch.height > 1}

    def key(self, side: int, rank: int, module: Module) -> Hashable:
        held, chosen = self._held[side, rank], self._chosen[side, rank]
        for outer in enclosing(module):
            weights, below = held.get(outer), module[1].removeprefix(outer[1]).lstrip(".")
            if weights in self._inner and chosen.get(weights) == outer:
                return weights, below, module in held
        # A pipeline's stage has only a part of the weights, and the whole model's names.
        return _ROOT, weights if weights in self._roots else None, below, module in held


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
