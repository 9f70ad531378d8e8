"""The rows of a record: each tensor or value, A beside B, and how far apart they are."""

import math
from dataclasses import replace
from itertools import islice

from tracetui.comparison.result import TensorDifference
from tracetui.comparison.sizes import Size, estimated_size, exact_size
from tracetui.comparison.step.align import Pair, Values
from tracetui.comparison.step.events import Value
from tracetui.comparison.step.judgement import StepDiff
from tracetui.comparison.step.origin import Origin
from tracetui.comparison.tensors import tensor_difference
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import TensorKey
from tracetui.trace.records import Kind, Role
from tracetui.trace.sketch import Sketch

from .summary import Cell, Row
from .words import shown, slot_words, subject, type_words

_MOST_TRIED = 4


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
    return found if any(each.size for each in found) else found + _next_sized(diff, pair)


def _next_sized(diff: StepDiff, origin: Pair) -> tuple[Row, ...]:
    """For an origin with no two tensors to measure, such as an op that only one run has."""
    trace = origin.event.trace
    if trace is None or not (trace.header.sketch or trace.keeps_tensors):
        return ()
    later = (pair for pair in diff.pairs[origin.position :] if pair.is_shared)
    differing = ((p, both) for p in later for both in p.differing if both[0].decides)
    for pair, both in islice(differing, _MOST_TRIED):
        if (found := row(both, f"{slot_words(both[0].slot.name)} of {subject(pair.record)}")).size:
            return (replace(found, is_output=True, difference=None),)  # that is the origin's own
    return ()


def row(values: Values, name: str | None = None, *, unpaired_differs: bool = True) -> Row:
    a, b = values
    either = a or b
    assert either is not None
    differs = a.differs_from(b) if a and b else unpaired_differs
    difference, size = None, None
    if a and b and differs and a.is_tensor and b.is_tensor:
        key_a, key_b = (TensorKey(v.digest, v.slot.dtype, v.slot.shape) for v in (a, b))
        if a.event.trace and b.event.trace:
            difference, size = kept_difference(a.event.trace, key_a, b.event.trace, key_b)
        if size is None and a.sketch is not None and b.sketch is not None and key_a[2] == key_b[2]:
            is_float = all("float" in key.dtype or "complex" in key.dtype for key in (key_a, key_b))
            sketches = Sketch.from_row(a.sketch), Sketch.from_row(b.sketch)
            size = estimated_size(*sketches, math.prod(key_a.shape), is_float=is_float)
    cells = _cell(a), _cell(b)
    return Row(name or either.slot.name, either.is_output, *cells, differs, difference, size)


def kept_difference(
    a: RankTrace, key_a: TensorKey, b: RankTrace, key_b: TensorKey
) -> tuple[TensorDifference | None, Size | None]:
    """Which bits differ, if the dtypes are the same, and how far apart the values are."""
    if key_a.shape != key_b.shape or not (a.keeps_tensors and b.keeps_tensors):
        return None, None
    if (ours := a.tensor(key_a)) is None or (theirs := b.tensor(key_b)) is None:
        return None, None
    is_alike = key_a.dtype == key_b.dtype
    difference = tensor_difference(ours, theirs, key_a.dtype, key_a.shape) if is_alike else None
    return difference, exact_size(ours, key_a, theirs, key_b)


def _cell(value: Value | None) -> Cell | None:
    if value is None:
        return None
    slot = value.slot
    if slot.role is Role.VALUE:
        return Cell(slot.dtype, shown(value))
    described, text = f"{type_words(slot.dtype, slot.shape)} {slot.device}".rstrip(), shown(value)
    cell = Cell(described, text, is_digest=text == f"{value.digest:016x}")
    if value.stats is None:
        return cell
    norm, largest, nans, infs = value.stats
    odd = [f"{number:,.0f} {name}" for number, name in ((nans, "NaN"), (infs, "Inf")) if number]
    return replace(cell, stats=", ".join([f"norm {norm:.6g}, max {largest:.6g}", *odd]))
