"""Records which lines gave a run that loaded a checkpoint its starting values, at kernel level.

The ops themselves are dropped from the trace, since they come before the run starts.
"""

from collections import deque

from tracetui.trace.records import STATE_KINDS, Kind, Level, Phase, Role
from tracetui.trace.vocabulary import RecordName

from ..buffer.records import OpenRecord, OpenSlot
from ..buffer.step_buffer import StepBuffer
from ..core.listeners import Listener

MOST_WRITES = 4_000  # the latest


class SetupWrites(Listener):
    """Adds a record of the lines whose ops, before the first step, wrote state-shaped tensors."""

    def before_write(self, step: int, part: StepBuffer) -> None:
        sites, slots = part.sites, part.slots
        if not (sites and any(site.before_start for site in sites)):
            return
        if not any(site.kind is Kind.LOAD for site in sites):
            return
        shapes = {
            slots.sites[row].shape
            for at, site in enumerate(sites)
            if site.kind in STATE_KINDS and site.phase is Phase.INIT
            for row in part.rows_of(at)
        }
        writes: deque[OpenSlot] = deque(maxlen=MOST_WRITES)
        for at, site in enumerate(sites):
            for row in part.rows_of(at)[part.input_counts[at] :] if site.before_start else ():
                slot = slots.sites[row]
                if site.source and slot.role is Role.TENSOR and slot.shape in shapes:
                    writes.append(OpenSlot(slot._replace(name=site.source), slots.digests[row]))
        if writes:
            record = OpenRecord(Kind.CONTEXT, Phase.DATA, Level.KERNEL, RecordName.SETUP_WRITES)
            record.inputs = list(writes)
            part.add(record)
            part.move_to_front(len(part) - 1)
