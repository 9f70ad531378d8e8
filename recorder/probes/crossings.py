"""Which gradients of a graph enter or leave which module calls, and the names of their slots."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from tracetui.trace.records import Kind
from tracetui.trace.vocabulary import SlotName, share_name

from ..core.loop import ModuleCall

# The call, the gradient's index among its node's, and its slot's name.
ModuleGradient = tuple[ModuleCall, int, str]

_share_name = functools.lru_cache(maxsize=4096)(share_name)


class Crossings:
    """By node, the calls that its gradients enter and leave, each with the gradient's index."""

    def __init__(self) -> None:
        self.entering: dict[Any, list[tuple[ModuleCall, int]]] = defaultdict(list)
        self.leaving: dict[Any, list[tuple[ModuleCall, int]]] = defaultdict(list)

    def add(
        self,
        outer: ModuleCall | None,
        node: Any,
        index: int,
        inner: ModuleCall | None,
        target: Any,
        position: int,
    ) -> None:
        """Add an edge from an output of `node`, made in `outer`, to an input of `target`."""
        entered = inner.chain() if inner else []
        while outer is not None and outer not in entered:
            self.leaving[node].append((outer, index))
            outer = outer.parent
        known = self.entering[target]
        for call in reversed(entered if outer is None else entered[: entered.index(outer)]):
            if (call, position) not in known:
                known.append((call, position))

    def named(self) -> Iterator[tuple[Any, Kind, list[ModuleGradient]]]:
        # Shares of a gradient can be compared only where both graphs split it the same way.
        for by_node, kind, stem in (
            (self.entering, Kind.GRAD_OUTPUT, SlotName.OUTPUT_GRADIENT),
            (self.leaving, Kind.GRAD_INPUT, SlotName.INPUT_GRADIENT),
        ):
            totals = Counter([call for found in by_node.values() for call, _ in found])
            counts = dict.fromkeys(totals, 0)
            for node, found in by_node.items():
                gradients = []
                for call, index in found:
                    number = counts[call] = counts[call] + 1
                    gradients.append((call, index, _share_name(stem, number, totals[call])))
                yield node, kind, gradients
