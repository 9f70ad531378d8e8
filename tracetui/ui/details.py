"""What the pane says about a row of the tree."""

from collections.abc import Sequence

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
from .tree import is_origin

_MOST_ROWS = 2000


def details(entry: Entry | None, summary: Summary, width: int, height: int) -> list[Line]:
    if entry and (finding := _finding_at(entry, summary)):
        return origin_details(finding, summary, width, height)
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


def origin_details(finding: Finding, summary: Summary, width: int, height: int) -> list[Line]:
    """The fullest layout that keeps the fix in view. What it leaves out follows below."""
    story = wrap(finding.explanation, width)
    outcome = _outcome(finding, summary, width)
    if summary.cause and finding is summary.first:
        outcome = cause_lines(summary.cause, width) + outcome
    in_the_path = ("step", "rank", "phase")
    place = [fact for fact in wording.place(finding, summary) if fact[0] not in in_the_path]
    facts = fact_lines(place, width)
    table = _table(finding.rows, summary, width, _MOST_ROWS)
    settings = setting_lines(summary, width)

    for rows in (table, _table(finding.rows, summary, width, 8)):
        lines = paragraphs(story, facts, rows, outcome)
        if len(lines) <= height:
            return paragraphs(lines, settings, [] if rows is table else table)
    source = labelled("Source", [[Span(finding.source)]]) if finding.source else []
    for limit in (6, 5, 4, 3, 2, 1):
        rows = _table(finding.rows, summary, width, limit)
        lines = story + rows + source + outcome
        if len(lines) <= height:
            break
    return paragraphs(lines, facts, settings, [] if rows == table else table)


def _finding_at(entry: Entry, summary: Summary) -> Finding | None:
    if not is_origin(entry):
        return None
    step = next(each.number for each in entry.lineage() if isinstance(each, Step))
    return next((each for _, each in wording.findings(summary) if each.step == step), None)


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
    if entry.status is Status.ORIGIN:
        word, meaning = "holds the origin", "press o to go there"
    else:
        word, meaning = look.word, look.meaning
    unopened = isinstance(entry, Step | Steps) and not entry.is_open
    sentence = f"{meaning}. Enter opens it." if unopened else f"{meaning}."
    return fill([[Span(f"{look.glyph} {word}:", look.tone)], *words(sentence)], width)


def _table(rows: Sequence[Row], summary: Summary, width: int, limit: int) -> list[Line]:
    return side_by_side(rows, width, limit=limit, alone=len(summary.runs) == 1, mark=DIFFERS)


def _contents(nodes: Sequence[Node]) -> list[Line]:
    """How many rows of each status a row holds, and the first of them."""
    lines: list[Line] = []
    for status, look in LOOKS.items():
        if found := [node for node in nodes if node.status is status]:
            first = f"{'from ' if found[1:] else ''}{found[0].label}"
            count = f" {len(found):,} {look.word}".ljust(LABEL_WIDTH + 7)
            lines.append([look.mark, Span(f"{count} "), Span(first, Tone.MUTED)])
    return labelled("Inside", lines)
