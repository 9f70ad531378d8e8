"""Find the line that drew from torch's generator in one run and not in the other."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.events import Event, Value
from tracetui.trace.records import Kind, Record, Role
from tracetui.trace.vocabulary import RecordName, SlotName, drawing_op

from .facts import added_differs, added_value, is_training
from .history import History

# DataLoader takes its base seed, and its sampler's, with this op.
LOADER_OP = "aten.random_"
# Ops and module classes that draw in training mode alone.
_DROPOUT = re.compile(r"drop|bernoulli_|rrelu|attention|stochasticdepth", re.IGNORECASE)

ModuleName = tuple[str | None, str | None]  # the model, and the module in it


@dataclass(frozen=True)
class Draw:
    """A draw by an op, or by a module. With neither, it is assumed of a loop over a DataLoader."""

    op: str | None
    module: ModuleName | None
    source: str | None
    amount: Hashable = field(repr=False)  # equal for draws that take equally much
    state: int = field(repr=False)  # of the generator before it
    training_dropout: ModuleName | None = None  # it drew in a pass that trains nothing

    @property
    def is_assumed(self) -> bool:
        return self.op is None and self.module is None


def _argument(event: Event, name: str) -> Value | None:
    return next((value for value in event.values if value.slot.name == name), None)


def _training_dropouts(events: list[Event]) -> dict[Event, ModuleName]:
    """Dropout's ops and results in a pass that trains nothing, with the module left training."""
    found: dict[Event, ModuleName] = {}
    trains: dict[ModuleName, bool] = {}
    validates = False
    for event in events:
        record = event.record
        if not record.nested:
            grad = added_value(event, SlotName.GRAD_ENABLED)
            learns = is_training(event) and grad is not None and grad.digest
            validates = record.kind is Kind.INPUT and not learns
        module = record.model, record.module
        if record.kind is Kind.INPUT:
            trains[module] = is_training(event)
        elif validates and trains.get(module) and _DROPOUT.search(record.name):
            found[event] = module
    return found


def _is_a_draw(event: Event) -> bool:
    """Some ops are tagged as random, and draw only when an argument says so."""
    if event.record.kind is not Kind.OP or added_value(event, SlotName.RNG) is None:
        return False
    if "attention" in event.record.name and event.record.name.startswith("aten."):
        dropout = _argument(event, "dropout_p")
        return dropout is not None and bool(dropout.digest)
    training = _argument(event, "training") or _argument(event, "train")
    if training is None:
        return "rrelu" not in event.record.name
    return bool(training.digest)


def drew_differently(pair: Pair) -> bool:
    """Whether it is a random op whose generator's state differs."""
    return bool(pair.differing) and _is_a_draw(pair.event) and added_differs(pair, SlotName.RNG)


def op_draws(events: list[Event], seed: int | None = None) -> Iterator[Draw]:
    """The draws from the default generators, or from the one that has this seed."""
    dropouts = _training_dropouts(events)
    for event in events:
        state, own = added_value(event, SlotName.RNG), added_value(event, SlotName.GENERATOR_SEED)
        if state and _is_a_draw(event) and (own and own.digest) == seed:
            record = event.record
            amount = record.name, record.module, tuple(slot.shape for slot in record.outputs)
            yield Draw(record.name, None, record.source, amount, state.digest, dropouts.get(event))


def module_draws(events: list[Event]) -> Iterator[Draw]:
    """The innermost calls across which the generator advanced."""
    last: tuple[Record, int] | None = None
    outermost: Record | None = None
    dropouts = _training_dropouts(events)
    for event in events:
        record, state = event.record, added_value(event, SlotName.RNG)
        if state is None or record.kind not in (Kind.INPUT, Kind.OUTPUT):
            continue
        outermost = outermost if record.nested else record
        if record.nested and last is not None and last[1] != state.digest:
            module = record.model, record.module if record.kind is Kind.OUTPUT else record.caller
            sizes = tuple(slot.shape for slot in last[0].inputs if slot.role is Role.TENSOR)
            source = (outermost or record).source
            yield Draw(None, module, source, (module, sizes), last[1], dropouts.get(event))
        last = record, state.digest


def loader_draws(events: list[Event]) -> Iterator[Draw]:
    """A guess: each loop over a DataLoader takes a seed from the generator."""
    sources = (event.record.source for event in events if event.record.kind is Kind.BATCH)
    return (Draw(None, None, source, None, 0) for source in dict.fromkeys(sources))


def setup_draws(side: History) -> list[Draw]:
    """The draws before the first step, if that was recorded at kernel level."""
    return [
        Draw(drawing_op(slot), None, slot.name, slot.text, digest)
        for record, digests in side.records(side.first)
        if record.kind is Kind.CONTEXT and record.name == RecordName.SETUP_DRAWS
        for slot, digest in zip(record.inputs, digests, strict=False)
    ]


def first_extra(ours: list[Draw], theirs: list[Draw]) -> Draw | None:
    """Our first draw that they lack.

    Not by alignment, which pairs an extra draw with the next real one: both see the same state.
    """
    shared = next(
        (at for at, (x, y) in enumerate(zip(ours, theirs, strict=False)) if x != y),
        min(len(ours), len(theirs)),
    )
    ours, theirs = ours[shared:], theirs[shared:]
    extra = Counter(each.amount for each in ours) - Counter(each.amount for each in theirs)
    lines = Counter(each.source for each in ours) - Counter(each.source for each in theirs)
    candidates = [each for each in ours if each.amount in extra]
    return min(candidates, key=lambda each: each.source not in lines, default=None)
