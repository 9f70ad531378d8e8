"""Find the step of the original run that a resumed run starts from."""

from collections.abc import Iterator
from dataclasses import dataclass

from tracetui.store.errors import DamagedStep
from tracetui.store.reader import RankTrace
from tracetui.store.records import STATE_KINDS, Kind, Phase, Record, Role, Step

Fact = tuple[str | None, str, str, int]  # module, tensor, slot, digest


@dataclass(frozen=True)
class Resume:
    offset: int = 0  # B's step number plus this is A's
    by_batches: bool = False  # no weights matched, so this is a guess


@dataclass(frozen=True)
class _Moment:
    """What a run holds as a step begins, and what it then feeds the model."""

    step: int
    learned: frozenset[Fact]  # weights and optimizer state
    other: frozenset[Fact]  # buffers and the loss scale
    inputs: tuple[int, ...]


def find_resume(a: RankTrace, b: RankTrace) -> Resume:
    if not (len(a.index) and len(b.index)) or _numbered_by_hand(a, b) or _numbered_by_hand(b, a):
        return Resume()
    for original, resumed, sign in (a, b, 1), (b, a, -1):
        found = _search(original, resumed)
        if found is not None:
            return Resume(sign * found.offset, found.by_batches)
    return Resume()


def _numbered_by_hand(resumed: RankTrace, other: RankTrace) -> bool:
    start = resumed.header.first_step
    if start is None:
        return False
    return other.header.first_step is not None or 0 < start <= other.index["step"][-1] + 1


def _search(original: RankTrace, resumed: RankTrace) -> Resume | None:
    ahead = _moments(resumed)
    start, second = next(ahead, None), next(ahead, None)
    moments = _moments(original)
    first = next(moments, None)
    if start is None or first is None:
        return None

    def score(moment: _Moment) -> tuple[int, bool, int]:
        same_inputs = bool(start.inputs) and moment.inputs == start.inputs
        return len(moment.learned & start.learned), same_inputs, len(moment.other & start.other)

    perfect = (len(start.learned), bool(start.inputs), len(start.other))
    best, best_score = first, score(first)
    if best_score == perfect:
        return Resume(first.step - start.step)
    previous, by_batches = first, None
    for moment in moments:
        if score(moment)[0] and score(moment) > best_score:
            best, best_score = moment, score(moment)
            if best_score == perfect:
                break
        inputs = (start.inputs, second.inputs if second else ())
        if by_batches is None and all(inputs) and (previous.inputs, moment.inputs) == inputs:
            by_batches = previous
        previous = moment
    if best is not first:
        return Resume(best.step - start.step)
    if by_batches is None or by_batches is first:
        return None
    # With the seeded weights still in place, only its length tells a failed load from a new run.
    offset = by_batches.step - start.step
    ends_alike = _last_step(resumed) + offset == _last_step(original)
    return Resume(offset, by_batches=True) if ends_alike or not best_score[0] else None


def _last_step(trace: RankTrace) -> int:
    return int(trace.index["step"][trace.index["complete"]].max(initial=-1))


def _moments(trace: RankTrace) -> Iterator[_Moment]:
    before: Step | None = None
    for at, number in enumerate(trace.index["step"].tolist()):
        try:
            step = trace.read(number)
        except DamagedStep:
            before = None
            continue
        if at == 0:
            yield _Moment(number, *_state(step, starting=True), _inputs(step))
        elif before is not None:
            yield _Moment(number, *_state(before, starting=False), _inputs(step))
        before = step
    if before is not None and before.complete:
        yield _Moment(before.number + 1, *_state(before, starting=False), ())


def _digests(step: Step) -> Iterator[tuple[Record, list[int]]]:
    digests, at = step.digests.tolist(), 0
    for record in step.records:
        count = len(record.inputs) + len(record.outputs)
        if record.kind is not Kind.OP:
            yield record, digests[at : at + count]
        at += count


def _state(step: Step, *, starting: bool) -> tuple[frozenset[Fact], frozenset[Fact]]:
    learned: set[Fact] = set()
    other: set[Fact] = set()
    for record, digests in _digests(step):
        if record.kind in STATE_KINDS and (record.phase is Phase.INIT) == starting:
            for slot, digest in zip(record.outputs, digests, strict=False):
                is_weight = slot.name == "parameter" or (slot.name == "value" and bool(slot.shape))
                is_learned = is_weight or record.kind is Kind.OPTIMIZER_STATE
                facts = learned if is_learned and digest else other
                facts.add((record.module, record.name, slot.name, digest))
    return frozenset(learned), frozenset(other)


def _inputs(step: Step) -> tuple[int, ...]:
    for record, digests in _digests(step):
        if record.kind is Kind.INPUT:
            both = zip(record.inputs, digests, strict=False)
            return tuple(digest for slot, digest in both if slot.role is Role.TENSOR)
    return ()
