"""A step's structure, to and from packed columns over a table of texts and one of shapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from . import limits
from .errors import Unsound
from .payload import Payload, column, field, member, text
from .records import Kind, Launch, Level, Phase, Placement, Record, Role, Slot
from .text import fit

_CELL = "<u4"
_NOWHERE = Placement((), (), "")


@dataclass(frozen=True)
class Layout:
    records: tuple[Record, ...]
    slots: int
    reach: int  # how many slots must come before this part for its links to land in the step

    @property
    def items(self) -> int:
        return len(self.records) + self.slots


def layout_of(records: tuple[Record, ...]) -> Layout:
    slots = _slots_of(records)
    links = [slot.writer for slot in slots], [slot.seen for slot in slots]
    return Layout(records, len(slots), _reach(*links))


def _slots_of(records: Iterable[Record]) -> list[Slot]:
    return [slot for record in records for slot in (*record.inputs, *record.outputs)]


def _reach(writers: Any, seen: Any) -> int:
    longest = np.maximum(np.asarray(writers, np.int64), np.asarray(seen, np.int64))
    return int((longest - np.arange(len(longest))).max(initial=0))


def _cells(values: Iterable[int]) -> bytes:
    return np.fromiter(values, _CELL).tobytes()


def encode_layout(records: tuple[Record, ...]) -> Payload:
    texts: dict[str | None, int] = {None: 0}
    shapes: dict[tuple[int, ...], int] = {}

    def numbered(table: dict[Any, int], rows: Sequence[Any], name: str) -> bytes:
        return _cells(table.setdefault(getattr(row, name), len(table)) for row in rows)

    def plain(rows: Sequence[Any], name: str) -> bytes:
        return _cells(getattr(row, name) for row in rows)

    slots = _slots_of(records)
    record_texts = ("kind", "phase", "name", "model", "module", "caller", "source")
    slot_texts = ("name", "role", "dtype", "device", "text")
    record_columns = {
        **{name: numbered(texts, records, name) for name in record_texts},
        **{name: plain(records, name) for name in ("level", "nested", "live")},
        "inputs": _cells(len(record.inputs) for record in records),
        "outputs": _cells(len(record.outputs) for record in records),
    }
    slot_columns = {
        **{name: numbered(texts, slots, name) for name in slot_texts},
        **{name: numbered(shapes, slots, name) for name in ("shape", "strides")},
        **{name: plain(slots, name) for name in ("writer", "seen")},
    }
    if any(slot.placement for slot in slots):
        placements = [slot.placement or _NOWHERE for slot in slots]
        slot_columns["group"] = _cells(
            texts.setdefault(each.group or None, len(texts)) for each in placements
        )
        slot_columns |= {name: numbered(shapes, placements, name) for name in ("whole", "offsets")}
    tables = {"records": record_columns, "slots": slot_columns}
    if kernels := [kernel for record in records for kernel in record.kernels]:
        record_columns["kernels"] = _cells(len(record.kernels) for record in records)
        streams = (() if kernel.stream is None else (kernel.stream,) for kernel in kernels)
        tables["kernels"] = {
            "name": numbered(texts, kernels, "name"),
            **{name: numbered(shapes, kernels, name) for name in ("grid", "block")},
            "stream": _cells(shapes.setdefault(stream, len(shapes)) for stream in streams),
        }
    if any(len(shape) > limits.DIMENSIONS for shape in shapes):
        raise ValueError(f"a tensor has more than {limits.DIMENSIONS} dimensions")
    encoded = [fit(each).encode() for each in texts if each is not None]
    return {
        "texts": {"lengths": _cells(map(len, encoded)), "bytes": b"".join(encoded)},
        "shapes": {
            "lengths": _cells(map(len, shapes)),
            "values": np.fromiter(chain.from_iterable(shapes), "<i8").tobytes(),
        },
        **tables,
    }


def _decode_texts(table: Payload) -> list[str | None]:
    lengths = column(table, "lengths", _CELL, most=limits.TABLE_ENTRIES)
    packed = field(table, "bytes", bytes)
    if lengths.sum() != len(packed):
        raise Unsound("the text table has the wrong length")
    ends = np.cumsum(lengths).tolist()
    try:
        spans = zip([0, *ends], ends, strict=False)
        return [None, *(text(packed[start:end].decode()) for start, end in spans)]
    except UnicodeDecodeError as error:
        raise Unsound("a text is not UTF-8") from error


def _decode_shapes(table: Payload) -> list[tuple[int, ...]]:
    lengths = column(table, "lengths", _CELL, most=limits.TABLE_ENTRIES)
    if lengths.max(initial=0) > limits.DIMENSIONS:
        raise Unsound("a shape has too many dimensions")
    values = iter(column(table, "values", "<i8", rows=int(lengths.sum())).tolist())
    return [tuple(islice(values, length)) for length in lengths.tolist()]


class _Columns:
    """The columns of the records, the slots or the kernels, checked as they are read."""

    def __init__(self, columns: Payload, rows: int, texts: list[str | None]) -> None:
        self._columns = columns
        self._rows = rows
        self._texts = texts

    def numbers(self, name: str) -> list[int]:
        numbers: list[int] = column(self._columns, name, _CELL, rows=self._rows).tolist()
        return numbers

    def flags(self, name: str) -> list[bool]:
        return list(map(bool, self.numbers(name)))

    def entries(self, name: str, table: Sequence[Any], *, first: int = 0) -> list[Any]:
        numbers = self.numbers(name)
        if numbers and not (first <= min(numbers) and max(numbers) < len(table)):
            raise Unsound(f"column {name} points outside its table")
        return [table[number] for number in numbers]

    def texts(self, name: str, *, optional: bool = False) -> list[Any]:
        return self.entries(name, self._texts, first=0 if optional else 1)

    def members(self, name: str, kind: type[Enum]) -> list[Any]:
        values = self.numbers(name) if kind is Level else self.texts(name)
        known = {value: member(kind, value) for value in set(values)}
        return [known[value] for value in values]


def _decode_kernels(
    payload: Payload, records: int, texts: list[str | None], shapes: list[tuple[int, ...]]
) -> list[tuple[Launch, ...]]:
    """Each record's kernels."""
    if "kernels" not in payload:
        return [()] * records
    counts = column(payload["records"], "kernels", _CELL, rows=records)
    if counts.sum() > limits.PART_KERNELS:
        raise Unsound("more kernels than the format allows")
    of_kernels = _Columns(field(payload, "kernels", dict), int(counts.sum()), texts)
    kernels = map(
        Launch,
        of_kernels.texts("name"),
        of_kernels.entries("grid", shapes),
        of_kernels.entries("block", shapes),
        (stream[0] if stream else None for stream in of_kernels.entries("stream", shapes)),
    )
    return [tuple(islice(kernels, count)) for count in counts.tolist()]


