"""Pairs A's parameters with B's by their starting values, whatever their names and layouts."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from .layouts import (
    SIMILAR,
    Group,
    Layout,
    Part,
    gradient_gap,
    is_complete,
    is_constant,
    layout_of,
    start_alike,
    tolerance,
)
from .maps import mapped
from .parts import Fusions, bundles, elements
from .reading import Module


@dataclass(frozen=True, eq=False)
class Pairing:
    """Parts of A that together hold what parts of B hold. A replica has a pairing of its own."""

    a: Group
    b: Group
    layout: Layout


class Matching:
    """The pairings, found in the order of how sure their evidence is."""

    def __init__(self, a: list[Part], b: list[Part], maps: Sequence[str] = ()) -> None:
        self.a, self.b = a, b
        self.pairings: list[Pairing] = []
        self._is_of_a = set(a)
        self._partners: dict[Part, list[Part]] = defaultdict(list)
        self._renamed: dict[tuple[Part | int, bool, Module], str] = {}
        self._copies: dict[Part, Part] = {}
        self.unused_maps = tuple(text for text in maps if not self._by_map(text))
        alike = self._alike()
        for part in b:
            if len(found := alike[part]) == 1 == len(alike[found[0]]) and not _is_flat(part):
                self._add_if_free((part,), (found[0],))
        for parts in a, b:
            self._first_that(parts, alike, lambda x, y: not _is_flat(x) and len(alike[x]) == 1)
        self._fused([p for p in a if not alike[p]], [p for p in b if not alike[p]])
        self._beside_weights()
        self._by_gradients(alike, self._is_named_alike)
        self._by_gradients(alike, lambda x, y: True)
        for test in self._is_named_alike, lambda x, y: True:
            for parts in b, a:
                self._first_that(parts, alike, test)
        self._by_name(b, a)
        self._by_name(a, b)
        self._beside_weights(of_any_value=True)

    def unmatched(self, parts: Iterable[Part]) -> list[Part]:
        """A tied weight is matched under any of its names."""
        parts = list(parts)
        matched = {(p.stored, p.ranks) for p in parts if p in self._partners}
        return [p for p in parts if not p.is_alias and (p.stored, p.ranks) not in matched]

    def _free(self, parts: Iterable[Part]) -> list[Part]:
        return [part for part in parts if part not in self._partners]

    def _may_pair(self, group: Group, other: Group) -> bool:
        """A part pairs again only with its partner's replica on other ranks, or master copy."""
        return all(
            set(partner.ranks).isdisjoint(each.ranks)
            for mine, theirs in ((group, other), (other, group))
            for part in mine
            for partner in self._partners.get(part, ())
            for each in theirs
            if partner.name.is_unowned == each.name.is_unowned
        )

    def _add_if_free(self, group: Group, other: Group, *, may_be_permuted: bool = False) -> bool:
        if not self._may_pair(group, other):
            return False
        a, b = (
            (group, other)
            if {group[0], self._copies.get(group[0])} & self._is_of_a
            else (other, group)
        )
        self.pairings.append(Pairing(a, b, layout_of(a, b, may_be_permuted=may_be_permuted)))
        for mine, theirs in (a, b), (b, a):
            for part in mine:
                self._partners[self._copies.get(part, part)] += theirs
            if len({part.name for part in (*a, *b)}) <= 2 and not _is_flat(a[0]):
                for part in mine:
                    self._note_names(part, theirs[0], is_a=mine is a)
        return True

    def _note_names(self, part: Part, other: Part, *, is_a: bool) -> None:
        """From `layers.0.attn` on a stage and `layers.4.attn`, that `layers.0` is `layers.4`."""
        mine, theirs = part.name.module.split("."), other.name.module.split(".")
        while mine and theirs:
            module = part.name.model, ".".join(mine)
            for rank in part.ranks:
                self._renamed.setdefault((rank, is_a, module), ".".join(theirs))
            if mine.pop() != theirs.pop():
                break

    def _other_name(self, part: Part) -> str:
        module, below = part.name.module, part.name.tensor
        while module:
            key = part.ranks[0], part in self._is_of_a, (part.name.model, module)
            if key in self._renamed:
                return f"{self._renamed[key]}.{below}".lstrip(".")
            module, _, last = module.rpartition(".")
            below = f"{last}.{below}"
        return below

    def _is_named_alike(self, part: Part, other: Part) -> bool:
        return self._other_name(part) == other.name.full

    def _alike(self) -> dict[Part, list[Part]]:
        """For each part, those of the other side with its values."""
        ordered = sorted(self.a, key=lambda part: part.start.sketch.squares)
        norms = [part.start.sketch.squares for part in ordered]
        slack = 2 * tolerance(tuple(self.a), tuple(self.b))
        found: dict[Part, list[Part]] = defaultdict(list)
        known: dict[object, bool] = {}
        for part in self.b:
            squares = part.start.sketch.squares
            start, stop = (
                bisect_left(norms, squares * (1 - slack)),
                bisect_right(norms, squares * (1 + slack)),
            )
            for other in ordered[start:stop]:
                key = tuple((p.start.digest, p.start.dtype, p.elements) for p in (part, other))
                if key not in known:
                    known[key] = start_alike((other,), (part,))
                if known[key]:
                    found[part].append(other)
                    found[other].append(part)
        return found

    def _first_that(
        self, parts: list[Part], alike: dict[Part, list[Part]], test: Callable[[Part, Part], bool]
    ) -> None:
        for part in sorted(self._free(parts), key=lambda each: each.order):
            for other in sorted(alike[part], key=lambda each: self._preference(part, each)):
                pair = (part,), (other,)
                if self._may_pair(*pair) and test(part, other) and self._add_if_free(*pair):
                    break

    def _by_gradients(
        self, alike: dict[Part, list[Part]], test: Callable[[Part, Part], bool]
    ) -> None:
        """Of parts with equal values, those whose gradients are closest pair first."""
        gaps = [
            (gradient_gap((part,), (other,)), part, other)
            for part in self._free((*self.b, *self.a))
            for other in alike[part]
            if test(part, other) and self._may_pair((part,), (other,))
        ]
        for gap, part, other in sorted(
            gaps, key=lambda each: (each[0], each[2].is_alias != each[1].is_alias)
        ):
            if gap <= SIMILAR and part not in self._partners:
                self._add_if_free((part,), (other,))

    def _preference(self, part: Part, other: Part) -> tuple[object, ...]:
        return (
            (part.gradient is None) != (other.gradient is None),
            part.name.model != other.name.model,
            other in self._partners,
            other.order,
        )

    def _fused(self, a: list[Part], b: list[Part]) -> None:
        sides = [
            [p for p in self._free(side) if not (p.is_alias or _is_flat(p))] for side in (a, b)
        ]
        for mine, theirs in (sides, sides[::-1]) if all(sides) else ():
            fusions = Fusions(theirs)
            whole = [each for each in bundles(mine).values() if len(each) > 1]
            for target in (*((part,) for part in mine), *whole):
                for group in fusions.like(target) if self._free(target) else ():
                    if self._may_pair(target, group) and start_alike(target, group):
                        self._add_if_free(target, group)
                        break

    def _beside_weights(self, *, of_any_value: bool = False) -> None:
        """A bias of zeros goes with the weight of its module, and is cut or fused as that is."""
        spare: dict[tuple[bool, Module], list[Part]] = defaultdict(list)
        for part in self._free((*self.a, *self.b)):
            spare[part in self._is_of_a, part.name[:2]].append(part)

        def beside(group: Group, is_a: bool) -> list[list[Part]]:
            found = defaultdict(list)
            for weight in group:
                for part in spare.get((is_a, weight.name[:2]), ()):
                    if set(part.ranks) & set(weight.ranks) and not (
                        part.is_alias or part.name.is_unowned
                    ):
                        found[part.name.tensor].append(part)
            return [list(dict.fromkeys(each)) for each in found.values()]

        for pairing in [each for each in self.pairings if not _is_flat(each.a[0])]:
            permuted = not is_complete(pairing.a, pairing.layout)
            ours, theirs = beside(pairing.a, True), beside(pairing.b, False)
            options = [each for x in ours for y in theirs for each in self._cuts(x, y)]
            options = [each for each in options if of_any_value or start_alike(*each)]
            names = [{option[side][0].name.tensor for option in options} for side in (0, 1)]
            is_clear = all(len(each) == 1 for each in names)
            # Where a module has several, single parts are left for the evidence that follows.
            for a, b in options if is_clear else sorted(options, key=_likelihood):
                if is_clear or (len(a) + len(b) > 2 and not of_any_value):
                    self._add_if_free(a, b, may_be_permuted=permuted)

    def _cuts(self, ours: list[Part], theirs: list[Part]) -> Iterator[tuple[Group, Group]]:
        """Parts that are known to go together, as shards or as replicas, by their sizes."""
        for x in self._arrangements(ours):
            for y in self._arrangements(theirs):
                if {elements(each) for each in (*x, *y)} == {elements(x[0])}:
                    count = max(len(x), len(y))
                    yield from ((x[at % len(x)], y[at % len(y)]) for at in range(count))
                    return

    def _arrangements(self, parts: list[Part]) -> Iterator[list[Group]]:
        by_ranks: dict[tuple[int, ...], list[Part]] = defaultdict(list)
        for part in parts:
            by_ranks[part.ranks].append(part)
        yield [tuple(each) for each in by_ranks.values()]
        yield [tuple(parts)]
        if len(parts) == 1 and len(parts[0].ranks) > 1:  # shards that are equal on every rank
            copies = tuple(replace(parts[0], ranks=(rank,)) for rank in parts[0].ranks)
            self._copies |= dict.fromkeys(copies, parts[0])
            yield [copies]

    def _by_name(self, parts: list[Part], others: list[Part]) -> None:
        """What is left pairs by its name, and then most likely starts from other values."""
        named: dict[str, list[Group]] = defaultdict(list)
        for bundle in bundles(others).values():
            named[bundle[0].name.full].append(bundle)
        wanted: dict[tuple[str, str], list[Part]] = defaultdict(list)
        for part in self._free(parts):
            wanted[part.name.model, self._other_name(part)].append(part)
        for (model, name), mine in wanted.items():
            for bundle in sorted(named[name], key=lambda each: each[0].name.model != model):
                theirs = self._free(bundle) or list(bundle)
                if [pair for pair in self._cuts(mine, theirs) if self._add_if_free(*pair)]:
                    break

    def _by_map(self, text: str) -> bool:
        groups = list(mapped(text, self.a, self.b))
        return bool([p for each in groups for p in self._cuts(*each) if self._add_if_free(*p)])


def _likelihood(option: tuple[Group, Group]) -> tuple[float, bool]:
    a, b = option
    return min(gradient_gap(a, b), SIMILAR), a[0].name.tensor != b[0].name.tensor


def _is_flat(part: Part) -> bool:
    return is_constant(part.start.sketch)


def units(pairings: Sequence[Pairing]) -> list[list[Pairing]]:
    """The pairings of each weight: of all its replicas, and of all names tied to it."""
    leader: dict[object, object] = {}

    def find(key: object) -> object:
        while leader.setdefault(key, key) != key:
            key = leader[key]
        return key

    for pairing in pairings:
        sides = enumerate((pairing.a, pairing.b))
        for key in ((side, p.stored, p.ranks) for side, group in sides for p in group):
            leader[find(key)] = find(pairing)
    found: dict[object, list[Pairing]] = defaultdict(list)
    for pairing in pairings:
        found[find(pairing)].append(pairing)
    return list(found.values())
