"""Tells memory that an op left unwritten from a difference that healed.

Both are an op whose equal inputs gave other bits, to no effect. They end differently: a difference
that heals is rounded away by arithmetic, and leftover bytes are never computed with. They are cut
off, masked or overwritten, or go back to the library that knows which part it wrote.
"""

from collections.abc import Iterable

from tracetui.trace.records import Kind, Level

from .align import Pair
from .origin import Origin, OriginKind, Origins

# They leave the rows past their last offset. Models hand such rows from module to module.
LEAVE_ROWS = frozenset(
    {"aten._grouped_mm", "aten._scaled_grouped_mm", "aten._scaled_grouped_mm_v2"}
)

# Each element of their result is a copy of one of an argument's.
_SELECTING = {
    f"aten.{name}{in_place}"
    for name in (
        *("index", "index_select", "gather", "take", "masked_select", "embedding", "where"),
        *("masked_fill", "masked_scatter", "index_put", "_index_put_impl", "index_copy"),
        *("index_fill", "scatter", "slice_scatter", "select_scatter", "tril", "triu"),
        *("narrow_copy", "slice_copy", "constant_pad_nd"),
    )
    for in_place in ("", "_")
}
_SELECTORS = ("condition", "mask", "index", "indices")  # their arguments that say which
_MODULE_EDGES = (Kind.INPUT, Kind.OUTPUT, Kind.GRAD_OUTPUT, Kind.GRAD_INPUT)


def never_used(pairs: Iterable[Pair], origins: Origins) -> set[Pair]:
    """The ops whose differing elements nothing that counts has computed with."""
    found = {pair for pair, origin in origins.of_op.items() if _may_be_unwritten(pair, origin)}
    for pair in pairs if found else ():
        record = pair.record
        if record.kind is not Kind.OP:
            is_inner = record.kind in _MODULE_EDGES and record.level > Level.STEP and record.module
            for origin in (origins.of_value[a] for a, _ in pair.differing):
                if not (is_inner and origin.pair.record.name in LEAVE_ROWS):
                    found.discard(origin.pair)
        elif record.live and not pair.differing_tensors(outputs=True):
            read = (origins.of_input(a, b) for a, b in pair.differing_tensors(outputs=False))
            for origin in filter(None, read):
                if not _leaves_out(pair, origin.pair.record.name):
                    found.discard(origin.pair)
    return found


def _may_be_unwritten(pair: Pair, origin: Origin | None) -> bool:
    """Whether nothing differs but the bits of its results."""
    if origin is None or origin.pair is not pair or origin.kind is not OriginKind.COMPUTED:
        return False
    results = [(a.slot.shape, b.slot.shape) for a, b in pair.differing_tensors(outputs=True)]
    return len(results) == len(pair.differing) and all(a == b for a, b in results)


def _leaves_out(pair: Pair, writer: str) -> bool:
    """Whether an equal result shows that the reader did not use what differs."""
    reader = pair.record.name
    if any(v.slot.name == "accumulate" and v.digest for v in pair.event.values):
        reader = ""  # as `index_put(accumulate=True)`, which adds
    read = (a.slot.name for a, _ in pair.differing_tensors(outputs=False))
    if reader in _SELECTING and any(name.startswith(_SELECTORS) for name in read):
        reader = ""  # it chose by what differs, among elements that happened to be equal
    library, is_op, _ = writer.partition(".")  # a generated kernel's name has no library
    is_its_own = reader.startswith(f"{writer}_backward" if library == "aten" else f"{library}.")
    return reader in _SELECTING or writer in LEAVE_ROWS or (bool(is_op) and is_its_own)
