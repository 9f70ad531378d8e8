"""Measures the tensors at modules' boundaries, added up over microbatches and ranks."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from tracetui.trace.records import Record
from tracetui.trace.sketch import margin_norm

from .distances import Sums, relative, simplest
from .floors import SIDES, Floors
from .modules import ModuleKeys
from .reading import BACKWARD, BoundarySite
from .recipes import Recipe, Source, Tensor, offsets_of, scaled
from .result import NEAR, Measurement, Quantity, Terms
from .runs import SketchedRun, epsilon, lowest

Order = tuple[int, int]  # the pipeline's stage, and the position in its step
CLOSE = 0.01  # tensors of other names that are this close are the same one
FLIP_SIZE = 12.0  # in typical elements
FEWEST_COLUMNS_TO_FLIP = 8
_KINKED = re.compile("ReLU|Max|Hard|Threshold")
_LONG_SUMS = re.compile("(Batch|Group|Instance)Norm")
_LOSS_ALLOWANCE = 4.0
_AT_THE_OUTPUT = Quantity.OUTPUT, Quantity.OUTPUT_GRADIENT


class RecipePair(NamedTuple):
    recipes: tuple[Recipe, Recipe]
    sums: tuple[Sums, Sums]

    @property
    def gap(self) -> float:
        return relative(self.sums[0].distance(self.sums[1]), None, *self.sums)[0]


@dataclass
class Placed:
    measurement: Measurement
    order: Order
    site: BoundarySite
    is_resized: bool  # one side's has more rows, and not by having more ranks
    elements: float  # in A
    extra_rows: float  # in B
    row_size: float  # the norm of a typical row, on the scale of the distance
    may_hide_flip: bool  # it is a maximum's gradient, and its rows are not seen to agree


class BoundaryGauge:
    """Of the step that the runs have open."""

    def __init__(self, floors: Floors, keys: ModuleKeys, step: int) -> None:
        self._floors, self._keys, self._step = floors, keys, step
        self._tensors = self._collect(0), self._collect(1)
        self.factor = self._backward_factor()  # B's gradients over A's, summed over ranks

    def measure(self) -> Iterator[Placed]:
        for ours, theirs in self._counterparts():
            site, step = ours[0].site, self._floors.sides[0].ranks[ours[0].rank]
            quantity = site.quantity
            factors = [self.factor] if quantity in BACKWARD else [1.0]
            is_loss = quantity in (Quantity.LOSS, Quantity.OUTPUT) and site.width == 1
            factors = self._loss_factors() if is_loss and step.backward_passes else factors
            found = [(m, each) for each in theirs for m in self._matches(ours, each, factors)]
            named = [m for m, each in found if each[0].site.tensor == ours[0].site.tensor]
            is_result = quantity is Quantity.OUTPUT and site.module in step.outermost
            options = named if is_result and named else [m for m, _ in found]
            best = min(options, key=lambda each: each.gap, default=None)
            if best and (named or best.gap < CLOSE or self._is_only(ours, theirs)):
                # Rows have a higher floor, and must not hide what the columns show.
                views = [best, *self._with_rows(best)] if is_result else [best]
                yield max(map(self._placed, views), key=lambda each: each.measurement.ratio or 0)

    def _with_rows(self, match: RecipePair) -> list[RecipePair]:
        """In inference on the very same inputs, results of one shape have their rows in order."""
        forms = set()
        for recipe, run in zip(match.recipes, self._floors.sides, strict=True):
            if run.trains or len(recipe.sources) > 1 or recipe.offsets is None:
                return []
            rank, site, _ = recipe.sources[0]
            boundaries = run.ranks[rank].boundaries
            given = (b for at, b in boundaries.items() if at.quantity is Quantity.DATA)
            digests = frozenset(each.digest for b in given for each in b.calls.values())
            shapes = [s.shape for s in boundaries[site].record.outputs if s.name == site.tensor]
            if not (digests and site.is_float and shapes and math.prod(shapes[0][:-1]) > 1):
                return []
            reading = recipe.sources[0].read(run)
            forms.add((digests, shapes[0], reading and reading.sketch.is_weighted))
        u, v = (each._replace(with_rows=True) for each in match.recipes)
        a, b = u.sums(self._floors.sides[0]), v.sums(self._floors.sides[1])
        return [RecipePair((u, v), (a, b))] if a and b and len(forms) == 1 else []

    def _collect(self, side: int) -> dict[Hashable, dict[str, Tensor]]:
        found: dict[Hashable, dict[str, Tensor]] = defaultdict(lambda: defaultdict(list))
        for rank, step in self._floors.sides[side].ranks.items():
            for site, boundary in step.boundaries.items():
                key: Hashable = None
                name = site.tensor
                if site.quantity is Quantity.DATA:
                    name = f"{site.module[1]} {name}"
                elif site.quantity is not Quantity.LOSS:
                    key = self._keys.key(side, rank, site.module)
                    name += f" {site.width}" * (site.quantity in BACKWARD)
                has_gradients = site.has_gradients or not step.backward_passes
                group = found[site.quantity, key, site.is_float, has_gradients]
                group[name].append(Source(rank, site, tuple(boundary.calls)))
        return found

    def _counterparts(self) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Each of A's tensors, with those at the same boundary in B. Call by call, if both can."""
        for key, tensors in self._tensors[0].items():
            theirs = list(self._tensors[1].get(key, {}).values())
            for ours in tensors.values() if theirs else ():
                calls = {each.calls for tensor in (ours, *theirs) for each in tensor}
                if len(calls) > 1 or len(ours[0].calls) == 1:
                    yield ours, theirs
                    continue
                for call in ours[0].calls:
                    yield _one_call(ours, call), [_one_call(each, call) for each in theirs]

    def _is_only(self, ours: Tensor, theirs: list[Tensor]) -> bool:
        site = ours[0].site
        others = self._floors.sides[0].ranks[ours[0].rank].boundaries
        alike = (s for s in others if (s[:2], s.is_float) == (site[:2], site.is_float))
        return len(theirs) == 1 and sum(1 for _ in alike) == 1

    def _matches(
        self, ours: Tensor, theirs: Tensor, factors: Sequence[float]
    ) -> Iterator[RecipePair]:
        a, b = self._floors.sides
        site = ours[0].site
        is_reordered = site.module in self._keys.reordered and site.quantity in _AT_THE_OUTPUT
        for x, y in self._choices(ours, theirs):
            sizes = _elements(x, a), _elements(y, b)
            width = max(each.site.width for each in (*x, *y))
            offsets = [offsets_of(each, width) for each in (x, y)]
            options = [offsets] * (None not in offsets)
            options += [[None, None]] * (is_reordered or not options)
            for p, q in options:
                recipes = Recipe(tuple(x), p, width), Recipe(tuple(y), q, width)
                for u, v in scaled(*recipes, sizes, factors):
                    if (first := u.sums(a)) and (second := v.sums(b)):
                        yield RecipePair((u, v), (first, second))

    def _choices(self, ours: Tensor, theirs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Ranks with equal bits are replicas, unless it takes them all to match the other side."""
        a, b = self._floors.sides
        x, y = _distinct(ours, a), _distinct(theirs, b)
        if (x, y) != (ours, theirs) and _elements(ours, a) == _elements(theirs, b):
            yield ours, theirs
        yield from product(self._stages(0, x), self._stages(1, y))

    def _stages(self, side: int, tensor: Tensor) -> list[Tensor]:
        """In a pipeline, a name may mean another tensor on each stage."""
        stages = defaultdict(list)
        for source in tensor:
            stages[self._keys.stages[side, source.rank]].append(source)
        return [tensor, *stages.values()] if len(stages) > 1 else list(stages.values())

    def _backward_factor(self) -> float:
        """From the first gradient that says it clearly: all the others must have the same."""
        pairs = [each for each in self._counterparts() if each[0][0].site.quantity in BACKWARD]
        for ours, theirs in sorted(pairs, key=lambda each: self._order(each[0][-1]))[:8]:
            fits = []
            matches = (self._matches(ours, each, [1.0]) for each in theirs)
            for match in (each for found in matches for each in found):
                (a, b), is_whole = match.sums, match.recipes[0].offsets is not None
                if is_whole and a.distance(a.over(math.inf)) > a.norm / 20 and (factor := a.fit(b)):
                    fits.append((a.distance(b.over(factor)) / a.magnitude, factor))
            best = min(fits, key=lambda each: max(each[0], CLOSE), default=(1.0, 1.0))
            if best[0] < 0.5 and math.isfinite(best[1]):
                return simplest(best[1], max(3 * best[0], epsilon(self._floors.precision)))
        return 1.0

    def _loss_factors(self) -> list[float]:
        a, b = (
            max(step.backward_passes for step in run.ranks.values()) or 1
            for run in self._floors.sides
        )
        ranks = self._floors.sides[1].trace.world_size / self._floors.sides[0].trace.world_size
        return [1.0, self.factor, ranks, b / a, ranks * b / a]

    def _order(self, source: Source) -> Order:
        run = self._floors.sides[0]
        last = source._replace(calls=source.calls[-1:]).read(run)
        return self.order_of(
            source.rank, last.position if last else 0, source.site.quantity in BACKWARD
        )

    def order_of(self, rank: int, position: int, is_backward: bool) -> Order:
        stage = self._keys.stages[0, rank]
        return -stage if is_backward else stage, position

    def _terms(self, match: RecipePair) -> Terms | None:
        for side, (recipe, run) in enumerate(zip(match.recipes, self._floors.sides, strict=True)):
            whole = _elements(list(match.recipes[1 - side].sources), self._floors.sides[1 - side])
            one = recipe._replace(sources=recipe.sources[:1], offsets=recipe.offsets and (0,))
            first = one.sources[0].read(run)
            is_term = first and first.sketch.share is None and first.elements == whole
            if is_term and len(recipe.sources) > 1 and (term := one.sums(run)):
                gap = term.distance(match.sums[1 - side])
                return Terms(SIDES[side], relative(gap, None, *match.sums)[0])
        return None

    def _placed(self, match: RecipePair) -> Placed:
        (a, b), source = match.sums, match.recipes[0].sources[0]
        site, run = source.site, self._floors.sides[0]
        record: Record = run.ranks[source.rank].boundaries[site].record
        ours, theirs = (
            r.sources[0].read(side)
            for r, side in zip(match.recipes, self._floors.sides, strict=True)
        )
        assert ours is not None and theirs is not None
        readers = match.recipes[0].sums, match.recipes[1].sums
        gap, floor = a.distance(b), self._floors.measured(match.sums, readers)
        scale, may_be_flip = None, False
        if floor is not None:
            least = self._floors.least(a, lowest([ours.dtype, theirs.dtype]))
            allowance = _LOSS_ALLOWANCE if site.quantity is Quantity.LOSS else a.allowance
            floor = max(floor * allowance, least * allowance, 1e-12 * a.magnitude)
            if gap >= NEAR * floor > 0:
                scale = a.multiple(b, floor) if sum(a.sizes) > 1 else None
                typical = a.norm / math.sqrt(ours.elements * len(match.recipes[0].sources) or 1)
                # A few elements explain any difference in a narrow tensor, such as a head's result.
                can_flip = site.width >= FEWEST_COLUMNS_TO_FLIP or _KINKED.search(record.name)
                if (
                    site.quantity in BACKWARD
                    and can_flip
                    and typical / 1000 < gap < 2 * FLIP_SIZE * typical
                ):
                    may_be_flip = a.without_flips(b, FLIP_SIZE * typical) < max(
                        NEAR * floor, gap / 20
                    )
        size, other_size = (
            _elements(list(r.sources), run)
            for r, run in zip(match.recipes, self._floors.sides, strict=True)
        )
        is_resized = size != other_size and all(len(each.sources) == 1 for each in match.recipes)
        width = site.width or 1
        row_size = a.norm / math.sqrt(size / width or 1) / (a.magnitude or 1)
        may_hide_flip = False
        if site.quantity is Quantity.INPUT_GRADIENT and "Max" in record.name and size:
            in_rows = margin_norm(ours.sketch.rows - theirs.sketch.rows / match.recipes[1].factor)
            may_hide_flip = in_rows > a.norm / math.sqrt(size) / 1000
        distance, floor = relative(gap, floor, a, b)
        if site.quantity is Quantity.OUTPUT and bool(a.nonfinite) != bool(b.nonfinite):
            distance = math.inf
        is_long_sum = site.quantity is Quantity.OUTPUT and _LONG_SUMS.search(record.name)
        summing_error = epsilon("float32") * math.sqrt(size) / 4 if is_long_sum else 0.0
        is_tokens = site.quantity is Quantity.DATA and not site.is_float
        about = self._step, record.phase, site.quantity, record.model, record.module, site.tensor
        measurement = Measurement(
            *about,
            distance,
            floor,
            scale=None if scale == 1 else scale,
            caller=record.caller,
            source=record.source,
            may_be_flip=may_be_flip,
            terms=self._terms(match),
            may_be_long_sum=distance < summing_error,
            is_padded=is_tokens and a.is_padded(b, abs(other_size - size)),
        )
        rows = (other_size - size) / width, row_size
        return Placed(
            measurement, self._order(source), site, is_resized, size, *rows, may_hide_flip
        )


def _elements(tensor: Tensor, run: SketchedRun) -> float:
    return sum(reading.elements for each in tensor if (reading := each.read(run)))


def _distinct(tensor: Tensor, run: SketchedRun) -> Tensor:
    found: dict[object, Source] = {}
    for source in tensor:
        if reading := source.read(run):
            found.setdefault(reading.digest if reading.sketch.share is None else source, source)
    return list(found.values())


def _one_call(tensor: Tensor, call: int) -> Tensor:
    return [each._replace(calls=(call,)) for each in tensor]
