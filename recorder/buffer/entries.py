"""Records while their step is still open: mutable, and linked by reference."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING

from tracetui.trace.records import Kind, Launch, Level, Phase, Placement, Role

if TYPE_CHECKING:
    import torch

    from ..tensors.digest.deferred import Digest


@dataclass(slots=True, eq=False)
class Reading:
    """A slot and its digest."""

    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...] = ()
    device: str = ""
    strides: tuple[int, ...] = ()
    text: str = ""
    digest: Digest = 0
    writer: Reading | None = None
    seen: Reading | None = None
    stats: torch.Tensor | list[float] | None = None
    tensor: torch.Tensor | None = None  # under --keep, until the entry is added
    placement: Placement | None = None
    entry: Entry | None = None  # None once written or dropped

    def copy(self) -> Reading:
        return Reading(*_FIELDS(self))

    def fill_from(self, other: Reading) -> None:
        """Take its bits, and keep the links."""
        self.name, self.role, self.dtype = other.name, other.role, other.dtype
        self.shape, self.strides = other.shape, other.strides
        self.digest, self.stats = other.digest, other.stats


_FIELDS = attrgetter(*(each.name for each in fields(Reading)))


@dataclass(slots=True, eq=False)
class Entry:
    kind: Kind
    phase: Phase
    level: Level
    name: str
    model: str | None = None
    module: str | None = None
    caller: str | None = None
    source: str | None = None
    nested: bool = False
    inputs: list[Reading] = field(default_factory=list)
    outputs: list[Reading] = field(default_factory=list)
    kernels: tuple[Launch, ...] = ()
    before_start: bool = False  # an op that ran before the first batch or forward
    brings_data: bool = False  # a collective that belongs to the next step if it follows an update

    def readings(self) -> list[Reading]:
        return self.inputs + self.outputs

    def writers(self) -> list[Entry]:
        """The ops of the open step whose results this one uses."""
        return [
            link.entry
            for reading in self.inputs + self.outputs
            if (link := reading.writer) is not None and link.entry is not None
        ]

    def release(self) -> None:
        """Cut the links, or each step would keep every step before it alive."""
        for reading in self.inputs + self.outputs:
            reading.entry = reading.writer = reading.seen = None


def ancestry(entries: Iterable[Entry]) -> set[Entry]:
    """These entries and every op that feeds them."""
    found = set(entries)
    pending = list(found)
    while pending:
        entry = pending.pop()
        for reading in entry.inputs + entry.outputs:
            if (link := reading.writer) and (writer := link.entry) and writer not in found:
                found.add(writer)
                pending.append(writer)
    return found
