"""The pane's text for any row of the tree."""

from collections.abc import Iterator, Sequence

from tracetui.comparison.result import Status
from tracetui.report.comparison import Comparison
from tracetui.report.export import sections, text, wording
from tracetui.report.export.table import side_by_side
from tracetui.report.lines import (
    LABEL_WIDTH,
    Line,
    Span,
    Tone,
    fact_lines,
    fill,
    labelled,
    paragraphs,
    words,
)
from tracetui.report.summary import Finding, Node, Summary
from tracetui.report.views import captions
from tracetui.report.views.tree import RecordNode

from ..tree import goals
from ..tree.rows import FoldedRow, NodeRow, TreeRow
from ..tree.run_rows import RanksRow, StepRow
from ..widgets.glyphs import DIFFERS, STATUS_STYLES
from .origin import MOST_ROWS, WIDEST_TEXT, OriginPane, launch_lines
from .source import source_lines

_MOST_SIZES = 4
_TALL = 20
_UNFINISHED = (Status.NOTE, Status.UNREADABLE)  # of ranks that lag or are missing


def details(
    row: TreeRow | None, comparison: Comparison, width: int, height: int, budget: int | None
) -> list[Line]:
    """The pane's lines for a row. An origin's are fitted to `height` rows and `budget` bytes."""
    summary, prose = comparison.summary, min(width, WIDEST_TEXT)
    kernel = row.node if isinstance(row, NodeRow) and row.is_kernel else None
    subject = row.parent if row and kernel else row
    if subject and (finding := _finding_at(subject, summary)):
        return OriginPane(finding, comparison, width, kernel).lines(height, budget)
    status = _status(row, prose) if row else []
    if record := record_at(row):
        facts = launch_lines(kernel, width) if kernel else fact_lines(record.place_facts, prose)
        is_origin = subject and subject.is_origin
        unstable = text.lines(sections.unstable(summary), prose) if is_origin else []
        return paragraphs(status + facts, _record(record, summary, width, height), unstable)
    if isinstance(row, FoldedRow):
        return paragraphs(status, _contents(row.nodes))
    if isinstance(row, NodeRow | StepRow) and row.node:
        node = row.node
        return paragraphs(status + fact_lines(node.facts, prose), _contents(node.children))
    if isinstance(row, RanksRow) and row.finding:
        ranks = captions.rank_lines(row.finding, len(row.ranks), summary.spread, prose)
        status = paragraphs(status, ranks)
    overview = [text.lines(each(summary), prose) for each in (sections.coverage, sections.unstable)]
    if not summary.first:
        settings, remarks = sections.settings(summary), sections.remarks(summary)
        overview.append(text.lines(settings, prose) + text.lines(remarks, prose))
    return paragraphs(status, *overview)


def record_at(row: TreeRow | None) -> RecordNode | None:
    """A row's record, if it has one. A kernel's is its op."""
    subject = row.parent if row and row.is_kernel else row
    node = subject.node if isinstance(subject, NodeRow) else None
    return node if isinstance(node, RecordNode) else None


def _record(node: RecordNode, summary: Summary, width: int, height: int) -> list[Line]:
    prose, event = min(width, WIDEST_TEXT), node.pair.event
    source = source_lines(event.record.source, event.trace, prose, 2 if height >= _TALL else 0)
    if node.has_tensors_to_read:
        return paragraphs([[Span("Measuring the kept tensors.", Tone.MUTED)]], source)
    sides = wording.sides(node.rows, summary)
    measured = sorted((row for row in node.rows if row.difference), key=lambda r: not r.is_output)
    return paragraphs(
        side_by_side(node.rows, sides, width, limit=MOST_ROWS, mark=DIFFERS),
        text.lines(sections.sizes(measured[:1], sides), prose),
        captions.picture_lines(node.rows, prose),
        captions.producer_lines(node) + source,
        text.lines(sections.sizes(measured[1:_MOST_SIZES], sides), prose),
    )


def _finding_at(row: TreeRow, summary: Summary) -> Finding | None:
    """The finding of an origin's row. A step may hold several: healed and lasting, or unstable."""
    if not row.is_origin or (step := goals.step_of(row)) is None:
        return None
    origins = list(_origins(step))
    places = [(summary.first, origins[:1]), (summary.lasting, origins[-1:])]
    for each in summary.unstable if len(summary.runs) == 1 else ():
        places.append((each.finding, [op for op in origins if _is_call_of(op, each.finding)][:1]))
    for finding, at in places:
        here = finding and finding.step == step.place.step
        if finding and here and finding.rank in (None, step.place.rank) and row in at:
            return finding
    return None


def _origins(row: TreeRow) -> Iterator[TreeRow]:
    for child in row.children:
        if child.is_origin:
            yield child
        elif child.holds_origin:
            yield from _origins(child)


def _is_call_of(op: TreeRow, finding: Finding) -> bool:
    """Whether this call is the finding's. By digests: one op may be unstable in several modules."""
    if not (node := record_at(op)) or node.pair.record.name != finding.op:
        return False
    digests = {row.a.value for row in node.rows if row.a and row.is_output}
    return all(row.a.value in digests for row in finding.rows if row.a)


def _status(row: TreeRow, width: int) -> list[Line]:
    style = STATUS_STYLES[row.status]
    word, meaning = style.word, captions.STATUS_MEANINGS[row.status]
    if row.status is Status.ORIGIN and row.is_kernel:
        meaning = captions.ORIGIN_IN_OP
    elif row.status is Status.ORIGIN:
        meaning = captions.ORIGIN_HERE if row.is_origin else captions.ORIGIN_INSIDE
    elif isinstance(row, RanksRow) and row.finding and row.status in _UNFINISHED:
        word, meaning = row.finding.role.value, captions.RANK_UNFINISHED
    is_closed = not isinstance(row, NodeRow | FoldedRow) and row.can_open and not row.is_open
    sentence = f"{meaning}. Enter opens it." if is_closed else f"{meaning}."
    return fill([[Span(f"{style.glyph} {word}:", style.tone)], *words(sentence)], width)


def _contents(nodes: Sequence[Node]) -> list[Line]:
    """How many rows of each status a row holds, and the first of them."""
    lines: list[Line] = []
    for status, style in STATUS_STYLES.items():
        if found := [node for node in nodes if node.status is status]:
            first = f"{'from ' if found[1:] else ''}{found[0].label}"
            count = f" {len(found):,} {style.word}".ljust(LABEL_WIDTH + 7)
            lines.append([style.mark, Span(f"{count} "), Span(first, Tone.MUTED)])
    return labelled("Inside", lines)
