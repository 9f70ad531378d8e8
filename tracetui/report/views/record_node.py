"""A record's row in a step's tree. A step has thousands, so each is spelled out only when read."""

from collections.abc import Callable
from functools import cached_property

from tracetui.comparison.result import Status
from tracetui.comparison.step.align import Pair
from tracetui.trace.records import Kind, Record

from ..summary import Node, NodeKind, Row
from ..words import launch_words

_LABELS = {
    Kind.OPTIMIZER_STATE: "{} optimizer state",
    Kind.INPUT: "inputs",
    Kind.OUTPUT: "outputs",
    Kind.GRAD_OUTPUT: "gradient in",
    Kind.GRAD_INPUT: "gradient out",
    Kind.GRAD_PARAMETER: "{} gradient",
    Kind.LOCAL_GRADIENT: "{} local gradient",
    Kind.REDUCTION: "{} reduce",
    Kind.COLLECTIVE: "collective {}",
    Kind.GRADIENT: "{} gradient",
    Kind.UPDATE: "{} update",
    Kind.MARK: "mark {}",
}
_BOUNDARIES = (Kind.INPUT, Kind.OUTPUT, Kind.GRAD_INPUT, Kind.GRAD_OUTPUT)


def label_of(record: Record) -> str:
    return _LABELS[record.kind].format(record.name) if record.kind in _LABELS else record.name


class RecordNode(Node):
    pair: Pair
    _rows_of: Callable[[Pair], tuple[Row, ...]]

    def __init__(
        self, pair: Pair, status: Status, rows_of: Callable[[Pair], tuple[Row, ...]]
    ) -> None:
        record = pair.record
        vars(self).update(  # a Node is frozen
            kind=NodeKind.OP if record.kind is Kind.OP else NodeKind.RECORD,
            label=label_of(record),
            status=status,
            children=_kernels(pair, status) if record.kernels else (),
            pair=pair,
            _rows_of=rows_of,
        )

    @cached_property
    def rows(self) -> tuple[Row, ...]:
        return self._rows_of(self.pair)

    @property
    def facts(self) -> tuple[tuple[str, str], ...]:
        record = self.pair.record
        facts = {
            "phase": record.phase.value,
            "model": record.model,
            "module": "(root)" if record.module == "" else record.module,
            "class": record.name if record.kind in _BOUNDARIES else None,
            "source": record.source,
        }
        return tuple((name, text) for name, text in facts.items() if text)

    @property
    def has_tensors_to_read(self) -> bool:
        """Whether `rows` would first read and measure kept tensors, which may be large."""
        keeps = (
            side is not None and side.trace.keeps_tensors for side in (self.pair.a, self.pair.b)
        )
        return "rows" not in vars(self) and self.status is not Status.EQUAL and all(keeps)


def _kernels(pair: Pair, status: Status) -> tuple[Node, ...]:
    """Digests are taken around the whole op, so its kernels share its status."""
    sides = [(pair.event, status)]
    if pair.ran_other_kernels and pair.a and pair.b:
        sides = [(pair.a, Status.ONLY_A), (pair.b, Status.ONLY_B)]
    return tuple(
        Node(NodeKind.KERNEL, launch_words(kernel), own, facts=facts)
        for event, own in sides
        for kernel in event.record.kernels
        for facts in [() if kernel.stream is None else (("stream", str(kernel.stream)),)]
    )
