"""The tree's rows: ranks, ranges of steps, steps, and the rows inside a decoded step."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import groupby, pairwise

from tracetui.comparison.result import RankRole, Status, Stretch
from tracetui.report.comparison import Comparison
from tracetui.report.step_tree import LayerNode, RecordNode, group_node
from tracetui.report.summary import Node, NodeKind, RankRow
from tracetui.report.views.search import RowPlace
from tracetui.report.views.timeline import DIFFERING
from tracetui.report.words import count
from tracetui.trace.selections import format_ranks

from ..widgets.lines import ELLIPSIS, STATUS_STYLES

_CACHED_STEPS = 2
_NAMES_IN_A_FOLD = 3
_FEWEST_ALIKE = 3
_ONE_SIDED = (Status.ONLY_A, Status.ONLY_B)
_NEEDS_NO_WORD = {Status.ORIGIN, Status.DOWNSTREAM, Status.EQUAL, Status.RECORDED}
_NEEDS_NO_WORD |= {Status.FIRST_SEEN, Status.BEYOND, Status.WITHIN, Status.MEASURED}
_NOUNS = {NodeKind.LAYER: "layers", NodeKind.OP: "ops"}
_FAN_OUT = 100
_STATUS_OF_ROLE = {
    RankRole.ORIGIN: Status.ORIGIN,
    RankRole.RECEIVED: Status.RECEIVED,
    RankRole.EQUAL: Status.EQUAL,
    RankRole.LAGGING: Status.NOTE,
    RankRole.MISSING: Status.UNREADABLE,
}


class NotDecodedError(Exception):
    """A move needs a step that is not decoded yet. It has changed nothing, and can be retried."""

    def __init__(self, step: int, rank: int) -> None:
        self.step, self.rank = step, rank


class TreeCache:
    """The last few decoded steps. The UI's thread only calls `get`; other threads `decode`."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self._cached: dict[tuple[int, int], Node] = {}
        self._decoding = threading.Lock()

    def get(self, step: int, rank: int) -> Node:
        if (node := self._cached.get((step, rank))) is None:
            raise NotDecodedError(step, rank)
        return node

    def decode(self, step: int, rank: int) -> Node:
        with self._decoding:
            node = self._cached.get((step, rank)) or self.comparison.tree(step, rank)
            others = [item for item in self._cached.items() if item[0] != (step, rank)]
            self._cached = dict([*others, ((step, rank), node)][-_CACHED_STEPS:])
            return node


class TreeRow(ABC):
    """A row of the tree. It makes its children on demand, so the cost follows what is opened."""

    trees: TreeCache  # the root's
    node: Node | None = None  # of a decoded step, or a row in one
    can_open = True
    is_group = False  # it stands for several ranks, steps or neighbours
    is_origin = False  # an origin itself, not a row that holds one
    is_kernel = False  # a kernel has no tensors, so what diverges is the op that launched it
    remark = ""  # shown after the label, when there is room

    def __init__(
        self, parent: "TreeRow | None", label: str, status: Status, place: RowPlace
    ) -> None:
        self.parent, self.label, self.status = parent, label, status
        self.place = place  # of a row that stands for several, the first one's
        self.depth: int = parent.depth + 1 if parent else -1
        self.is_open = False
        self._children: list[TreeRow] | None = None
        if parent:
            self.trees = parent.trees

    @property
    def holds_divergence(self) -> bool:
        """Whether this row or one inside it differs. Decodes nothing."""
        if self.node and self.place.path:
            return _holds_divergence(self.node)
        return self.status in DIFFERING

    @property
    def holds_origin(self) -> bool:
        return self.status.is_first and not self.is_kernel

    @property
    def record(self) -> RecordNode | None:
        """The row's record, if it has one. A kernel's is its op."""
        node = self.parent.node if self.parent and self.is_kernel else self.node
        return node if isinstance(node, RecordNode) else None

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

    def holds(self, place: RowPlace) -> bool:
        """Whether a place that the parent holds is this row's, or inside it."""
        return place.path[: len(self.place.path)] == self.place.path

    @abstractmethod
    def _make_children(self) -> Iterator["TreeRow"]: ...


class NodeRow(TreeRow):
    """A phase, a layer, an op, a kernel or a record."""

    node: Node

    def __init__(self, parent: TreeRow, node: Node, place: RowPlace) -> None:
        super().__init__(parent, node.label, node.status, place)
        self.node = node
        self.can_open = bool(node.children)
        self.is_kernel = node.kind is NodeKind.KERNEL
        self.is_origin = self.holds_origin and all(n.kind is NodeKind.KERNEL for n in node.children)
        word = "" if self.status in _NEEDS_NO_WORD else STATUS_STYLES[self.status].word
        self.remark = word or _class_of(node)

    def _make_children(self) -> Iterator[TreeRow]:
        return _rows_under(self, self.node)


class FoldedRow(TreeRow):
    """Neighbours of one status, shown as one row."""

    node: Node
    is_group = True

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
        self.node = group_node(NodeKind.LAYER, label, nodes)

    def holds(self, place: RowPlace) -> bool:
        depth, first, size = len(self.place.path), self.place.path[-1], len(self.node.children)
        return len(place.path) >= depth and 0 <= place.path[depth - 1] - first < size

    def _make_children(self) -> Iterator[TreeRow]:
        rank, step, (*above, first) = self.place
        for index, node in enumerate(self.node.children, first):
            yield NodeRow(self, node, RowPlace(rank, step, (*above, index)))


