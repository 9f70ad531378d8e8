"""Layers by steps: which outputs, gradients and weights differ, and with --stats by how much."""

from collections import Counter
from collections.abc import Collection, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracetui.comparison.step.align import match_model_names
from tracetui.comparison.step.events import Plans, Records, events_of
from tracetui.store.cache import Cache
from tracetui.trace.records import STATISTICS, Kind, Phase, Record, Slot, Step, decides

from ..comparison import Comparison
from ..summary import Finding
from .timeline import outputs_of, read_sides

_CACHED_CELLS = 2_000_000
_NORM = STATISTICS.index("norm")


class Aspect(IntEnum):
    """Which of a layer's tensors a column of the map is about."""

    OUTPUTS = 0
    GRADIENTS = 1
    WEIGHTS = 2  # and buffers, as the step leaves them


class Match(IntEnum):
    """Whether tensors match. Of several tensors, the highest value counts."""

    UNSEEN = 0  # not recorded on both sides
    EQUAL = 1
    DIFFERS = 2


class Layer(NamedTuple):
    """A row of the map."""

    model: str | None
    module: str | None  # None for the batch and the loss
    prefix: str  # of the label: the model's name if there are several, or what has no module

    @property
    def label(self) -> str:
        return self.prefix + ("(root)" if self.module == "" else self.module or "")


class Spread(NamedTuple):
    """One step, a row for each layer and a column for each aspect."""

    matches: NDArray[np.int8]
    # The widest relative gap between A's and B's norms: a lower bound on the difference.
    # NaN without --stats.
    growth: NDArray[np.float64]

    def folded(self, groups: Collection[Sequence[int]]) -> "Spread":
        """The same step with one row for each group of rows."""
        rows = [row for group in groups for row in group]
        starts = [0, *accumulate(map(len, groups))][:-1]
        matches = np.maximum.reduceat(self.matches[rows], starts)
        return Spread(matches, np.fmax.reduceat(self.growth[rows], starts))


_ASPECTS = {
    **dict.fromkeys([Kind.BATCH, Kind.OUTPUT, Kind.LOSS], Aspect.OUTPUTS),
    **dict.fromkeys([Kind.GRAD_INPUT, Kind.GRAD_PARAMETER], Aspect.GRADIENTS),
    **dict.fromkeys([Kind.LOCAL_GRADIENT, Kind.GRADIENT], Aspect.GRADIENTS),
    Kind.STATE: Aspect.WEIGHTS,
}
_NON_LAYER_LABELS = {Kind.BATCH: "(batch)", Kind.LOSS: "(loss)"}
_Names = dict[tuple[str | None, str | None], tuple[str | None, str | None]]  # model, module
_RowKey = tuple[str | None, str | None, Kind | None]  # model and module, or else batch or loss
_TensorKey = tuple[_RowKey, Kind, tuple[object, ...]]


class _DigestPairs(NamedTuple):
    """Which digests of two steps to compare, and the cell of the map that each pair is in."""

    a: NDArray[np.intp]  # the digests to compare
    b: NDArray[np.intp]
    cells: NDArray[np.intp]
    reshaped: NDArray[np.bool_]


class Layers:
    """The rows of a layer map, and how they fold. `origin` is the origin's row."""

    def __init__(self, layers: Sequence[Layer], origin: int | None) -> None:
        self.layers, self.origin = tuple(layers), origin
        self.depth = max((each.module.count(".") + 1 for each in layers if each.module), default=1)

    def depth_for(self, rows: int) -> int:
        """The greatest depth that fits in `rows`, but never so shallow that `blocks` is one row."""
        fitting = (depth for depth in range(3, self.depth + 1) if len(self.folded(depth)) <= rows)
        return max(fitting, default=min(2, self.depth))

    def folded(self, depth: int) -> dict[Layer, list[int]]:
        """The layers with at most `depth` parts to their names, each with the rows it holds."""
        groups: dict[Layer, list[int]] = {}
        for row, layer in enumerate(self.layers):
            if layer.module:
                layer = layer._replace(module=".".join(layer.module.split(".")[:depth]))
            groups.setdefault(layer, []).append(row)
        return groups


