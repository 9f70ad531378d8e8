"""Judges a step by an earlier one of the same layouts, where the index cannot.

A renamed module or a timer in the batch changes every step's hash. One such step is judged in
full. Another is equal if the slots that were equal there are equal here too.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracetui.trace.records import Kind, Phase, Record, Role, Step, decides

from .step.collectives import CollectiveId, collective_id, differing_inputs
from .step.events import Plans, Records, is_always_read, lacks_state
from .step.judgement import StepDiff
from .step.origin import Origin, OriginKind

MOST_PATTERNS = 64
# What one run alone has of these is no difference, whatever its bits.
_HARMLESS_ALONE = frozenset(Kind) - {Kind.GRADIENT}


class _Pattern(NamedTuple):
    in_a: NDArray[np.intp]
    in_b: NDArray[np.intp]
    records: tuple[tuple[Record, ...], ...]  # held, so that no other tuple can take their ids


class EqualPatterns:
    """Shared by all ranks of a comparison."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], _Pattern] = {}

    def proves_equal(self, a: Step, b: Step) -> bool:
        known = self._known.get((id(a.records), id(b.records)))
        if known is None or not (a.complete and b.complete):
            return False
        return np.array_equal(a.digests[known.in_a], b.digests[known.in_b])

    def learn(self, a: Step, b: Step, diff: StepDiff) -> None:
        """From a step in which nothing counted, by itself and with nothing waived."""
        key = id(a.records), id(b.records)
        if not diff.whole or (key not in self._known and len(self._known) >= MOST_PATTERNS):
            return
        ours, theirs = (
            {value: at for at, value in enumerate(v for event in side for v in event.values)}
            for side in diff.sides
        )
        if (len(ours), len(theirs)) != (len(a.digests), len(b.digests)):
            return  # some records were left out, or came from the step before
        places = []
        for pair in diff.pairs:
            record = pair.record
            if record.phase is Phase.INIT or not (pair.is_shared or record.kind in _HARMLESS_ALONE):
                return
            both = ((x, y) for x, y in pair.values if x and y and (x.decides or y.decides))
            places += [(ours[x], theirs[y]) for x, y in both if not x.differs_from(y)]
        in_a, in_b = np.array(places, np.intp).reshape(-1, 2).T
        self._known[key] = _Pattern(in_a, in_b, (a.records, b.records))


@dataclass(frozen=True)
class DifferingStep:
    """What is kept of a step that differs: thousands of ranks cannot all hold their steps."""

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
            {collective_id(pair.event): pair.position for pair in received},
            is_received,
            record.kind is Kind.GRADIENT,
            differing_inputs(diff.pairs),
        )


@dataclass
class VerdictCache:
    """Most ranks of a large run differ in the very same slots, so one is judged for all."""

    # An entry holds its records, so that no other tuple can take the id in its key.
    differing: dict[Hashable, tuple[DifferingStep, tuple[Record, ...]]] = field(
        default_factory=dict
    )
    equal: EqualPatterns = field(default_factory=EqualPatterns)


def slot_pattern(a: Step, b: Step) -> Hashable:
    """Which slots differ. None unless that is all that sets the steps apart."""
    if a.records is not b.records or not (a.complete and b.complete):
        return None
    return a.number, id(a.records), np.packbits(a.digests != b.digests).tobytes()


def _deciding(records: Records) -> tuple[list[Hashable], NDArray[np.intp]]:
    """Of the slots that every step holds: what each is, and its place among the digests."""
    identities: list[Hashable] = []
    places, at = [], 0
    for record in records:
        slots = record.inputs + record.outputs
        for own, slot in enumerate(slots) if is_always_read(record) else ():
            is_output = own >= len(record.inputs)
            if slot.role is not Role.HELD and decides(record, slot, is_output=is_output):
                where = record.kind, record.name, record.model, record.module
                identities.append((*where, slot.name, slot.dtype, slot.shape, slot.text))
                places.append(at + own)
        at += len(slots)
    return identities, np.array(places, np.intp)


_DECIDING = Plans(_deciding)


def are_plainly_equal(a: Step, b: Step) -> bool:
    """Whether a step with unread state equals the other, by a test that needs no alignment."""
    if not lacks_state(a, b):
        return False
    (ours, in_a), (theirs, in_b) = _DECIDING.of(a), _DECIDING.of(b)
    return ours == theirs and np.array_equal(a.digests[in_a], b.digests[in_b])
