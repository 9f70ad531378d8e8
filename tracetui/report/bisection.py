"""The result of a bisection, and what it adds to the summary of its last comparison."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from itertools import groupby

from tracetui.comparison.result import Verdict
from tracetui.job.secrets import mask_text

from .comparison import Comparison
from .export import Addition
from .export.model import Block, CodeBlock, Field, Section, literal, paragraph
from .words import count


@dataclass(frozen=True)
class Commit:
    hash: str
    short: str
    author: str
    date: str
    subject: str
    parents: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.short} ({self.subject})"


class Relation(IntEnum):
    """How a line bears on the origin, the closest first."""

    ORIGIN = 0  # it ran the origin's op
    RAN = 1  # it ran in the origin's module or phase, or called that module
    NAME = 2  # a guess: it sets a name that such a line reads


@dataclass(frozen=True)
class PathLine:
    file: str
    line: int  # in the commit; of a removed line, in its parent
    is_added: bool
    text: str
    relation: Relation


class Outcome(str, Enum):
    FOUND = "found"
    SEVERAL = "several-candidates"
    NO_CHANGE = "no-change"
    NOT_REPEATED = "good-does-not-repeat"
    NOT_JUDGED = "bad-not-judged"
    NOT_REPRODUCED = "not-reproduced"


@dataclass(frozen=True)
class Trial:
    """One commit, compared with GOOD."""

    commit: Commit
    verdict: Verdict | None  # None if it failed to run
    reason: str = ""  # why it is skipped, in words that name the commit at fault
    step: int | None = None  # where it differs

    @property
    def is_skipped(self) -> bool:
        return self.verdict in (None, Verdict.INCONCLUSIVE)


@dataclass(frozen=True)
class Bisection:
    outcome: Outcome
    good: Commit
    bad: Commit
    comparison: Comparison
    sides: tuple[Commit, Commit]  # A and B of the comparison
    trials: Sequence[Trial] = ()
    candidates: Sequence[Commit] = ()  # oldest first
    lines: Sequence[PathLine] = ()
    changed_files: Sequence[str] = ()
    closer_look_failure: str = ""

    @property
    def commit(self) -> Commit | None:
        return self.candidates[0] if self.outcome is Outcome.FOUND else None


MOST_LINES = 20
MOST_LISTED = 10
MOST_COLUMNS = 200
_OUTCOMES = {
    Outcome.FOUND: "{commit} is the first commit that changes the numbers{beyond}.",
    Outcome.SEVERAL: (
        "No one commit can be named: the change is in one of these {candidates}. The last one "
        "differs, and the others were skipped."
    ),
    Outcome.NO_CHANGE: (
        "BAD does not differ from GOOD{beyond} in {steps}, so there is no commit to find. For a "
        "change that shows later, raise --max-steps."
    ),
    Outcome.NOT_REPEATED: (
        "GOOD was not shown to repeat itself, so no commit can be blamed for a difference. "
        "`tracetui hunt` at GOOD finds out why. If the command resumes from a folder outside the "
        "repository, put $TRACETUI_RUN in that folder's name."
    ),
    Outcome.NOT_JUDGED: "BAD could not be judged against GOOD, so no other commit was run.",
    Outcome.NOT_REPRODUCED: (
        "No commit is named: {commit} differed once, and not when it was run again beside its "
        "parent. That fits runs that do not always repeat, which `tracetui hunt` looks into."
    ),
}
_RELATIONS = {
    Relation.ORIGIN: "Changed where the origin's op ran:",
    Relation.RAN: "Changed where the origin's module or phase ran, or was called:",
    Relation.NAME: "A guess from names alone: these set something that the origin's path reads.",
}


def addition(found: Bisection, *, is_bitwise: bool) -> Addition:
    section = Section("Bisection", list(_blocks(found, is_bitwise)))
    commit = found.commit.hash if found.commit else None
    return Addition([section], {"commit": commit, "bisect": _json(found)})


def _blocks(found: Bisection, is_bitwise: bool) -> Iterator[Block]:
    sentence = _OUTCOMES[found.outcome].format(
        commit=found.candidates[-1].short if found.candidates else "",
        candidates=count(len(found.candidates), "commit"),
        steps=count(found.comparison.summary.compared.steps, "step"),
        beyond="" if is_bitwise else " beyond rounding",
    )
    a, b = (each.short for each in found.sides)
    ends = f"GOOD is {found.good.short} and BAD is {found.bad.short}."
    sides = paragraph(f"{ends} In this summary, run A is {a} and run B is {b}.")
    listed = _listed([*map(str, found.candidates)]) if found.outcome is Outcome.SEVERAL else []
    yield Field("Bisect", [paragraph(sentence), *listed, sides])
    if skipped := [each for each in found.trials if each.is_skipped]:
        yield Field("Skipped", _listed([each.reason for each in skipped]))
    if commit := found.commit:
        about = paragraph(f"{commit.subject} ({commit.author}, {commit.date})")
        yield Field("Commit", [paragraph(literal(commit.hash)), about])
        yield Field("Lines", list(_lines(found, commit)))


def _listed(items: list[str]) -> list[Block]:
    rest = [f"and {len(items) - MOST_LISTED:,} more"] if len(items) > MOST_LISTED else []
    return [paragraph(each, hang=2) for each in (*items[:MOST_LISTED], *rest)]


def _lines(found: Bisection, commit: Commit) -> Iterator[Block]:
    for relation, lines in groupby(found.lines[:MOST_LINES], key=lambda line: line.relation):
        yield paragraph(_RELATIONS[relation])
        rows = [
            f"{'-+'[each.is_added]} {each.file}:{each.line}  {mask_text(each.text.strip())}"
            for each in lines
        ]
        yield CodeBlock([row[:MOST_COLUMNS] for row in rows], "diff")
    if (rest := len(found.lines) - MOST_LINES) > 0:
        yield paragraph(f"and {rest:,} more")
    if found.closer_look_failure:
        yield paragraph(f"None is known, as the closer look failed: {found.closer_look_failure}")
    elif not found.lines:
        yield paragraph("No changed line was found on the origin's path.")
    if not found.lines and (files := found.changed_files):
        more = f" and {len(files) - MOST_LISTED:,} more" * (len(files) > MOST_LISTED)
        yield paragraph(f"{commit.short} changes {', '.join(files[:MOST_LISTED])}{more}.")


def _json(found: Bisection) -> dict[str, object]:
    return {
        "outcome": found.outcome.value,
        "good": found.good.hash,
        "bad": found.bad.hash,
        "a": found.sides[0].hash,
        "b": found.sides[1].hash,
        "subject": found.commit.subject if found.commit else None,
        "candidates": [each.hash for each in found.candidates],
        "skipped": [each.commit.hash for each in found.trials if each.is_skipped],
        "trials": [
            {"commit": each.commit.hash, "verdict": each.verdict.value if each.verdict else None}
            | {"step": each.step, "reason": each.reason or None}
            for each in found.trials
        ],
        "lines": [
            {"file": each.file, "line": each.line, "text": mask_text(each.text)}
            | {"change": "added" if each.is_added else "removed"}
            | {"relation": each.relation.name.lower()}
            for each in found.lines
        ],
    }
