"""What is remembered of one rank's differing step, so that the step itself can be let go."""

from collections.abc import Hashable
from dataclasses import dataclass

from tracetui.trace.records import Kind

from .exchanges import Exchange, differing_exchanges, exchange_of, sends_other_bits
from .judgement import StepDiff
from .origin import Origin, OriginKind


@dataclass(frozen=True)
class Sighting:
    step: int
    position: int  # of the origin
    place: Hashable  # equal on ranks with the same finding
    arrivals: dict[Exchange, int]  # collectives that may have brought it, and their positions
    surely_arrived: bool
    is_past_reduce: bool  # first seen in a gradient as the optimizer gets it
    sent: dict[Exchange, int]  # collectives to which this rank gave different bits


def sighting_of(diff: StepDiff, origin: Origin) -> Sighting:
    record = origin.pair.record
    arrived = origin.birth is OriginKind.RECEIVED
    arrivals = filter(None, (diff.possible_carrier, origin.pair if arrived else None))
    return Sighting(
        diff.number,
        origin.pair.position,
        (diff.number, origin.birth, record.kind, record.phase, record.module, record.name),
        {exchange_of(pair.event): pair.position for pair in arrivals},
        arrived,
        record.kind is Kind.GRADIENT,
        sent_in(diff),
    )


def sent_in(diff: StepDiff) -> dict[Exchange, int]:
    sending = [pair for pair in differing_exchanges(diff.pairs) if sends_other_bits(pair)]
    return {exchange_of(pair.event): pair.position for pair in reversed(sending)}
