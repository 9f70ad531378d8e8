"""The words and the choice of rows that the text, the Markdown and the UI share."""

import re
from collections.abc import Sequence

from tracetui.diff.result import Cause, Confidence, Finding, Row, Run, Summary
from tracetui.store.metadata import Setting

ABSENT = "(absent)"
HEALED = "This difference did not reach the weights or any other state."
CODE_SPAN = re.compile(r"`[^`]+`")

_CONFIDENCE = {
    Confidence.SHOWN: "shown by the traces",
    Confidence.LIKELY: "a guess that fits the evidence",
    Confidence.NONE: "the traces do not show why",
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def module_name(module: str) -> str:
    return module or "(root)"


def confidence(cause: Cause) -> str:
    return _CONFIDENCE[cause.confidence]


def setting(value: Setting) -> str:
    if value is None:
        return "(not set)"
    return str(value) or '""'


def about_run(run: Run) -> str:
    ranks = f" on {run.ranks:,} ranks" if run.ranks > 1 else ""
    return f"{counted(run.steps, 'step')}{ranks}, {run.level.label} level, {run.ending}"


def findings(summary: Summary) -> list[tuple[str, Finding]]:
    """The origin and, when it healed, the first difference that did not, each with its title."""
    titled = (("Origin", summary.first), ("Lasting", summary.lasting))
    return [(title, finding) for title, finding in titled if finding]


def place(finding: Finding, summary: Summary) -> list[tuple[str, str]]:
    """What is known of where a finding lies, from the step down to the source line."""
    several_ranks = any(run.ranks > 1 for run in summary.runs)
    facts = (
        ("step", str(finding.step)),
        ("rank", str(finding.rank) if several_ranks and finding.rank is not None else None),
        ("phase", finding.phase.value if finding.phase else None),
        ("model", finding.model),
        ("module", None if finding.module is None else module_name(finding.module)),
        ("op", finding.op),
        ("tensor", finding.tensor),
        *(("kernel", kernel) for kernel in finding.kernels),
        ("source", finding.source),
    )
    return [(name, value) for name, value in facts if value]


def leading_rows(rows: Sequence[Row], limit: int) -> tuple[list[Row], str]:
    """At most `limit` rows, those that differ first, and a phrase for the rest, if any."""
    ordered = sorted(rows, key=lambda row: not row.differs)
    rest = ordered[limit:]
    if not rest:
        return ordered, ""
    differing = sum(row.differs for row in rest)
    different = f" ({differing:,} different)" if differing else ""
    return ordered[:limit], f"and {len(rest):,} more{different}"
