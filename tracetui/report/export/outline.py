"""A tree cut down to a size that can be read, with the way to the origin always left in."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tracetui.comparison.result import Status

from ..summary import Node
from ..words import count
from .wording import STATUSES

_QUIET = (Status.EQUAL, Status.RECORDED)


class Size(NamedTuple):
    rows: int  # besides the way to the origin
    children: int  # of one row


PATH_ALONE = Size(0, 3)
WHOLE = Size(2000, 200)


@dataclass
class Branch:
    node: Node
    children: list["Branch | str"] = field(default_factory=list)  # text stands for rows left out

    @property
    def hidden(self) -> str:
        """What is under it, if none of that is shown."""
        inside = 0 if self.children else len(self.node.children)
        return f"{count(inside, 'row')} inside" if inside else ""

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "Branch | str"]]:
        yield depth, self
        for child in self.children:
            yield from child.walk(depth + 1) if isinstance(child, Branch) else [(depth + 1, child)]


def outline(node: Node, size: Size) -> Branch:
    """Rows that differ are opened before equal ones, and shallow ones before deep ones."""
    root, order, left = Branch(node), itertools.count(), size.rows
    waiting = [(0, next(order), root)]
    while waiting:
        urgency, _, branch = heapq.heappop(waiting)
        if urgency and left <= 0:
            break
        branch.children = _chosen(branch.node.children, size.children)
        left -= len(branch.children)
        children = [child for child in branch.children if isinstance(child, Branch)]
        origins = [child for child in children if child.node.status is Status.ORIGIN]
        for child in children:
            is_on_the_way = not urgency and any(child is each for each in origins[:1])
            turn = 0 if is_on_the_way else 1 + _rank(child.node)
            heapq.heappush(waiting, (turn, next(order), child))
    return root


def _rank(node: Node) -> int:
    return 0 if node.status is Status.ORIGIN else 2 if node.status in _QUIET else 1


def _chosen(nodes: Sequence[Node], most: int) -> list[Branch | str]:
    ranks = [_rank(node) for node in nodes]
    focus = ranks.index(min(ranks)) if ranks else 0
    nearest = sorted(
        range(len(nodes)),
        key=lambda at: (ranks[at] > 0, abs(at - focus) > 1, ranks[at], abs(at - focus)),
    )
    kept = set(nearest[:most])
    chosen: list[Branch | str] = []
    for is_kept, run in itertools.groupby(range(len(nodes)), key=kept.__contains__):
        members = [nodes[at] for at in run]
        chosen += map(Branch, members) if is_kept or not members[1:] else [_left_out(members)]
    return chosen


def _left_out(nodes: Sequence[Node]) -> str:
    statuses = Counter(STATUSES[node.status].word for node in nodes)
    parts = (
        f"{number:,} {word}" if len(statuses) > 1 else word for word, number in statuses.items()
    )
    return f"{len(nodes):,} more rows ({', '.join(parts)})"
