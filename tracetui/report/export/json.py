"""The JSON summary. Scripts are written against it: fields may be added, never changed."""

import json
import math
from typing import Any

from tracetui.comparison.result import Verdict
from tracetui.trace.metadata import Setting

from ..summary import Cause, Cell, Finding, Node, Row, Summary
from ..views.checkpoints import checkpoints
from .difference import measured
from .report import Report

SCHEMA = 1


def render(report: Report) -> str:
    subtree = {"tree": _node(report.node)} if report.node else {}
    return json.dumps(document(report.summary) | subtree, indent=2, allow_nan=False) + "\n"


def document(summary: Summary) -> dict[str, Any]:
    """Equal to what `json.loads` makes of the export."""
    diverged = summary.verdict is Verdict.DIVERGED
    compared = summary.compared
    return {
        "schema": SCHEMA,
        "verdict": summary.verdict.value,
        "headline": summary.headline,
        "guarantee": summary.guarantee.value,
        "checkpoints": [
            {"name": each.name, "outcome": each.outcome.value, "detail": each.detail}
            for each in checkpoints(summary)
        ],
        "first": _finding(summary.first) if diverged and summary.first else None,
        "lasting": _finding(summary.lasting) if diverged and summary.lasting else None,
        "cause": _cause(summary.cause) if diverged else None,
        "unstable": [
            {
                "side": each.side,
                "calls": each.calls,
                "mismatches": each.mismatches,
                **_finding(each.finding),
            }
            for each in summary.unstable
        ],
        "fingerprint": [
            {
                "key": each.key,
                "a": _setting(each.a),
                "b": _setting(each.b),
                "relevance": each.relevance.value,
            }
            for each in summary.fingerprint
        ],
        "ranks": [
            {
                "ranks": list(row.ranks),
                "role": row.role.value,
                "hosts": list(row.hosts),
                "text": row.text,
            }
            for row in summary.ranks
        ],
        "spread": summary.spread or None,
        "compared": {
            "steps": compared.steps,
            "ranks": compared.ranks,
            "level": compared.level.label,
            "first_step": compared.first_step,
            "last_step": compared.last_step,
            "offset": compared.offset,
        },
        "problems": list(summary.problems),
        "notes": list(summary.notes),
        "waived": list(summary.waived),
    }


def _finding(finding: Finding) -> dict[str, object]:
    return {
        "step": finding.step,
        "rank": finding.rank,
        "phase": finding.phase.value if finding.phase else None,
        "model": finding.model,
        "module": finding.module,
        "tensor": finding.tensor,
        "op": finding.op,
        "kernels": list(finding.kernels),
        "source": finding.source,
        "inputs_match": finding.inputs_match,
        "healed": finding.healed,
        "explanation": finding.explanation,
        "difference": next(map(_difference, measured(finding)), None),
        "stats": [
            {"tensor": row.name, "output": row.is_output, "a": _stats(row.a), "b": _stats(row.b)}
            for row in finding.rows
            if _stats(row.a) or _stats(row.b)
        ],
    }


def _difference(row: Row) -> dict[str, object] | None:
    if (difference := row.difference) is None:
        return None
    return {
        "tensor": row.name,
        "dtype": difference.dtype,
        "shape": list(difference.shape),
        "elements": difference.elements,
        "differing": difference.differing,
        "box": [list(bounds) for bounds in difference.box],
        "first_index": list(difference.first_index),
        "most_ulps": difference.most_ulps,
        "median_ulps": difference.median_ulps,
        "values": list(difference.values),
        "bits": list(difference.bits),
    }


def _stats(cell: Cell | None) -> dict[str, str] | None:
    return {"digest": cell.value, "stats": cell.stats} if cell and cell.stats else None


def _cause(cause: Cause | None) -> dict[str, str | None] | None:
    if cause is None:
        return None
    return {
        "kind": cause.kind.value,
        "confidence": cause.confidence.value,
        "evidence": cause.evidence,
        "fix": cause.fix,
        "snippet": cause.snippet or None,
    }


def _node(node: Node) -> dict[str, object]:
    return {
        "kind": node.kind.value,
        "label": node.label,
        "status": node.status.value,
        "facts": dict(node.facts),
        "rows": [
            {
                "name": row.name,
                "output": row.is_output,
                "differs": row.differs,
                "a": _cell(row.a),
                "b": _cell(row.b),
                "difference": _difference(row),
            }
            for row in node.rows
        ],
        "children": [_node(child) for child in node.children],
    }


def _cell(cell: Cell | None) -> dict[str, str | None] | None:
    return {"type": cell.type, "value": cell.value, "stats": cell.stats or None} if cell else None


def _setting(value: Setting) -> Setting:
    """JSON has no NaN or infinity, so those become "nan", "inf" and "-inf"."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
