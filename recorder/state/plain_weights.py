"""The final state of the tensors that an optimizer trains and that no module holds."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tracetui.trace.records import Phase

from ..buffer.records import OpenRecord
from ..tensors.cuda.streams import reading_state
from .state_reader import Parameter, StateReader


class PlainFinal(NamedTuple):
    """The final state of tensors that no module holds."""

    label: str  # the optimizer's
    state: list[OpenRecord]


@dataclass(eq=False)
class _Held:
    label: str
    parameters: list[Parameter]
    optimizer: "weakref.ref[object] | None" = None
    state: list[OpenRecord] = field(default_factory=list)
    freed_in: int | None = None  # the step


class PlainWeights:
    """The weights that an optimizer trains and no module holds.

    A tensor has no finalizer, so they are read as their optimizer is freed, or as the run ends.
    `guard` calls a function with its arguments where nothing may be raised.
    """

    def __init__(
        self, reader: Callable[[], StateReader], step: Callable[[], int], guard: Callable[..., None]
    ) -> None:
        self._reader, self._step, self._guard = reader, step, guard
        self._held: list[_Held] = []

    def add(self, optimizer: object, parameters: list[Parameter]) -> None:
        taken, step = {id(each.tensor) for each in parameters}, self._step()
        # When an earlier optimizer of the same tensors is freed is up to the collector.
        for earlier in self._held:
            if not taken.isdisjoint(id(each.tensor) for each in earlier.parameters):
                earlier.parameters = [p for p in earlier.parameters if id(p.tensor) not in taken]
        held = _Held(parameters[0].model, parameters)
        held.optimizer = weakref.ref(optimizer, lambda _: self._guard(self._read, held))
        self._held = [*(each for each in self._held if _lasts(each, step - 1)), held]

    @reading_state()
    def _read(self, held: _Held) -> None:
        reader, parameters, held.parameters = self._reader(), held.parameters, []
        weights = {each.name: reader.weight(each.tensor) for each in parameters}
        held.state, held.freed_in = reader.values("", weights, Phase.OPTIMIZER), self._step()

    def close(self, last_step: int) -> Iterator[PlainFinal]:
        for held in self._held:
            if held.freed_in is None:
                self._read(held)
            if held.state and _lasts(held, last_step):
                yield PlainFinal(held.label, held.state)


def _lasts(held: _Held, step: int) -> bool:
    return held.freed_in is None or held.freed_in >= step
