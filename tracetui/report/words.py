"""How values and places are spelled, everywhere."""

from collections.abc import Collection

from tracetui.comparison.step.align import Values
from tracetui.comparison.step.events import Value
from tracetui.trace.digest import recover
from tracetui.trace.records import Launch, Role, number_in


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


def type_words(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def launch_words(kernel: Launch) -> str:
    sizes = {"grid": kernel.grid, "block": kernel.block}
    known = [f"{name} {'x'.join(map(str, size))}" for name, size in sizes.items() if size]
    return f"{kernel.name} ({', '.join(known)})" if known else kernel.name
