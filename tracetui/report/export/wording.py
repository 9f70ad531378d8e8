"""The words and the choice of rows that the text, the Markdown and the UI share."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tracetui.comparison.result import Status
from tracetui.diagnose.result import Confidence, Relevance
from tracetui.trace.metadata import Guarantee, Setting

from ..summary import Cause, Finding, Row, Run, SettingDifference, Summary, Unstable
from ..words import count

ABSENT = "(absent)"
HEALED = "This difference did not reach the weights or any other state."
REPRO = "writes a standalone script that runs the op many times."
RUNS = ("A", "B")
REPLAY = ("run", "replay")
CODE_SPAN = re.compile(r"`[^`]+`")
# Narrower, for sentences that also hold names from a trace, whose backticks are theirs.
COMMAND_SPAN = re.compile(r"`(?:--[a-z-]{5,}|tracetui )[^`]*`")
RELEVANCE = {
    Relevance.CHANGES_BITS: "changes bits",
    Relevance.MAY_CHANGE_BITS: "may change bits",
    Relevance.HARMLESS: "harmless",
}


class Spelling(NamedTuple):
    mark: str
    word: str


STATUSES = {
    Status.ORIGIN: Spelling("*", "origin"),
    Status.DOWNSTREAM: Spelling("!", "downstream"),
    Status.RECEIVED: Spelling("<", "received"),
    Status.HEALED: Spelling("~", "healed"),
    Status.UNREADABLE: Spelling("?", "unreadable"),
    Status.ONLY_A: Spelling("A", "only in A"),
    Status.ONLY_B: Spelling("B", "only in B"),
    Status.NOTE: Spelling("i", "note"),
    Status.WAIVED: Spelling("w", "waived"),
    Status.EQUAL: Spelling("=", "equal"),
    Status.RECORDED: Spelling(".", "recorded"),
}

_HOSTS = 3
_CONFIDENCE = {
    Confidence.SHOWN: "shown by the traces",
    Confidence.LIKELY: "a guess that fits the evidence",
    Confidence.NONE: "the traces do not show why",
}


def split_code(text: str, span: re.Pattern[str]) -> list[tuple[str, bool]]:
    """The parts of a sentence, without the backticks, and whether each is code."""
    parts = re.split(f"({span.pattern})", text)
    return [(part[1:-1], True) if at % 2 else (part, False) for at, part in enumerate(parts)]


def module_name(module: str) -> str:
    return module or "(root)"


def confidence(cause: Cause) -> str:
    return _CONFIDENCE[cause.confidence]


def setting(value: Setting) -> str:
    if value is None:
        return "(not set)"
    return str(value) or '""'


def setting_texts(each: SettingDifference) -> tuple[str, str, str]:
    return each.key, setting(each.a), setting(each.b)


def ranked_settings(summary: Summary) -> dict[Relevance, list[SettingDifference]]:
    """The settings that differ, gravest first."""
    groups = {
        relevance: [each for each in summary.fingerprint if each.relevance is relevance]
        for relevance in Relevance
    }
    return {relevance: group for relevance, group in groups.items() if group}


def grave_settings(summary: Summary) -> list[SettingDifference]:
    groups = ranked_settings(summary)
    groups.pop(Relevance.HARMLESS, None)
    return [each for group in groups.values() for each in group]


def hosts_words(hosts: Sequence[str]) -> str:
    rest = f" and {len(hosts) - _HOSTS:,} more" if hosts[_HOSTS:] else ""
    return ", ".join(hosts[:_HOSTS]) + rest


def about_run(run: Run) -> str:
    ranks = f" on {run.ranks:,} ranks" if run.ranks > 1 else ""
    return f"{count(run.steps, 'step')}{ranks}, {run.level.label} level, {run.ending}"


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
    return [(name, f" ({times:,} launches)" * (times > 1)) for name, times in launches.items()]


def sides(rows: Sequence[Row], summary: Summary) -> tuple[str, ...]:
    """What the columns are called. In one trace alone, a second side can only be a replay."""
    if len(summary.runs) > 1:
        return RUNS
    return REPLAY if any(row.b for row in rows) else ("value",)


def finding_sides(finding: Finding, summary: Summary) -> tuple[str, ...]:
    return finding.sides or sides(finding.rows, summary)


def how_often(unstable: Unstable, summary: Summary) -> str:
    trace = f" in {unstable.side}" if len(summary.runs) > 1 else ""
    return f"{unstable.mismatches:,} of {count(unstable.calls, 'call')}{trace}"


def repro_commands(summary: Summary) -> list[str]:
    """One for each trace that caught an unstable op."""
    caught = {each.side for each in summary.unstable}
    paths = (run.path for side, run in zip(RUNS, summary.runs, strict=False) if side in caught)
    return [f"tracetui repro {shlex.quote(path)} -o DIR" for path in paths]


def snippet_lines(cause: Cause) -> list[str]:
    return cause.snippet.strip("\n").split("\n") if cause.snippet else []


def reproduction(summary: Summary) -> list[str]:
    """The commands that record the runs again, if the traces know them, and compare them."""
    runs = summary.runs
    paths, commands = [shlex.quote(run.path) for run in runs], []
    if all(run.command for run in runs):
        paths = [f"{side.lower()}.trace" for side in RUNS[: len(runs)]]
        commands = [
            " ".join(
                filter(None, ("tracetui record -o", path, run.recorded_with, "--", run.command))
            )
            for path, run in zip(paths, runs, strict=True)
        ]
    is_usual = summary.guarantee is Guarantee.RERUN
    flags = [] if is_usual else ["--guarantee", summary.guarantee.value]
    return [*commands, " ".join(filter(None, ["tracetui", *paths, *flags, summary.compared_with]))]


def leading_rows(rows: Sequence[Row], limit: int) -> tuple[list[Row], str]:
    """At most `limit` rows, those that differ first, and a phrase for the rest, if any."""
    ordered = sorted(rows, key=lambda row: not row.differs)
    rest = ordered[limit:]
    if not rest:
        return ordered, ""
    differing = sum(row.differs for row in rest)
    different = f" ({differing:,} different)" if differing else ""
    return ordered[:limit], f"and {len(rest):,} more{different}"
