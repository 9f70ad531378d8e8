"""The JSON summary. Scripts are written against it: fields may be added, never changed."""

import json
import math

from tracetui.diff.result import Cause, Cell, Finding, Row, Summary, Verdict
from tracetui.store.metadata import Setting

from .difference import measured

SCHEMA = 1


def render(summary: Summary) -> str:
    diverged = summary.verdict is Verdict.DIVERGED
    compared = summary.compared
    document = {
        "schema": SCHEMA,
        "verdict": summary.verdict.value,
        "headline": summary.headline,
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
            {"key": each.key, "a": _setting(each.a), "b": _setting(each.b)}
            for each in summary.fingerprint
        ],
        "compared": {
            "steps": compared.steps,
            "ranks": compared.ranks,
            "level": compared.level.label,
            "first_step": compared.first_step,
            "last_step": compared.last_step,
            "offset": compared.offset,
        },
        "problems": summary.problems,
        "notes": summary.notes,
        "waived": summary.waived,
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _finding(finding: Finding) -> dict[str, object]:
    return {
        "step": finding.step,
        "rank": finding.rank,
        "phase": finding.phase.value if finding.phase else None,
        "model": finding.model,
        "module": finding.module,
        "tensor": finding.tensor,
        "op": finding.op,
        "kernels": finding.kernels,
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
        "shape": difference.shape,
        "elements": difference.elements,
        "differing": difference.differing,
        "box": difference.box,
        "first_index": difference.first_index,
        "most_ulps": difference.most_ulps,
        "median_ulps": difference.median_ulps,
        "values": difference.values,
        "bits": difference.bits,
    }


def _stats(cell: Cell | None) -> dict[str, str] | None:
    return {"digest": cell.value, "stats": cell.stats} if cell and cell.stats else None


def _cause(cause: Cause | None) -> dict[str, str] | None:
    if cause is None:
        return None
    return {
        "kind": cause.kind.value,
        "confidence": cause.confidence.value,
        "evidence": cause.evidence,
        "fix": cause.fix,
    }


def _setting(value: Setting) -> Setting:
    """JSON has no NaN or infinity, so those become "nan", "inf" and "-inf"."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
