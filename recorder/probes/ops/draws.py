"""Which lines drew from the default generators before the first step.

The ops that build a model are not kept, and one extra draw among them explains a lot.
"""

from collections import deque

from tracetui.trace.records import Kind, Level, Phase, Role

from ...buffer.columns import RecordColumns
from ...buffer.records import OpenRecord, OpenSlot, value_slot

FIRST_KEPT = 200
LAST_KEPT = 20


class SetupDraws:
    def __init__(self) -> None:
        self._first: list[OpenSlot] = []
        self._last: deque[OpenSlot] = deque(maxlen=LAST_KEPT)
        self._source: str | None = None

    def note(self, op: OpenRecord, state: OpenSlot) -> None:
        """Draws in a row from one line count as one."""
        if op.source is None or op.source == self._source:
            return
        self._source = op.source
        shape = next(
            (each.site.shape for each in op.inputs if each.site.role is not Role.VALUE), ()
        )
        text = f"{op.name} {list(shape)}"
        slot = value_slot(op.source, "hash", state.digest, text)
        (self._first if len(self._first) < FIRST_KEPT else self._last).append(slot)

    def report(self, _: int, part: RecordColumns) -> None:
        if self._first:
            draws = [*self._first, *self._last]
            part.add(OpenRecord(Kind.CONTEXT, Phase.DATA, Level.KERNEL, "draws", inputs=draws))
            part.rearrange(0, [len(part) - 1, *range(len(part) - 1)])
            self._first.clear()
            self._last.clear()
