"""A step's structure, as packed columns over a table of texts and one of shapes."""

from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import chain, islice, pairwise, repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracetui.trace import limits
from tracetui.trace.errors import Malformed
from tracetui.trace.records import Kind, Launch, Level, Phase, Placement, Record, Role, Slot
from tracetui.trace.text import fit

from .payload import Payload, column, field, member, text

Table = NDArray[np.object_]
_LEAST_ROWS_TO_SHARE = 12_000
Row = TypeVar("Row", Slot, Record)
_U32 = "<u4"
_NO_PLACEMENT = Placement((), (), "")


class Layout(NamedTuple):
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


def _packed(values: Iterable[int]) -> bytes:
    return np.fromiter(values, _U32).tobytes()


def encode_layout(records: tuple[Record, ...]) -> Payload:
    texts: dict[str | None, int] = {None: 0}
    shapes: dict[tuple[int, ...], int] = {}

    def numbered(table: dict[Any, int], rows: Sequence[Any], name: str) -> bytes:
        return _packed(table.setdefault(getattr(row, name), len(table)) for row in rows)

    def plain(rows: Sequence[Any], name: str) -> bytes:
        return _packed(getattr(row, name) for row in rows)

    slots = _slots_of(records)
    record_texts = ("kind", "phase", "name", "model", "module", "caller", "source")
    slot_texts = ("name", "role", "dtype", "device", "text")
    record_columns = {
        **{name: numbered(texts, records, name) for name in record_texts},
        **{name: plain(records, name) for name in ("level", "nested", "live")},
        "inputs": _packed(len(record.inputs) for record in records),
        "outputs": _packed(len(record.outputs) for record in records),
    }
    slot_columns = {
        **{name: numbered(texts, slots, name) for name in slot_texts},
        **{name: numbered(shapes, slots, name) for name in ("shape", "strides")},
        **{name: plain(slots, name) for name in ("writer", "seen")},
    }
    if any(slot.placement for slot in slots):
        placements = [slot.placement or _NO_PLACEMENT for slot in slots]
        groups = (texts.setdefault(each.group or None, len(texts)) for each in placements)
        slot_columns["group"] = _packed(groups)
        slot_columns |= {name: numbered(shapes, placements, name) for name in ("whole", "offsets")}
        if any(each.start is not None for each in placements):
            starts = (() if each.start is None else (each.start,) for each in placements)
            slot_columns["start"] = _packed(shapes.setdefault(at, len(shapes)) for at in starts)
            slot_columns["box"] = numbered(shapes, placements, "box")
    tables = {"records": record_columns, "slots": slot_columns}
    if kernels := [kernel for record in records for kernel in record.kernels]:
        record_columns["kernels"] = _packed(len(record.kernels) for record in records)
        streams = (() if kernel.stream is None else (kernel.stream,) for kernel in kernels)
        tables["kernels"] = {
            "name": numbered(texts, kernels, "name"),
            **{name: numbered(shapes, kernels, name) for name in ("grid", "block")},
            "stream": _packed(shapes.setdefault(stream, len(shapes)) for stream in streams),
        }
    if any(len(shape) > limits.DIMENSIONS for shape in shapes):
        raise ValueError(f"a tensor has more than {limits.DIMENSIONS} dimensions")
    encoded = [fit(each).encode() for each in texts if each is not None]
    values = np.fromiter(chain.from_iterable(shapes), "<i8").tobytes()
    return {
        "texts": {"lengths": _packed(map(len, encoded)), "bytes": b"".join(encoded)},
        "shapes": {"lengths": _packed(map(len, shapes)), "values": values},
        **tables,
    }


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


def _decode_texts(table: Payload) -> Table:
    lengths = column(table, "lengths", _U32, most=limits.TABLE_ENTRIES)
    packed = field(table, "bytes", bytes)
    if lengths.sum() != len(packed):
        raise Malformed("the text table has the wrong length")
    ends = np.cumsum(lengths).tolist()
    try:
        texts = (text(packed[start:end].decode()) for start, end in pairwise([0, *ends]))
        return np.fromiter([None, *texts], object)
    except UnicodeDecodeError as error:
        raise Malformed("a text is not UTF-8") from error


def _decode_shapes(table: Payload) -> Table:
    lengths = column(table, "lengths", _U32, most=limits.TABLE_ENTRIES)
    if lengths.max(initial=0) > limits.DIMENSIONS:
        raise Malformed("a shape has too many dimensions")
    values = iter(column(table, "values", "<i8", rows=int(lengths.sum())).tolist())
    return np.fromiter((tuple(islice(values, n)) for n in lengths.tolist()), object, len(lengths))


def _rows(kind: type[Row], *columns: Iterable[Any]) -> tuple[Row, ...]:
    # Skips a named tuple's own __new__, which is Python code and most of the cost.
    return tuple(map(tuple.__new__, repeat(kind), zip(*columns, strict=False)))


