"""Builds a step's records from a stored layout, checking each column as it is read."""

from collections.abc import Iterable
from enum import Enum
from itertools import islice, pairwise, repeat
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracetui.trace import limits
from tracetui.trace.errors import Unsound
from tracetui.trace.records import Kind, Launch, Level, Phase, Placement, Record, Role, Slot

from .layout import CELL, Layout, reach_of
from .payload import Payload, column, field, member, text

Table = NDArray[np.object_]
Row = TypeVar("Row", Slot, Record)


def _decode_texts(table: Payload) -> list[str | None]:
    lengths = column(table, "lengths", CELL, most=limits.TABLE_ENTRIES)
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
    lengths = column(table, "lengths", CELL, most=limits.TABLE_ENTRIES)
    if lengths.max(initial=0) > limits.DIMENSIONS:
        raise Unsound("a shape has too many dimensions")
    values = iter(column(table, "values", "<i8", rows=int(lengths.sum())).tolist())
    return [tuple(islice(values, length)) for length in lengths.tolist()]


def _table(entries: list[Any]) -> Table:
    return np.fromiter(entries, object, len(entries))


def _rows(kind: type[Row], *columns: Iterable[Any]) -> tuple[Row, ...]:
    # Past a named tuple's own __new__, which is Python code and most of the cost.
    return tuple(map(tuple.__new__, repeat(kind), zip(*columns, strict=False)))


class _Columns:
    """The columns of the records, the slots or the kernels, checked as they are read."""

    def __init__(self, columns: Payload, rows: int, texts: Table) -> None:
        self._columns = columns
        self._rows = rows
        self._texts = texts

    def numbers(self, name: str) -> NDArray[np.uint32]:
        return column(self._columns, name, CELL, rows=self._rows)

    def flags(self, name: str) -> list[bool]:
        flags: list[bool] = (self.numbers(name) != 0).tolist()
        return flags

    def entries(self, name: str, table: Table, *, first: int = 0) -> list[Any]:
        numbers = self.numbers(name)
        if len(numbers) and not (first <= numbers.min() and numbers.max() < len(table)):
            raise Unsound(f"column {name} points outside its table")
        entries: list[Any] = table.take(numbers).tolist()
        return entries

    def texts(self, name: str, *, optional: bool = False) -> list[Any]:
        return self.entries(name, self._texts, first=0 if optional else 1)

    def members(self, name: str, kind: type[Enum]) -> list[Any]:
        values = self.numbers(name).tolist() if kind is Level else self.texts(name)
        known = {value: member(kind, value) for value in set(values)}
        return list(map(known.__getitem__, values))


def _decode_kernels(
    payload: Payload, records: int, texts: Table, shapes: Table
) -> list[tuple[Launch, ...]]:
    """Each record's kernels."""
    if "kernels" not in payload:
        return [()] * records
    counts = column(payload["records"], "kernels", CELL, rows=records)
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


def _decode_placements(of_slots: _Columns, shapes: Table) -> list[Placement | None]:
    columns = of_slots.entries("whole", shapes), of_slots.entries("offsets", shapes)
    return [
        None if group is None else Placement(whole, offsets, group)
        for whole, offsets, group in zip(
            *columns, of_slots.texts("group", optional=True), strict=True
        )
    ]


def decode_layout(payload: Payload) -> Layout:
    record_columns, slot_columns = field(payload, "records", dict), field(payload, "slots", dict)
    inputs = column(record_columns, "inputs", CELL, most=limits.PART_ITEMS)
    outputs = column(record_columns, "outputs", CELL, rows=len(inputs))
    slot_count = int(inputs.sum() + outputs.sum())
    if len(inputs) + slot_count > limits.PART_ITEMS:
        raise Unsound("more records and slots than the format allows")
    texts = _table(_decode_texts(field(payload, "texts", dict)))
    shapes = _table(_decode_shapes(field(payload, "shapes", dict)))

    of_slots = _Columns(slot_columns, slot_count, texts)
    writers, seen = of_slots.numbers("writer"), of_slots.numbers("seen")
    slots = _rows(
        Slot,
        of_slots.texts("name"),
        of_slots.members("role", Role),
        of_slots.texts("dtype"),
        of_slots.entries("shape", shapes),
        of_slots.texts("device"),
        of_slots.entries("strides", shapes),
        of_slots.texts("text"),
        writers.tolist(),
        seen.tolist(),
        _decode_placements(of_slots, shapes) if "group" in slot_columns else repeat(None),
    )
    of_records = _Columns(record_columns, len(inputs), texts)
    edges = [0, *np.cumsum(np.stack([inputs, outputs], axis=1), dtype=np.int64).tolist()]
    groups = [slots[start:end] for start, end in pairwise(edges)]
    records = _rows(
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
        groups[::2],
        groups[1::2],
        _decode_kernels(payload, len(inputs), texts, shapes),
    )
    return Layout(records, slot_count, reach_of(writers, seen))
