"""Layers by steps: which outputs, gradients and weights differ, and with --stats by how much."""

from collections import Counter
from collections.abc import Collection, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracetui.comparison.plans import Plans, Records
from tracetui.comparison.step.events import events_of
from tracetui.comparison.step.model_names import match_model_names
from tracetui.store.cache import Cache
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import STATISTICS, Kind, Phase, Record, Slot, Step, decides

from ..comparison import Comparison
from ..summary import Finding
from .sampling import outputs_of, read_sides

_REMEMBERED_CELLS = 2_000_000
_NORM = STATISTICS.index("norm")


class Aspect(IntEnum):
    OUTPUTS = 0
    GRADIENTS = 1
    WEIGHTS = 2  # and buffers, as the step leaves them


class Match(IntEnum):
    """Of several tensors, the highest holds."""

    UNSEEN = 0  # not recorded on both sides
    EQUAL = 1
    DIFFERS = 2


class Layer(NamedTuple):
    model: str | None
    module: str | None  # None for the batch and the loss
    label: str


class Spread(NamedTuple):
    """One step, a row for each layer and a column for each aspect."""

    matches: NDArray[np.int8]
    # The widest relative gap between A's and B's norms, which the tensors differ by at least.
    # NaN without --stats.
    growth: NDArray[np.float64]

    def folded(self, groups: Collection[Sequence[int]]) -> "Spread":
        """With one row for each group of rows."""
        rows = [row for group in groups for row in group]
        starts = [0, *accumulate(map(len, groups))][:-1]
        return Spread(
            np.maximum.reduceat(self.matches[rows], starts),
            np.fmax.reduceat(self.growth[rows], starts),
        )


_ASPECTS = {
    Kind.BATCH: Aspect.OUTPUTS,
    Kind.OUTPUT: Aspect.OUTPUTS,
    Kind.LOSS: Aspect.OUTPUTS,
    Kind.GRAD_INPUT: Aspect.GRADIENTS,
    Kind.GRAD_PARAMETER: Aspect.GRADIENTS,
    Kind.LOCAL_GRADIENT: Aspect.GRADIENTS,
    Kind.GRADIENT: Aspect.GRADIENTS,
    Kind.STATE: Aspect.WEIGHTS,
}
_ENDS = {Kind.BATCH: "(batch)", Kind.LOSS: "(loss)"}
_Names = dict[str | None, str | None]
_Place = tuple[str | None, str | None, str]  # model, module, and a name if it has no module
_Tensor = tuple[_Place, Kind, tuple[object, ...]]


class _Pairing(NamedTuple):
    a: NDArray[np.intp]  # the digests to compare
    b: NDArray[np.intp]
    cells: NDArray[np.intp]
    reshaped: NDArray[np.bool_]


class LayerSpread:
    """The layers are those of step `reference`. Only the constructor and `at` decode steps."""

    def __init__(self, comparison: Comparison, rank: int, reference: int) -> None:
        self._comparison, self._rank = comparison, rank
        a, b = read_sides(comparison, rank, reference)
        places = _places(step.records) if (step := a or b) else []
        several = len({model for model, module, _ in places if module is not None}) > 1
        self.layers = tuple(_layer(place, several) for place in places)
        self.has_growth = bool(a and b and a.stats is not None and b.stats is not None)
        self._rows = {place: row for row, place in enumerate(places)}
        self._names = _renamed(comparison.traces(rank), a, b)
        self.origin = self._origin_row(comparison.summary.first)
        self._pairings = Plans(self._pair)
        self._known: Cache[Spread] = Cache(_REMEMBERED_CELLS)

    @property
    def depth(self) -> int:
        return max((each.module.count(".") + 1 for each in self.layers if each.module), default=1)

    def depth_for(self, rows: int) -> int:
        """The deepest that needs no more rows, though never so shallow that `blocks` is one."""
        fitting = (depth for depth in range(3, self.depth + 1) if len(self.folded(depth)) <= rows)
        return max(fitting, default=min(2, self.depth))

    def folded(self, depth: int) -> dict[Layer, list[int]]:
        """The layers with at most `depth` parts to their names, each with the rows it holds."""
        groups: dict[Layer, list[int]] = {}
        for row, layer in enumerate(self.layers):
            if layer.module:
                module = ".".join(layer.module.split(".")[:depth])
                layer = Layer(layer.model, module, layer.label.removesuffix(layer.module) + module)
            groups.setdefault(layer, []).append(row)
        return groups

    def known(self, step: int) -> Spread | None:
        return self._known.get(step)

    def at(self, step: int) -> Spread:
        return self.known(step) or self._known.put(step, self._read(step), len(self.layers) + 50)

    def _origin_row(self, first: Finding | None) -> int | None:
        """Of the origin's layer, or of the nearest one around it that was recorded."""
        if first is None or first.rank not in (None, self._rank):
            return None
        if first.phase is Phase.DATA:
            return self._rows.get((None, None, _ENDS[Kind.BATCH]))
        parts = [] if first.module is None else first.module.split(".")
        names = (".".join(parts[:depth]) for depth in range(len(parts), 0, -1))
        rows = (self._rows.get((first.model, name, "")) for name in names)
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

    def _pair(self, a: Records, b: Records) -> _Pairing:
        ours, theirs = _tensors(a, {}), _tensors(b, self._names)
        found = [
            (at, other_at, self._rows[key[0]] * len(Aspect) + _ASPECTS[key[1]], not is_alike)
            for key, (slot, at) in ours.items()
            if key in theirs and key[0] in self._rows
            for other, other_at in [theirs[key]]
            for is_alike in [(slot.dtype, slot.shape) == (other.dtype, other.shape)]
        ]
        table = np.array(found, np.intp).reshape(-1, 4)
        return _Pairing(table[:, 0], table[:, 1], table[:, 2], table[:, 3] > 0)


