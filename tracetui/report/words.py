"""How counts, steps, ranks, records and values are spelled, in sentences and in rows.

The recorder imports this too, so it needs no diagnosis.
"""

from collections.abc import Collection, Iterable

from tracetui.comparison.step.align import Values
from tracetui.comparison.step.events import Value
from tracetui.comparison.step.judgement import full_name
from tracetui.comparison.step.origin import Origin
from tracetui.comparison.step.place import tensor_name
from tracetui.job.masked import shown_text
from tracetui.trace.digest import recover
from tracetui.trace.metadata import Ending, EndKind
from tracetui.trace.records import ENTRY_KINDS, Kind, Launch, Record, Role, number_in
from tracetui.trace.selections import format_run, runs_of
from tracetui.trace.vocabulary import ValueType

MOST_RANK_RANGES = 6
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
