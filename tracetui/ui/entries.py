"""The rows of the tree. Each makes its children when asked, so cost follows what is opened."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby

from tracetui.diff.comparison import Comparison
from tracetui.diff.result import Node, NodeKind, Status, Stretch

from .glyphs import LOOKS

DIVERGENT = frozenset({Status.ORIGIN, Status.DOWNSTREAM, Status.HEALED})
_FAN_OUT = 100


class Entry(ABC):
    def __init__(self, parent: "Entry | None", label: str, status: Status) -> None:
        self.parent = parent
        self.label = label
        self.status = status
        self.depth: int = parent.depth + 1 if parent else -1
        self.is_open = False
        self._children: list[Entry] | None = None

    @property
    def can_open(self) -> bool:
        return True

    @property
    def holds_divergence(self) -> bool:
        """Whether this row or one inside it differs. Decodes nothing."""
        return self.status in DIVERGENT

    @property
    def holds_origin(self) -> bool:
        return self.status is Status.ORIGIN and not self.is_kernel

    @property
    def is_origin(self) -> bool:
        """Whether this is an origin itself, not a row that holds one."""
        return False

    @property
    def is_kernel(self) -> bool:
        """A kernel has no tensors of its own, so what diverges is the op that launched it."""
        return False

    @property
    def children(self) -> list["Entry"]:
        if self._children is None:
            self._children = list(self._make_children())
        return self._children

    def close(self) -> None:
        self.is_open = False

    def lineage(self) -> list["Entry"]:
        """From the top row down to this one."""
        return [*self.parent.lineage(), self] if self.parent else []

    @abstractmethod
    def _make_children(self) -> Iterator["Entry"]: ...


class Steps(Entry):
    """A range of steps. With no parent it is the whole run, and the tree's unseen root."""

    def __init__(
        self, parent: Entry | None, stretches: Sequence[Stretch], comparison: Comparison, rank: int
    ) -> None:
        self.stretches = stretches
        self.start = stretches[0].start if stretches else 0
        self.stop = stretches[-1].stop if stretches else 0
        self.statuses = {stretch.status for stretch in stretches}
        self._comparison = comparison
        self._rank = rank
        gravest = next((status for status in LOOKS if status in self.statuses), Status.EQUAL)
        super().__init__(parent, f"steps {self.start} to {self.stop - 1}", gravest)

    def _make_children(self) -> Iterator[Entry]:
        for part in self._parts():
            if part[-1].stop - part[0].start == 1:
                yield Step(self, part[0].start, part[0].status, self._comparison, self._rank)
            else:
                yield Steps(self, part, self._comparison, self._rank)

    def _parts(self) -> list[Sequence[Stretch]]:
        if len(self.stretches) == 1 and self.parent:
            size = _part_size(self.stop - self.start)
            return [
                [Stretch(max(start, self.start), min(start + size, self.stop), self.status)]
                for start in range(self.start - self.start % size, self.stop, size)
            ]
        size = _part_size(len(self.stretches))
        return [self.stretches[at : at + size] for at in range(0, len(self.stretches), size)]


class Step(Entry):
    def __init__(
        self, parent: Entry, number: int, status: Status, comparison: Comparison, rank: int
    ) -> None:
        super().__init__(parent, f"step {number}", status)
        self.number = number
        self.rank = rank
        self.node: Node | None = None
        self._comparison = comparison

    def close(self) -> None:
        """Let go of the decoded step, so that memory stays flat over a long walk."""
        super().close()
        self.node = self._children = None

    def _make_children(self) -> Iterator[Entry]:
        self.node = self._comparison.tree(self.number, self.rank)
        if self.node.status is Status.UNREADABLE:
            self.status = Status.UNREADABLE
        return _folded(self, self.node.children)


class Part(Entry):
    """A phase, a layer, an op, a kernel or a record."""

    def __init__(self, parent: Entry, node: Node) -> None:
        super().__init__(parent, node.label, node.status)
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

    def _make_children(self) -> Iterator[Entry]:
        return _folded(self, self.node.children)


class Fold(Entry):
    """Equal siblings in one row."""

    def __init__(self, parent: Entry, nodes: Sequence[Node]) -> None:
        nouns = set(map(_noun, nodes))
        noun = nouns.pop() if len(nouns) == 1 else "rows"
        super().__init__(parent, f"{len(nodes):,} equal {noun}", Status.EQUAL)
        self.nodes = nodes

    def _make_children(self) -> Iterator[Entry]:
        return (Part(self, node) for node in self.nodes)


def _part_size(count: int) -> int:
    size = 1
    while count > size * _FAN_OUT:
        size *= _FAN_OUT
    return size


def _is_kernel(node: Node) -> bool:
    return node.kind is NodeKind.KERNEL


def _holds_divergence(node: Node) -> bool:
    if node.status is Status.EQUAL or _is_kernel(node):
        return False
    return node.status in DIVERGENT or any(map(_holds_divergence, node.children))


def _noun(node: Node) -> str:
    if node.kind is NodeKind.LAYER:
        return "layers"
    return "ops" if node.kind is NodeKind.OP else "rows"


def _folded(parent: Entry, nodes: Sequence[Node]) -> Iterator[Entry]:
    """Phases and kernels are each worth a row. So are a row's children when all are equal."""

    def folds(node: Node) -> bool:
        return node.status is Status.EQUAL and node.kind not in (NodeKind.PHASE, NodeKind.KERNEL)

    for equal, group in groupby(nodes, folds):
        run = list(group)
        if equal and 1 < len(run) < len(nodes):
            yield Fold(parent, run)
        else:
            yield from (Part(parent, node) for node in run)
