"""A record's tensors and values as rows of the result, A beside B."""

from dataclasses import replace

from tracetui.comparison.result import TensorDifference
from tracetui.comparison.step.align import Pair, Values
from tracetui.comparison.step.events import Value
from tracetui.comparison.step.judgement import StepDiff
from tracetui.comparison.step.origin import Origin
from tracetui.comparison.tensors import tensor_difference
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import Kind, Role
from tracetui.trace.replays import TensorKey

from .summary import Cell, Row
from .words import shown, type_words


def rows(pair: Pair) -> tuple[Row, ...]:
    found = [row(values, unpaired_differs=pair.is_shared) for values in pair.values]
    return tuple(sorted(found, key=lambda each: each.is_output))


def origin_rows(diff: StepDiff, origin: Origin) -> tuple[Row, ...]:
    """The origin's own rows, with what went into it and what was next read of it."""
    pair, found = origin.pair, rows(origin.pair)
    if pair.record.kind is Kind.OUTPUT and (entry := diff.entry_of(pair)):
        found = rows(entry) + found
    if pair.record.kind is Kind.UPDATE:
        found = (*map(row, diff.hyperparameter_changes()), *found)
    if origin.reader is not None:
        name = f"{origin.value.slot.name if origin.value else 'it'}, next read"
        found += (replace(row(origin.reader, name), is_output=True),)
    return found


def row(values: Values, name: str | None = None, *, unpaired_differs: bool = True) -> Row:
    a, b = values
    either = a or b
    assert either is not None
    differs = a.differs_from(b) if a and b else unpaired_differs
    difference = None
    if a and b and differs and a.is_tensor and a.event.trace and b.event.trace:
        key_a, key_b = (TensorKey(v.digest, v.slot.dtype, v.slot.shape) for v in (a, b))
        difference = kept_difference(a.event.trace, key_a, b.event.trace, key_b)
    return Row(name or either.slot.name, either.is_output, _cell(a), _cell(b), differs, difference)


def kept_difference(
    a: RankTrace, key_a: TensorKey, b: RankTrace, key_b: TensorKey
) -> TensorDifference | None:
    if key_a[1:] != key_b[1:] or not (a.keeps_tensors and b.keeps_tensors):
        return None
    ours = a.tensor(key_a)
    theirs = None if ours is None else b.tensor(key_b)
    if ours is None or theirs is None:
        return None
    return tensor_difference(ours, theirs, key_a.dtype, key_a.shape)


def _cell(value: Value | None) -> Cell | None:
    if value is None:
        return None
    slot = value.slot
    if slot.role is Role.VALUE:
        return Cell(slot.dtype, shown(value))
    return Cell(
        f"{type_words(slot.dtype, slot.shape)} {slot.device}".rstrip(), shown(value), _stats(value)
    )


def _stats(value: Value) -> str:
    if value.stats is None:
        return ""
    norm, largest, nans, infs = value.stats
    odd = [f"{number:,.0f} {name}" for number, name in ((nans, "NaN"), (infs, "Inf")) if number]
    return ", ".join([f"norm {norm:.6g}", f"max {largest:.6g}", *odd])
