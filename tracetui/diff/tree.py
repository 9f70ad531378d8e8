"""One step as a tree: step > phase > layer > op."""

from collections.abc import Callable, Sequence
from itertools import groupby

from tracetui.store.records import Kind, Level, Phase, Role

from .align import Pair
from .finding import origin_rows
from .result import Node, NodeKind, Row, Status
from .step import StepDiff
from .words import launch_words, rows

_GRAVEST_FIRST = (
    Status.ORIGIN,
    Status.DOWNSTREAM,
    Status.WAIVED,
    Status.NOTE,
    Status.ONLY_A,
    Status.ONLY_B,
    Status.EQUAL,
    Status.RECORDED,
)
_LABELS = {
    Kind.OPTIMIZER_STATE: "{} optimizer state",
    Kind.INPUT: "inputs",
    Kind.OUTPUT: "outputs",
    Kind.GRAD_OUTPUT: "gradient in",
    Kind.GRAD_INPUT: "gradient out",
    Kind.GRAD_PARAMETER: "{} gradient",
    Kind.LOCAL_GRADIENT: "{} local gradient",
    Kind.REDUCTION: "{} reduce",
    Kind.GRADIENT: "{} gradient",
    Kind.UPDATE: "{} update",
    Kind.MARK: "mark {}",
}
_SECTIONS = {
    Kind.GRADIENT: "gradients",
    Kind.UPDATE: "updates",
    Kind.STATE: "state at the step's end",
    Kind.OPTIMIZER_STATE: "optimizer state",
}

Leaf = tuple[tuple[str, ...], Node]  # the path of layers down to a record, and the record


def diff_tree(diff: StepDiff, *, is_downstream: bool) -> Node:
    """In a step that starts from different state, nothing is an origin."""
    origins = {o.pair: o for o in (diff.first, diff.lasting) if o and not is_downstream}
    start = len(diff.pairs) if diff.first is None else diff.first.pair.position
    start = 0 if is_downstream else start

    def status(pair: Pair) -> Status:
        if pair in origins:
            return Status.ORIGIN
        if pair in diff.counted:
            return Status.DOWNSTREAM
        if pair in diff.waived:
            return Status.WAIVED
        if not pair.is_shared:
            return Status.ONLY_A if pair.a else Status.ONLY_B
        differing = [a for a, _ in pair.differing]
        if pair.position > start and pair.record.live and any(v.is_tensor for v in differing):
            return Status.DOWNSTREAM
        # Generators differ between identical runs; that is worth a row, not a mark.
        is_rng = pair.record.kind is Kind.CONTEXT and pair.record.name == "rng"
        matters = any(v.slot.name != "rng" or v.slot.role is not Role.VALUE for v in differing)
        return Status.NOTE if (matters and not is_rng) or pair.ran_other_kernels else Status.EQUAL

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
        for section, group in groupby(members, key=_section):
            leaves = [
                (_path(pair, several_models), _leaf(pair, phase, status(pair), rows_of(pair)))
                for pair in group
            ]
            layers = _layers(leaves, 0)
            children += [_parent(NodeKind.LAYER, section, layers)] if section else layers
        phases.append(_parent(NodeKind.PHASE, phase.value, children))
    return _parent(NodeKind.STEP, f"step {number}", phases, (("level", level.label),))


def _section(pair: Pair) -> str | None:
    """The optimizer phase passes over every layer several times."""
    return _SECTIONS.get(pair.record.kind) if pair.record.phase is Phase.OPTIMIZER else None


def _path(pair: Pair, several_models: bool) -> tuple[str, ...]:
    record = pair.record
    if record.module is None:
        return (record.model,) if record.model else ()
    parts = tuple(record.module.split(".")[:64]) if record.module else ()
    return (f"{record.model}:", *parts) if several_models else parts


def _leaf(pair: Pair, phase: Phase, status: Status, found: tuple[Row, ...]) -> Node:
    record = pair.record
    is_boundary = record.kind in (Kind.INPUT, Kind.OUTPUT, Kind.GRAD_INPUT, Kind.GRAD_OUTPUT)
    facts = {
        "phase": phase.value,
        "model": record.model,
        "module": "(root)" if record.module == "" else record.module,
        "class": record.name if is_boundary else None,
        "source": record.source,
    }
    known = tuple((name, text) for name, text in facts.items() if text)
    label = _LABELS.get(record.kind, "{}").format(record.name)
    kind = NodeKind.OP if record.kind is Kind.OP else NodeKind.RECORD
    return Node(kind, label, status, _kernels(pair, status), known, found)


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


def _layers(leaves: list[Leaf], depth: int) -> list[Node]:
    nodes = []
    for part, group in groupby(leaves, key=lambda leaf: leaf[0][depth : depth + 1]):
        members = list(group)
        if not part:
            nodes += [node for _, node in members]
            continue
        # A container that only holds one module, such as `blocks`, joins it: `blocks.1`.
        path, end = members[0][0], depth + 1
        while end < len(path) and all(each[: end + 1] == path[: end + 1] for each, _ in members):
            end += 1
        label = ".".join(path[:end]).replace(":.", ": ").removesuffix(":")
        nodes.append(_parent(NodeKind.LAYER, label, _layers(members, end)))
    return nodes


def _parent(
    kind: NodeKind, label: str, children: list[Node], facts: tuple[tuple[str, str], ...] = ()
) -> Node:
    statuses = {child.status for child in children} or {Status.EQUAL}
    status = min(statuses, key=_GRAVEST_FIRST.index)
    if status in (Status.ONLY_A, Status.ONLY_B) and len(statuses) > 1:
        status = Status.NOTE
    return Node(kind, label, status, tuple(children), facts)
