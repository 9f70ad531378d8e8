"""The words and the choice of rows that the text, the Markdown and the UI share."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

from tracetui.diff.result import Cause, Confidence, Finding, Row, Run, Summary, Unstable
from tracetui.store.metadata import Setting

ABSENT = "(absent)"
HEALED = "This difference did not reach the weights or any other state."
REPRO = "writes a standalone script that runs the op many times."
RUNS = ("A", "B")
REPLAY = ("run", "replay")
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
        ("source", finding.source),
    )
    return [(name, value) for name, value in facts if value]


def kernels(finding: Finding) -> list[tuple[str, str]]:
    """Each device kernel once, with a remark if it was launched more often."""
    launches = Counter(finding.kernels)
    return [(name, f" ({count:,} launches)" * (count > 1)) for name, count in launches.items()]


def sides(rows: Sequence[Row], summary: Summary) -> tuple[str, ...]:
    """What the columns are called. In one trace alone, a second side can only be a replay."""
    if len(summary.runs) > 1:
        return RUNS
    return REPLAY if any(row.b for row in rows) else ("value",)


def how_often(unstable: Unstable, summary: Summary) -> str:
    trace = f" in {unstable.side}" if len(summary.runs) > 1 else ""
    return f"{unstable.mismatches:,} of {counted(unstable.calls, 'call')}{trace}"


def repro_commands(summary: Summary) -> list[str]:
    """One for each trace that caught an unstable op, unless the fix already gives it."""
    caught = {each.side for each in summary.unstable}
    paths = (run.path for side, run in zip(RUNS, summary.runs, strict=False) if side in caught)
    starts = (f"tracetui repro {shlex.quote(path)} " for path in paths)
    fix = summary.cause.fix if summary.cause else ""
    return [f"{start}-o DIR" for start in starts if start not in fix]


def leading_rows(rows: Sequence[Row], limit: int) -> tuple[list[Row], str]:
    """At most `limit` rows, those that differ first, and a phrase for the rest, if any."""
    ordered = sorted(rows, key=lambda row: not row.differs)
    rest = ordered[limit:]
    if not rest:
        return ordered, ""
    differing = sum(row.differs for row in rest)
    different = f" ({differing:,} different)" if differing else ""
    return ordered[:limit], f"and {len(rest):,} more{different}"
