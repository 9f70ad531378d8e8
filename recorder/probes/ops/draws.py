"""Which lines drew from the default generators before the first step.

The ops that build a model are not kept, and one extra draw among them explains a lot.
"""

from collections import deque

from tracetui.trace.records import Kind, Level, Phase, Role

from ...buffer.entries import Entry, Reading

FIRST_KEPT = 200
LAST_KEPT = 20


class SetupDraws:
    def __init__(self) -> None:
        self._first: list[Reading] = []
        self._last: deque[Reading] = deque(maxlen=LAST_KEPT)
        self._source: str | None = None

    def note(self, op: Entry, state: Reading) -> None:
        """Draws in a row from one line count as one."""
        if op.source is None or op.source == self._source:
            return
        self._source = op.source
        shape = next((each.shape for each in op.inputs if each.role is not Role.VALUE), ())
        text = f"{op.name} {list(shape)}"
        reading = Reading(op.source, Role.VALUE, "hash", text=text, digest=state.digest)
        (self._first if len(self._first) < FIRST_KEPT else self._last).append(reading)

    def report(self, _: int, entries: list[Entry]) -> None:
        if self._first:
            draws = [*self._first, *self._last]
            entries.insert(0, Entry(Kind.CONTEXT, Phase.DATA, Level.KERNEL, "draws", inputs=draws))
            self._first.clear()
            self._last.clear()
