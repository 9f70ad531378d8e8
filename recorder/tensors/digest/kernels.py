# mypy: disable-error-code="import-not-found,import-untyped,untyped-decorator"
"""The digest in Triton. Importing this needs Triton.

The whole tensor's words form rows of 1024 that share a row key. A program takes a tile of rows,
and ends with one atomic add. Every argument is a 64-bit integer that Triton does not specialise
on, and memory comes as an address, so each kernel is built once for every dtype and layout.
"""

import triton
import triton.language as tl

from .tiling import TILE_ROWS

COLUMNS = tl.constexpr(1024)
ROWS = tl.constexpr(TILE_ROWS)


@triton.jit
def _mix(z: tl.tensor) -> tl.tensor:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def _key(ordinal: tl.tensor) -> tl.tensor:
    return _mix((ordinal + 1).to(tl.uint64) * 0x9E3779B97F4A7C15) | 1


@triton.jit
def _load(address: tl.tensor, place: tl.tensor, inside: tl.tensor, unit: tl.tensor) -> tl.tensor:
    at = address + place * unit
    if unit == 4:
        bits = tl.load(at.to(tl.pointer_type(tl.uint32)), mask=inside, other=0).to(tl.uint64)
    elif unit == 2:
        bits = tl.load(at.to(tl.pointer_type(tl.uint16)), mask=inside, other=0).to(tl.uint64)
    elif unit == 1:
        bits = tl.load(at.to(tl.pointer_type(tl.uint8)), mask=inside, other=0).to(tl.uint64)
    else:
        bits = tl.load(at.to(tl.pointer_type(tl.uint64)), mask=inside, other=0)
    return bits


@triton.jit
def _weigh_columns(sums: tl.tensor) -> tl.tensor:
    return tl.sum(sums * _key(tl.arange(0, COLUMNS)), axis=0)


@triton.jit
def _whole_tile(address: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Nearly all bytes come this way: no masks, 16 bytes a load."""
    words = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16) + tl.arange(0, COLUMNS)
    sums = tl.zeros((COLUMNS,), tl.uint64)
    for at in tl.static_range(ROWS):
        sums += tl.load(words + at * COLUMNS).to(tl.uint64) * _key(row + (COLUMNS + at))
    return _weigh_columns(sums)


@triton.jit
def _any_tile(
    address: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    tile: tl.tensor,
    unit: tl.tensor,
    STRIDED: tl.constexpr = False,
    rank: tl.tensor = 1,
    size0: tl.tensor = 1,
    size1: tl.tensor = 1,
    size2: tl.tensor = 1,
    stride0: tl.tensor = 0,
    stride1: tl.tensor = 0,
    stride2: tl.tensor = 0,
    stride3: tl.tensor = 0,
) -> tl.tensor:
    """Build words out of `count` units of `unit` bytes, which start at `first` in the whole tensor.

    Dimensions come innermost first, and one by one, as Triton 3.2 has no tuples.
    """
    per_word = (3 + unit) // unit
    per_row = per_word * COLUMNS
    row = first // per_row + tile * ROWS
    end = tl.minimum(row + ROWS, (first + count - 1) // per_row + 1)
    sums = tl.zeros((COLUMNS,), tl.uint64)
    while row < end:
        words = tl.zeros((COLUMNS,), tl.uint64)
        lane = unit * 0
        while lane < per_word:
            index = row * per_row - first + lane + tl.arange(0, COLUMNS) * per_word
            inside = (index >= 0) & (index < count)
            place = index
            if STRIDED:
                place = index * stride0
                # Each further dimension moves the rows that the one before it ran past.
                if rank > 1:
                    index = index // size0
                    place += index * (stride1 - size0 * stride0)
                if rank > 2:
                    index = index // size1
                    place += index * (stride2 - size1 * stride1)
                if rank > 3:
                    place += index // size2 * (stride3 - size2 * stride2)
            words |= _load(address, place, inside, unit) << (8 * unit * lane).to(tl.uint64)
            lane += 1
        if unit == 8:
            words = _mix(words)
        sums += words * _key(row + COLUMNS)
        row += 1
    return _weigh_columns(sums)


@triton.jit
def _contiguous_tile(
    address: tl.tensor, size: tl.tensor, first: tl.tensor, wide: tl.tensor, tile: tl.tensor
) -> tl.tensor:
    """`size` and `first` count bytes. Takes the widest load that the alignment allows."""
    row = first // (4 * COLUMNS) + tile * ROWS
    start = row * (4 * COLUMNS) - first
    is_whole = (start >= 0) & (start + 4 * COLUMNS * ROWS <= size)
    if is_whole & (wide == 0) & ((address + start) % 16 == 0):
        total = _whole_tile(address + start, row)
    else:
        low_bits = address | size | first | 4
        unit = tl.where(wide != 0, 8, low_bits & -low_bits)  # the lowest bit that is set
        total = _any_tile(address, size // unit, first // unit, tile, unit)
    return total


@triton.jit
def _add(cell: tl.tensor, total: tl.tensor) -> None:
    counter = cell.to(tl.int64).to(tl.pointer_type(tl.int64))
    tl.atomic_add(counter, total.to(tl.int64, bitcast=True), sem="relaxed")


@triton.jit(do_not_specialize=range(5))
def tracetui_digest(
    cell: tl.int64, address: tl.int64, size: tl.int64, first: tl.int64, wide: tl.int64
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    total = _contiguous_tile(
        address.to(tl.int64), size.to(tl.int64), first.to(tl.int64), wide, tile
    )
    _add(cell, total)


@triton.jit(do_not_specialize=range(2))
def tracetui_digest_many(address: tl.int64, count: tl.int64) -> None:
    """A row of the table is a tensor's first tile, then the arguments of `tracetui_digest`."""
    table = address.to(tl.int64).to(tl.pointer_type(tl.int64))
    tile = tl.program_id(0).to(tl.int64)
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * 6) <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    row = table + low * 6
    total = _contiguous_tile(
        tl.load(row + 2), tl.load(row + 3), tl.load(row + 4), tl.load(row + 5), tile - tl.load(row)
    )
    _add(tl.load(row + 1), total)


@triton.jit(do_not_specialize=range(13))
def tracetui_digest_strided(
    cell: tl.int64,
    address: tl.int64,
    count: tl.int64,
    first: tl.int64,
    unit: tl.int64,
    rank: tl.int64,
    size0: tl.int64,
    size1: tl.int64,
    size2: tl.int64,
    stride0: tl.int64,
    stride1: tl.int64,
    stride2: tl.int64,
    stride3: tl.int64,
) -> None:
    total = _any_tile(
        address.to(tl.int64),
        count.to(tl.int64),
        first.to(tl.int64),
        tl.program_id(0).to(tl.int64),
        unit.to(tl.int64),
        True,
        rank,
        size0.to(tl.int64),
        size1.to(tl.int64),
        size2.to(tl.int64),
        stride0.to(tl.int64),
        stride1.to(tl.int64),
        stride2.to(tl.int64),
        stride3.to(tl.int64),
    )
    _add(cell, total)


INTERPRETED = not isinstance(tracetui_digest, triton.JITFunction)
