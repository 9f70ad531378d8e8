"""Most ranks of a large run differ in just the same slots, so one of them is judged for all."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tracetui.trace.records import Kind, Record, Step

from .exchanges import differing_exchanges
from .judgement import StepDiff
from .sighting import Sighting

MOST_PRECEDENTS = 64


@dataclass(frozen=True)
class Pattern:
    step: int
    layout: int  # the id of `records`, which no other tuple can take while they are held here
    differing: bytes  # a bit for each slot
    records: tuple[Record, ...] = field(compare=False)


class Outcome(NamedTuple):
    seen: Sighting
    healed: bool


def pattern_of(a: Step, b: Step) -> Pattern | None:
    """None unless the differing slots say all that there is to say."""
    if a.records is not b.records or not (a.complete and b.complete):
        return None
    differing = np.packbits(a.digests != b.digests).tobytes()
    return Pattern(a.number, id(a.records), differing, a.records)


class VerdictCache:
    def __init__(self) -> None:
        self._known: dict[Pattern | None, Outcome] = {}

    def get(self, pattern: Pattern | None) -> Outcome | None:
        return self._known.get(pattern)

    def add(self, pattern: Pattern | None, diff: StepDiff, outcome: Outcome) -> None:
        # These two are judged by the rank's neighbouring steps as well.
        exchanges = (pair.record.kind for pair in differing_exchanges(diff.pairs))
        stands_alone = not diff.only_ends_differently and Kind.COLLECTIVE not in exchanges
        if pattern is not None and stands_alone and len(self._known) < MOST_PRECEDENTS:
            self._known[pattern] = outcome
