"""Turn the buffer's columns into the trace's records, rebuilding only what has changed."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracetui.trace.records import Kind, Level, Phase, Record, Slot
from tracetui.trace.sketch import Sketches

from ..buffer.records import Pending
from ..buffer.step_buffer import StepBuffer
from ..tensors.digest.deferred import collect
from ..tensors.sketch.sketcher import collect_sketches
from ..tensors.slots import Table, stats_table

_WORK = (Kind.OP, Kind.COLLECTIVE)
_SHARED_FIELDS = Record._fields.index("live")  # those before it are a RecordSite's too
_new = tuple.__new__  # twice as fast as a named tuple's own constructor

T = TypeVar("T")


class Frozen(NamedTuple):
    """A step, or a part of one, as the trace's writer takes it."""

    records: tuple[Record, ...]
    digests: Callable[[], NDArray[np.uint64]]  # waits for the device, so the writer calls it
    stats: Table | Callable[[], Table] | None
    on_device: bool  # whether there is anything to wait for
    sketches: Callable[[], Sketches] | None = None  # it waits too


class Freezer:
    """Turns a step's columns into the trace's records.

    A cache of the last step's structure. Its columns compare as integers and as pointers.
    """

    def __init__(self) -> None:
        self._graph: object = None
        self._selection = _Selection(StepBuffer(), Level.STEP)
        self._slot_sites: list[Slot] | None = None
        self._records: tuple[Record, ...] = ()

    def freeze(self, part: StepBuffer, level: Level) -> Frozen:
        """The records of at most this level. `part` must not change afterwards."""
        slots, row = part.slots, part.slot_rows().get
        links = list(map(row, slots.writers)), list(map(row, slots.seen))
        graph = level, part.sites, part.input_counts, part.ends, links
        if graph != self._graph:
            self._graph, self._selection, self._slot_sites = graph, _Selection(part, level), None
        selection = self._selection
        if slots.sites != self._slot_sites:  # on their own when only shapes have changed
            self._slot_sites, self._records = slots.sites, selection.records(part)
        digests, payloads = selection.of(slots.digests), selection.of(slots.payloads)
        stats, sketches = None, None
        if any(payloads):
            stats = stats_table([each.stats if each else None for each in payloads])
            sketches = collect_sketches([each.sketch if each else None for each in payloads])
        on_device = Pending in map(type, digests)
        return Frozen(self._records, collect(digests), stats, on_device, sketches)


class _Selection:
    """Which records are written and in which order, which are live, and how their slots link."""

    def __init__(self, part: StepBuffer, level: Level) -> None:
        sites = part.sites
        within = [at for at, site in enumerate(sites) if site.level <= level]
        self._live = part.ancestry(at for at in within if sites[at].kind not in _WORK)
        self._positions = [at for at in within if not sites[at].before_start or at in self._live]
        # A model's starting state is read when it first runs, which may be in mid-step.
        self._positions.sort(key=lambda at: sites[at].phase is not Phase.INIT)
        self._rows: list[int] | None = None  # None for all of them, in their order
        if self._positions != list(range(len(part))):
            self._rows = [row for at in self._positions for row in part.rows_of(at)]
        places = dict(zip(self.of(part.slots.ids), count()))
        self._writers, self._seen = (
            [max(at - places[to], 0) if to in places else 0 for at, to in enumerate(self.of(links))]
            for links in (part.slots.writers, part.slots.seen)
        )

    def of(self, column: list[T]) -> list[T]:
        """The cells of a slot column that are written."""
        return column if self._rows is None else [column[row] for row in self._rows]

    def records(self, part: StepBuffer) -> tuple[Record, ...]:
        linked = zip(self.of(part.slots.sites), self._writers, self._seen, strict=True)
        slots = tuple(
            [
                _new(Slot, (*site[:-3], writer, seen, site.placement)) if writer or seen else site
                for site, writer, seen in linked
            ]
        )
        records, end, collective = [], 0, Kind.COLLECTIVE
        for at in self._positions:
            site, start = part.sites[at], end
            split, end = start + part.input_counts[at], start + part.ends[at] - part.first_row(at)
            live = at in self._live or site.kind is collective
            own = live, slots[start:split], slots[split:end], site.kernels
            records.append(_new(Record, site[:_SHARED_FIELDS] + own))
        return tuple(records)
