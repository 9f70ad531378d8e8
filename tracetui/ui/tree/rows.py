"""The tree's base row, and the rows inside a step, where similar neighbours fold into one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby

from tracetui.comparison.result import Status
from tracetui.report.summary import Node, NodeKind
from tracetui.report.views.search import RowPlace
from tracetui.report.views.timeline import DIFFERING
from tracetui.report.views.tree import LayerNode

from ..widgets.glyphs import ELLIPSIS, STATUS_STYLES

_NAMES_IN_A_FOLD = 3
_FEWEST_ALIKE = 3
_ONE_SIDED = (Status.ONLY_A, Status.ONLY_B)
_NEEDS_NO_WORD = (Status.ORIGIN, Status.DOWNSTREAM, Status.EQUAL, Status.RECORDED)
_NOUNS = {NodeKind.LAYER: "layers", NodeKind.OP: "ops"}


class TreeRow(ABC):
    """A row of the tree. It makes its children on demand, so the cost follows what is opened."""

    can_open = True
    is_origin = False  # an origin itself, not a row that holds one
    is_kernel = False  # a kernel has no tensors, so what diverges is the op that launched it
    remark = ""  # shown after the label, when there is room

    def __init__(
        self, parent: "TreeRow | None", label: str, status: Status, place: RowPlace
    ) -> None:
        self.parent = parent
        self.label = label
        self.status = status
        self.place = place  # of a row that stands for several, the first one's
        self.depth: int = parent.depth + 1 if parent else -1
        self.is_open = False
        self._children: list[TreeRow] | None = None

    @property
    def holds_divergence(self) -> bool:
        """Whether this row or one inside it differs. Decodes nothing."""
        return self.status in DIFFERING

    @property
    def holds_origin(self) -> bool:
        return self.status is Status.ORIGIN and not self.is_kernel

    @property
    def children(self) -> Sequence["TreeRow"]:
        if self._children is None:
            self._children = list(self._make_children())
        return self._children

    def close(self) -> None:
        self.is_open = False
        for child in self._children or ():
            if child.is_open and not child.place.path:  # to free the decoded steps
                child.close()

    def lineage(self) -> list["TreeRow"]:
        """The rows from the top one down to this one."""
        return [*self.parent.lineage(), self] if self.parent else []

    @abstractmethod
    def holds(self, place: RowPlace) -> bool: ...

    @abstractmethod
    def _make_children(self) -> Iterator["TreeRow"]: ...


class NodeRow(TreeRow):
    """A phase, a layer, an op, a kernel or a record."""

    def __init__(self, parent: TreeRow, node: Node, place: RowPlace) -> None:
        super().__init__(parent, node.label, node.status, place)
        self.node = node
        self.can_open = bool(node.children)
        self.is_kernel = node.kind is NodeKind.KERNEL
        self.is_origin = self.holds_origin and all(n.kind is NodeKind.KERNEL for n in node.children)
        word = "" if self.status in _NEEDS_NO_WORD else STATUS_STYLES[self.status].word
        self.remark = word or _class_of(node)

    @property
    def holds_divergence(self) -> bool:
        return _holds_divergence(self.node)

    def holds(self, place: RowPlace) -> bool:
        return place.path[: len(self.place.path)] == self.place.path

    def _make_children(self) -> Iterator[TreeRow]:
        return rows_under(self, self.node)


class FoldedRow(TreeRow):
    """Neighbours of one status, shown as one row."""

    def __init__(self, parent: TreeRow, nodes: Sequence[Node], place: RowPlace) -> None:
        status, count = nodes[0].status, len(nodes)
        kinds = {node.kind for node in nodes}
        noun = _NOUNS.get(kinds.pop(), "rows") if len(kinds) == 1 else "rows"
        names = ", ".join(node.label for node in nodes[:_NAMES_IN_A_FOLD])
        self.remark = f"{names}, {ELLIPSIS}" if nodes[_NAMES_IN_A_FOLD:] else names
        if status is Status.EQUAL:
            label = f"{count:,} equal {noun}"
        elif status in _ONE_SIDED:
            label = f"{count:,} {noun} {STATUS_STYLES[status].word}"
        else:
            label = f"{nodes[0].label} to {nodes[-1].label}"
            self.remark = f"{count:,} blocks, {STATUS_STYLES[status].word}"
        super().__init__(parent, label, status, place)
        self.nodes = nodes

    @property
    def holds_divergence(self) -> bool:
        return self.status is not Status.EQUAL and any(map(_holds_divergence, self.nodes))

    def holds(self, place: RowPlace) -> bool:
        *_, first = self.place.path
        depth = len(self.place.path)
        return len(place.path) >= depth and 0 <= place.path[depth - 1] - first < len(self.nodes)

    def _make_children(self) -> Iterator[TreeRow]:
        rank, step, (*above, first) = self.place
        for index, node in enumerate(self.nodes, first):
            yield NodeRow(self, node, RowPlace(rank, step, (*above, index)))


def rows_under(parent: TreeRow, node: Node) -> Iterator[TreeRow]:
    """A node's children as rows. They are never all folded: that would be one more row to open."""
    rank, step, path = parent.place
    at = 0
    for key, group in groupby(node.children, _fold_key):
        run = list(group)
        fewest = 2 if key is Status.EQUAL else _FEWEST_ALIKE
        if key and fewest <= len(run) < len(node.children):
            yield FoldedRow(parent, run, RowPlace(rank, step, (*path, at)))
        else:
            for index, child in enumerate(run, at):
                yield NodeRow(parent, child, RowPlace(rank, step, (*path, index)))
        at += len(run)


def _fold_key(node: Node) -> Hashable:
    """What neighbours must share to fold. Phases, kernels and origins never do."""
    if node.kind in (NodeKind.PHASE, NodeKind.KERNEL) or node.status is Status.ORIGIN:
        return None
    if node.status is Status.EQUAL or node.status in _ONE_SIDED:
        return node.status
    if node.kind is NodeKind.LAYER and (name := re.sub(r"\d+", "#", node.label)) != node.label:
        return node.status, name, _class_of(node)
    return None


def _class_of(node: Node) -> str:
    return node.module_class if isinstance(node, LayerNode) else ""


def _holds_divergence(node: Node) -> bool:
    if node.status is Status.EQUAL or node.kind is NodeKind.KERNEL:
        return False
    return node.status in DIFFERING or any(map(_holds_divergence, node.children))
