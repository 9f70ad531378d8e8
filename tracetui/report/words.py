"""How counts, steps, ranks, records and values are spelled, in sentences and in rows."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice

from tracetui.comparison.result import TensorDifference
from tracetui.comparison.sizes import Size, estimated_size, exact_size
from tracetui.comparison.step.align import Pair, Values
from tracetui.comparison.step.events import Value
from tracetui.comparison.step.judgement import StepDiff, full_name
from tracetui.comparison.step.origin import Origin
from tracetui.comparison.step.place import tensor_name
from tracetui.comparison.tensors import tensor_difference
from tracetui.job.masked import shown_text
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.digest import recover
from tracetui.trace.metadata import Ending, EndKind, TensorKey
from tracetui.trace.records import ENTRY_KINDS, Kind, Launch, Record, Role, number_in
from tracetui.trace.selections import format_run, runs_of
from tracetui.trace.sketch import Sketch
from tracetui.trace.vocabulary import ValueType

from .summary import Cell, Row

MOST_RANK_RANGES = 6
_MOST_TRIED = 4
_SUBJECTS = {
    **dict.fromkeys([Kind.OP, Kind.COLLECTIVE], "{name}"),
    **dict.fromkeys([Kind.INPUT, Kind.OUTPUT, Kind.GRAD_INPUT, Kind.GRAD_OUTPUT], "{module}"),
    Kind.REDUCTION: "the reduce of {parameter}",
    Kind.LOCAL_GRADIENT: "the local gradient of {parameter}",
    Kind.GRAD_PARAMETER: "the backward pass of {parameter}",
    Kind.BATCH: "the loader",
    Kind.MARK: "mark {name}",
    Kind.SAVE: "the saved {name}",
    Kind.LOAD: "the loaded {name}",
    Kind.LOSS: "the loss",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_names(names: tuple[str, ...], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def steps_words(steps: Collection[int]) -> str:
    return span_words(min(steps), max(steps), len(steps))


def span_words(first: int, last: int, held: int | None = None) -> str:
    if first == last:
        return f"step {first}"
    if held in (None, last - first + 1):
        return f"steps {first} to {last}"
    return f"{held:,} steps from {first} to {last}"


def after_step(last: int | None) -> str:
    return "before any step was written" if last is None else f"after step {last}"


def rank_ranges(ranks: Iterable[int], most: int = 8, *, strided: bool = False) -> str:
    """Such as "0-2, 5", with at most `most` ranges."""
    runs = runs_of(ranks, strided=strided)
    text, rest = ", ".join(map(format_run, runs[:most])), sum(map(len, runs[most:]))
    return f"{text} and {rest:,} more" if rest else text


def ranks_words(ranks: Collection[int]) -> str:
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {rank_ranges(ranks, MOST_RANK_RANGES, strided=True)}"


def ending_words(ending: Ending | None) -> str:
    if ending is None:
        return "cut short"
    return {
        EndKind.FINISHED: f"finished with {ending.detail}" if ending.detail else "finished",
        EndKind.MAX_STEPS: "stopped by --max-steps",
        EndKind.DIVERGED: "stopped by --stop-on-divergence",
        EndKind.SIGNAL: f"was ended by {ending.detail}",
        EndKind.EXCEPTION: f"raised {ending.detail}",
        EndKind.RECORDER_FAILED: "recording failed",
    }[ending.kind]


def module_words(model: str | None, module: str | None) -> str:
    return module or model or "the model"


def subject(record: Record) -> str:
    """The record, as a sentence names it."""
    if template := _SUBJECTS.get(record.kind):
        module = module_words(record.model, record.module)
        name = record.name or "tensor"  # one that is saved alone has no key
        return template.format(name=name, parameter=full_name(record), module=module)
    is_unowned = record.module is None and record.model
    return f"{record.model}'s {record.name}" if is_unowned else full_name(record)


def slot_words(name: str) -> str:
    """ATen calls an op's first argument `self`, which in a sentence would be no name."""
    return f"input '{name}'" if name.partition("[")[0] == "self" else name


def tensor_words(origin: Origin) -> str | None:
    """An inner module's input is placed in its caller, so its name says whose input it is."""
    name, record = tensor_name(origin), origin.pair.record
    if record.kind in ENTRY_KINDS and record.nested and origin.reader is None:
        return f"{name} of {module_words(record.model, record.module)}"
    return name


def shown(value: Value | None) -> str:
    if value is None:
        return "not set"
    slot, digest = value.slot, value.digest
    if slot.role is Role.UNREAD:
        return "not read"
    if slot.role is Role.VALUE and slot.dtype != ValueType.HASH:
        number = number_in(slot, digest)
        return shown_text(value.event.record, slot) if number is None else str(number)
    number = recover(digest, slot.dtype, slot.shape) if slot.role is not Role.VALUE else None
    # Two NaNs can differ, and would read the same.
    if number is None or number != number:
        return f"{digest:016x}" if number is None else f"nan {digest:016x}"
    return f"{number:.9g}" if isinstance(number, float) and slot.dtype != "float64" else str(number)


def change(values: Values) -> str:
    a, b = values
    either = a or b
    assert either is not None
    return f"{either.slot.name} is {shown(a)} in A and {shown(b)} in B"


def type_words(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def launch_words(kernel: Launch) -> str:
    sizes = {"grid": kernel.grid, "block": kernel.block}
    known = [f"{name} {'x'.join(map(str, size))}" for name, size in sizes.items() if size]
    return f"{kernel.name} ({', '.join(known)})" if known else kernel.name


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
