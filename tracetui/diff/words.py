"""How values and places are spelled, everywhere."""

from collections.abc import Collection

from tracetui.store.digest import recover
from tracetui.store.reading.reader import RankTrace
from tracetui.store.records import Launch, Role, number_in
from tracetui.store.replays import TensorKey

from .result import Cell, Row, TensorDifference
from .step.align import Pair, Values
from .step.events import Value
from .tensors import tensor_difference


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def steps_words(steps: Collection[int]) -> str:
    return span_words(min(steps), max(steps), len(steps))


def span_words(first: int, last: int, held: int | None = None) -> str:
    if first == last:
        return f"step {first}"
    if held in (None, last - first + 1):
        return f"steps {first} to {last}"
    return f"{held:,} steps from {first} to {last}"


def module_words(model: str | None, module: str | None) -> str:
    return module or model or "the model"


def shown(value: Value | None) -> str:
    if value is None:
        return "not set"
    slot, digest = value.slot, value.digest
    if slot.role is Role.UNREAD:
        return "not read"
    if slot.role is Role.VALUE and slot.dtype != "hash":
        number = number_in(slot, digest)
        return slot.text if number is None else str(number)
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


def _cell(value: Value | None) -> Cell | None:
    if value is None:
        return None
    slot = value.slot
    if slot.role is Role.VALUE:
        return Cell(slot.dtype, shown(value))
    return Cell(
        f"{type_words(slot.dtype, slot.shape)} {slot.device}".rstrip(), shown(value), _stats(value)
    )


def type_words(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def launch_words(kernel: Launch) -> str:
    sizes = {"grid": kernel.grid, "block": kernel.block}
    known = [f"{name} {'x'.join(map(str, size))}" for name, size in sizes.items() if size]
    return f"{kernel.name} ({', '.join(known)})" if known else kernel.name


def _stats(value: Value) -> str:
    if value.stats is None:
        return ""
    norm, largest, nans, infs = value.stats
    odd = [f"{number:,.0f} {name}" for number, name in ((nans, "NaN"), (infs, "Inf")) if number]
    return ", ".join([f"norm {norm:.6g}", f"max {largest:.6g}", *odd])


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


def row(values: Values, name: str | None = None, *, lone_differs: bool = True) -> Row:
    a, b = values
    either = a or b
    assert either is not None
    differs = a.differs_from(b) if a and b else lone_differs
    difference = None
    if a and b and differs and a.is_tensor:
        key_a, key_b = (TensorKey(v.digest, v.slot.dtype, v.slot.shape) for v in (a, b))
        difference = kept_difference(a.event.trace, key_a, b.event.trace, key_b)
    return Row(name or either.slot.name, either.is_output, _cell(a), _cell(b), differs, difference)


def rows(pair: Pair) -> tuple[Row, ...]:
    found = [row(values, lone_differs=pair.is_shared) for values in pair.values]
    return tuple(sorted(found, key=lambda each: each.is_output))
