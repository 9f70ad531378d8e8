"""What became of a piece of state between the original run and the resumed one.

The checkpoint may come from a run that was not recorded, so the resumed run's loads stand for it.
A piece is followed by its bits, and by its name only where the bits are gone or prove nothing.
"""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import islice, takewhile

from tracetui.comparison.step.align import Values
from tracetui.comparison.step.events import Value, is_starting_state
from tracetui.trace.metadata import CaveatCode
from tracetui.trace.records import Kind, Role
from tracetui.trace.vocabulary import SlotName

from .facts import Facts, History, fact
from .loads import (
    Entry,
    are_equal,
    bits_of,
    loads,
    loads_of_shape,
    saves_at_resume,
    written_at,
)
from .result import Evidence


@dataclass(frozen=True)
class StatePair:
    """A tensor or number of the starting state, as the two runs have it."""

    name: str  # what its key ends in
    wanted: Value
    found: Value | None
    holder: str | None = None  # what a script calls the object whose `load_state_dict` takes it

    @property
    def is_optimizers(self) -> bool:
        return self.wanted.event.record.kind is Kind.OPTIMIZER_STATE

    @property
    def is_plain(self) -> bool:
        """Whether something else may well have its bits: zeros, or a single number."""
        return not self.wanted.digest or math.prod(self.wanted.slot.shape) <= 1

    def has_name_of(self, entry: Entry) -> bool:
        """A part of a model may be loaded alone, and a wrapper adds a prefix."""
        ours, theirs = (
            [part.lstrip("_") for part in reversed(name.split("."))]
            for name in (self.name, entry.key)
        )
        return all(x == y for x, y in zip(ours, theirs, strict=False))

    def is_in(self, entry: Entry) -> bool:
        return are_equal(self.wanted, entry.value) and (
            not self.is_plain or self.has_name_of(entry)
        )


@fact
def _state(facts: Facts, side: History) -> list[Value]:
    """The run's weights and optimizer state where the resumed run starts."""
    pairs = (pair for pair in facts.diff.pairs if is_starting_state(pair.record))
    values = (facts.value_in(side, both) for pair in pairs for both in pair.values)
    found = [value for value in values if value is not None]
    if facts.step != facts.restored.first:  # the two were equal there
        events = facts.restored.events(facts.restored.first, is_starting_state)
        found += [value for event in events for value in event.values]
    return [value for value in found if value.is_tensor]


@fact
def _holders(facts: Facts) -> Counter[tuple[object, ...]]:
    """How many tensors of the resumed run's starting state have each bit pattern."""
    return Counter(map(bits_of, _state(facts, facts.restored)))


@fact
def _known_bits(facts: Facts) -> set[tuple[object, ...]]:
    return {bits_of(value) for value in _state(facts, facts.original) if value.digest}


@fact
def checkpoint_line(facts: Facts) -> str | None:
    """Where the checkpoint is read, if all of it was seen. It holds some of the other's state."""
    read = loads(facts, facts.restored).read
    values = [(each.line, each.value) for each in read if each.value is not None]
    if any(value.slot.role is Role.UNREAD for _, value in values):
        return None
    if any(each.code is CaveatCode.LOADS_CAPPED for each in facts.restored.trace.caveats):
        return None
    return next((line for line, value in values if bits_of(value) in _known_bits(facts)), None)


@fact
def _reads_whole_files(facts: Facts) -> bool:
    """The other libraries give only the keys that they are asked for."""
    return all(each.by == "torch.load" for each in loads(facts, facts.restored).read)


def fate(facts: Facts, piece: StatePair) -> Evidence | None:
    """None where the loads do not tell."""
    placement = piece.wanted.slot.placement
    if not facts.is_resumed or (placement and placement.whole != piece.wanted.slot.shape):
        return None  # a shard's digest is not that of the tensor in a file
    for stage in _lost_after_loading, _cast, _not_loaded, _not_in_file:
        if (found := stage(facts, piece)) is not None:
            return found
    return None


def _lost_after_loading(facts: Facts, piece: StatePair) -> Evidence | None:
    given = loads_of_shape(facts, piece.wanted.slot.shape).given
    is_optimizers = piece.is_optimizers
    arrived = [
        each for each in given if piece.is_in(each) and (each.held is not None or is_optimizers)
    ]
    # A target network may equal its model, and then one load serves only one of the two.
    served = _holders(facts)[bits_of(piece.wanted)]
    if len(arrived) <= served:
        return None
    load, dtype = arrived[-1], piece.wanted.slot.dtype
    held = piece.found if is_optimizers else load.held
    if held is not None and held.slot.dtype != dtype:
        other = held.slot.dtype
        return Evidence(
            "state-cast",
            dtype=dtype,
            to=other,
            line=load.line,
            by_load=True,
            by_optimizer=is_optimizers,
        )
    later = (each for each in reversed(given) if each.call > load.call)
    again = (
        each.line
        for each in later
        if each.value is not None and piece.has_name_of(each)
        if are_equal(each.value if is_optimizers else each.held, piece.found)
    )
    line = next(again, None) or written_at(facts, piece.found)
    line = None if line == load.line else line
    is_gone = is_optimizers and piece.found is None and line is None
    return Evidence("state-overwritten", loaded_at=load.line, line=line, is_gone=is_gone)


