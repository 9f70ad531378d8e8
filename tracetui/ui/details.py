"""What the pane says about a row of the tree."""

from collections.abc import Iterator, Sequence

from tracetui.diff.result import Finding, Node, Row, Status, Summary
from tracetui.export import wording
from tracetui.export.difference import difference_lines
from tracetui.export.lines import LABEL_WIDTH, Line, Span, Tone, fill, labelled, paragraphs, words
from tracetui.export.table import side_by_side
from tracetui.export.text import (
    coverage_lines,
    fact_lines,
    remark_lines,
    setting_lines,
    unstable_lines,
)

from .entries import Entry, Fold, Part, Step, Steps
from .glyphs import DIFFERS, LOOKS
from .origin import MOST_ROWS, launch_lines, origin_lines


def details(entry: Entry | None, summary: Summary, width: int, height: int) -> list[Line]:
    if isinstance(entry, Part) and entry.is_kernel:
        return _kernel(entry, summary, width, height)
    if entry and (finding := _finding_at(entry, summary)):
        return origin_lines(finding, summary, width, height)
    node = entry.node if isinstance(entry, Part | Step) else None
    if entry and (node or isinstance(entry, Fold)):
        return paragraphs(
            _status(entry, width) + fact_lines(node.facts if node else (), width),
            _tensors(node.rows if node else (), summary, width),
            _contents(entry.nodes if isinstance(entry, Fold) else node.children if node else ()),
            unstable_lines(summary, width) if entry.is_origin else [],
        )
    return paragraphs(
        _status(entry, width) if entry else [],
        coverage_lines(summary, width),
        unstable_lines(summary, width),
        [] if summary.first else setting_lines(summary, width) + remark_lines(summary, width),
    )


def _kernel(entry: Part, summary: Summary, width: int, height: int) -> list[Line]:
    """A kernel's launch, with what is known of its op."""
    op = entry.parent
    if op and (finding := _finding_at(op, summary)):
        return origin_lines(finding, summary, width, height, entry.node)
    return paragraphs(
        _status(entry, width) + launch_lines(entry.node, width),
        _tensors(op.node.rows if isinstance(op, Part) else (), summary, width),
    )


def _finding_at(entry: Entry, summary: Summary) -> Finding | None:
    """A step may hold several origins: one that healed and one that lasts, or unstable ops."""
    if not entry.is_origin:
        return None
    step = next(each for each in entry.lineage() if isinstance(each, Step))
    origins = list(_origins(step))
    places = [(summary.first, origins[:1]), (summary.lasting, origins[-1:])]
    for each in summary.unstable if len(summary.runs) == 1 else ():
        places.append((each.finding, [op for op in origins if _is_call_of(op, each.finding)][:1]))
    for finding, at in places:
        here = finding and finding.step == step.number and finding.rank in (None, step.rank)
        if here and entry in at:
            return finding
    return None


def _origins(entry: Entry) -> Iterator[Part]:
    for child in entry.children:
        if isinstance(child, Part) and child.is_origin:
            yield child
        elif child.holds_origin:
            yield from _origins(child)


def _is_call_of(op: Part, finding: Finding) -> bool:
    """By digests, since one op may be unstable in several modules."""
    cells = {row.a.value for row in op.node.rows if row.a and row.is_output}
    return op.label == finding.op and all(row.a.value in cells for row in finding.rows if row.a)


def _status(entry: Entry, width: int) -> list[Line]:
    look = LOOKS[entry.status]
    meaning = look.meaning
    if entry.status is Status.ORIGIN and entry.is_kernel:
        meaning = "the bits part in the op that launched this kernel"
    elif entry.status is Status.ORIGIN:
        meaning = "the bits part here" if entry.is_origin else "the bits part inside this row"
    unopened = isinstance(entry, Step | Steps) and not entry.is_open
    sentence = f"{meaning}. Enter opens it." if unopened else f"{meaning}."
    return fill([[Span(f"{look.glyph} {look.word}:", look.tone)], *words(sentence)], width)


def _tensors(rows: Sequence[Row], summary: Summary, width: int) -> list[Line]:
    sides = wording.sides(rows, summary)
    return paragraphs(
        side_by_side(rows, sides, width, limit=MOST_ROWS, mark=DIFFERS),
        difference_lines(rows, sides, width),
    )


def _contents(nodes: Sequence[Node]) -> list[Line]:
    """How many rows of each status a row holds, and the first of them."""
    lines: list[Line] = []
    for status, look in LOOKS.items():
        if found := [node for node in nodes if node.status is status]:
            first = f"{'from ' if found[1:] else ''}{found[0].label}"
            count = f" {len(found):,} {look.word}".ljust(LABEL_WIDTH + 7)
            lines.append([look.mark, Span(f"{count} "), Span(first, Tone.MUTED)])
    return labelled("Inside", lines)
