"""A row of the tree. Each makes its children when asked, so cost follows what is opened."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from tracetui.comparison.result import Status
from tracetui.report.views.search import RowPlace
from tracetui.report.views.timeline import DIFFERING


class Entry(ABC):
    def __init__(self, parent: "Entry | None", label: str, status: Status, place: RowPlace) -> None:
        self.parent = parent
        self.label = label
        self.status = status
        self.place = place  # of a row that stands for several, the first one's
        self.depth: int = parent.depth + 1 if parent else -1
        self.is_open = False
        self._children: list[Entry] | None = None

    @property
    def can_open(self) -> bool:
        return True

    @property
    def holds_divergence(self) -> bool:
        """Whether this row or one inside it differs. Decodes nothing."""
        return self.status in DIFFERING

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
    def remark(self) -> str:
        """What the row says after its label, when there is room."""
        return ""

    @property
    def children(self) -> Sequence["Entry"]:
        if self._children is None:
            self._children = list(self._make_children())
        return self._children

    def close(self) -> None:
        self.is_open = False
        for child in self._children or ():
            if child.is_open and not child.place.path:  # so that decoded steps are let go
                child.close()

    def lineage(self) -> list["Entry"]:
        """From the top row down to this one."""
        return [*self.parent.lineage(), self] if self.parent else []

    def is_at(self, place: RowPlace) -> bool:
        return False

    @abstractmethod
    def holds(self, place: RowPlace) -> bool: ...

    @abstractmethod
    def _make_children(self) -> Iterator["Entry"]: ...