def _cast(facts: Facts, piece: StatePair) -> Evidence | None:
    """Its key has another dtype in the file, or on the way from there into the model."""
    read, given = loads_of_shape(facts, piece.wanted.slot.shape)
    slot = piece.wanted.slot

    def is_cast(entry: Entry) -> bool:
        value = entry.value
        if value is None or not (value.is_tensor and piece.wanted.is_tensor):
            return False
        is_like = value.slot.shape == slot.shape and value.slot.dtype != slot.dtype
        return is_like and piece.has_name_of(entry) and bits_of(value) not in _known_bits(facts)

    arrived = [e for e in given if is_cast(e) and (not e.held or are_equal(e.held, piece.found))]
    in_file = None if any(map(piece.is_in, read)) else next(filter(is_cast, read), None)
    entry = in_file or next(iter(arrived), None)
    if entry is None or entry.value is None or piece.found is None:
        return None
    dtype, key = entry.value.slot.dtype, in_file and in_file.key
    return Evidence("state-cast", dtype=slot.dtype, to=dtype, line=entry.line, key=key)


def _not_loaded(facts: Facts, piece: StatePair) -> Evidence | None:
    read, given = loads_of_shape(facts, piece.wanted.slot.shape)
    left_out = (
        each
        for each in given
        if each.value is None and piece.has_name_of(each) and are_equal(each.held, piece.found)
    )
    for missing in left_out:
        for stray in (e for e in given if e.call == missing.call and not e.held and piece.is_in(e)):
            shared = _shared_ending(stray.key, missing.key)
            return Evidence(
                "state-key-differs",
                line=missing.line,
                key=stray.key,
                expected=missing.key,
                old=stray.key.removesuffix(shared),
                new=missing.key.removesuffix(shared),
            )
    holders = [each for each in read if piece.is_in(each)]
    # The same bits under one key are another piece's, if the resumed run has them there.
    served = _holders(facts)[bits_of(piece.wanted)]
    if not holders or (not piece.is_plain and len(holders) <= served):
        return None
    entry = max(reversed(holders), key=piece.has_name_of)
    taken = (e for e in reversed(given) if e.value and piece.has_name_of(e))
    other = next((e for e in taken if are_equal(e.held, piece.found)), None)
    ending = entry.key[entry.key.find(".state.") :] if piece.is_optimizers else f".{piece.name}"
    under = entry.key.removesuffix(ending)
    return Evidence(
        "state-not-loaded",
        key=entry.key,
        holder=piece.holder,
        under=under if piece.holder and under != entry.key and under.isidentifier() else None,
        line=entry.line,
        other_line=other and other.line,
    )


def _shared_ending(a: str, b: str) -> str:
    both = zip(reversed(a.split(".")), reversed(b.split(".")), strict=False)
    return ".".join(reversed([x for x, _ in takewhile(lambda pair: pair[0] == pair[1], both)]))


def _not_in_file(facts: Facts, piece: StatePair) -> Evidence | None:
    read = loads_of_shape(facts, piece.wanted.slot.shape).read
    for entry in read if piece.found is not None else ():
        is_its_own = entry.value is not None and bits_of(entry.value) not in _known_bits(facts)
        if is_its_own and piece.has_name_of(entry) and are_equal(entry.value, piece.found):
            return Evidence("state-saved-otherwise", key=entry.key, line=entry.line)
    if (line := checkpoint_line(facts)) is None:
        return None
    for saved in filter(piece.is_in, saves_at_resume(facts)):
        if not any(each.key == saved.key for each in read):
            return Evidence("state-file-not-read", key=saved.key, line=saved.line)
    return Evidence("state-never-saved", line=line, is_by_key=not _reads_whole_files(facts))


def schedule_fate(facts: Facts) -> Evidence | None:
    """A scheduler's `load_state_dict` is not recorded, so only the file tells."""
    if (line := checkpoint_line(facts)) is None:
        return None
    read = loads(facts, facts.restored).read
    key = next((each.key for each in read if each.key.endswith("last_epoch")), None)
    is_known = key is not None or _reads_whole_files(facts)
    return Evidence("schedule-in-checkpoint", line=line, key=key) if is_known else None


def option_fate(facts: Facts, group: int, both: Values) -> Evidence | None:
    """What became of a value that a scheduler sets, and that differs in the first update."""
    wanted, found = (facts.value_in(side, both) for side in (facts.original, facts.restored))
    if facts.step != facts.restored.first or wanted is None:
        return None
    read, given = loads(facts, facts.restored)
    ending = f"param_groups.{group}.{wanted.slot.name}"
    taken = [each for each in given if each.key.endswith(ending)]
    if load := next((each for each in taken if are_equal(each.value, wanted)), None):
        return Evidence("schedule-overwritten", line=load.line)
    held = (each for each in read if each.key.endswith(ending) and are_equal(each.value, found))
    if not taken or (entry := next(held, None)) is None:
        return None
    return Evidence("schedule-saved-early", key=entry.key, line=entry.line)


def generator_fate(facts: Facts, name: str) -> list[Evidence]:
    """Only the digest of torch's state on the CPU is that of the tensor in a file."""
    if (line := checkpoint_line(facts)) is None:
        return []
    read = loads(facts, facts.restored).read
    states = {e.value.digest: e for e in read if e.value and e.value.slot.name == SlotName.RNG}
    if not states and _reads_whole_files(facts):
        return [Evidence("generator-in-checkpoint", line=line)]
    wanted = facts.original.generator(facts.restored.first, name)
    found = (each for digest, each in states.items() if f"{digest:016x}" == wanted)
    return [
        Evidence("generator-in-checkpoint", line=each.line, key=each.key, path=_path(each))
        for each in islice(found, 1)
    ]


def _path(entry: Entry) -> tuple[str, ...]:
    """The keys that lead to it in what `torch.load` returns, where its name leaves no doubt."""
    keys = tuple(entry.key.split("."))
    return keys if entry.by == "torch.load" and all(map(str.isidentifier, keys)) else ()
