"""The open step's records as columns, and the rules that correct their phase and step afterwards.

Records have positions and slots have rows. Both change when records are moved or taken; ids do
not. A record's slots lie in consecutive rows, inputs first, in the order of the records.
"""

import contextlib
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import count, groupby
from typing import Any, NamedTuple

from tracetui.trace.records import Kind, Launch, Phase, Role, Slot

from .records import Digest, OpenRecord, Payload, RecordSite, append, record_site


class SlotColumns(NamedTuple):
    """The buffer's slots, as one list for each field of `OpenSlot`."""

    sites: list[Slot]
    digests: list[Digest]
    payloads: list[Payload | None]
    ids: list[int]
    writers: list[int]
    seen: list[int]


class _IdIndex:
    """Where each id is in a column. It catches up when asked, so appending costs nothing."""

    def __init__(self, ids: list[int], lock: "threading.RLock") -> None:
        self._ids = ids
        self._lock = lock
        self._places: dict[int, int] = {}
        self._indexed = 0

    def places(self) -> dict[int, int]:
        if self._indexed < len(self._ids):
            with self._lock:  # or it might index rows that another thread is about to move
                start, stop = self._indexed, len(self._ids)
                self._places.update(zip(self._ids[start:stop], count(start)))
                self._indexed = stop
        return self._places

    def forget_from(self, start: int) -> None:
        """Drop the entries from this place on. Call it before the column changes there."""
        if start == 0:
            self._places = {}
        else:
            for each in self._ids[start : self._indexed]:
                self._places.pop(each, None)
        self._indexed = min(self._indexed, start)