def _decode_placements(of_slots: _Columns, shapes: list[tuple[int, ...]]) -> list[Placement | None]:
    columns = of_slots.entries("whole", shapes), of_slots.entries("offsets", shapes)
    return [
        None if group is None else Placement(whole, offsets, group)
        for whole, offsets, group in zip(
            *columns, of_slots.texts("group", optional=True), strict=True
        )
    ]


def decode_layout(payload: Payload) -> Layout:
    record_columns, slot_columns = field(payload, "records", dict), field(payload, "slots", dict)
    inputs = column(record_columns, "inputs", _CELL, most=limits.PART_ITEMS)
    outputs = column(record_columns, "outputs", _CELL, rows=len(inputs))
    slot_count = int(inputs.sum() + outputs.sum())
    if len(inputs) + slot_count > limits.PART_ITEMS:
        raise Unsound("more records and slots than the format allows")
    texts = _decode_texts(field(payload, "texts", dict))
    shapes = _decode_shapes(field(payload, "shapes", dict))

    of_slots = _Columns(slot_columns, slot_count, texts)
    writers, seen = of_slots.numbers("writer"), of_slots.numbers("seen")
    slots = map(
        Slot,
        of_slots.texts("name"),
        of_slots.members("role", Role),
        of_slots.texts("dtype"),
        of_slots.entries("shape", shapes),
        of_slots.texts("device"),
        of_slots.entries("strides", shapes),
        of_slots.texts("text"),
        writers,
        seen,
        _decode_placements(of_slots, shapes) if "group" in slot_columns else repeat(None),
    )
    of_records = _Columns(record_columns, len(inputs), texts)
    records = map(
        Record,
        of_records.members("kind", Kind),
        of_records.members("phase", Phase),
        of_records.members("level", Level),
        of_records.texts("name"),
        of_records.texts("model", optional=True),
        of_records.texts("module", optional=True),
        of_records.texts("caller", optional=True),
        of_records.texts("source", optional=True),
        of_records.flags("nested"),
        of_records.flags("live"),
        # These two take turns at the one iterator of slots.
        (tuple(islice(slots, count)) for count in inputs.tolist()),
        (tuple(islice(slots, count)) for count in outputs.tolist()),
        _decode_kernels(payload, len(inputs), texts, shapes),
    )
    return Layout(tuple(records), slot_count, _reach(writers, seen))


def within_limits(payload: Payload) -> bool:
    """Whether a reader would take this encoded layout; if not, its records must be split."""
    size = sum(len(packed) for table in payload.values() for packed in table.values())
    entries = max(len(payload[table]["lengths"]) for table in ("texts", "shapes")) // 4
    items = (len(payload["records"]["name"]) + len(payload["slots"]["name"])) // 4
    kernels = len(payload["kernels"]["name"]) // 4 if "kernels" in payload else 0
    return (
        size < limits.FRAME_BYTES - 1024  # room for the keys
        and entries <= limits.TABLE_ENTRIES
        and items <= limits.PART_ITEMS
        and kernels <= limits.PART_KERNELS
    )
