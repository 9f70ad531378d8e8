"""Read single steps for a picture, without the cost of aligning their records."""

from collections.abc import Callable, Iterator

from tracetui.comparison.plans import Records
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Record, Slot, Step

from ..comparison import Comparison


def read_sides(comparison: Comparison, rank: int, step: int) -> tuple[Step | None, Step | None]:
    """A's and B's, by A's numbering. A step that is absent or damaged is None."""
    if comparison.summary.guarantee is Guarantee.RESHARD:
        return None, None  # its runs share no step, and their ranks hold different shards
    sides: list[Step | None] = []
    offsets = 0, comparison.summary.compared.offset
    for trace, offset in zip(comparison.traces(rank), offsets, strict=True):
        try:
            sides.append(trace.read(step - offset) if trace else None)
        except (KeyError, TraceError):
            sides.append(None)
    return sides[0], sides[1]


def outputs_of(
    records: Records, wanted: Callable[[Record], bool]
) -> Iterator[tuple[Record, Slot, int]]:
    """Each output of the wanted records, with its place among the step's digests."""
    position = 0
    for record in records:
        position += len(record.inputs)
        if wanted(record):
            for index, slot in enumerate(record.outputs, position):
                yield record, slot, index
        position += len(record.outputs)
