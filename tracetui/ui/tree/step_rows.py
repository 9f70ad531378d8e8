"""The rows inside a step, with equal neighbours and repeated blocks folded."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby

from tracetui.comparison.result import Status
from tracetui.report.summary import Node, NodeKind
from tracetui.report.views.search import RowPlace
from tracetui.report.views.timeline import DIFFERING
from tracetui.report.views.tree import LayerNode

from ..glyphs import ELLIPSIS, LOOKS
from .entries import Entry

_NAMES_IN_A_FOLD = 3
_FEWEST_ALIKE = 3
_ONE_SIDED = (Status.ONLY_A, Status.ONLY_B)
_USUAL = (Status.ORIGIN, Status.DOWNSTREAM, Status.EQUAL, Status.RECORDED)
_NOUNS = {NodeKind.LAYER: "layers", NodeKind.OP: "ops"}


class Part(Entry):
    """A phase, a layer, an op, a kernel or a record."""

    def __init__(self, parent: Entry, node: Node, place: RowPlace) -> None:
        super().__init__(parent, node.label, node.status, place)
        self.node = node

    @property
    def can_open(self) -> bool:
        return bool(self.node.children)

    @property
    def holds_divergence(self) -> bool:
        return _holds_divergence(self.node)

    @property
    def is_origin(self) -> bool:
        return self.holds_origin and all(map(_is_kernel, self.node.children))

    @property
    def is_kernel(self) -> bool:
        return _is_kernel(self.node)

    @property
    def remark(self) -> str:
        return _class_of(self.node) if self.status in _USUAL else LOOKS[self.status].word

    def holds(self, place: RowPlace) -> bool:
        return place.path[: len(self.place.path)] == self.place.path

    def is_at(self, place: RowPlace) -> bool:
        return place == self.place

    def _make_children(self) -> Iterator[Entry]:
        return rows_under(self, self.node)


class Fold(Entry):
    """Neighbours of one status in one row."""

    def __init__(self, parent: Entry, nodes: Sequence[Node], place: RowPlace) -> None:
        status, count = nodes[0].status, len(nodes)
        kinds = {node.kind for node in nodes}
        noun = _NOUNS.get(kinds.pop(), "rows") if len(kinds) == 1 else "rows"
        if status is Status.EQUAL:
            label = f"{count:,} equal {noun}"
        elif status in _ONE_SIDED:
            label = f"{count:,} {noun} {LOOKS[status].word}"
        else:
            label = f"{nodes[0].label} to {nodes[-1].label}"
        super().__init__(parent, label, status, place)
        self.nodes = nodes

    @property
    def holds_divergence(self) -> bool:
        return self.status is not Status.EQUAL and any(map(_holds_divergence, self.nodes))

    @property
    def remark(self) -> str:
        if self.status not in (Status.EQUAL, *_ONE_SIDED):
            return f"{len(self.nodes):,} blocks, {LOOKS[self.status].word}"
        names = ", ".join(node.label for node in self.nodes[:_NAMES_IN_A_FOLD])
        return f"{names}, {ELLIPSIS}" if self.nodes[_NAMES_IN_A_FOLD:] else names

    def holds(self, place: RowPlace) -> bool:
        *_, first = self.place.path
        depth = len(self.place.path)
        return len(place.path) >= depth and 0 <= place.path[depth - 1] - first < len(self.nodes)

    def _make_children(self) -> Iterator[Entry]:
        rank, step, (*above, first) = self.place
        for index, node in enumerate(self.nodes, first):
            yield Part(self, node, RowPlace(rank, step, (*above, index)))


def rows_under(parent: Entry, node: Node) -> Iterator[Entry]:
    """A fold of all a row's children would only be one more row to open."""
    rank, step, path = parent.place
    at = 0
    for likeness, group in groupby(node.children, _likeness):
        run = list(group)
        fewest = 2 if likeness is Status.EQUAL else _FEWEST_ALIKE
        if likeness and fewest <= len(run) < len(node.children):
            yield Fold(parent, run, RowPlace(rank, step, (*path, at)))
        else:
            for index, child in enumerate(run, at):
                yield Part(parent, child, RowPlace(rank, step, (*path, index)))
        at += len(run)


def _likeness(node: Node) -> Hashable:
    """What neighbours share if they fold. Phases, kernels and origins are each worth a row."""
    if node.kind in (NodeKind.PHASE, NodeKind.KERNEL) or node.status is Status.ORIGIN:
        return None
    if node.status is Status.EQUAL or node.status in _ONE_SIDED:
        return node.status
    if node.kind is NodeKind.LAYER and (name := re.sub(r"\d+", "#", node.label)) != node.label:
        return node.status, name, _class_of(node)
    return None


def _class_of(node: Node) -> str:
    return node.module_class if isinstance(node, LayerNode) else ""


def _is_kernel(node: Node) -> bool:
    return node.kind is NodeKind.KERNEL


def _holds_divergence(node: Node) -> bool:
    if node.status is Status.EQUAL or _is_kernel(node):
        return False
    return node.status in DIFFERING or any(map(_holds_divergence, node.children))
