"""The pane's text for an origin, laid out so that the fix stays in view."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product

from tracetui.report.comparison import Comparison
from tracetui.report.export import sections, text, wording
from tracetui.report.export.difference import measured
from tracetui.report.export.model import Block
from tracetui.report.export.table import side_by_side
from tracetui.report.lines import LABEL_WIDTH, Line, Span, fact_lines, labelled, paragraphs, wrap
from tracetui.report.summary import Finding, Node
from tracetui.report.views import captions

from ..widgets.glyphs import DIFFERS
from ..widgets.lines import break_lines, bytes_to_send, clip, elide
from .source import source_lines

MOST_ROWS = 500
WIDEST_TEXT = 100
_FEW_ROWS = 6
_SPACIOUS_FROM = 20  # rows; below that, digests are worth more than blank lines


@dataclass(frozen=True)
class OriginPane:
    """Lays out one finding for a pane of a given width."""

    finding: Finding
    comparison: Comparison
    width: int
    kernel: Node | None = None  # the row under the cursor, when that is one of the op's kernels

    def lines(self, height: int, budget: int | None = None) -> list[Line]:
        """The fullest layout that fits the height and the bytes. What it leaves out follows."""
        finding, summary = self.finding, self.comparison.summary
        size, facts, code = self._size(), self._facts(), self._source(2)
        picture = captions.picture_lines(measured(finding), self._text_width)
        whole = self._table(MOST_ROWS)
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
        others = [row for row in finding.rows if row.difference is not finding.difference]
        return paragraphs(
            lines,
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

    @property
    def _text_width(self) -> int:
        return min(self.width, WIDEST_TEXT)

    def _lines(self, block: Block) -> list[Line]:
        return text.lines(block, self._text_width)

    @property
    def _sides(self) -> tuple[str, ...]:
        return wording.finding_sides(self.finding, self.comparison.summary)

    @cached_property
    def _explanation(self) -> list[Line]:
        return break_lines(wrap(self.finding.explanation, self._text_width), self.width)

    @cached_property
    def _cause_height(self) -> int:
        return len(self._cause_and_fix(with_snippet=False))

    def _cause_and_fix(self, *, with_snippet: bool) -> list[Line]:
        summary, room = self.comparison.summary, self._text_width - LABEL_WIDTH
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
            lines += self._lines(sections.cause(cause)) if cause else []
        return break_lines(lines, self.width)

    def _facts(self) -> list[Line]:
        omit: tuple[wording.PlaceField, ...] = ("step", "rank", "phase", "source")
        facts = wording.place(self.finding, self.comparison.summary, omit)
        kernels = self._lines(sections.kernels(self.finding))
        kernels = launch_lines(self.kernel, self.width) if self.kernel else kernels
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


def launch_lines(kernel: Node, width: int) -> list[Line]:
    facts = fact_lines(kernel.facts, width - LABEL_WIDTH)
    return labelled("Kernel", [[Span(kernel.label)], *facts])
