"""What the pane says about a row of the tree."""

from collections.abc import Iterator, Sequence

from tracetui.comparison.result import Status
from tracetui.report.comparison import Comparison
from tracetui.report.export import wording
from tracetui.report.export.difference import difference_lines
from tracetui.report.export.table import side_by_side
from tracetui.report.export.text import coverage_lines, remark_lines, setting_lines, unstable_lines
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
    wrap,
)
from tracetui.report.summary import Finding, Node, Summary
from tracetui.report.views.search import inputs_of
from tracetui.report.views.tree import RecordNode, label_of

from ..glyphs import DIFFERS, LOOKS
from ..tree import goals
from ..tree.entries import Entry
from ..tree.run_rows import Ranks, Step, Steps
from ..tree.step_rows import Fold, Part
from .origin import LONGEST_PROSE, MOST_ROWS, OriginPane, launch_lines
from .picture import picture_lines
from .source import source_lines

_MOST_PRODUCERS = 3
_MOST_HOSTS = 16
_MOST_SIZES = 4
_TALL = 20


def details(
    entry: Entry | None, comparison: Comparison, width: int, height: int, budget: int | None
) -> list[Line]:
    summary, prose = comparison.summary, min(width, LONGEST_PROSE)
    kernel = entry.node if isinstance(entry, Part) and entry.is_kernel else None
    subject = entry.parent if entry and kernel else entry
    if subject and (finding := _finding_at(subject, summary)):
        return OriginPane(finding, comparison, width, kernel).lines(height, budget)
    status = _status(entry, prose) if entry else []
    if record := record_at(entry):
        facts = record.place_facts
        lead = status + (launch_lines(kernel, width) if kernel else fact_lines(facts, prose))
        unstable = unstable_lines(summary, prose) if subject and subject.is_origin else []
        return paragraphs(lead, _record(record, summary, width, height), unstable)
    if isinstance(entry, Fold):
        return paragraphs(status, _contents(entry.nodes))
    if isinstance(entry, Part | Step) and entry.node:
        return paragraphs(
            status + fact_lines(entry.node.facts, prose), _contents(entry.node.children)
        )
    return paragraphs(
        status,
        _ranks(entry, summary, prose) if isinstance(entry, Ranks) else [],
        coverage_lines(summary, prose),
        unstable_lines(summary, prose),
        [] if summary.first else setting_lines(summary, prose) + remark_lines(summary, prose),
    )


def record_at(entry: Entry | None) -> RecordNode | None:
    """For a kernel, its op."""
    subject = entry.parent if entry and entry.is_kernel else entry
    node = subject.node if isinstance(subject, Part) else None
    return node if isinstance(node, RecordNode) else None


def _record(node: RecordNode, summary: Summary, width: int, height: int) -> list[Line]:
    prose, event = min(width, LONGEST_PROSE), node.pair.event
    source = source_lines(event.record.source, event.trace, prose, 2 if height >= _TALL else 0)
    if node.has_tensors_to_read:
        return paragraphs([[Span("Measuring the kept tensors.", Tone.MUTED)]], source)
    sides = wording.sides(node.rows, summary)
    measured = sorted((row for row in node.rows if row.difference), key=lambda r: not r.is_output)
    return paragraphs(
        side_by_side(node.rows, sides, width, limit=MOST_ROWS, mark=DIFFERS),
        difference_lines(measured[:1], sides, prose),
        picture_lines(node.rows, prose),
        _producers(node) + source,
        difference_lines(measured[1:_MOST_SIZES], sides, prose),
    )


def _producers(node: RecordNode) -> list[Line]:
    lines = []
    for each in inputs_of(node.pair)[:_MOST_PRODUCERS]:
        if each.producer:
            record = each.producer.record
            module = "" if record.module is None else f" in {wording.module_name(record.module)}"
            name = Span(each.name, Tone.STRONG if each.differs else Tone.PLAIN)
            lines.append([name, Span(f" ← {label_of(record)}{module}")])
    return labelled("From", lines)


def _ranks(entry: Ranks, summary: Summary, width: int) -> list[Line]:
    if entry.row is None:
        return []
    room, hosts = width - LABEL_WIDTH, entry.row.hosts
    if len(entry.ranks) < len(entry.row.ranks):
        hosts = ()  # they are the whole group's
    more = f" and {len(hosts) - _MOST_HOSTS:,} more" if hosts[_MOST_HOSTS:] else ""
    return [
        *labelled("Finding", wrap(entry.row.text, room)),
        *labelled("Hosts", wrap(", ".join(hosts[:_MOST_HOSTS]) + more, room)),
        *labelled("Ranks", wrap(summary.spread, room)),
    ]


def _finding_at(entry: Entry, summary: Summary) -> Finding | None:
    """A step may hold several origins: one that healed and one that lasts, or unstable ops."""
    if not entry.is_origin or (step := goals.step_of(entry)) is None:
        return None
    origins = list(_origins(step))
    places = [(summary.first, origins[:1]), (summary.lasting, origins[-1:])]
    for each in summary.unstable if len(summary.runs) == 1 else ():
        places.append((each.finding, [op for op in origins if _is_call_of(op, each.finding)][:1]))
    for finding, at in places:
        here = finding and finding.step == step.place.step
        if finding and here and finding.rank in (None, step.place.rank) and entry in at:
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
    word, meaning = look.word, look.meaning
    if entry.status is Status.ORIGIN and entry.is_kernel:
        meaning = "the bits part in the op that launched this kernel"
    elif entry.status is Status.ORIGIN:
        meaning = "the bits part here" if entry.is_origin else "the bits part inside this row"
    elif (
        isinstance(entry, Ranks) and entry.row and entry.status in (Status.NOTE, Status.UNREADABLE)
    ):
        word, meaning = entry.row.role.value, "not compared to the end"
    unopened = isinstance(entry, Step | Steps | Ranks) and entry.can_open and not entry.is_open
    sentence = f"{meaning}. Enter opens it." if unopened else f"{meaning}."
    return fill([[Span(f"{look.glyph} {word}:", look.tone)], *words(sentence)], width)


def _contents(nodes: Sequence[Node]) -> list[Line]:
    """How many rows of each status a row holds, and the first of them."""
    lines: list[Line] = []
    for status, look in LOOKS.items():
        if found := [node for node in nodes if node.status is status]:
            first = f"{'from ' if found[1:] else ''}{found[0].label}"
            count = f" {len(found):,} {look.word}".ljust(LABEL_WIDTH + 7)
            lines.append([look.mark, Span(f"{count} "), Span(first, Tone.MUTED)])
    return labelled("Inside", lines)
