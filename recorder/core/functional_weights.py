"""The final state of what `torch.func` differentiates in a run whose steps an optimizer ends."""

from collections.abc import Iterator

import torch

from tracetui.trace.records import Phase
from tracetui.trace.vocabulary import PLAIN_TENSORS

from ..state.plain_weights import PlainFinal
from ..state.state_reader import StateReader
from .listeners import Listener
from .variables import Variable, find_variables


class FunctionalWeights(Listener):
    """Follows the variables that hold what `torch.func` differentiates.

    A gradient that no optimizer's update follows may be for an update by hand.
    """

    def __init__(self) -> None:
        self._by_line: dict[str | None, list[tuple[Variable, torch.Size]]] = {}
        self._for_optimizers: set[str | None] = set()  # lines, at which no search is repeated

    def follow(self, line: str | None, tensors: list[torch.Tensor]) -> None:
        if line in self._for_optimizers:
            return
        shapes = {id(each): each.shape for each in tensors}
        if not shapes.keys() <= {id(each.tensor()) for each, _ in self._by_line.get(line, ())}:
            found = find_variables(shapes)
            self._by_line[line] = [(v, shapes[key]) for key in shapes for v in found.get(key, ())]

    def optimizer_called(self, updater: object) -> None:
        self._for_optimizers |= self._by_line.keys()
        self._by_line.clear()

    def close(self, reader: StateReader) -> Iterator[PlainFinal]:
        """Read what those variables hold as the run ends."""
        for variables in self._by_line.values():
            held = ((variable.tensor(), shape) for variable, shape in variables)
            tensors = {id(t): t for t, shape in held if t is not None and t.shape == shape}
            named = {f"tensor {at}": each for at, each in enumerate(tensors.values())}
            if named:
                yield PlainFinal(PLAIN_TENSORS, reader.values("", named, Phase.OPTIMIZER))
        self._by_line.clear()
