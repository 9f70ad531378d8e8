"""A copy of the open step so far, taken from another thread while training stands still."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tracetui.trace.records import STATE_KINDS, Kind, Level, Phase, Step
from tracetui.trace.vocabulary import RecordName

from ..buffer.records import OpenRecord
from ..buffer.step_buffer import StepBuffer
from .freezing import Freezer
from .sink import Sink


class StepProgress(NamedTuple):
    """Counters that change whenever the open step does."""

    parts_taken: int
    number: int
    revision: int
    records: int


@dataclass(frozen=True)
class Drafts:
    """Takes drafts of the step that this buffer holds."""

    sink: Sink
    buffer: StepBuffer
    open_step: Callable[[], tuple[int, int]]  # its number, and how many records surely are its
    level_at: Callable[[int], Level]
    is_loss_only: Callable[[int], bool]

    def progress(self) -> StepProgress:
        buffer = self.buffer
        return StepProgress(buffer.parts_taken, self.open_step()[0], buffer.revision, len(buffer))

    def take(self) -> Step | None:
        """The step so far. None if it moves meanwhile, or if its digests are on a device."""
        before, sink = self.progress(), self.sink
        if before.parts_taken != sink.parts_given or sink.ended_step == before.number:
            return None
        if (draft := self.buffer.snapshot()) is None:
            return None
        # State is read as a step ends, and whether this one has ended is not known yet.
        own = enumerate(draft.sites[: self.open_step()[1]])
        draft.rearrange(
            0, [at for at, site in own if site.kind not in STATE_KINDS or site.phase is Phase.INIT]
        )
        if len(draft) and self.is_loss_only(before.number):
            draft.add(OpenRecord(Kind.CONTEXT, Phase.DATA, Level.STEP, RecordName.LOSS_ONLY))
        slots = draft.slots
        if not len(draft) or not all(isinstance(digest, int) for digest in slots.digests):
            return None
        slots.payloads[:] = [None] * len(slots.payloads)  # fetching them would wait for a device
        level = self.level_at(before.number)
        frozen = Freezer().freeze(draft, level)
        step = Step(before.number, level, False, frozen.records, frozen.digests())
        return step if self.progress() == before else None
