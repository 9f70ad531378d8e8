"""A copy of the open step so far, taken from another thread while training stands still."""

from dataclasses import replace
from typing import NamedTuple

from tracetui.trace.records import STATE_KINDS, Phase, Step

from ..buffer.entries import Entry, Reading
from ..buffer.freezing import Freezer
from ..core.steps import Steps
from ..options import Options
from .sink import Sink


class Progress(NamedTuple):
    """Changes whenever the open step does."""

    parts_taken: int
    number: int
    journal: int
    entries: int


class Drafts:
    def __init__(self, options: Options, sink: Sink, steps: Steps) -> None:
        self._options = options
        self._sink = sink
        self._steps = steps
        self._taken = 0
        steps.before_write.insert(0, self._count_part)

    def _count_part(self, number: int, entries: list[Entry]) -> None:
        self._taken += 1

    def progress(self) -> Progress:
        entries = self._steps.journal.entries
        return Progress(self._taken, self._steps.number, id(entries), len(entries))

    def take(self) -> Step | None:
        """None if the step moves meanwhile, or if its digests are still on a device."""
        before = self.progress()
        if self._taken != self._sink.parts_given or self._sink.ended_step == before.number:
            return None
        # State is read as a step ends, and whether this one has ended is not known yet.
        entries = _copies(
            [
                entry
                for entry in self._steps.journal.entries[: self._steps.own_entries]
                if entry.kind not in STATE_KINDS or entry.phase is Phase.INIT
            ]
        )
        digests = (reading.digest for entry in entries for reading in entry.readings())
        if not entries or not all(isinstance(digest, int) for digest in digests):
            return None
        level = self._options.on_rank(self._sink.note_place()[0]).level_at(before.number)
        frozen = Freezer().freeze(entries, level)
        step = Step(before.number, level, False, frozen.records, frozen.digests())
        return step if self.progress() == before else None


def _copies(entries: list[Entry]) -> list[Entry]:
    """Freezing cuts the links of what it is given, and the training thread still needs them."""
    twins: dict[Reading | None, Reading] = {}
    copies = []
    for entry in entries:
        copy = replace(entry, inputs=[], outputs=[])
        for readings, copied in (entry.inputs, copy.inputs), (entry.outputs, copy.outputs):
            for reading in readings:
                writer, seen = twins.get(reading.writer), twins.get(reading.seen)
                twin = replace(reading, entry=copy, writer=writer, seen=seen, stats=None)
                twins[reading] = twin
                copied.append(twin)
        copies.append(copy)
    return copies
