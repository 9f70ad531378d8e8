"""One step as a tree: step > phase > layer > op > kernel."""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby

from tracetui.comparison.equivalence.result import Measurement
from tracetui.comparison.result import Status
from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.judgement import StepDiff
from tracetui.trace.records import Kind, Level, Phase, Record

from .rows import origin_rows, rows
from .summary import Node, NodeKind, Row
from .words import launch_words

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
_MOST_SEVERE_FIRST = (
    Status.ORIGIN,
    Status.FIRST_SEEN,
    Status.RECEIVED,
    Status.DOWNSTREAM,
    Status.BEYOND,
    Status.NEAR,
    Status.WITHIN,
    Status.MEASURED,
    Status.WAIVED,
    Status.NOTE,
    Status.ONLY_A,
    Status.ONLY_B,
    Status.EQUAL,
    Status.RECORDED,
)
_SECTIONS = {
    Kind.GRADIENT: "gradients",
    Kind.UPDATE: "updates",
    Kind.STATE: "state at the step's end",
    Kind.OPTIMIZER_STATE: "optimizer state",
    Kind.LOAD: "loaded",
    Kind.FINAL: "final state",
    Kind.SAVE: "saved",
}


def label_of(record: Record) -> str:
    return _LABELS.get(record.kind, "{}").format(record.name or "tensor")


@dataclass(frozen=True, eq=False)
class LayerNode(Node):
    """A module's row, or one that only groups rows: a model, or a section of a phase."""

    module: str = ""  # empty if it only groups

    @property
    def module_class(self) -> str:
        """The module's class, which the records of its call know."""
        ends = (*self.children[:1], *self.children[-1:])
        classes = (end.module_class for end in ends if isinstance(end, RecordNode))
        return next(filter(None, classes), "")


class RecordNode(Node):
    """A record's row. A step has thousands, so its facts and values are built only when read."""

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
    def module_class(self) -> str:
        record = self.pair.record
        return record.name if record.kind in _BOUNDARIES else ""

    @property
    def place_facts(self) -> tuple[tuple[str, str], ...]:
        """The facts without the source line."""
        record = self.pair.record
        facts = {
            "phase": record.phase.value,
            "model": record.model,
            "module": "(root)" if record.module == "" else record.module,
            "class": self.module_class,
        }
        return tuple((name, text) for name, text in facts.items() if text)

    @property
    def facts(self) -> tuple[tuple[str, str], ...]:
        source = self.pair.record.source
        return (*self.place_facts, ("source", source)) if source else self.place_facts

    @property
    def has_tensors_to_read(self) -> bool:
        """Whether `rows` would first read and measure kept tensors, which may be large."""
        traces = (side.trace if side else None for side in (self.pair.a, self.pair.b))
        keeps = (trace is not None and trace.keeps_tensors for trace in traces)
        return "rows" not in vars(self) and self.status is not Status.EQUAL and all(keeps)


def _kernels(pair: Pair, status: Status) -> tuple[Node, ...]:
    """An op's kernels. Digests are taken around the whole op, so they share its status."""
    sides = [(pair.event, status)]
    if pair.ran_other_kernels and pair.a and pair.b:
        sides = [(pair.a, Status.ONLY_A), (pair.b, Status.ONLY_B)]
    return tuple(
        Node(NodeKind.KERNEL, launch_words(kernel), own, facts=facts)
        for event, own in sides
        for kernel in event.record.kernels
        for facts in [() if kernel.stream is None else (("stream", str(kernel.stream)),)]
    )


Leaf = tuple[str | None, str | None, Node]  # a row, after its model and its module
_Placed = tuple[tuple[str, ...], Leaf]  # after the path of layers down to it


def diff_tree(diff: StepDiff, step: Status) -> Node:
    """The tree of a compared step. If it starts from different state, no row is an origin."""
    is_downstream = step is Status.DOWNSTREAM
    origins = {o.pair: o for o in (diff.first, diff.lasting) if o and not is_downstream}
    status = partial(diff.status_of, step=step)

    def rows_of(pair: Pair) -> tuple[Row, ...]:
        return origin_rows(diff, origins[pair]) if pair in origins else rows(pair)

    return step_tree(diff.number, diff.level, diff.pairs, status, rows_of)


