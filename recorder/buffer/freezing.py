"""Turn a step's entries into the store's records, reusing the last step's where they are equal."""

from collections.abc import Callable
from itertools import accumulate, chain, count, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracetui.trace.records import Kind, Level, Phase, Record, Slot

from ..tensors.digest.deferred import Pending, collect
from ..tensors.magnitudes import table
from .entries import Entry, Reading, ancestry

_WORK = (Kind.OP, Kind.COLLECTIVE)
_LINKS = ("writer", "seen")
_SIDES = ("inputs", "outputs")

# One list for each field. Rows would be objects for the garbage collector to count and walk.
Columns = dict[str, list[Any]]


class Frozen(NamedTuple):
    records: tuple[Record, ...]
    digests: Callable[[], NDArray[np.uint64]]  # waits for the device, so the writer calls it
    stats: NDArray[np.float64] | None
    on_device: bool  # whether there is anything to wait for


class Freezer:
    def __init__(self) -> None:
        self._structure: tuple[Columns, Columns] | None = None
        self._records: tuple[Record, ...] = ()

    def freeze(self, entries: list[Entry], level: Level) -> Frozen:
        """Turn entries into records of at most this level, and release them."""
        within = [entry for entry in entries if entry.level <= level]
        live = ancestry([entry for entry in within if entry.kind not in _WORK])
        kept = [entry for entry in within if not entry.before_start or entry in live]
        # A model's starting state is read when it first runs, which may be in mid-step.
        init = Phase.INIT
        kept = [e for e in kept if e.phase is init] + [e for e in kept if e.phase is not init]

        readings = list(chain.from_iterable(chain.from_iterable(map(attrgetter(*_SIDES), kept))))
        structure = _record_columns(kept, live), _slot_columns(readings)
        if structure != self._structure:
            self._structure, self._records = structure, _records(*structure)
        for entry in entries:
            entry.release()
        digests, stats = _column(readings, "digest"), table(_column(readings, "stats"))
        return Frozen(self._records, collect(digests), stats, Pending in map(type, digests))


def _column(rows: list[Entry] | list[Reading], field: str) -> list[Any]:
    return list(map(attrgetter(field), rows))


def _record_columns(entries: list[Entry], live: set[Entry]) -> Columns:
    """In place of a record's slots stands their number."""
    collective = Kind.COLLECTIVE
    columns = {field: _column(entries, field) for field in Record._fields if field != "live"}
    columns["live"] = [entry in live or entry.kind is collective for entry in entries]
    return columns | {side: list(map(len, columns[side])) for side in _SIDES}


def _slot_columns(readings: list[Reading]) -> Columns:
    """In place of a link stands the position that it leads to, or None."""
    positions = dict(zip(readings, count()))
    columns = {field: _column(readings, field) for field in Slot._fields}
    return columns | {link: list(map(positions.get, columns[link])) for link in _LINKS}


def _records(records: Columns, slots: Columns) -> tuple[Record, ...]:
    backwards = {
        link: [0 if to is None or to > at else at - to for at, to in enumerate(slots[link])]
        for link in _LINKS
    }
    rows = _rows(Slot, slots | backwards)
    sizes = chain.from_iterable(zip(*(records[side] for side in _SIDES), strict=True))
    ends = list(accumulate(sizes))
    sides = [rows[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return _rows(Record, records | {"inputs": sides[::2], "outputs": sides[1::2]})


def _rows(kind: type[Record] | type[Slot], columns: Columns) -> tuple[Any, ...]:
    rows = zip(*(columns[field] for field in kind._fields), strict=True)
    # Twice as fast as a named tuple's own constructor.
    return tuple(map(tuple.__new__, repeat(kind), rows))
