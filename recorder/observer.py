"""Read nested values into readings that know where their tensors came from."""

import contextlib
from collections.abc import Iterator

import torch

from tracetui.store.records import Role

from .entries import Reading
from .leaves import leaves
from .provenance import Sightings, Writers
from .reading import Complaint, read_tensor, read_value


class Observer:
    def __init__(self, complain: Complaint) -> None:
        self.writers = Writers()
        self.sightings = Sightings()
        self.follows_ops = False
        self._complain = complain
        self._forgetting = False

    def untraced(self, name: str, tensor: torch.Tensor) -> list[Reading]:
        return read_tensor(name, tensor, Role.TENSOR, self._complain)

    def tensor(self, name: str, tensor: torch.Tensor, role: Role = Role.TENSOR) -> list[Reading]:
        readings = read_tensor(name, tensor, role, self._complain)
        if self._forgetting and self.follows_ops:
            self.writers.wrote(tensor, None)
        elif self.follows_ops and len(readings) == 1:
            readings[0].writer = self.writers.last(tensor)
        return readings

    def read(
        self, name: str, value: object, *, at_boundary: bool = False, thorough: bool = False
    ) -> list[Reading]:
        """Strings are hashed, not stored: they may be the training text."""
        readings: list[Reading] = []
        for leaf_name, leaf in leaves(name, value, thorough=thorough):
            if isinstance(leaf, torch.Tensor):
                found = self.tensor(leaf_name, leaf)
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