def growth_share(growth: NDArray[np.float64]) -> NDArray[np.float64]:
    """From an eighth, for the smallest gaps, to 1 for one as large as the norm. NaN stays."""
    return np.clip(1 + np.log10(np.maximum(growth, 1e-8)) / 8, 1 / 8, 1)


def origin_aspect(first: Finding) -> Aspect:
    if first.phase in (Phase.INIT, Phase.OPTIMIZER):
        return Aspect.WEIGHTS
    return Aspect.OUTPUTS if first.phase in (Phase.DATA, Phase.FORWARD) else Aspect.GRADIENTS


def _norm_gaps(a: Step, b: Step, pairing: _Pairing) -> NDArray[np.float64]:
    if a.stats is None or b.stats is None:
        return np.full(len(pairing.cells), np.nan)
    ours, theirs = a.stats[pairing.a, _NORM], b.stats[pairing.b, _NORM]
    with np.errstate(all="ignore"):
        return np.where(ours == theirs, 0.0, abs(ours - theirs) / np.maximum(ours, theirs))


def _is_mapped(record: Record) -> bool:
    has_place = record.module is not None or record.kind in _ENDS
    return record.kind in _ASPECTS and record.phase is not Phase.INIT and has_place


def _place(record: Record, names: _Names) -> _Place:
    if record.kind in _ENDS:
        return None, None, _ENDS[record.kind]
    return names.get(record.model, record.model), record.module, ""


def _places(records: Records) -> list[_Place]:
    """In the order of the forward pass, so the loss is last."""
    places = dict.fromkeys(_place(record, {}) for record in records if _is_mapped(record))
    return sorted(places, key=lambda place: place[2] == _ENDS[Kind.LOSS])


def _layer(place: _Place, several_models: bool) -> Layer:
    model, module, name = place
    label = name or module or "(root)"
    return Layer(model, module, f"{model}: {label}" if several_models and not name else label)


def _renamed(traces: Sequence[RankTrace | None], *steps: Step | None) -> _Names:
    """What A calls each of B's models."""
    ours, theirs = (
        events_of(trace, step, _is_mapped) if trace and step else []
        for trace, step in zip(traces, steps, strict=True)
    )
    before = [event.record.model for event in theirs]
    match_model_names(ours, theirs)
    return {name: event.record.model for name, event in zip(before, theirs, strict=True)}


def _tensors(records: Records, names: _Names) -> dict[_Tensor, tuple[Slot, int]]:
    """Each by what it is. Calls count from the step's end: an extra eval pass comes first."""
    found: dict[_Tensor, tuple[Slot, int]] = {}
    calls: Counter[object] = Counter()
    for record, slot, at in reversed(list(outputs_of(records, _is_mapped))):
        if decides(record, slot, is_output=True):
            what = _place(record, names), record.kind, record.phase, record.name, slot.name
            calls[what] += 1
            found[what[0], what[1], (*what[2:], calls[what])] = slot, at
    return found
