"""The words and the choice of rows that the exports and the UI share."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from operator import eq
from typing import Literal

from tracetui.comparison.result import Status
from tracetui.diagnose.result import Confidence, Relevance
from tracetui.trace.metadata import Guarantee

from ..summary import ComparisonSummary, Finding, Row, SettingRow, Setup
from .model import Marker

PlaceField = Literal["step", "rank", "phase", "model", "module", "op", "tensor", "source"]

ABSENT = "(absent)"
HEALED = "This difference did not reach the weights or any other state."
RUNS = ("A", "B")
REPLAY = ("run", "replay")
# Code in a sentence that also holds names from a trace, whose backticks are no markup.
COMMAND_SPAN = re.compile(r"`(?:--[a-z-]{5,}|tracetui )[^`]*`")
RELEVANCE = {
    Relevance.CHANGES_BITS: "changes bits",
    Relevance.MAY_CHANGE_BITS: "may change bits",
    Relevance.HARMLESS: "harmless",
}
CONFIDENCE = {
    Confidence.SHOWN: "shown by the traces",
    Confidence.LIKELY: "a guess that fits the evidence",
    Confidence.NONE: "the traces do not show why",
}
GUARANTEES = {
    Guarantee.RERUN: "the same job gives the same bits twice",
    Guarantee.RESUME: "a resumed run gives the bits of an uninterrupted one",
    Guarantee.CLUSTER: "the same job gives the same bits on other nodes",
    Guarantee.RESHARD: "a checkpoint loads with the same bits in another layout",
    Guarantee.EQUIVALENT: "the runs differ by rounding at most",
}
MARKERS = {
    status: Marker(status.value, ascii, glyph, word)
    for status, ascii, glyph, word in (
        (Status.ORIGIN, "*", "●", "origin"),
        (Status.FIRST_SEEN, "%", "◐", "first seen"),
        (Status.DOWNSTREAM, "!", "≠", "downstream"),
        (Status.BEYOND, "!", "≠", "beyond rounding"),
        (Status.NEAR, "^", "△", "near the threshold"),
        (Status.RECEIVED, "<", "←", "received"),
        (Status.HEALED, "~", "≈", "healed"),
        (Status.UNREADABLE, "?", "?", "unreadable"),
        (Status.UNCHECKED, "-", "-", "state not read"),
        (Status.ONLY_A, "A", "A", "only in A"),
        (Status.ONLY_B, "B", "B", "only in B"),
        (Status.NOTE, "i", "i", "note"),
        (Status.WAIVED, "w", "w", "waived"),
        (Status.EQUAL, "=", "=", "equal"),
        (Status.WITHIN, "~", "≈", "within rounding"),
        (Status.MEASURED, "o", "○", "measured"),
        (Status.RECORDED, ".", ".", "recorded"),
    )
}
_HOSTS = 3


def legend(statuses: Iterable[Status | None]) -> list[Marker]:
    shown = set(statuses)
    return [marker for status, marker in MARKERS.items() if status in shown]


def setting_texts(each: SettingRow) -> tuple[str, str, str]:
    a, b = ("(not set)" if value is None else str(value) or '""' for value in (each.a, each.b))
    return each.key, a, b


def differing_words(a: str, b: str) -> tuple[str, str]:
    """Two commands, with "..." for the words that both begin or end with."""
    ours, theirs = a.split(" "), b.split(" ")
    most = min(len(ours), len(theirs)) - 1
    start = min(most, _shared(ours, theirs))
    end = min(most - start, _shared(ours[::-1], theirs[::-1]))
    if start and ours[start - 1].startswith("-"):  # a value means little without its flag
        start -= 1
    first, second = (
        " ".join(["..."] * bool(start) + words[start : len(words) - end] + ["..."] * bool(end))
        for words in (ours, theirs)
    )
    return first, second


def _shared(a: Sequence[str], b: Sequence[str]) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, a, b)))


def setup_words(setup: Setup) -> str:
    """Empty for a trace that says nothing of it."""
    parts = [f"torch {setup.torch}"] if setup.torch else []
    parts += [f"Python {setup.python}"] if setup.python else []
    parts += [setup.processor] if setup.processor else []
    if setup.commit:
        changes = " with uncommitted changes" if setup.has_changes else ""
        parts.append(f"commit {setup.commit[:12]}{changes}")
    elif parts:
        parts.append("no git commit recorded")
    return ", ".join(parts)


def ranked_settings(summary: ComparisonSummary) -> dict[Relevance, list[SettingRow]]:
    """The settings that differ, the most relevant first."""
    groups = ((r, [each for each in summary.fingerprint if each.relevance is r]) for r in Relevance)
    return {relevance: group for relevance, group in groups if group}


def relevant_settings(summary: ComparisonSummary) -> list[SettingRow]:
    ranked = (each for group in ranked_settings(summary).values() for each in group)
    return [each for each in ranked if each.relevance is not Relevance.HARMLESS]


def hosts_words(hosts: Sequence[str]) -> str:
    rest = f" and {len(hosts) - _HOSTS:,} more" if hosts[_HOSTS:] else ""
    return ", ".join(hosts[:_HOSTS]) + rest


def first_words(summary: ComparisonSummary) -> str:
    """What to call the place that a view opens on."""
    return "first difference" if summary.first and summary.first.is_window else "origin"


def findings(summary: ComparisonSummary) -> list[tuple[str, Finding]]:
    """The origin and, when it healed, the first difference that did not, each with its title."""
    origin = "Seen at" if summary.first and summary.first.is_window else "Origin"
    titled = ((origin, summary.first), ("Lasting", summary.lasting))
    return [(title, finding) for title, finding in titled if finding]


def paths(summary: ComparisonSummary) -> list[str]:
    """The paths of the traces and of the source lines, which are never wrapped."""
    sources = [finding.source for _, finding in findings(summary) if finding.source]
    return [run.path for run in summary.runs] + sources


def place(
    finding: Finding, summary: ComparisonSummary, omit: Collection[PlaceField] = ()
) -> list[tuple[str, str]]:
    """What is known of where a finding lies, from the step down to the source line."""
    several_ranks = any(run.ranks > 1 for run in summary.runs)
    facts = (
        ("step", str(finding.step)),
        ("rank", str(finding.rank) if several_ranks and finding.rank is not None else None),
        ("phase", finding.phase.value if finding.phase else None),
        ("model", finding.model),
        ("module", None if finding.module is None else finding.module or "(root)"),
        ("op", finding.op),
        ("tensor", finding.tensor),
        ("source", finding.source),
    )
    return [(name, value) for name, value in facts if value and name not in omit]


def kernels(finding: Finding) -> list[tuple[str, str]]:
    """Each device kernel once, with a remark if it was launched more often."""
    launches = Counter(finding.kernels)
    return [(name, f" ({times:,} launches)" * (times > 1)) for name, times in launches.items()]


def sides(rows: Sequence[Row], summary: ComparisonSummary) -> tuple[str, ...]:
    """What the columns are called. In one trace alone, a second side can only be a replay."""
    if len(summary.runs) > 1:
        return RUNS
    return REPLAY if any(row.b for row in rows) else ("value",)


def finding_sides(finding: Finding, summary: ComparisonSummary) -> tuple[str, ...]:
    return finding.sides or sides(finding.rows, summary)


def reproduction(summary: ComparisonSummary) -> list[str]:
    """The commands that record the runs again, if the traces know them, and compare them."""
    runs = summary.runs
    if summary.equivalence and all(run.command for run in runs):
        a, b = runs
        steps = f"--max-steps {max(a.steps, 1)}"
        flags = [word for text in summary.equivalence.found.maps for word in ("--map", text)]
        versus = shlex.join([*flags, "--versus", b.command])
        return [f"tracetui hunt --guarantee equivalent {steps} {versus} -- {a.command}"]
    traces, commands = [shlex.quote(run.path) for run in runs], []
    if all(run.command for run in runs):
        traces = [f"{side.lower()}.trace" for side in RUNS[: len(runs)]]
        for trace, run in zip(traces, runs, strict=True):
            commands.append(["record -o", trace, run.recorded_with, "--", run.command])
    is_usual = summary.guarantee is Guarantee.RERUN
    flags = [] if is_usual else ["--guarantee", summary.guarantee.value]
    commands.append([*traces, *flags, summary.compared_with])
    return [" ".join(filter(None, ["tracetui", *words])) for words in commands]


def leading_rows(rows: Sequence[Row], limit: int) -> tuple[list[Row], str]:
    """At most `limit` rows, those that differ first, and a phrase for the rest, if any."""
    ordered = sorted(rows, key=lambda row: not row.differs)
    rest = ordered[limit:]
    differing = sum(row.differs for row in rest)
    different = f" ({differing:,} different)" if differing else " (none different)"
    return ordered[:limit], f"and {len(rest):,} more{different}" if rest else ""