def step_tree(
    number: int,
    level: Level,
    pairs: Sequence[Pair],
    status: Callable[[Pair], Status],
    rows_of: Callable[[Pair], tuple[Row, ...]] = rows,
) -> Node:
    several_models = len({p.record.model for p in pairs if p.record.module is not None}) > 1
    phases = []
    for phase, members in groupby(pairs, key=lambda pair: pair.record.phase):
        children: list[Node] = []
        for section, group in groupby(members, key=lambda pair: section_of(pair.record)):
            leaves: list[Leaf] = [
                (pair.record.model, pair.record.module, RecordNode(pair, status(pair), rows_of))
                for pair in group
            ]
            layers = layers_of(leaves, several_models)
            children += [layer_node(section, "", layers)] if section else layers
        phases.append(group_node(NodeKind.PHASE, phase.value, children))
    facts = (("level", level.label),)
    return Node(NodeKind.STEP, f"step {number}", _status_of(phases), tuple(phases), facts)


def section_of(record: Record) -> str | None:
    """A record's heading in the optimizer phase, which passes over every layer several times."""
    return _SECTIONS.get(record.kind) if record.phase is Phase.OPTIMIZER else None


def layers_of(leaves: Iterable[Leaf], several_models: bool) -> list[Node]:
    """The rows under their layers, in the same order."""
    placed = [(_layer_path(*leaf[:2], several_models), leaf) for leaf in leaves]
    return _layers(placed, 0, several_models)


def _layer_path(model: str | None, module: str | None, several_models: bool) -> tuple[str, ...]:
    if module is None:
        return (model,) if model else ()
    parts = tuple(module.split(".")[:64]) if module else ()
    return (f"{model}:", *parts) if several_models else parts


def _layers(leaves: list[_Placed], depth: int, several_models: bool) -> list[Node]:
    nodes: list[Node] = []
    for part, group in groupby(leaves, key=lambda leaf: leaf[0][depth : depth + 1]):
        members = list(group)
        if not part:
            nodes += [node for _, (_, _, node) in members]
            continue
        # A container that only holds one module, such as `blocks`, joins it: `blocks.1`.
        (path, (model, owner, _)), end = members[0], depth + 1
        while end < len(path) and all(each[: end + 1] == path[: end + 1] for each, _ in members):
            end += 1
        has_model = several_models or owner is None
        label = module = ".".join(path[has_model:end])
        if has_model:
            label = f"{model}: {module}" if module else str(model)
        nodes.append(layer_node(label, module, _layers(members, end, several_models)))
    return nodes


def layer_node(label: str, module: str, children: list[Node]) -> LayerNode:
    measured = furthest(each.measured for each in children)
    status = _status_of(children)
    return LayerNode(
        NodeKind.LAYER, label, status, tuple(children), measured=measured, module=module
    )


def group_node(kind: NodeKind, label: str, children: Sequence[Node]) -> Node:
    measured = furthest(each.measured for each in children)
    return Node(kind, label, _status_of(children), tuple(children), measured=measured)


def furthest(measurements: Iterable[Measurement | None]) -> Measurement | None:
    """The one with the most floors, or else the largest distance, of those that count."""
    counted = (each for each in measurements if each is not None and not each.is_dismissed)
    return max(counted, key=lambda each: (each.ratio or 0, each.distance), default=None)


def most_severe(statuses: Set[Status]) -> Status:
    return min(statuses, key=_MOST_SEVERE_FIRST.index)


def _status_of(children: Sequence[Node]) -> Status:
    """A parent's status: the most severe among its children."""
    statuses = {child.status for child in children} or {Status.EQUAL}
    status = most_severe(statuses)
    is_partly_one_sided = status in (Status.ONLY_A, Status.ONLY_B) and len(statuses) > 1
    return Status.NOTE if is_partly_one_sided else status
