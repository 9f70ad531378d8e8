"""One run's other steps: what led up to the origin often lies before it."""

from collections.abc import Callable, Hashable, Iterator

from tracetui.comparison.step.events import Event, events_of
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Setting
from tracetui.trace.records import Kind, Level, Record, Step
from tracetui.trace.vocabulary import RecordName

from .hazards import values_of

# No rule searches more steps than these, however long the run.
NEARBY_STEPS = 30
EARLIEST_STEPS = 200

Recorded = tuple[Record, list[int]]  # with its digests


def call_site(record: Record) -> Hashable:
    return record.kind, record.name, record.model, record.module, record.source


class History:
    """One run's steps, in A's numbering. One that is missing or damaged holds nothing."""

    def __init__(self, name: str, trace: RankTrace, offset: int) -> None:
        self.name, self.trace, self.offset = name, trace, offset
        self.first = int(trace.index["step"][0]) + offset
        self._contexts: dict[tuple[int, str], dict[str, Setting]] = {}
        self._calls: dict[tuple[int, Hashable], list[Recorded]] = {}

    def read(self, number: int) -> Step | None:
        return self.trace.get(number - self.offset)

    def events(self, number: int, wanted: Callable[[Record], bool]) -> list[Event]:
        step = self.read(number)
        return [] if step is None else events_of(self.trace, step, wanted)

    def records(self, number: int) -> Iterator[Recorded]:
        """A step's records with their digests, which is far cheaper than its events."""
        step = self.read(number)
        if step is None:
            return
        at = 0
        for record in step.records:
            start, at = at, at + len(record.inputs) + len(record.outputs)
            yield record, step.digests[start:at].tolist()

    def calls(self, number: int, like: Record) -> list[Recorded]:
        """What the same line of the same module did in that step."""
        site = call_site(like)
        if (number, site) not in self._calls:
            found = [each for each in self.records(number) if call_site(each[0]) == site]
            self._calls[number, site] = found
        return self._calls[number, site]

    def context(self, number: int, name: str) -> dict[str, Setting]:
        if (number, name) not in self._contexts:
            found = (
                values_of(record, digests)
                for record, digests in self.records(number)
                if record.kind is Kind.CONTEXT and record.name == name
            )
            self._contexts[number, name] = next(found, {})
        return self._contexts[number, name]

    def generator(self, number: int, name: str) -> Setting:
        """The state of a global generator as this step began; None if that is not known."""
        return self.context(number, RecordName.RNG).get(name)

    def drew(self, number: int, name: str) -> bool:
        """Whether the generator advanced between this step's start and the next one's."""
        states = self.generator(number, name), self.generator(number + 1, name)
        return None not in states and states[0] != states[1]

    def has_every_op(self, number: int) -> bool:
        step = self.read(number)
        return step is not None and step.level is Level.KERNEL and not self.trace.header.only

    def around(self, number: int) -> list[int]:
        """The steps worth searching: the neighbours, nearest first, and the run's first ones."""
        near = [number + sign * gap for gap in range(1, NEARBY_STEPS) for sign in (-1, 1)]
        steps = dict.fromkeys([*near, *range(self.first, self.first + EARLIEST_STEPS)])
        return [step for step in steps if step != number and step >= self.first]
