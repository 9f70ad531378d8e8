"""The pane's text for any row of the tree."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, product

from tracetui.comparison.result import Status
from tracetui.report.comparison import Comparison
from tracetui.report.export import rounding, sections, text, wording
from tracetui.report.export.model import Block
from tracetui.report.export.trainings import trainings
from tracetui.report.export.values import measured, side_by_side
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
from tracetui.report.prefixes import NARROW, without
from tracetui.report.step_tree import RecordNode
from tracetui.report.summary import ComparisonSummary, Finding, Node
from tracetui.report.views import captions
from tracetui.report.views.depth import depth_profile

from ..tree import goals
from ..tree.rows import RanksRow, TreeRow
from ..widgets.lines import DIFFERS, STATUS_STYLES, break_lines, bytes_to_send, clip, elide
from ..widgets.plots import DEPTH_GUTTER, depth_legend, depth_plot
from .source import source_lines

_MOST_SIZES = 4
_TALL = 20
_PLOT_ROWS = 4, 12  # the fewest and the most
_UNFINISHED = (Status.NOTE, Status.UNREADABLE)  # of ranks that lag or are missing
_MOST_ROWS = 500
_WIDEST_TEXT = 100
_FEW_ROWS = 6
_SPACIOUS_FROM = 20  # rows; below that, digests are worth more than blank lines


def details(
    row: TreeRow | None, comparison: Comparison, width: int, height: int, budget: int | None
) -> list[Line]:
    """The pane's lines for a row. An origin's are fitted to `height` rows and `budget` bytes."""
    summary, prose = comparison.summary, min(width, _WIDEST_TEXT)
    kernel = row.node if row and row.is_kernel else None
    subject = row.parent if row and kernel else row
    if subject and (finding := _finding_at(subject, summary)):
        return OriginPane(finding, comparison, width, kernel).lines(height, budget)
    status = _status(row, comparison, prose) if row else []
    if row and row.node and comparison.measured:
        plot = _depth(comparison, row.place.step, prose, height)
        sizes = text.lines(rounding.distances(summary, is_brief=True), prose)
        said = text.lines(sections.remarks(summary), prose)
        return paragraphs(status + captions.measurement_lines(row.node, prose), plot, sizes, said)
    if row and (record := row.record):
        facts = _launch_lines(kernel, width) if kernel else fact_lines(record.place_facts, prose)
        is_origin = subject and subject.is_origin
        unstable = text.lines(sections.unstable(summary), prose) if is_origin else []
        return paragraphs(status + facts, _record(record, summary, width, height), unstable)
    if row and (node := row.node):
        return paragraphs(status + fact_lines(node.facts, prose), _contents(node.children))
    if isinstance(row, RanksRow) and row.finding:
        ranks = captions.rank_lines(row.finding, len(row.ranks), summary.spread, prose)
        status = paragraphs(status, ranks)
    shown = (sections.coverage, trainings, sections.unstable)
    overview = [text.lines(each(summary), prose) for each in shown]
    if not summary.first:
        settings, remarks = sections.settings(summary), sections.remarks(summary)
        overview.append(text.lines(settings, prose) + text.lines(remarks, prose))
    return paragraphs(status, *overview)


def _record(node: RecordNode, summary: ComparisonSummary, width: int, height: int) -> list[Line]:
    prose, event = min(width, _WIDEST_TEXT), node.pair.event
    source = source_lines(event.record.source, event.trace, prose, 2 if height >= _TALL else 0)
    if node.has_tensors_to_read:
        return paragraphs([[Span("Measuring the kept tensors.", Tone.MUTED)]], source)
    sides = wording.sides(node.rows, summary)
    sized = [row for row in node.rows if row.difference or row.size]
    sized.sort(key=lambda row: not row.is_output)
    return paragraphs(
        side_by_side(node.rows, sides, width, limit=_MOST_ROWS, mark=DIFFERS),
        text.lines(sections.sizes(sized[:1], sides), prose),
        captions.picture_lines(node.rows, prose),
        captions.producer_lines(node) + source,
        text.lines(sections.sizes(sized[1:_MOST_SIZES], sides), prose),
    )


def _depth(comparison: Comparison, step: int, width: int, height: int) -> list[Line]:
    """The plot of distance and floor along the model, at about half of the pane's height."""
    if comparison.measured is None:
        return []
    profile = depth_profile(comparison.measured, step, width - DEPTH_GUTTER)
    rows = max(_PLOT_ROWS[0], min(height // 2, _PLOT_ROWS[1]))
    return [*depth_plot(profile, width, rows), depth_legend(profile)] if profile.points else []


def _finding_at(row: TreeRow, summary: ComparisonSummary) -> Finding | None:
    """The finding of an origin's row. A step may hold several: healed and lasting, or unstable."""
    if not row.is_origin or (step := goals.step_of(row)) is None:
        return None
    origins, (rank, number, _) = list(_origins(step)), step.place
    places = [(summary.first, origins[:1]), (summary.lasting, origins[-1:])]
    for each in summary.unstable if len(summary.runs) == 1 else ():
        places.append((each.finding, [op for op in origins if _is_call_of(op, each.finding)][:1]))
    for finding, at in places:
        if finding and finding.step == number and finding.rank in (None, rank) and row in at:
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
    if not (node := op.record) or node.pair.record.name != finding.op:
        return False
    digests = {row.a.value for row in node.rows if row.a and row.is_output}
    return all(row.a.value in digests for row in finding.rows if row.a)


def _status(row: TreeRow, comparison: Comparison, width: int) -> list[Line]:
    style = STATUS_STYLES[row.status]
    word, meaning = style.word, captions.STATUS_MEANINGS.get(row.status)
    if comparison.measured:
        meaning = captions.MEASURED_MEANINGS[row.status]
    elif row.status is Status.ORIGIN and row.is_kernel:
        meaning = captions.ORIGIN_IN_OP
    elif row.status is Status.ORIGIN:
        meaning = captions.ORIGIN_HERE if row.is_origin else captions.ORIGIN_INSIDE
    elif isinstance(row, RanksRow) and row.finding and row.status in _UNFINISHED:
        word, meaning = row.finding.role.value, captions.RANK_UNFINISHED
    is_closed = not row.place.path and row.can_open and not row.is_open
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


class OriginPane:
    """The text for one finding, laid out so that the fix stays in view."""

    def __init__(
        self, finding: Finding, comparison: Comparison, width: int, kernel: Node | None = None
    ) -> None:
        """`kernel` is the row under the cursor, when that is one of the op's kernels."""
        self.finding, self.comparison, self.width, self.kernel = finding, comparison, width, kernel
        self.summary, self._text_width = comparison.summary, min(width, _WIDEST_TEXT)
        self._sides = wording.finding_sides(finding, comparison.summary)
        self._prefix = self.summary.prefix if width <= NARROW else ""
        explanation = without(self._prefix, finding.explanation)
        self._explanation = break_lines(wrap(explanation, self._text_width), width)
        self._cause_height = len(self._cause_and_fix(with_snippet=False))

    def lines(self, height: int, budget: int | None = None) -> list[Line]:
        """The fullest layout that fits the height and the bytes. What it leaves out follows."""
        finding, summary = self.finding, self.summary
        size, facts, code = self._size(), self._facts(), self._source(2)
        picture = captions.picture_lines(measured(finding), self._text_width)
        whole = self._table(_MOST_ROWS)
        ending = self._cause_and_fix(with_snippet=True)
        snippet = ending[self._cause_height :]

        def fits(lines: list[Line]) -> bool:
            return len(lines) <= height and (not budget or sum(map(bytes_to_send, lines)) <= budget)

        spacious = [(facts, self._table(_FEW_ROWS), size, picture, code)]
        if height >= _SPACIOUS_FROM:
            spacious.append((self._kernel_line(), self._table(3), size, picture, self._source(0)))
        layouts = chain(
            ((paragraphs(self._explanation, *parts, ending), parts) for parts in spacious),
            ((self._brief(*parts) + ending, parts) for parts in self._evidence()),
        )
        for layout in layouts:
            lines, shown = layout
            if fits(lines[: len(lines) - len(snippet)]):
                break
        others = [row for row in finding.rows if row not in measured(finding)]
        return paragraphs(
            lines,
            _depth(self.comparison, finding.step, self._text_width, height),
            *(part for part in (size, picture, code, facts, whole) if part not in shown),
            self._lines(sections.unstable(summary)),
            self._lines(sections.settings(summary)),
            self._lines(sections.sizes(others, self._sides)),
        )

    @property
    def least_height(self) -> int:
        """The rows needed for the explanation, the least evidence, the source, cause and fix."""
        size = self._size()
        rows = [] if size else self._table(1, brief=True)
        return len(self._brief(rows, size, self._source(0))) + self._cause_height

    def _brief(self, rows: list[Line], size: list[Line], source: list[Line]) -> list[Line]:
        return self._explanation + rows + size + self._kernel_line() + source

    def _evidence(self) -> Iterator[tuple[list[Line], list[Line], list[Line]]]:
        """The table, the size and the source, ever shorter. Digests say less than bits."""
        size, line = self._size(), self._source(0)
        yield self._table(_FEW_ROWS), size, self._source(2)
        for limit, brief in product(range(_FEW_ROWS, 0, -1), (False, True)):
            yield self._table(limit, brief=brief), size, line
        if size:
            yield [], size, line
            yield [], size, line[:1]
            yield [], size, []
            yield [], self._size(bits=False), line[:1]
        else:
            yield self._table(1, brief=True), [], line[:1]

    def _lines(self, block: Block) -> list[Line]:
        return text.lines(block, self._text_width)

    def _cause_and_fix(self, *, with_snippet: bool) -> list[Line]:
        summary, room = self.summary, self._text_width - LABEL_WIDTH
        cause = summary.cause
        if cause and not with_snippet:
            cause = replace(cause, snippet="")
        lines: list[Line] = []
        if self.finding.healed:
            lines += labelled("Healed", wrap(wording.HEALED, room))
            if summary.lasting:
                lasting = wording.place(summary.lasting, summary)
                lines += labelled("Lasting", fact_lines(lasting, room))
        if self.finding is summary.first:
            lines += labelled("Ranks", wrap(summary.spread, room))
            lines += self._lines(sections.cause(cause.without(self._prefix))) if cause else []
        return break_lines(lines, self.width)

    def _facts(self) -> list[Line]:
        facts = wording.place(self.finding, self.summary, ("step", "rank", "phase", "source"))
        kernels = self._lines(sections.kernels(self.finding))
        kernels = _launch_lines(self.kernel, self.width) if self.kernel else kernels
        return fact_lines(facts, self._text_width) + break_lines(kernels, self.width)

    def _table(self, limit: int, *, brief: bool = False) -> list[Line]:
        rows = self.finding.rows
        return side_by_side(rows, self._sides, self.width, limit=limit, mark=DIFFERS, brief=brief)

    def _size(self, *, bits: bool = True) -> list[Line]:
        return self._lines(sections.sizes(measured(self.finding), self._sides, bits=bits))

    def _source(self, around: int) -> list[Line]:
        rank = self.comparison.ranks[0] if self.finding.rank is None else self.finding.rank
        a, b = self.comparison.traces(rank)
        lines = source_lines(self.finding.source, a or b, self._text_width, around)
        return break_lines(lines, self.width)

    def _kernel_line(self) -> list[Line]:
        room = self.width - LABEL_WIDTH
        if self.kernel:
            return labelled("Kernel", [[Span(elide(self.kernel.label, room))]])
        if not (kernels := wording.kernels(self.finding)):
            return []
        more = f" and {len(kernels) - 1:,} more" if kernels[1:] else ""
        return labelled("Kernel", [[Span(clip(kernels[0][0], room - len(more)) + more)]])


def _launch_lines(kernel: Node, width: int) -> list[Line]:
    facts = fact_lines(kernel.facts, width - LABEL_WIDTH)
    return labelled("Kernel", [[Span(kernel.label)], *facts])
