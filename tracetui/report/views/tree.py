"""One step as a tree: step > phase > layer > op > kernel."""

from collections.abc import Callable, Sequence
from itertools import groupby

from tracetui.comparison.result import Status
from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.judgement import StepDiff
from tracetui.trace.records import Kind, Level, Phase, Record, Role

from ..summary import Node, NodeKind, Row
from ..value_rows import rows
from ..verdict.finding import origin_rows
from .record_node import RecordNode

_GRAVEST_FIRST = (
    Status.ORIGIN,
    Status.RECEIVED,
    Status.DOWNSTREAM,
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
}

Leaf = tuple[tuple[str, ...], Node]  # the path of layers down to a record, and the record


def diff_tree(diff: StepDiff, *, is_downstream: bool, is_received: bool = False) -> Node:
    """In a step that starts from different state, nothing is an origin."""
    origins = {o.pair: o for o in (diff.first, diff.lasting) if o and not is_downstream}
    start = len(diff.pairs) if diff.first is None else diff.first.pair.position
    start = 0 if is_downstream else start

    def status(pair: Pair) -> Status:
        if pair in origins:
            return Status.RECEIVED if is_received else Status.ORIGIN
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
        for section, group in groupby(members, key=lambda pair: section_of(pair.record)):
            leaves: list[Leaf] = [
                (_path(pair, several_models), RecordNode(pair, status(pair), rows_of))
                for pair in group
            ]
            layers = _layers(leaves, 0)
            children += [_parent(NodeKind.LAYER, section, layers)] if section else layers
        phases.append(_parent(NodeKind.PHASE, phase.value, children))
    return _parent(NodeKind.STEP, f"step {number}", phases, (("level", level.label),))


def section_of(record: Record) -> str | None:
    """The optimizer phase passes over every layer several times."""
    return _SECTIONS.get(record.kind) if record.phase is Phase.OPTIMIZER else None


def _path(pair: Pair, several_models: bool) -> tuple[str, ...]:
    record = pair.record
    if record.module is None:
        return (record.model,) if record.model else ()
    parts = tuple(record.module.split(".")[:64]) if record.module else ()
    return (f"{record.model}:", *parts) if several_models else parts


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