class LayerSpread(Layers):
    """One rank's layer map, with step `reference`'s layers. Only `__init__` and `at` decode."""

    def __init__(self, comparison: Comparison, rank: int, reference: int) -> None:
        self._comparison, self._rank = comparison, rank
        a, b = read_sides(comparison, rank, reference)
        keys = _row_keys(step.records) if (step := a or b) else []
        several = len({model for model, module, _ in keys if module is not None}) > 1
        layers = tuple(
            Layer(model, module, _NON_LAYER_LABELS[kind] if kind else f"{model}: " * several)
            for model, module, kind in keys
        )
        self.has_growth = bool(a and b and a.stats is not None and b.stats is not None)
        self._rows = {key: row for row, key in enumerate(keys)}
        self._names = _names_in_a(comparison, rank, reference, a, b)
        super().__init__(layers, self._origin_row(comparison.summary.first))
        self._pairings = Plans(self._pair)
        self._cache: Cache[Spread] = Cache(_CACHED_CELLS)

    def known(self, step: int) -> Spread | None:
        return self._cache.get(step)

    def at(self, step: int) -> Spread:
        return self.known(step) or self._cache.put(step, self._read(step), len(self.layers) + 50)

    def _origin_row(self, first: Finding | None) -> int | None:
        """The row of the origin's layer, or of the nearest recorded one around it."""
        if first is None or first.rank not in (None, self._rank):
            return None
        if first.phase is Phase.DATA:
            return self._rows.get((None, None, Kind.BATCH))
        parts = [] if first.module is None else first.module.split(".")
        names = (".".join(parts[:depth]) for depth in range(len(parts), 0, -1))
        rows = (self._rows.get((first.model, name, None)) for name in names)
        return next((row for row in rows if row is not None), None)

    def _read(self, number: int) -> Spread:
        shape = len(self.layers), len(Aspect)
        spread = Spread(np.zeros(shape, np.int8), np.full(shape, np.nan))
        a, b = read_sides(self._comparison, self._rank, number)
        if a and b:
            pairing = self._pairings.of(a, b)
            differs = (a.digests[pairing.a] != b.digests[pairing.b]) | pairing.reshaped
            matches = np.where(differs, Match.DIFFERS, Match.EQUAL).astype(np.int8)
            np.maximum.at(spread.matches.reshape(-1), pairing.cells, matches)
            np.fmax.at(spread.growth.reshape(-1), pairing.cells, _norm_gaps(a, b, pairing))
        return spread

    def _pair(self, a: Records, b: Records) -> _DigestPairs:
        in_a, in_b = _tensors(a, {}), _tensors(b, self._names)
        found = [
            (at, other_at, self._rows[key[0]] * len(Aspect) + _ASPECTS[key[1]], not is_alike)
            for key, (slot, at) in in_a.items()
            if key in in_b and key[0] in self._rows
            for other, other_at in [in_b[key]]
            for is_alike in [(slot.dtype, slot.shape) == (other.dtype, other.shape)]
        ]
        table = np.array(found, np.intp).reshape(-1, 4)
        return _DigestPairs(table[:, 0], table[:, 1], table[:, 2], table[:, 3] > 0)


def growth_share(growth: NDArray[np.float64]) -> NDArray[np.float64]:
    """Gaps on a log scale, from 1/8 for the smallest to 1 for the norm's size. NaN stays NaN."""
    return np.clip(1 + np.log10(np.maximum(growth, 1e-8)) / 8, 1 / 8, 1)


def origin_aspect(first: Finding) -> Aspect:
    if first.phase in (Phase.INIT, Phase.OPTIMIZER):
        return Aspect.WEIGHTS
    return Aspect.OUTPUTS if first.phase in (Phase.DATA, Phase.FORWARD) else Aspect.GRADIENTS


def _norm_gaps(a: Step, b: Step, pairing: _DigestPairs) -> NDArray[np.float64]:
    if a.stats is None or b.stats is None:
        return np.full(len(pairing.cells), np.nan)
    in_a, in_b = a.stats[pairing.a, _NORM], b.stats[pairing.b, _NORM]
    with np.errstate(all="ignore"):
        return np.where(in_a == in_b, 0.0, abs(in_a - in_b) / np.maximum(in_a, in_b))


def _is_mapped(record: Record) -> bool:
    has_row = record.module is not None or record.kind in _NON_LAYER_LABELS
    return record.kind in _ASPECTS and record.phase is not Phase.INIT and has_row


def _row_key(record: Record, names: _Names) -> _RowKey:
    if record.kind in _NON_LAYER_LABELS:
        return None, None, record.kind
    place = record.model, record.module
    return *names.get(place, place), None


def _row_keys(records: Records) -> list[_RowKey]:
    """The rows in the order of the forward pass, so the loss is last."""
    keys = dict.fromkeys(_row_key(record, {}) for record in records if _is_mapped(record))
    return sorted(keys, key=lambda key: key[2] is Kind.LOSS)


def _names_in_a(comparison: Comparison, rank: int, number: int, *steps: Step | None) -> _Names:
    """What A calls each of B's modules."""
    in_a, in_b = (
        events_of(trace, step, _is_mapped) if trace and step else []
        for trace, step in zip(comparison.traces(rank), steps, strict=True)
    )
    before = [(event.record.model, event.record.module) for event in in_b]
    if diff := comparison.result.rank_diffs.get(rank):
        diff.renaming.apply(number, in_a, in_b)
    match_model_names(in_a, in_b)
    return dict(zip(before, ((e.record.model, e.record.module) for e in in_b), strict=True))


def _tensors(records: Records, names: _Names) -> dict[_TensorKey, tuple[Slot, int]]:
    """A step's tensors by key. Calls count from the step's end: an extra eval pass comes first."""
    found: dict[_TensorKey, tuple[Slot, int]] = {}
    calls: Counter[object] = Counter()
    for record, slot, at in reversed(list(outputs_of(records, _is_mapped))):
        if decides(record, slot, is_output=True):
            what = _row_key(record, names), record.kind, record.phase, record.name, slot.name
            calls[what] += 1
            found[what[0], what[1], (*what[2:], calls[what])] = slot, at
    return found
