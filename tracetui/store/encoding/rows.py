"""Index rows and the parts of steps, to and from packed columns."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracetui.trace import limits
from tracetui.trace.errors import Malformed
from tracetui.trace.records import STATISTICS, Level
from tracetui.trace.sketch import SKETCH_LENGTH, Sketches

from .payload import Payload, column, field, member, optional

Rows = NDArray[np.void]

_SUMMARY: list[Any] = [
    ("step", "<i8"),
    ("level", "u1"),
    ("complete", "?"),
    ("rollups", "<u8", (len(Level),)),
    ("state", "<u8"),
    ("everything", "<u8"),
]
# `chunk` is the offset of the steps chunk that holds the step's last part.
INDEX_ROW = np.dtype([*_SUMMARY, ("chunk", "<u8")])
# A part sums up its step so far, so that the index can be rebuilt from the parts alone.
PART_ROW = np.dtype(
    [
        *_SUMMARY,
        ("last", "?"),
        ("number", "<u4"),  # within the step, from 0
        ("previous", "<u8"),  # the chunk of the part before, or 0 if that is in this chunk
        ("layout", "<u8"),
        ("records", "<u4"),
        ("slots", "<u4"),
    ]
)


def encode_rows(rows: Rows) -> Payload:
    return {name: rows[name].tobytes() for name in rows.dtype.names or ()}


def fill_rows(rows: Rows, columns: Payload) -> None:
    target = rows.view(_as_cells(rows.dtype))
    for name in target.dtype.names or ():
        cell = target.dtype[name]
        target[name] = column(columns, name, "u1" if cell.kind == "b" else cell, rows=len(rows))
    member(Level, int(np.frombuffer(columns["level"], "u1").max(initial=0)))


@cache
def _as_cells(row: np.dtype[np.void]) -> np.dtype[np.void]:
    """The same row with each array field as one opaque value, which numpy copies far faster."""
    cells = [(name, row[name]) for name in row.names or ()]
    return np.dtype([(name, f"V{cell.itemsize}" if cell.shape else cell) for name, cell in cells])


def index_rows(parts: Rows, chunk: int) -> Rows:
    rows = np.empty(len(parts), INDEX_ROW)
    for name, *_ in _SUMMARY:
        rows[name] = parts[name]
    rows["chunk"] = chunk
    return rows


class Batch(NamedTuple):
    """The content of one steps chunk."""

    parts: Rows
    digests: NDArray[np.uint64]
    starts: list[int]  # where each part's digests begin, and where the last one's end
    positions: dict[int, int]  # of each step's latest part
    stats: dict[int, NDArray[np.float64]]  # by position, for the parts that have them
    sketches: dict[int, Sketches]  # likewise


def encode_batch(
    parts: Rows, digests: bytes, measured: bytes, stats: bytes, sketches: dict[int, Sketches]
) -> Payload:
    payload = {"parts": encode_rows(parts), "digests": digests}
    if sketches:
        counts = [len(sketches[at].table) if at in sketches else 0 for at in range(len(parts))]
        payload["sketches"] = {
            "counts": np.array(counts, "<u4").tobytes(),
            "numbers": b"".join(each.numbers.astype("<u4").tobytes() for each in sketches.values()),
            "rows": b"".join(each.table.astype("<f8").tobytes() for each in sketches.values()),
        }
    return {**payload, "measured": measured, "stats": stats} if any(measured) else payload


def decode_batch(payload: Payload) -> Batch:
    columns = field(payload, "parts", dict)
    parts = np.empty(len(column(columns, "step", "<i8", most=limits.ROWS)), PART_ROW)
    fill_rows(parts, columns)
    if not len(parts):
        raise Malformed("a steps chunk holds no step")
    starts = [0, *np.cumsum(parts["slots"], dtype=np.int64).tolist()]
    digests = column(payload, "digests", "<u8", rows=starts[-1])
    positions = {step: position for position, step in enumerate(parts["step"].tolist())}
    stats = _decode_stats(payload, parts) if "measured" in payload else {}
    sketched = optional(payload, "sketches", dict)
    sketches = {} if sketched is None else _decode_sketches(sketched, parts)
    return Batch(parts, digests, starts, positions, stats, sketches)


def _decode_sketches(columns: Payload, parts: Rows) -> dict[int, Sketches]:
    counts = column(columns, "counts", "<u4", rows=len(parts))
    sketched = np.flatnonzero(counts)
    slots = [0, *np.cumsum(parts["slots"][sketched], dtype=np.int64).tolist()]
    rows = [0, *np.cumsum(counts[sketched], dtype=np.int64).tolist()]
    numbers = column(columns, "numbers", "<u4", rows=slots[-1])
    table = column(columns, "rows", ("<f8", (SKETCH_LENGTH,)), rows=rows[-1])
    found = {}
    for at, position in enumerate(sketched.tolist()):
        own = Sketches(numbers[slots[at] : slots[at + 1]], table[rows[at] : rows[at + 1]])
        if not own.numbers.max(initial=0) <= len(own.table) <= len(own.numbers):
            raise Malformed("the sketches do not fit their slots")
        found[position] = own
    return found


def _decode_stats(payload: Payload, parts: Rows) -> dict[int, NDArray[np.float64]]:
    measured = np.flatnonzero(column(payload, "measured", "u1", rows=len(parts)))
    starts = [0, *np.cumsum(parts["slots"][measured], dtype=np.int64).tolist()]
    rows = column(payload, "stats", ("<f8", (len(STATISTICS),)), rows=starts[-1])
    spans = zip(measured.tolist(), starts, starts[1:], strict=False)
    return {position: rows[start:end] for position, start, end in spans}
