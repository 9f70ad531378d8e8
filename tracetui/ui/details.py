"""What the pane says about a row of the tree."""

from collections.abc import Sequence
from itertools import product

from tracetui.diff.result import Finding, Node, Row, Status, Summary
from tracetui.export import wording
from tracetui.export.lines import (
    LABEL_WIDTH,
    Line,
    Span,
    Tone,
    fill,
    labelled,
    paragraphs,
    words,
    wrap,
)
from tracetui.export.table import side_by_side
from tracetui.export.text import (
    cause_lines,
    coverage_lines,
    fact_lines,
    remark_lines,
    setting_lines,
)

from .entries import Entry, Fold, Part, Step, Steps
from .glyphs import DIFFERS, LOOKS

_MOST_ROWS = 2000
_LONGEST_PROSE = 100


def details(entry: Entry | None, summary: Summary, width: int, height: int) -> list[Line]:
    if entry and (finding := _finding_at(entry, summary)):
        return _origin(finding, summary, width, height)
    node = entry.node if isinstance(entry, Part | Step) else None
    if entry and (node or isinstance(entry, Fold)):
        return paragraphs(
            _status(entry, width) + fact_lines(node.facts if node else (), width),
            _table(node.rows if node else (), summary, width, _MOST_ROWS),
            _contents(entry.nodes if isinstance(entry, Fold) else node.children if node else ()),
        )
    return paragraphs(
        _status(entry, width) if entry else [],
        coverage_lines(summary, width),
        [] if summary.first else setting_lines(summary, width) + remark_lines(summary, width),
    )


def _origin(finding: Finding, summary: Summary, width: int, height: int) -> list[Line]:
    """The fullest layout that keeps the fix in view. What it leaves out follows below."""
    prose = min(width, _LONGEST_PROSE)
    story = wrap(finding.explanation, prose)
    outcome = _outcome(finding, summary, prose)
    if summary.cause and finding is summary.first:
        outcome = cause_lines(summary.cause, prose) + outcome
    in_the_title = ("step", "rank", "phase")
    place = [fact for fact in wording.place(finding, summary) if fact[0] not in in_the_title]
    facts = fact_lines(place, prose)
    table = _table(finding.rows, summary, width, _MOST_ROWS)
    settings = setting_lines(summary, prose)

    for rows in (table, _table(finding.rows, summary, width, 8)):
        lines = paragraphs(story, facts, rows, outcome)
        if len(lines) <= height:
            lines = paragraphs(lines, settings, [] if rows is table else table)
            whole = paragraphs(lines, coverage_lines(summary, prose), remark_lines(summary, prose))
            return whole if len(whole) <= height else lines
    source = labelled("Source", [[Span(finding.source)]]) if finding.source else []
    for limit, types in product(range(8, 0, -1), (True, False)):
        rows = _table(finding.rows, summary, width, limit, types=types)
        lines = story + rows + source + outcome
        if len(lines) <= height:
            break
    return paragraphs(lines, facts, settings, [] if rows == table else table)


def _finding_at(entry: Entry, summary: Summary) -> Finding | None:
    """A step may hold two origins: one that healed, and after it the one that lasts."""
    if not entry.is_origin:
        return None
    step = next(each for each in entry.lineage() if isinstance(each, Step))
    for finding, end in ((summary.first, 0), (summary.lasting, -1)):
        if finding and finding.step == step.number and finding.rank in (None, step.rank):
            leaf: Entry = step
            while origins := [each for each in leaf.children if each.status is Status.ORIGIN]:
                leaf = origins[end]
            if leaf is entry:
                return finding
    return None


def _outcome(finding: Finding, summary: Summary, width: int) -> list[Line]:
    if not finding.healed:
        return []
    room = width - LABEL_WIDTH
    lines = labelled("Healed", wrap(wording.HEALED, room))
    if summary.lasting:
        lines += labelled("Lasting", fact_lines(wording.place(summary.lasting, summary), room))
    return lines


def _status(entry: Entry, width: int) -> list[Line]:
    look = LOOKS[entry.status]
    meaning = look.meaning
    if entry.status is Status.ORIGIN:
        meaning = "the bits part here" if entry.is_origin else "the bits part inside this row"
    unopened = isinstance(entry, Step | Steps) and not entry.is_open
    sentence = f"{meaning}. Enter opens it." if unopened else f"{meaning}."
    return fill([[Span(f"{look.glyph} {look.word}:", look.tone)], *words(sentence)], width)


def _table(
    rows: Sequence[Row], summary: Summary, width: int, limit: int, *, types: bool = True
) -> list[Line]:
    alone = len(summary.runs) == 1
    return side_by_side(rows, width, limit=limit, alone=alone, mark=DIFFERS, types=types)


def _contents(nodes: Sequence[Node]) -> list[Line]:
    """How many rows of each status a row holds, and the first of them."""
    lines: list[Line] = []
    for status, look in LOOKS.items():
        if found := [node for node in nodes if node.status is status]:
            first = f"{'from ' if found[1:] else ''}{found[0].label}"
            count = f" {len(found):,} {look.word}".ljust(LABEL_WIDTH + 7)
            lines.append([look.mark, Span(f"{count} "), Span(first, Tone.MUTED)])
    return labelled("Inside", lines)
