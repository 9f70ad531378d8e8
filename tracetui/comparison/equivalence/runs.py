"""A run as the comparison walks through it: its open step, its weights before it, its precision."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from tracetui.job.guarantees import uses_gpu
from tracetui.job.traces import Trace
from tracetui.trace.metadata import CaveatCode
from tracetui.trace.records import Step

from .reading import (
    Module,
    Name,
    RankStep,
    SketchedTensor,
    StepReader,
    Table,
    is_float,
    join_shards,
)
from .result import Quantity

TF32 = "tf32"
# The distance from 1 to the next number.
EPSILONS = {
    "float64": 2.0**-52,
    "complex128": 2.0**-52,
    "float32": 2.0**-23,
    "complex64": 2.0**-23,
    TF32: 2.0**-10,
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
}
_FLOAT8_EPSILON = 2.0**-3


def epsilon(dtype: str) -> float:
    return EPSILONS.get(dtype, _FLOAT8_EPSILON if is_float(dtype) else EPSILONS["float64"])


def lowest(dtypes: Iterable[str]) -> str:
    return max(dtypes, key=epsilon, default="float32")


class SketchedRun:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.ranks: dict[int, RankStep] = {}
        self.starts: dict[int, Table] = defaultdict(dict)
        self.before: dict[int, Table] = defaultdict(dict)  # the weights as the open step began
        self.earlier_gradients: dict[int, Table] = {}
        self.ties: dict[int, dict[Name, str]] = defaultdict(dict)
        self._tied_shapes: dict[int, dict[Module, tuple[int, ...]]] = defaultdict(dict)

    @cached_property
    def steps(self) -> list[int]:
        """Those that every rank has. A run with no update at all is one unfinished step."""
        indexes = [each.index for each in self.trace.ranks.values()]
        whole = set.intersection(
            *({*each["step"][each["complete"] > 0].tolist()} for each in indexes)
        )
        return sorted(whole or set.intersection(*({*each["step"].tolist()} for each in indexes)))

    def open(self, numbers: Sequence[int], *, as_start: bool = False) -> None:
        """Read these steps as one. Raises DamagedStep."""
        for rank, last in self.ranks.items():
            self.before[rank] |= last.tables[Quantity.UPDATE]
            self.earlier_gradients[rank] = last.tables[Quantity.GRADIENT]
        if as_start:
            self.starts |= {rank: dict(table) for rank, table in self.before.items()}
        self.ranks = {
            rank: self._read(rank, map(trace.read, numbers))
            for rank, trace in self.trace.ranks.items()
        }
        join_shards(self.ranks)
        for rank, step in self.ranks.items():
            self.starts[rank] |= step.tables[Quantity.START]
            self.before[rank] |= step.tables[Quantity.START]
            self.ties[rank] |= step.ties

    def _read(self, rank: int, steps: Iterable[Step]) -> RankStep:
        reader = StepReader(self._tied_shapes[rank])
        for step in steps:
            reader.add(step)
        return reader.found

    def has(self, quantity: Quantity) -> bool:
        return any(step.tables[quantity] for step in self.ranks.values())

    @property
    def trains(self) -> bool:
        return self.has(Quantity.GRADIENT) or any(s.backward_passes for s in self.ranks.values())

    def get(self, quantity: Quantity, rank: int, name: Name) -> SketchedTensor | None:
        if quantity is Quantity.START:
            return self.starts[rank].get(name)
        if (step := self.ranks.get(rank)) is None:
            return None
        found = step.tables[quantity].get(name)
        if quantity is Quantity.UPDATE and found is not None:
            before = self.before[rank].get(name)
            return before and found._replace(sketch=found.sketch - before.sketch)
        if quantity is Quantity.GRADIENT and found is None and not self.has(quantity):
            # With no optimizer, a gradient is what the backward passes left.
            reduced = step.tables[Quantity.REDUCED_GRADIENT].get(name)
            local = step.tables[Quantity.LOCAL_GRADIENT].get(name)
            if local and step.backward_passes > 1:  # squares do not add up over them
                local = local._replace(sketch=replace(local.sketch, squares=math.nan))
            return reduced or local
        return found

    @property
    def is_compiled(self) -> bool:
        ranks = self.trace.ranks.values()
        return any(each.code is CaveatCode.COMPILED for rank in ranks for each in rank.caveats)

    @property
    def dtype(self) -> str:
        """The lowest in which its modules give their results."""
        found = {
            reading.dtype
            for step in self.ranks.values()
            for site, boundary in step.boundaries.items()
            if site.quantity is Quantity.OUTPUT and site.is_float
            for reading in boundary.calls.values()
        }
        weights = (each.dtype for table in self.starts.values() for each in table.values())
        return lowest(found or filter(is_float, weights))

    @property
    def precision(self) -> str:
        """Its `dtype`, unless autocast or TF32 computes in a lower one inside them."""
        settings = self.trace.first_rank.fingerprint
        device = "cuda" if uses_gpu(settings) else "cpu"
        found = [self.dtype, str(settings.get(f"autocast.{device}")).removeprefix("torch.")]
        kinds = {each.record.name for s in self.ranks.values() for each in s.boundaries.values()}
        convolves = any(kind in ("Conv1d", "Conv2d", "Conv3d") for kind in kinds)
        keys = ["cuda.matmul.fp32_precision", *["cudnn.conv.fp32_precision"] * convolves]
        if device == "cuda" and self.dtype == "float32":
            found += [str(settings.get(key)) for key in keys]
        return lowest([self.dtype, *(each for each in found if each in EPSILONS)])