def _rows_under(parent: TreeRow, node: Node) -> Iterator[TreeRow]:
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
    if node.kind in (NodeKind.PHASE, NodeKind.KERNEL) or node.status.is_first:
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


class RootRow(TreeRow):
    """The hidden parent of the steps or, in a distributed run, of the ranks grouped by finding."""

    def __init__(self, comparison: Comparison) -> None:
        super().__init__(None, "", Status.EQUAL, RowPlace(comparison.ranks[0], 0))
        self.trees = TreeCache(comparison)

    def _make_children(self) -> Iterator[TreeRow]:
        comparison, found = self.trees.comparison, self.trees.comparison.summary.ranks
        if len(comparison.ranks) == 1:
            yield from _ranges(self, comparison.stretches(self.place.rank))
            return
        for row in found:
            yield RanksRow(self, row.ranks, _STATUS_OF_ROLE.get(row.role, Status.NOTE), row)
        others: dict[Status, list[int]] = {}
        for rank in sorted(set(comparison.ranks).difference(*(row.ranks for row in found))):
            statuses = {stretch.status for stretch in comparison.stretches(rank)}
            others.setdefault(_most_severe(statuses), []).append(rank)
        for status in filter(others.__contains__, STATUS_STYLES):
            yield RanksRow(self, others[status], status, None)


class RanksRow(TreeRow):
    """One rank, which opens into its steps, or several with the same finding."""

    def __init__(
        self, parent: TreeRow, ranks: Sequence[int], status: Status, finding: RankRow | None
    ) -> None:
        label = f"rank{'s' * (len(ranks) > 1)} {format_ranks(ranks)}"
        super().__init__(parent, label, status, RowPlace(ranks[0], 0))
        self.ranks, self.finding, self.is_group = ranks, finding, len(ranks) > 1
        self.can_open = self.is_group or ranks[0] in self.trees.comparison.ranks
        word = finding.role.value if finding else STATUS_STYLES[status].word
        self.remark = f"{len(ranks):,} ranks, {word}" if self.is_group else word

    def holds(self, place: RowPlace) -> bool:
        return place.rank in self.ranks

    def _make_children(self) -> Iterator[TreeRow]:
        if self.is_group:
            yield from (RanksRow(self, [rank], self.status, self.finding) for rank in self.ranks)
        elif self.can_open:
            yield from _ranges(self, self.trees.comparison.stretches(self.place.rank))


class StepRangeRow(TreeRow):
    """A range of steps, which opens into at most 100 smaller ranges or steps."""

    is_group = True

    def __init__(self, parent: TreeRow, stretches: Sequence[Stretch]) -> None:
        self.start, self.stop = stretches[0].start, stretches[-1].stop
        statuses = {stretch.status for stretch in stretches}
        place = RowPlace(parent.place.rank, self.start)
        label = f"steps {self.start} to {self.stop - 1}"
        super().__init__(parent, label, _most_severe(statuses), place)
        words = (style.word for status, style in STATUS_STYLES.items() if status in statuses)
        self.remark = f"{count(self.stop - self.start, 'step')}, {', '.join(words)}"
        self._stretches = stretches

    def holds(self, place: RowPlace) -> bool:
        return self.start <= place.step < self.stop

    def _make_children(self) -> Iterator[TreeRow]:
        if len(self._stretches) > 1:
            return _ranges(self, self._stretches)
        size = _part_size(self.stop - self.start)
        inner = range(self.start - self.start % size + size, self.stop, size)
        parts = pairwise([self.start, *inner, self.stop])
        return (_range(self, [Stretch(start, stop, self.status)]) for start, stop in parts)


class StepRow(TreeRow):
    def __init__(self, parent: TreeRow, number: int, status: Status) -> None:
        super().__init__(parent, f"step {number}", status, RowPlace(parent.place.rank, number))
        if status not in (Status.ORIGIN, Status.EQUAL, Status.RECORDED):
            self.remark = STATUS_STYLES[status].word

    def close(self) -> None:
        """Also frees the decoded step, so that memory stays flat over a long walk."""
        self.is_open = False
        self.node = self._children = None

    def holds(self, place: RowPlace) -> bool:
        return place.step == self.place.step

    def _make_children(self) -> Iterator[TreeRow]:
        self.node = self.node or self.trees.get(self.place.step, self.place.rank)
        if self.node.status is Status.UNREADABLE:
            self.status, self.remark = self.node.status, STATUS_STYLES[self.node.status].word
        return _rows_under(self, self.node)


def _ranges(parent: TreeRow, stretches: Sequence[Stretch]) -> Iterator[TreeRow]:
    size = _part_size(len(stretches))
    return (_range(parent, stretches[at : at + size]) for at in range(0, len(stretches), size))


def _range(parent: TreeRow, stretches: Sequence[Stretch]) -> TreeRow:
    first = stretches[0]
    if stretches[-1].stop - first.start == 1:
        return StepRow(parent, first.start, first.status)
    return StepRangeRow(parent, stretches)


def _part_size(items: int) -> int:
    size = 1
    while items > size * _FAN_OUT:
        size *= _FAN_OUT
    return size


def _most_severe(statuses: Collection[Status]) -> Status:
    return next((status for status in STATUS_STYLES if status in statuses), Status.EQUAL)
