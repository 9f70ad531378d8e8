"""A record and its slots on their way from a hook into the step buffer.

A site is all that is known of a record or a slot apart from its digests and links. Sites repeat
at every step, so each is built once and shared. A site is its own handle, and not a number in a
table: the caches can then drop any of them at any time, as they must when shapes keep changing.
"""

import contextlib
import functools
import itertools
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from tracetui.trace.records import Kind, Launch, Level, Phase, Role, Slot
from tracetui.trace.vocabulary import ValueType

MOST_SLOT_SITES = 1 << 14  # in each cache of them
MOST_RECORD_SITES = 1 << 16

# Ids are never reused, so a link to a slot that has left the buffer leads nowhere. 0 is no link.
next_id = itertools.count(1).__next__


class Pending(NamedTuple):
    """A digest that is still on its device: a cell in a page of device memory."""

    page: Any
    cell: int


Digest = int | Pending
Statistics = list[float] | Pending  # on a device, the first of their cells


class OpenSketch(NamedTuple):
    """A tensor's sketch, whose sums may still be on its device."""

    sums: np.ndarray | Pending  # on a device, the first of their cells
    description: tuple[int, int, float, int]  # the rest of the stored row, known on the host


class Payload(NamedTuple):
    """What --stats and --sketch put beside a digest."""

    stats: Statistics | None
    sketch: OpenSketch | None


class OpenSlot:
    """A slot that has been read. The buffer copies it, so it need not outlive its hook."""

    __slots__ = ("digest", "id", "payload", "seen", "site", "tensor", "writer")

    def __init__(self, site: Slot, digest: Digest = 0) -> None:
        self.site = site  # with no links
        self.digest = digest
        self.id = next_id()
        self.writer = self.seen = 0  # the ids of other slots
        self.payload: Payload | None = None
        self.tensor: torch.Tensor | None = None  # under --keep, until the record is added

    def copy(self, name: str | None = None) -> "OpenSlot":
        """Another slot with the same bits and links."""
        other = OpenSlot(self.site if name is None else _renamed(self.site, name), self.digest)
        other.writer, other.seen = self.writer, self.seen
        other.payload, other.tensor = self.payload, self.tensor
        return other

    def fill_from(self, other: "OpenSlot") -> None:
        """Take the other slot's bits. The id and the links stay."""
        self.site, self.digest, self.payload = other.site, other.digest, other.payload


def value_slot(name: str, dtype: str, digest: Digest = 0, text: str = "") -> OpenSlot:
    """The slot of a Python value. `Slot` lists the dtypes."""
    return OpenSlot(_value_site(name, dtype, text), digest)


def text_slot(name: str, text: str) -> OpenSlot:
    return value_slot(name, ValueType.TEXT, text=text)


def flag_slot(name: str, value: bool) -> OpenSlot:
    return value_slot(name, ValueType.BOOL, 1 if value else 0)


@functools.lru_cache(MOST_SLOT_SITES)
def _value_site(name: str, dtype: str, text: str) -> Slot:
    return Slot(name, Role.VALUE, dtype, text=text)


@functools.lru_cache(MOST_SLOT_SITES)
def _renamed(site: Slot, name: str) -> Slot:
    return site._replace(name=name)


class RecordSite(NamedTuple):
    """A record without its slots. It starts with the same fields as `Record`."""

    kind: Kind
    phase: Phase
    level: Level
    name: str
    model: str | None
    module: str | None
    caller: str | None
    source: str | None
    nested: bool
    kernels: tuple[Launch, ...]
    before_start: bool  # an op that ran before the first batch or forward
    brings_data: bool  # a collective that belongs to the next step if it follows an update


record_site = functools.lru_cache(MOST_RECORD_SITES)(RecordSite)
_site_fields = attrgetter(*RecordSite._fields)


@dataclass(slots=True, eq=False)
class OpenRecord:
    """A record that a hook is building. Changes after `StepBuffer.add` do not reach the buffer."""

    kind: Kind
    phase: Phase
    level: Level
    name: str
    model: str | None = None
    module: str | None = None
    caller: str | None = None
    source: str | None = None
    nested: bool = False
    inputs: list[OpenSlot] = field(default_factory=list)
    outputs: list[OpenSlot] = field(default_factory=list)
    kernels: tuple[Launch, ...] = ()
    before_start: bool = False
    brings_data: bool = False
    id: int = field(default_factory=next_id)

    def slots(self) -> list[OpenSlot]:
        return self.inputs + self.outputs


def append(record: OpenRecord, columns: tuple[list[Any], ...], /) -> None:
    """Copy a record to the end of a step buffer's columns: the slots', and then the records'."""
    site = record_site(*_site_fields(record))
    sites, digests, payloads, ids, writers, seen, record_sites, record_ids, counts, ends = columns
    for slot in record.inputs + record.outputs:
        sites.append(slot.site)
        digests.append(slot.digest)
        payloads.append(slot.payload)
        ids.append(slot.id)
        writers.append(slot.writer)
        seen.append(slot.seen)
    record_sites.append(site)
    record_ids.append(record.id)
    counts.append(len(record.inputs))
    ends.append(len(ids))  # last: for a snapshot, this adds the record


with contextlib.suppress(ImportError):
    from .._hot import append_function

    _CELLS = "site", "digest", "payload", "id", "writer", "seen"
    append = append_function(append, OpenRecord, RecordSite._fields, OpenSlot, _CELLS, record_site)