class StepBuffer:
    """The records not yet written. Anyone may read the columns; change them through the methods."""

    def __init__(self) -> None:
        self.sites: list[RecordSite] = []
        self.ids: list[int] = []
        self.input_counts: list[int] = []
        self.ends: list[int] = []  # the row after each record's last slot
        self.slots = SlotColumns([], [], [], [], [], [])
        self._columns = (*self.slots, self.sites, self.ids, self.input_counts, self.ends)
        self.revision = 0  # grows when rows move, and is odd while they do
        self.parts_taken = 0
        self.lock = threading.RLock()  # autograd runs a thread for each device
        self._positions = _IdIndex(self.ids, self.lock)
        self._rows = _IdIndex(self.slots.ids, self.lock)
        # A signal handler or a finalizer may run ops in the middle of a change, past the lock.
        self._is_changing = False
        self._postponed: list[OpenRecord] = []

    def __len__(self) -> int:
        return len(self.ends)

    def add(self, record: OpenRecord) -> None:
        with self.lock:
            if self._is_changing:
                self._postponed.append(record)
                return
            self._is_changing = True
            try:
                append(record, self._columns)
            finally:
                self._is_changing = False
            if self._postponed:
                self.add(self._postponed.pop(0))

    def position(self, record_id: int) -> int | None:
        """A record's position. None if it is not added yet, or was written or dropped."""
        return self._positions.places().get(record_id)

    def slot_rows(self) -> dict[int, int]:
        """Each slot's row, by its id."""
        return self._rows.places()

    def holds_slot(self, slot_id: int) -> bool:
        return slot_id in self.slot_rows()

    def first_row(self, position: int) -> int:
        return self.ends[position - 1] if position else 0

    def rows_of(self, position: int) -> range:
        return range(self.first_row(position), self.ends[position])

    def holders(self, slot_ids: list[int]) -> list[int]:
        """The positions of the records that hold these slots, for those that are here."""
        rows, ends = self._rows.places(), self.ends
        return [bisect_right(ends, rows[each]) for each in slot_ids if each in rows]

    def ancestry(self, positions: Iterable[int], since: int = 0) -> set[int]:
        """These records, and every op from position `since` on that feeds them."""
        found = set(positions)
        pending = list(found)
        rows, ends, writers = self.slot_rows(), self.ends, self.slots.writers
        while pending:
            at = pending.pop()
            for link in writers[ends[at - 1] if at else 0 : ends[at]]:
                if link in rows:
                    writer = bisect_right(ends, rows[link])
                    if writer >= since and writer not in found:
                        found.add(writer)
                        pending.append(writer)
        return found

    def amend(self, position: int, **fields: Any) -> None:
        """Change fields of a record's site."""
        self.sites[position] = record_site(*self.sites[position]._replace(**fields))

    def add_kernels(self, record_id: int, kernels: tuple[Launch, ...]) -> None:
        if (position := self.position(record_id)) is not None:
            self.amend(position, kernels=self.sites[position].kernels + kernels)

    def mark_unread(self, position: int) -> None:
        """Drop the bits of a record's slots."""
        slots = self.slots
        for row in self.rows_of(position):
            slots.sites[row] = slots.sites[row]._replace(role=Role.UNREAD)
            slots.digests[row], slots.payloads[row] = 0, None

    def replace_slots(self, record: OpenRecord) -> None:
        """Store the slots of an added record again. Does nothing once the record has left."""
        alone = StepBuffer()
        alone.add(record)
        with self._moving_rows() as is_nested:
            if is_nested or (position := self.position(record.id)) is None:
                return
            start, stop = self.first_row(position), self.ends[position]
            if self.slots.ids[start:stop] != alone.slots.ids:
                self._rows.forget_from(start)
            for column, cells in _pairs(self.slots, alone.slots):
                column[start:stop] = cells
            self.input_counts[position] = len(record.inputs)
            if growth := len(alone.slots.ids) - (stop - start):
                self.ends[position:] = [end + growth for end in self.ends[position:]]

    def rearrange(self, start: int, positions: Iterable[int]) -> None:
        """Replace the records from `start` on with those at these positions."""
        with self._moving_rows():
            self._rearrange(start, positions)

    def move_to_front(self, start: int) -> None:
        """Put the records from this position on before the others."""
        self.rearrange(0, [*range(start, len(self)), *range(start)])

    def take(self, count: int) -> "StepBuffer":
        """Remove the first records, to write them."""
        part = StepBuffer()
        with self._moving_rows():
            self.parts_taken += 1
            count = min(count, len(self))  # another thread may have taken them
            part._extend(self, 0, count)
            self._rearrange(0, range(count, len(self)))
        return part

    def extend(self, source: "StepBuffer", start: int = 0, stop: int | None = None) -> None:
        """Append another buffer's records."""
        with self._moving_rows():
            self._extend(source, start, len(source) if stop is None else max(start, stop))

    def clear(self) -> None:
        self.rearrange(0, [])

    def snapshot(self) -> "StepBuffer | None":
        """A copy, for any thread. None if rows were moving.

        It takes no lock, which a thread stopped by SIGTERM may hold.
        """
        revision, length, copy = self.revision, len(self), StepBuffer()
        with contextlib.suppress(IndexError):  # only if the revision has changed
            copy._extend(self, 0, length)
        return copy if self.revision == revision and revision % 2 == 0 else None

    def split_tail(self, start: int) -> int:
        """Order what followed the update: the old step's part first. Returns where that ends.

        The old step keeps its state and marks, the ops that wrote them, and ops that only look
        at its results. The other ops, and what is received, prepare the next step's data.
        """
        sites, op, tail = self.sites, Kind.OP, range(start, len(self))
        certain = [at for at in tail if sites[at].kind is not op and not sites[at].brings_data]
        if len(certain) == len(tail):
            return len(self)
        kept = self.ancestry(certain, since=start)
        old: list[int] = []
        new: list[int] = []
        for at in tail:
            if at in kept or (self._follows_training(at) and not sites[at].brings_data):
                old.append(at)
            else:
                self.amend(at, phase=Phase.DATA, model=None, module=None)
                new.append(at)
        if new:
            self.rearrange(start, old + new)
        return start + len(old)

    def relabel_data(self, arrival: OpenRecord) -> None:
        """Move to the `data` phase the ops outside modules that lead up to this batch or call."""
        outside: list[int] = []
        for at in reversed(range(len(self))):
            site = self.sites[at]
            if site.nested or site.kind not in (Kind.OP, Kind.MARK, Kind.COLLECTIVE):
                break
            if site.kind is Kind.OP and site.phase is not Phase.DATA:
                outside.append(at)
        if not outside:
            return
        writers = self.holders([slot.writer for slot in arrival.slots()])
        feeding = self.ancestry(writers, since=outside[-1])
        for at in reversed(outside):
            leads_up = at in feeding or self.sites[at].phase is Phase.OPTIMIZER
            if leads_up and not self._follows_training(at):
                self.amend(at, phase=Phase.DATA)

    def relabel_forward(self) -> None:
        """Move the latest ops to the forward phase, for a backward pass with no module call."""
        for at in reversed(range(len(self))):
            site = self.sites[at]
            if site.kind is Kind.OP and not site.nested:
                self.amend(at, phase=Phase.FORWARD)
            elif site.kind not in (Kind.MARK, Kind.CONTEXT, Kind.COLLECTIVE):
                break

    def restart(self) -> None:
        """Drop a trial forward pass. Batches and marks stay, and ops outside it become setup."""
        kept = []
        for at, site in enumerate(self.sites):
            if site.kind is Kind.OP and not site.nested:
                self.amend(at, phase=Phase.DATA, before_start=True)
            if self.sites[at].before_start or site.kind in (Kind.BATCH, Kind.MARK):
                kept.append(at)
        self.rearrange(0, kept)

    def forget_setup_ops(self, count: int) -> None:
        """Among the first `count` records, drop the ops that ran before training started."""
        kept = [at for at, site in enumerate(self.sites) if at >= count or not site.before_start]
        self.rearrange(0, kept)

    def _follows_training(self, position: int) -> bool:
        writers = self.holders([self.slots.writers[row] for row in self.rows_of(position)])
        return any(self.sites[at].phase is not Phase.DATA for at in writers)

    @contextlib.contextmanager
    def _moving_rows(self) -> Iterator[bool]:
        """Lock the buffer while rows move. Yields whether this has interrupted another change."""
        with self.lock:
            was_changing, self._is_changing = self._is_changing, True
            self.revision += 1
            try:
                yield was_changing
            finally:
                self.revision += 1
                self._is_changing = was_changing
            if self._postponed and not was_changing:
                self.add(self._postponed.pop(0))

    def _extend(self, source: "StepBuffer", start: int, stop: int) -> None:
        first, last = source.first_row(start), source.first_row(stop)
        shift = len(self.slots.ids) - first
        for column, cells in _pairs(self.slots, source.slots):
            column += cells[first:last]
        self.sites += source.sites[start:stop]
        self.ids += source.ids[start:stop]
        self.input_counts += source.input_counts[start:stop]
        ends = source.ends[start:stop]
        self.ends += [end + shift for end in ends] if shift else ends

    def _rearrange(self, start: int, positions: Iterable[int]) -> None:
        arranged = StepBuffer()
        # Records that stay together are copied together.
        for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
            members = list(run)
            arranged._extend(self, members[0][1], members[-1][1] + 1)
        rows = self.first_row(start)
        self._positions.forget_from(start)
        self._rows.forget_from(rows)
        del self.ends[start:], self.sites[start:], self.ids[start:], self.input_counts[start:]
        for column in self.slots:
            del column[rows:]
        self._extend(arranged, 0, len(arranged))


def _pairs(ours: SlotColumns, theirs: SlotColumns) -> Iterable[tuple[list[Any], list[Any]]]:
    return zip(ours, theirs, strict=True)
