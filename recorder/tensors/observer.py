"""Read nested values into readings that know where their tensors came from."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from tracetui.trace.records import Placement, Role

from ..buffer.entries import Reading
from ..torch_compat import eager as private
from .in_flight import InFlight
from .leaves import leaves
from .magnitudes import measure
from .provenance import Sightings, Writers
from .reading import Complaint, describe, is_dense, read_dense, read_placed, read_tensor, read_value


class Observer:
    def __init__(self, complain: Complaint, *, stats: bool, keeps: bool) -> None:
        self.writers = Writers()
        self.sightings = Sightings()
        self.in_flight = InFlight()
        self.follows_ops = False
        self._complain = complain
        self._stats = stats
        self._keeps = keeps
        self._forgetting = False

    def untraced(
        self,
        name: str,
        tensor: torch.Tensor,
        role: Role = Role.TENSOR,
        placement: Placement | None = None,
    ) -> list[Reading]:
        if is_dense(tensor) or is_dense(tensor := private.local_tensor(tensor)):
            return [self.dense(name, tensor, role, placement)]
        return read_tensor(name, tensor, role, self._complain)

    def dense(
        self,
        name: str,
        tensor: torch.Tensor,
        role: Role = Role.TENSOR,
        placement: Placement | None = None,
    ) -> Reading:
        """Untraced too, for a caller that has found the tensor to be dense."""
        if self.in_flight.writes and self.in_flight.covers(tensor):
            return describe(name, tensor)
        if placement is None:
            reading = read_dense(name, tensor, role)
        else:
            reading = read_placed(name, tensor, placement)
        if (self._stats or self._keeps) and reading.role is role:
            reading.stats = measure(tensor) if self._stats else None
            reading.tensor = tensor if self._keeps else None
        return reading

    def again(self, reading: Reading, name: str, tensor: torch.Tensor) -> Reading:
        """The same bits at the next boundary, without reading them twice."""
        twin = reading.copy()
        twin.name, twin.entry = name, None
        twin.tensor = tensor if self._keeps and is_dense(tensor) else None
        self.sightings.link(tensor, twin)
        return twin

    def overwritten(self, tensor: torch.Tensor, reading: Reading | None) -> None:
        """By a collective, whose output this reading is."""
        self.sightings.overwritten(tensor)
        if self.follows_ops:
            self.writers.wrote(tensor, reading)

    def tensor(
        self,
        name: str,
        tensor: torch.Tensor,
        role: Role = Role.TENSOR,
        placement: Placement | None = None,
    ) -> list[Reading]:
        if not self._forgetting and is_dense(tensor):
            reading = self.dense(name, tensor, role, placement)
            if self.follows_ops:
                reading.writer = self.writers.behind(tensor).last(tensor)
            return [reading]
        readings = self.untraced(name, tensor, role, placement)
        if self._forgetting and self.follows_ops:
            self.writers.wrote(tensor, None)
        elif self.follows_ops and len(readings) == 1:
            readings[0].writer = self.writers.last(tensor)
        return readings

    def read(
        self,
        name: str,
        value: object,
        *,
        at_boundary: bool = False,
        thorough: bool = False,
        place: Callable[[torch.Tensor], Placement | None] | None = None,
    ) -> list[Reading]:
        """Strings are hashed, not stored: they may be the training text."""
        readings: list[Reading] = []
        for leaf_name, leaf in leaves(name, value, thorough=thorough):
            if isinstance(leaf, torch.Tensor):
                found = self.tensor(leaf_name, leaf, placement=place(leaf) if place else None)
                if at_boundary and len(found) == 1:
                    self.sightings.link(leaf, found[0])
                readings += found
            elif leaf is not None or thorough:
                readings.append(read_value(leaf_name, leaf, show_text=False))
        return readings

    @contextlib.contextmanager
    def forgetting_writers(self) -> Iterator[None]:
        """For the starting state, which stands for the ops that built it."""
        self._forgetting = True
        try:
            yield
        finally:
            self._forgetting = False
