"""What the pane says about an origin, laid out so that the fix stays in view."""

from collections.abc import Iterator
from itertools import product

from tracetui.diff.result import Finding, Node, Summary
from tracetui.export import wording
from tracetui.export.difference import difference_lines, measured
from tracetui.export.lines import LABEL_WIDTH, Line, Span, labelled, paragraphs, wrap
from tracetui.export.table import side_by_side
from tracetui.export.text import (
    cause_lines,
    coverage_lines,
    fact_lines,
    kernel_lines,
    remark_lines,
    setting_lines,
    unstable_lines,
)

from .glyphs import DIFFERS
from .views import clip, elide, fold

MOST_ROWS = 2000
_FEW_ROWS = 8
_LONGEST_PROSE = 100


def origin_lines(
    finding: Finding, summary: Summary, width: int, height: int, kernel: Node | None = None
) -> list[Line]:
    """The fullest layout that fits the height. What it leaves out follows below.

    `kernel` is the row under the cursor, when that is one of the op's kernels.
    """
    prose = min(width, _LONGEST_PROSE)
    story = fold(wrap(finding.explanation, prose), width)
    outcome = fold(_outcome(finding, summary, prose), width)
    in_the_title = ("step", "rank", "phase")
    place = [fact for fact in wording.place(finding, summary) if fact[0] not in in_the_title]
    facts = fact_lines(place, prose) + fold(
        launch_lines(kernel, width) if kernel else kernel_lines(finding), width
    )
    sides = wording.sides(finding.rows, summary)
    table = _table(finding, summary, width, MOST_ROWS)
    size = difference_lines(measured(finding), sides, prose)
    others = [row for row in finding.rows if row.difference is not finding.difference]
    other_sizes = difference_lines(others, sides, prose)
    rest = paragraphs(unstable_lines(summary, prose), setting_lines(summary, prose))

    for rows in (table, _table(finding, summary, width, _FEW_ROWS)):
        lines = paragraphs(story, facts, rows, size, outcome)
        if len(lines) <= height:
            lines = paragraphs(lines, rest, [] if rows is table else table, other_sizes)
            whole = paragraphs(lines, coverage_lines(summary, prose), remark_lines(summary, prose))
            return whole if len(whole) <= height else lines
    source = labelled("Source", [[Span(finding.source)]]) if finding.source else []
    for rows, measure in _evidence(finding, summary, width):
        lines = story + rows + measure + _kernel_line(finding, kernel, width) + source + outcome
        if len(lines) <= height:
            break
    return paragraphs(
        lines,
        [] if measure == size else size,
        facts,
        rest,
        [] if rows == table else table,
        other_sizes,
    )


def launch_lines(kernel: Node, width: int) -> list[Line]:
    facts = fact_lines(kernel.facts, width - LABEL_WIDTH)
    return labelled("Kernel", [[Span(kernel.label)], *facts])


def _evidence(
    finding: Finding, summary: Summary, width: int
) -> Iterator[tuple[list[Line], list[Line]]]:
    """The table and the size, ever shorter. Digests say less than bits, so they go first."""
    sides = wording.sides(finding.rows, summary)
    prose = min(width, _LONGEST_PROSE)
    size = difference_lines(measured(finding), sides, prose)
    for limit, brief in product(range(_FEW_ROWS, 0, -1), (False, True)):
        yield _table(finding, summary, width, limit, brief=brief), size
    if size:
        yield [], size
        yield [], difference_lines(measured(finding), sides, prose, bits=False)


def _table(
    finding: Finding, summary: Summary, width: int, limit: int, *, brief: bool = False
) -> list[Line]:
    sides = wording.sides(finding.rows, summary)
    return side_by_side(finding.rows, sides, width, limit=limit, mark=DIFFERS, brief=brief)


def _kernel_line(finding: Finding, kernel: Node | None, width: int) -> list[Line]:
    room = width - LABEL_WIDTH
    if kernel:
        return labelled("Kernel", [[Span(elide(kernel.label, room))]])
    if not (kernels := wording.kernels(finding)):
        return []
    more = f" and {len(kernels) - 1:,} more" if kernels[1:] else ""
    return labelled("Kernel", [[Span(clip(kernels[0][0], room - len(more)) + more)]])


def _outcome(finding: Finding, summary: Summary, width: int) -> list[Line]:
    lines = cause_lines(summary.cause, width) if summary.cause and finding is summary.first else []
    if finding.healed:
        room = width - LABEL_WIDTH
        lines += labelled("Healed", wrap(wording.HEALED, room))
        if summary.lasting:
            lines += labelled("Lasting", fact_lines(wording.place(summary.lasting, summary), room))
    return lines
