"""Find the line that drew from torch's generator in one run and not in the other."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tracetui.comparison.step.events import Event, Value
from tracetui.report.words import module_words
from tracetui.trace.records import Kind, Record, Role

from .case import SEED_SLOT, STATE_SLOT
from .history import History

SETUP_RECORD = "draws"
# DataLoader takes its base seed, and its sampler's, with this op.
LOADER_DRAW = "aten.random_"
# Ops and module classes that draw in training mode alone.
_DROPOUT = re.compile(r"drop|bernoulli_|rrelu|attention|stochasticdepth", re.IGNORECASE)


class Draw(NamedTuple):
    what: str
    source: str | None
    kind: Hashable  # equal for draws that take equally much
    state: int  # of the generator before it
    trainee: str | None = None  # the dropout that made it, in training mode in a validation pass

    @property
    def words(self) -> str:
        what = self.what
        if what == LOADER_DRAW and self.source:
            return f"{what} at {self.source}, as each new DataLoader iterator does for its seed"
        return f"{what} at {self.source}" if self.source else what


def slot_of(event: Event | None, name: str) -> Value | None:
    return next((v for v in event.values if v.slot.name == name), None) if event else None


def is_on(event: Event | None, flag: str) -> bool:
    value = slot_of(event, flag)
    return value is not None and bool(value.digest)


def _trainees(events: list[Event]) -> dict[Event, str]:
    """Dropout's ops and results in a pass that trains nothing, with the module left training."""
    found: dict[Event, str] = {}
    trains: dict[tuple[str | None, str | None], bool] = {}
    validates = False
    for event in events:
        record = event.record
        if not record.nested:
            learns = is_on(event, "training") and is_on(event, "grad enabled")
            validates = record.kind is Kind.INPUT and not learns
        place = record.model, record.module
        if record.kind is Kind.INPUT:
            trains[place] = is_on(event, "training")
        elif validates and trains.get(place) and _DROPOUT.search(record.name):
            found[event] = module_words(*place)
    return found


def really_draws(event: Event) -> bool:
    """Some ops are tagged as random, and draw only when an argument says so."""
    if event.record.kind is not Kind.OP or slot_of(event, STATE_SLOT) is None:
        return False
    if "attention" in event.record.name and event.record.name.startswith("aten."):
        dropout = slot_of(event, "dropout_p")
        return dropout is not None and bool(dropout.digest)
    training = slot_of(event, "training") or slot_of(event, "train")
    if training is None:
        return "rrelu" not in event.record.name
    return bool(training.digest)


def op_draws(events: list[Event], seed: int | None = None) -> Iterator[Draw]:
    """From the default generators, or from the one that has this seed."""
    trainees = _trainees(events)
    for event in events:
        state, own = slot_of(event, STATE_SLOT), slot_of(event, SEED_SLOT)
        if state and really_draws(event) and (own and own.digest) == seed:
            record = event.record
            sizes = tuple(slot.shape for slot in record.outputs)
            kind = record.name, record.module, sizes
            yield Draw(record.name, record.source, kind, state.digest, trainees.get(event))


def module_draws(events: list[Event]) -> Iterator[Draw]:
    """The innermost calls across which the generator moved."""
    last: tuple[Record, int] | None = None
    outermost: Record | None = None
    trainees = _trainees(events)
    for event in events:
        record, state = event.record, slot_of(event, STATE_SLOT)
        if state is None or record.kind not in (Kind.INPUT, Kind.OUTPUT):
            continue
        outermost = outermost if record.nested else record
        if record.nested and last is not None and last[1] != state.digest:
            module = record.module if record.kind is Kind.OUTPUT else record.caller
            sizes = tuple(slot.shape for slot in last[0].inputs if slot.role is Role.TENSOR)
            what = f"{module_words(record.model, module)}, in the pass"
            source, kind = (outermost or record).source, (record.model, module, sizes)
            yield Draw(what, source, kind, last[1], trainees.get(event))
        last = record, state.digest


def loader_draws(events: list[Event]) -> Iterator[Draw]:
    """A guess: each loop over a DataLoader takes a seed from the generator."""
    sources = (event.record.source for event in events if event.record.kind is Kind.BATCH)
    return (Draw("the DataLoader", source, "loader", 0) for source in dict.fromkeys(sources))


def setup_draws(side: History) -> list[Draw]:
    """Those before the first step, if that was recorded at kernel level."""
    return [
        Draw(slot.text.partition(" ")[0], slot.name, slot.text, digest)
        for record, digests in side.records(side.first)
        if record.kind is Kind.CONTEXT and record.name == SETUP_RECORD
        for slot, digest in zip(record.inputs, digests, strict=False)
    ]


def surplus(ours: list[Draw], theirs: list[Draw]) -> Draw | None:
    """Our first draw that they lack.

    Not by alignment, which pairs an extra draw with the next real one: both meet the same state.
    """
    shared = next(
        (at for at, (x, y) in enumerate(zip(ours, theirs, strict=False)) if x != y),
        min(len(ours), len(theirs)),
    )
    ours, theirs = ours[shared:], theirs[shared:]
    extra = Counter(each.kind for each in ours) - Counter(each.kind for each in theirs)
    lines = Counter(each.source for each in ours) - Counter(each.source for each in theirs)
    candidates = [each for each in ours if each.kind in extra]
    return min(candidates, key=lambda each: each.source not in lines, default=None)