def _shared(rows: tuple[Row, ...]) -> tuple[Row, ...]:
    """Equal rows as one object. A long step is mostly a loop, whose rows recur."""
    if len(rows) < _LEAST_ROWS_TO_SHARE:
        return rows
    known: dict[Row, Row] = {}
    return tuple(map(known.setdefault, rows, rows))


class _Columns(NamedTuple):
    """The columns of the records, the slots or the kernels, checked as they are read."""

    columns: Payload
    rows: int
    text_table: Table
    shape_table: Table

    def numbers(self, name: str) -> NDArray[np.uint32]:
        return column(self.columns, name, _U32, rows=self.rows)

    def entries(self, name: str, table: Table, *, first: int = 0) -> list[Any]:
        numbers = self.numbers(name)
        if len(numbers) and not (first <= numbers.min() and numbers.max() < len(table)):
            raise Malformed(f"column {name} points outside its table")
        entries: list[Any] = table.take(numbers).tolist()
        return entries

    def texts(self, name: str, *, optional: bool = False) -> list[Any]:
        return self.entries(name, self.text_table, first=0 if optional else 1)

    def shapes(self, name: str) -> list[Any]:
        return self.entries(name, self.shape_table)

    def members(self, name: str, kind: type[Enum]) -> list[Any]:
        values = self.numbers(name).tolist() if kind is Level else self.texts(name)
        known = {value: member(kind, value) for value in set(values)}
        return list(map(known.__getitem__, values))


def _decode_kernels(payload: Payload, of_records: _Columns) -> list[tuple[Launch, ...]]:
    """Each record's kernels."""
    if "kernels" not in payload:
        return [()] * of_records.rows
    counts = of_records.numbers("kernels")
    if counts.sum() > limits.PART_KERNELS:
        raise Malformed("more kernels than the format allows")
    table = of_records._replace(columns=field(payload, "kernels", dict), rows=int(counts.sum()))
    names, grids, blocks = table.texts("name"), table.shapes("grid"), table.shapes("block")
    streams = (stream[0] if stream else None for stream in table.shapes("stream"))
    kernels = map(Launch, names, grids, blocks, streams)
    return [tuple(islice(kernels, count)) for count in counts.tolist()]


def _decode_placements(of_slots: _Columns) -> list[Placement | None]:
    wholes, offsets = of_slots.shapes("whole"), of_slots.shapes("offsets")
    columns = [wholes, offsets, of_slots.texts("group", optional=True)]
    if "start" in of_slots.columns:
        columns += [of_slots.shapes("box"), [(*at, None)[0] for at in of_slots.shapes("start")]]
    return [None if row[2] is None else Placement(*row) for row in zip(*columns, strict=True)]


def decode_layout(payload: Payload) -> Layout:
    record_columns, slot_columns = field(payload, "records", dict), field(payload, "slots", dict)
    inputs = column(record_columns, "inputs", _U32, most=limits.PART_ITEMS)
    outputs = column(record_columns, "outputs", _U32, rows=len(inputs))
    slot_count = int(inputs.sum() + outputs.sum())
    if len(inputs) + slot_count > limits.PART_ITEMS:
        raise Malformed("more records and slots than the format allows")
    texts = _decode_texts(field(payload, "texts", dict))
    shapes = _decode_shapes(field(payload, "shapes", dict))

    of_slots = _Columns(slot_columns, slot_count, texts, shapes)
    writers, seen = of_slots.numbers("writer"), of_slots.numbers("seen")
    slots = _rows(
        Slot,
        of_slots.texts("name"),
        of_slots.members("role", Role),
        of_slots.texts("dtype"),
        of_slots.shapes("shape"),
        of_slots.texts("device"),
        of_slots.shapes("strides"),
        of_slots.texts("text"),
        writers.tolist(),
        seen.tolist(),
        _decode_placements(of_slots) if "group" in slot_columns else repeat(None),
    )
    slots = _shared(slots)
    of_records = _Columns(record_columns, len(inputs), texts, shapes)
    edges = [0, *np.cumsum(np.stack([inputs, outputs], axis=1), dtype=np.int64).tolist()]
    groups = [slots[start:end] for start, end in pairwise(edges)]
    records = _rows(
        Record,
        of_records.members("kind", Kind),
        of_records.members("phase", Phase),
        of_records.members("level", Level),
        of_records.texts("name"),
        *(of_records.texts(key, optional=True) for key in ("model", "module", "caller", "source")),
        (of_records.numbers("nested") != 0).tolist(),
        (of_records.numbers("live") != 0).tolist(),
        groups[::2],
        groups[1::2],
        _decode_kernels(payload, of_records),
    )
    return Layout(_shared(records), slot_count, _reach(writers, seen))
