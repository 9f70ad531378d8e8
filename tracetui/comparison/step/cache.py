"""What is kept of a step that differs, so that thousands of ranks need not hold their steps."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from tracetui.trace.records import Kind, Record, Step

from .exchanges import CollectiveId, differing_collectives, differing_inputs, exchange_of
from .judgement import StepDiff
from .origin import Origin, OriginKind

MOST_PATTERNS = 64


@dataclass(frozen=True)
class DifferingStep:
    step: int
    position: int  # of the origin
    key: Hashable  # equal on ranks that have the same origin
    healed: bool
    received: dict[CollectiveId, int]  # collectives that may have brought it, and their positions
    surely_received: bool
    is_past_reduce: bool  # first seen in a gradient as the optimizer gets it
    sent: dict[CollectiveId, int]  # collectives to which this rank gave different bits

    @classmethod
    def of(cls, diff: StepDiff, origin: Origin) -> "DifferingStep":
        record = origin.pair.record
        is_received = origin.kind is OriginKind.RECEIVED
        received = filter(None, (diff.suspect_collective, origin.pair if is_received else None))
        return cls(
            diff.number,
            origin.pair.position,
            (diff.number, origin.kind, record.kind, record.phase, record.module, record.name),
            diff.healed,
            {exchange_of(pair.event): pair.position for pair in received},
            is_received,
            record.kind is Kind.GRADIENT,
            differing_inputs(diff.pairs),
        )


@dataclass(frozen=True)
class SlotPattern:
    """Which slots differ between two steps of one layout."""

    step: int
    layout: int  # the id of `records`, which no other tuple can take while they are held here
    differing: bytes  # a bit for each slot
    records: tuple[Record, ...] = field(compare=False)

    @classmethod
    def of(cls, a: Step, b: Step) -> "SlotPattern | None":
        """None unless the differing slots are all that sets the steps apart."""
        if a.records is not b.records or not (a.complete and b.complete):
            return None
        differing = np.packbits(a.digests != b.digests).tobytes()
        return cls(a.number, id(a.records), differing, a.records)


class VerdictCache:
    """Most ranks of a large run differ in the very same slots, so one is judged for all."""

    def __init__(self) -> None:
        self._known: dict[SlotPattern | None, DifferingStep] = {}

    def get(self, pattern: SlotPattern | None) -> DifferingStep | None:
        return self._known.get(pattern)

    def add(self, pattern: SlotPattern | None, diff: StepDiff, found: DifferingStep) -> None:
        # These two cases are judged by the rank's neighbouring steps as well.
        kinds = (pair.record.kind for pair in differing_collectives(diff.pairs))
        is_self_contained = not diff.only_ends_differently and Kind.COLLECTIVE not in kinds
        if pattern is not None and is_self_contained and len(self._known) < MOST_PATTERNS:
            self._known[pattern] = found
