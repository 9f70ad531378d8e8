"""A step's structure, as packed columns over a table of texts and one of shapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from tracetui.trace import limits
from tracetui.trace.records import Placement, Record, Slot
from tracetui.trace.text import fit

from .payload import Payload

CELL = "<u4"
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
    return Layout(records, len(slots), reach_of(*links))


def _slots_of(records: Iterable[Record]) -> list[Slot]:
    return [slot for record in records for slot in (*record.inputs, *record.outputs)]


def reach_of(writers: Any, seen: Any) -> int:
    longest = np.maximum(np.asarray(writers, np.int64), np.asarray(seen, np.int64))
    return int((longest - np.arange(len(longest))).max(initial=0))


def _cells(values: Iterable[int]) -> bytes:
    return np.fromiter(values, CELL).tobytes()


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
