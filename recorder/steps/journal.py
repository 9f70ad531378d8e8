"""The entries of the open step, and how they are shared out when the next step begins."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracetui.store.records import Kind, Level, Phase, Record, Slot

from ..digest.deferred import Pending, collect
from ..readings.entries import Entry, Reading, ancestry
from ..readings.magnitudes import table

_WORK = (Kind.OP, Kind.COLLECTIVE)
_new = tuple.__new__  # twice as fast as a named tuple's own constructor


class Frozen(NamedTuple):
    records: tuple[Record, ...]
    digests: Callable[[], NDArray[np.uint64]]  # waits for the device, so the writer calls it
    stats: NDArray[np.float64] | None
    on_device: bool  # whether there is anything to wait for


class Journal:
    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def add(self, entry: Entry) -> None:
        for reading in entry.inputs:
            reading.entry = entry
        for reading in entry.outputs:
            reading.entry = entry
        self.entries.append(entry)

    def take(self, count: int) -> list[Entry]:
        taken, self.entries = self.entries[:count], self.entries[count:]
        return taken

    def split_tail(self, start: int) -> int:
        """Order what followed the update: the old step's part first. Returns where that ends.

        The old step keeps its state and marks, the ops that wrote them, and ops that only look
        at its results. The other ops, and what is received, prepare the next step's data.
        """
        tail = self.entries[start:]
        kept = ancestry(e for e in tail if e.kind is not Kind.OP and not e.brings_data)
        old: list[Entry] = []
        new: list[Entry] = []
        for entry in tail:
            if entry in kept or (_follows_training(entry) and not entry.brings_data):
                old.append(entry)
            else:
                entry.phase, entry.model, entry.module = Phase.DATA, None, None
                new.append(entry)
        self.entries[start:] = old + new
        return start + len(old)

    def relabel_data(self, arrival: Entry) -> None:
        """The loose ops before a batch or an outermost call are `data` if they lead up to it."""
        loose: list[Entry] = []
        for entry in reversed(self.entries):
            if entry.nested or entry.kind not in (Kind.OP, Kind.MARK, Kind.COLLECTIVE):
                break
            if entry.kind is Kind.OP and entry.phase is not Phase.DATA:
                loose.append(entry)
        if not loose:
            return
        feeding = ancestry([arrival])
        for entry in reversed(loose):
            leads_up = entry in feeding or entry.phase is Phase.OPTIMIZER
            if leads_up and not _follows_training(entry):
                entry.phase = Phase.DATA

    def relabel_forward(self) -> None:
        """With no module call before a backward pass, the loose ops were the forward pass."""
        for entry in reversed(self.entries):
            if entry.kind is Kind.OP and not entry.nested:
                entry.phase = Phase.FORWARD
            elif entry.kind not in (Kind.MARK, Kind.CONTEXT, Kind.COLLECTIVE):
                break


def _follows_training(entry: Entry) -> bool:
    return any(writer.phase is not Phase.DATA for writer in entry.writers())


def freeze(entries: list[Entry], level: Level) -> Frozen:
    """Turn entries into records of at most this level, and release them."""
    within = [entry for entry in entries if entry.level <= level]
    live = ancestry([entry for entry in within if entry.kind not in _WORK])
    kept = [entry for entry in within if not entry.before_start or entry in live]
    # A model's starting state is read when it first runs, which may be in mid-step.
    init = Phase.INIT
    kept = [e for e in kept if e.phase is init] + [e for e in kept if e.phase is not init]

    readings = [reading for entry in kept for reading in entry.inputs + entry.outputs]
    slots = _slots(readings)
    records = []
    end = 0
    for entry in kept:
        start, middle = end, end + len(entry.inputs)
        end = middle + len(entry.outputs)
        record = (
            entry.kind,
            entry.phase,
            entry.level,
            entry.name,
            entry.model,
            entry.module,
            entry.caller,
            entry.source,
            entry.nested,
            entry in live or entry.kind is Kind.COLLECTIVE,
            slots[start:middle],
            slots[middle:end],
            entry.kernels,
        )
        records.append(_new(Record, record))
    for entry in entries:
        entry.release()
    digests = [reading.digest for reading in readings]
    stats = table([reading.stats for reading in readings])
    return Frozen(tuple(records), collect(digests), stats, Pending in map(type, digests))


def _slots(readings: list[Reading]) -> tuple[Slot, ...]:
    positions: dict[Reading | None, int] = {}
    slots = []
    for position, reading in enumerate(readings):
        slot = (
            reading.name,
            reading.role,
            reading.dtype,
            reading.shape,
            reading.device,
            reading.strides,
            reading.text,
            0 if reading.writer is None else position - positions.get(reading.writer, position),
            0 if reading.seen is None else position - positions.get(reading.seen, position),
            reading.placement,
        )
        slots.append(_new(Slot, slot))
        positions[reading] = position
    return tuple(slots)
