"""The JSON summary. Scripts are written against it: fields may be added, never changed."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from enum import Enum
from typing import Any

import numpy as np

from tracetui.comparison.result import TensorCoverage, Verdict
from tracetui.trace.records import Level

from ..comparison import Comparison
from ..summary import Cause, Cell, ComparisonSummary, Finding, Message, Node, Row
from ..views.checkpoints import checkpoints
from . import losses, rounding
from .figures import ShownRank
from .values import measured

SCHEMA = 1
MOST_NAMES = 100
JsonObject = dict[str, Any]


def render(
    summary: ComparisonSummary,
    comparison: Comparison | None = None,
    node: Node | None = None,
    added: Mapping[str, object] | None = None,
) -> str:
    subtree = {"tree": _node(node)} if node else {}
    fields = {**json_summary(summary, comparison), **subtree, **(added or {})}
    return json.dumps(fields, indent=2, allow_nan=False) + "\n"


def json_summary(summary: ComparisonSummary, comparison: Comparison | None = None) -> JsonObject:
    """Equal to what `json.loads` makes of the export. The losses need `comparison`."""
    diverged = summary.verdict is Verdict.DIVERGED
    return {
        "schema": SCHEMA,
        **_fields(summary, "verdict headline guarantee"),
        "checkpoints": [_fields(each, "name outcome detail") for each in checkpoints(summary)],
        "first": _finding(summary.first) if diverged and summary.first else None,
        "lasting": _finding(summary.lasting) if diverged and summary.lasting else None,
        "cause": _cause(summary.cause) if diverged and summary.cause else None,
        "unstable": [
            _fields(each, "side calls mismatches") | _finding(each.finding)
            for each in summary.unstable
        ],
        "fingerprint": [_fields(each, "key a b relevance") for each in summary.fingerprint],
        "ranks": [_fields(row, "ranks role hosts text") for row in summary.ranks],
        "spread": summary.spread or None,
        "compared": _fields(summary.compared, "steps ranks level first_step last_step offset")
        | _fields(summary.compared, "loss_only_steps"),
        "runs": [_fields(run, "path") | asdict(run.setup) for run in summary.runs],
        "losses": _strict(losses.json_of(ShownRank(comparison))) if comparison else [],
        "generation": asdict(summary.generation) if summary.generation else None,
        "training": summary.training,
        "trainings": [
            _fields(row, "number program a b verdict steps step")
            | {"coverage": _coverage(row.tensors) if row.tensors else None}
            for row in summary.trainings
        ],
        "equivalence": _strict(rounding.json_of(summary)),
        "coverage": _coverage(summary.compared.tensors),
        **_fields(summary, "problems notes waived problem_details note_details waived_details"),
    }


def _coverage(tensors: TensorCoverage) -> JsonObject:
    omitted = [
        _fields(each, "reason side")
        | {"blocks_identical": each.is_needed, "count": len(each.names)}
        | {"names": list(each.names[:MOST_NAMES])}
        for each in tensors.not_compared
    ]
    counts = _fields(tensors, "weights elements trained_weights outputs output_elements")
    return counts | {"complete": tensors.is_complete, "not_compared": omitted}


def _finding(finding: Finding) -> JsonObject:
    return {
        **_fields(finding, "step rank phase model module tensor op kernels source"),
        **_fields(finding, "inputs_match healed explanation distance floor scale"),
        "earliest_step": finding.earliest_step,
        "difference": next(map(_difference, measured(finding)), None),
        "size": next(map(_size, measured(finding)), None),
        "stats": [
            {"tensor": row.name, "output": row.is_output, "a": _stats(row.a), "b": _stats(row.b)}
            for row in finding.rows
            if _stats(row.a) or _stats(row.b)
        ],
    }


def _difference(row: Row) -> JsonObject | None:
    names = "dtype shape elements differing box first_index most_ulps median_ulps values bits"
    return {"tensor": row.name, **_fields(row.difference, names)} if row.difference else None


def _size(row: Row) -> JsonObject | None:
    if (size := row.size) is None:
        return None
    errors = {"relative_error": size.relative, "largest_error": size.largest}
    errors["least_largest_error"] = size.least_largest
    return {
        "tensor": row.name,
        **{k: _strict(v) for k, v in errors.items()},
        "exact": size.is_exact,
    }


def _stats(cell: Cell | None) -> JsonObject | None:
    return {"digest": cell.value, "stats": cell.stats} if cell and cell.stats else None


def _cause(cause: Cause) -> JsonObject:
    said = _fields(cause, "kind confidence evidence fix") | {"snippet": cause.snippet or None}
    said |= _fields(cause, "rule evidence_details other_rules intended_change")
    proof = cause.proof and _fields(cause.proof, "text changes ruled_out pairs steps traces")
    return said | {"proof": proof}


def _node(node: Node) -> JsonObject:
    rows = [
        {"name": row.name, "output": row.is_output, "differs": row.differs}
        | {"a": _cell(row.a), "b": _cell(row.b), "difference": _difference(row)}
        | {"size": _size(row)}
        for row in node.rows
    ]
    inside = {"facts": dict(node.facts), "rows": rows, "children": [*map(_node, node.children)]}
    return _fields(node, "kind label status") | inside


def _cell(cell: Cell | None) -> JsonObject | None:
    return {"type": cell.type, "value": cell.value, "stats": cell.stats or None} if cell else None


def _fields(owner: object, names: str) -> JsonObject:
    return {name: _strict(getattr(owner, name)) for name in names.split()}


def _strict(value: object) -> object:
    """The value in JSON's own types. NaN and the infinities become "nan", "inf" and "-inf"."""
    match value:
        case Level():
            return value.label
        case Enum():
            return value.value
        case np.generic():
            return _strict(value.item())
        case float() if not math.isfinite(value):
            return str(value)
        case Message():
            return _fields(value, "code text data")
        case Mapping():
            return {str(_strict(key)): _strict(each) for key, each in value.items()}
        case Iterable() if not isinstance(value, str):
            return [_strict(each) for each in value]
    return value
