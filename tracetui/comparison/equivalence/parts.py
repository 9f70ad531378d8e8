"""A run's parameters as parts to pair, and the groups of them that may be one fused weight."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, combinations

import numpy as np

from .layouts import Group, Part, is_constant
from .reading import Module, Name, Table
from .result import Quantity
from .runs import SketchedRun

MOST_SIBLINGS, MOST_FUSED_SIBLINGS = 10, 4
_LOOSE = 0.02  # of a squared norm: more than any cast changes it


def parts_of(run: SketchedRun) -> list[Part]:
    """Ranks share a part where they are sure to hold replicas of it."""
    holders: dict[Hashable, list[int]] = defaultdict(list)
    named: dict[Hashable, tuple[Name, Name]] = {}
    for rank in run.ranks:
        table = run.starts[rank]
        stored = {name: name for name in table} | _ties(run.ties[rank], table)
        contexts = _contexts(table)
        whole = hash(tuple((name, each.digest) for name, each in table.items()))
        for name, first in stored.items():
            key = name, table[first].digest, contexts.get(first[:2], whole)
            holders[key].append(rank)
            named[key] = name, first
    parts = []
    for at, (held, ranks) in enumerate(holders.items()):
        (name, first), rank = named[held], ranks[0]
        gradients = (run.get(Quantity.GRADIENT, each, first) for each in ranks)
        gradient = next((each.sketch for each in gradients if each), None)
        order = rank, run.ranks[rank].called.get(name[:2], len(holders) * 2**32 + at)
        parts.append(Part(name, first, tuple(ranks), run.starts[rank][first], gradient, order))
    return parts


def _ties(ties: dict[Name, str], table: Table) -> dict[Name, Name]:
    known = {(name.model, name.full): name for name in table} if ties else {}
    firsts = {name: known.get((name.model, first)) for name, first in ties.items()}
    return {name: first for name, first in firsts.items() if first is not None}


def _contexts(table: Table) -> dict[Module, int]:
    """A module's weight that no other equals. Beside two shards, equal zeros are shards too."""
    counts = Counter(each.digest for each in table.values())
    found: dict[Module, int] = {}
    for name, each in table.items():
        if counts[each.digest] == 1 and not is_constant(each.sketch):
            found[name[:2]] = hash((found.get(name[:2], 0), each.digest))
    return found


def bundles(parts: Iterable[Part]) -> dict[Name, Group]:
    """The parts of each name, in the order of their ranks: a weight that is cut by hand."""
    found: dict[Name, list[Part]] = defaultdict(list)
    for part in parts:
        found[part.name].append(part)
    return {name: tuple(each) for name, each in found.items()}


def elements(group: Iterable[Part]) -> int:
    return sum(part.elements for part in group)


def _squares(group: Group) -> float:
    return sum(part.start.sketch.squares for part in group)


class Fusions:
    """Finds the groups of one side's parts that have a given size and norm.

    Trying every subset is out of reach. What is fused lies side by side among the parameters of
    one shape, one dimension or one pattern of names, or it is a few in sibling modules.
    """

    def __init__(self, parts: list[Part]) -> None:
        families: dict[Hashable, list[Group]] = defaultdict(list)
        siblings: dict[Hashable, list[Group]] = defaultdict(list)
        for name, bundle in bundles(parts).items():
            height, width = bundle[0].start.sketch.height, bundle[0].start.sketch.width
            pattern = re.sub("[0-9]+", "*", name.full)
            for key in (height, width), ("height", height), ("width", width, height > 1), pattern:
                families[name.model, key].append(bundle)
            families[name] = [(part,) for part in bundle]
            siblings[name.model, name.module.rpartition(".")[0], height > 1].append(bundle)
        for part in parts:
            sketch = part.start.sketch
            families[part.ranks, sketch.height, sketch.width].append((part,))
        self._families = [
            (each, np.cumsum([0, *map(elements, each)]), np.cumsum([0, *map(_squares, each)]))
            for each in families.values()
            if len(each) > 1 or len(each[0]) > 1
        ]
        self._chosen: dict[int, list[tuple[float, Group]]] = defaultdict(list)
        for family in (each for each in siblings.values() if len(each) <= MOST_SIBLINGS):
            for count in range(1, MOST_FUSED_SIBLINGS + 1):
                for group in (tuple(chain(*each)) for each in combinations(family, count)):
                    self._chosen[elements(group)].append((_squares(group), group))

    def like(self, target: Group) -> Iterator[Group]:
        size, squares = elements(target), _squares(target)
        for family, sizes, sums in self._families:
            if sizes[-1] < size:
                continue
            ends = np.searchsorted(sizes, sizes + size).clip(max=len(family))
            is_close = np.abs(sums[ends] - sums - squares) <= _LOOSE * squares
            for start in np.flatnonzero((sizes[ends] - sizes == size) & is_close):
                yield tuple(chain(*family[start : ends[start]]))
        for other, group in self._chosen.get(size, ()):
            if abs(other - squares) <= _LOOSE * squares:
                yield group
