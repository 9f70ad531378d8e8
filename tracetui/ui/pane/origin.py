"""What the pane says about an origin, laid out so that the fix stays in view."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product

from tracetui.report.comparison import Comparison
from tracetui.report.export import wording
from tracetui.report.export.difference import difference_lines, measured
from tracetui.report.export.table import side_by_side
from tracetui.report.export.text import cause_lines, kernel_lines, setting_lines, unstable_lines
from tracetui.report.lines import LABEL_WIDTH, Line, Span, fact_lines, labelled, paragraphs, wrap
from tracetui.report.summary import Finding, Node

from ..fitting import clip, elide, fold, weight
from ..glyphs import DIFFERS
from .picture import picture_lines
from .source import source_lines

MOST_ROWS = 500
LONGEST_PROSE = 100
_FEW_ROWS = 6
_AIRY_FROM = 20  # rows; below that, digests are worth more than blank lines


@dataclass(frozen=True)
class OriginPane:
    finding: Finding
    comparison: Comparison
    width: int
    kernel: Node | None = None  # the row under the cursor, when that is one of the op's kernels

    def lines(self, height: int, budget: int | None = None) -> list[Line]:
        """The fullest layout that fits the height and the bytes. What it leaves out follows."""
        finding, summary = self.finding, self.comparison.summary
        size, facts, code = self._size(), self._facts(), self._source(2)
        picture = picture_lines(measured(finding), self._prose)
        whole = self._table(MOST_ROWS)
        outcome = self._outcome(with_snippet=True)
        snippet = outcome[self._least_outcome :]

        def fits(lines: list[Line]) -> bool:
            return len(lines) <= height and (not budget or sum(map(weight, lines)) <= budget)

        airy = [(facts, self._table(_FEW_ROWS), size, picture, code)]
        airy += [(self._kernel_line(), self._table(3), size, picture, self._source(0))] * (
            height >= _AIRY_FROM
        )
        layouts = chain(
            ((paragraphs(self._story, *parts, outcome), parts) for parts in airy),
            ((self._brief(*parts) + outcome, parts) for parts in self._evidence()),
        )
        for layout in layouts:
            lines, shown = layout
            if fits(lines[: len(lines) - len(snippet)]):
                break
        others = [row for row in finding.rows if row.difference is not finding.difference]
        return paragraphs(
            lines,
            *(part for part in (size, picture, code, facts, whole) if part not in shown),
            unstable_lines(summary, self._prose),
            setting_lines(summary, self._prose),
            difference_lines(others, self._sides, self._prose),
        )

    @property
    def least_height(self) -> int:
        """For the story, the evidence at its shortest, the source line, the cause and the fix."""
        size = self._size()
        rows = [] if size else self._table(1, brief=True)
        return len(self._brief(rows, size, self._source(0))) + self._least_outcome

    def _brief(self, rows: list[Line], size: list[Line], source: list[Line]) -> list[Line]:
        return self._story + rows + size + self._kernel_line() + source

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
    def _prose(self) -> int:
        return min(self.width, LONGEST_PROSE)

    @property
    def _sides(self) -> tuple[str, ...]:
        return wording.finding_sides(self.finding, self.comparison.summary)

    @cached_property
    def _story(self) -> list[Line]:
        return fold(wrap(self.finding.explanation, self._prose), self.width)

    @cached_property
    def _least_outcome(self) -> int:
        return len(self._outcome(with_snippet=False))

    def _outcome(self, *, with_snippet: bool) -> list[Line]:
        summary, room = self.comparison.summary, self._prose - LABEL_WIDTH
        cause = (
            summary.cause if with_snippet else summary.cause and replace(summary.cause, snippet="")
        )
        lines: list[Line] = []
        if self.finding.healed:
            lines += labelled("Healed", wrap(wording.HEALED, room))
            if summary.lasting:
                lasting = wording.place(summary.lasting, summary)
                lines += labelled("Lasting", fact_lines(lasting, room))
        if self.finding is summary.first:
            lines += labelled("Ranks", wrap(summary.spread, room))
            lines += cause_lines(cause, self._prose) if cause else []
        return fold(lines, self.width)

    def _facts(self) -> list[Line]:
        elsewhere = ("step", "rank", "phase", "source")
        place = wording.place(self.finding, self.comparison.summary)
        kernels = (
            launch_lines(self.kernel, self.width) if self.kernel else kernel_lines(self.finding)
        )
        facts = [fact for fact in place if fact[0] not in elsewhere]
        return fact_lines(facts, self._prose) + fold(kernels, self.width)

    def _table(self, limit: int, *, brief: bool = False) -> list[Line]:
        rows = self.finding.rows
        return side_by_side(rows, self._sides, self.width, limit=limit, mark=DIFFERS, brief=brief)

    def _size(self, *, bits: bool = True) -> list[Line]:
        return difference_lines(measured(self.finding), self._sides, self._prose, bits=bits)

    def _source(self, around: int) -> list[Line]:
        rank = self.comparison.ranks[0] if self.finding.rank is None else self.finding.rank
        a, b = self.comparison.traces(rank)
        return fold(source_lines(self.finding.source, a or b, self._prose, around), self.width)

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
