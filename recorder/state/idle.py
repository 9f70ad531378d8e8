"""Finds the step in which a model that is never called begins to change, as an average does."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from ..buffer.records import OpenRecord
from ..fingerprint.machine import is_capturing_graph
from .final import bits_of, is_counter
from .registry import ModelRegistry, tensors_of
from .state_reader import module_tensors

# A step reads idle models of at most this size in all, so that a list of snapshots costs no more
# than a few. The others wait for their turn; their final state is read in any case.
TIMES_THE_MODELS = 4
FEWEST_ELEMENTS = 1 << 22
ELEMENTS_PER_TENSOR = 1 << 14  # what reading even the smallest costs


@dataclass(eq=False)
class _IdleModel:
    root: "weakref.ref[nn.Module]"
    size: int
    state: list[OpenRecord] | None = None
    turn: int = 0  # at which it was last read


class IdleModels:
    """The models that have not been called.

    Those that are not registered. One that changes from one step to the next becomes state.
    """

    def __init__(
        self, models: ModelRegistry, read: Callable[[nn.Module], list[OpenRecord]]
    ) -> None:
        self._models = models
        self._read = read
        self._idle: dict[int, _IdleModel] = {}
        self._turn = 0
        self._has_started = False

    def start(self) -> None:
        """Read the state that they start the run with, once."""
        if not self._has_started:
            self._has_started = True
            for idle, root in self._due():
                idle.state = self._read(root)

    def restart(self) -> None:
        self._idle, self._has_started = {}, False

    def changed(self) -> list[tuple[nn.Module, list[OpenRecord]]]:
        """Those that have changed, each with the state that it had before."""
        found = []
        for idle, root in self._due():
            if is_capturing_graph():
                break  # comparing digests waits for the device
            before, idle.state = idle.state, self._read(root)
            if before is not None and bits_of(before) != bits_of(idle.state):
                shared = self._shared_names(root)
                both = (before, idle.state)
                old, new = ([r for r in each if (r.module, r.name) not in shared] for each in both)
                if bits_of(old) != bits_of(new):
                    found.append((root, before))
                elif not new:
                    idle.size = 0
        return found

    def _shared_names(self, root: nn.Module) -> set[tuple[str | None, str]]:
        """The names of its tensors that are a registered model's too, and change with that."""
        return {
            (own.module, name)
            for own in module_tensors(root)
            for name, tensor in (*own.parameters.items(), *own.buffers.items())
            if self._models.module_index.is_in_a_model(tensor)
        }

    def _due(self) -> list[tuple[_IdleModel, nn.Module]]:
        roots = {id(root): root for root in self._models.unregistered()}
        known, self._idle = self._idle, {}
        for key, root in roots.items():
            idle = known.get(key)
            is_known = idle is not None and idle.root() is root
            self._idle[key] = known[key] if is_known else _IdleModel(weakref.ref(root), _size(root))
        waiting = [(idle, roots[key]) for key, idle in self._idle.items() if idle.size]
        if not waiting:
            return []
        room, due = FEWEST_ELEMENTS, []
        if sum(idle.size for idle, _ in waiting) > room:
            models = (model.root() for model in self._models.known)
            room += TIMES_THE_MODELS * sum(_size(each) for each in models if each is not None)
        self._turn += 1
        for idle, root in sorted(waiting, key=lambda each: each[0].turn):
            if idle.size <= room:
                room -= idle.size
                idle.turn = self._turn
                due.append((idle, root))
        return due


def _size(root: nn.Module) -> int:
    """What it costs to read. 0 if there is nothing to follow."""
    tensors = [each for each in tensors_of(root) if not nn.parameter.is_lazy(each)]
    if all(map(is_counter, tensors)):
        return 0
    return sum(each.numel() + ELEMENTS_PER_TENSOR for each in tensors)
