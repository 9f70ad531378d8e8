"""A step's tree, cut down to a size that can be read. The path to the origin is always kept."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tracetui.comparison.result import Status

from ..measured_tree import against_floor
from ..summary import ComparisonSummary, Node, NodeKind
from ..words import count
from . import sections, wording
from .model import FactList, Tree, TreeItem
from .wording import MARKERS

_UNFOLDED_VALUES, _FOLDABLE_VALUES = 12, 8  # rows of a node's table
_MOST_TABLES = 250  # of a foldable tree, besides its root's
_LEAST_FOLDED = 4  # consecutive equal rows


def path_to_origin(node: Node) -> Tree:
    return _tree(_prune(node, rows=0, children=3), lambda _, item: replace(item, remark=""))


def unfolded(node: Node, summary: ComparisonSummary) -> Tree:
    """With A beside B under the root, and under each row that differs."""

    def describe(own: Node, item: TreeItem) -> TreeItem:
        if own is not node and not any(row.differs for row in own.rows):
            return item
        is_whole = own is node or own.status.is_first
        facts = [(name, value) for name, value in own.facts if is_whole or name == "source"]
        rows = [row for row in own.rows if is_whole or row.differs]
        sides = wording.sides(own.rows, summary)
        values = sections.values(rows, sides, _UNFOLDED_VALUES)
        sizes = sections.sizes(rows[:_UNFOLDED_VALUES], sides)
        return replace(item, details=[FactList(facts), values, sizes])

    return _tree(_prune(node, rows=2000, children=200), describe)


def foldable(node: Node, summary: ComparisonSummary) -> Tree:
    """Open down to the origin. Equal rows open to their values too, as far as there is room."""
    root = _prune(node, rows=1500, children=120)
    leaves = [each for each in root.nodes() if not each.children or each.kind is NodeKind.OP]
    leaves.sort(key=lambda each: (not each.status.is_first, each.status is Status.EQUAL))
    detailed = {node, *leaves[:_MOST_TABLES]}

    def describe(own: Node, item: TreeItem) -> TreeItem:
        if own.children and len(own.facts) == 1:
            item = replace(item, remark=item.remark + " ({} {})".format(*own.facts[0]))
        elif own in detailed:
            sides = wording.sides(own.rows, summary)
            values = sections.values(own.rows, sides, _FOLDABLE_VALUES)
            sizes = sections.sizes(wording.leading_rows(own.rows, _FOLDABLE_VALUES)[0], sides)
            item = replace(item, details=[FactList(own.facts), values, sizes])
        if own.status is not Status.EQUAL:
            item = replace(item, children=list(_fold_equal(item.children)))
        is_origin = own.status.is_first
        return replace(item, is_open=is_origin or own is node, is_highlighted=is_origin)

    return _tree(root, describe)


def _fold_equal(items: Sequence[TreeItem]) -> Iterator[TreeItem]:
    for marker, run in itertools.groupby(items, key=lambda item: item.marker):
        members = list(run)
        if marker == MARKERS[Status.EQUAL] and len(members) >= _LEAST_FOLDED:
            members = [TreeItem(marker, "", f"{len(members):,} equal rows", children=members)]
        yield from members


@dataclass
class _Branch:
    """A node, and those of its children that are kept. A string stands for rows left out."""

    node: Node
    children: list["_Branch | str"] = field(default_factory=list)

    @property
    def branches(self) -> list["_Branch"]:
        return [child for child in self.children if isinstance(child, _Branch)]

    def nodes(self) -> Iterator[Node]:
        yield self.node
        for child in self.branches:
            yield from child.nodes()


def _tree(root: _Branch, describe: Callable[[Node, TreeItem], TreeItem]) -> Tree:
    def item(branch: _Branch | str) -> TreeItem:
        if isinstance(branch, str):
            return TreeItem(None, f"... {branch}")
        node, children = branch.node, [item(child) for child in branch.children]
        hidden = 0 if children else len(node.children)
        remark = f" ({count(hidden, 'row')} inside)" if hidden else ""
        remark += f" {against_floor(node.measured)}" if node.measured else ""
        return describe(node, TreeItem(MARKERS[node.status], node.label, remark, (), children))

    return Tree(item(root), wording.legend(node.status for node in root.nodes()))


def _prune(node: Node, *, rows: int, children: int) -> _Branch:
    """Keep about `rows` rows besides the path to the origin, and `children` under each.

    Rows that differ are opened before equal ones, and shallow ones before deep ones.
    """
    root, order = _Branch(node), itertools.count()
    waiting = [(0, next(order), root)]  # priority 0 is the path to the origin
    while waiting:
        priority, _, branch = heapq.heappop(waiting)
        if priority and rows <= 0:
            break
        branch.children = _chosen(branch.node.children, children)
        rows -= len(branch.children)
        origin = next((c for c in branch.branches if c.node.status.is_first), None)
        for child in branch.branches:
            turn = 0 if not priority and child is origin else 1 + _priority(child.node)
            heapq.heappush(waiting, (turn, next(order), child))
    return root


def _priority(node: Node) -> int:
    return 0 if node.status.is_first else 1 + (node.status in (Status.EQUAL, Status.RECORDED))


def _chosen(nodes: Sequence[Node], most: int) -> list[_Branch | str]:
    turns = [_priority(node) for node in nodes]
    focus = turns.index(min(turns)) if turns else 0
    distances = [abs(at - focus) for at in range(len(nodes))]
    ranks = [(turn > 0, far > 1, turn, far) for turn, far in zip(turns, distances, strict=True)]
    kept = set(sorted(range(len(nodes)), key=ranks.__getitem__)[:most])
    chosen: list[_Branch | str] = []
    for is_kept, run in itertools.groupby(range(len(nodes)), key=kept.__contains__):
        members = [nodes[at] for at in run]
        chosen += map(_Branch, members) if is_kept or not members[1:] else [_left_out(members)]
    return chosen


def _left_out(nodes: Sequence[Node]) -> str:
    words = Counter(MARKERS[node.status].word for node in nodes)
    parts = (f"{number:,} {word}" if len(words) > 1 else word for word, number in words.items())
    return f"{len(nodes):,} more rows ({', '.join(parts)})"
