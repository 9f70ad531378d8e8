"""Which sections a report has, and in what order."""

from collections.abc import Iterator
from enum import Enum, auto

from tracetui.comparison.result import Verdict

from ..comparison import Comparison
from ..lines import Tone
from ..summary import ComparisonSummary, Node
from . import rounding, sections, tree, wording
from .figures import ShownRank, layer_map, rank_map, timelines
from .losses import loss_blocks
from .measured_figures import depth_plot, measured_layer_map
from .model import Block, CodeBlock, Document, Phrase, Section
from .trainings import trainings
from .values import measured

_PAGE_KERNELS = 12  # of one op: a page stays small, however large the traces
_VERDICT_TONES = {
    Verdict.IDENTICAL: Tone.GOOD,
    Verdict.EQUIVALENT: Tone.GOOD,
    Verdict.DIVERGED: Tone.BAD,
    Verdict.INCONCLUSIVE: Tone.WARNING,
}


class Detail(Enum):
    """How much a report holds."""

    SCREEN = auto()  # one 80-column screen, in the usual case
    BUG_REPORT = auto()  # also more rows, the path to the origin and the commands to reproduce it
    PAGE = auto()  # the figures and the step's whole tree, in place of that path


def build(
    summary: ComparisonSummary,
    detail: Detail = Detail.SCREEN,
    comparison: Comparison | None = None,
    node: Node | None = None,
    mark: str = "!",
) -> Document:
    """`comparison` adds what needs the traces: the loss, the figures and the tree.

    With `node`, that subtree takes the place of the summary. `mark` flags the rows that differ.
    """
    if node:
        subtree = (tree.foldable if detail is Detail.PAGE else tree.unfolded)(node, summary)
        blocks: list[Block] = [Section("Subtree", [subtree]), sections.coverage(summary)]
    else:
        blocks = list(_blocks(summary, detail, ShownRank(comparison) if comparison else None, mark))
    headline = Phrase(summary.headline, Tone.STRONG, unbroken=wording.paths(summary))
    return Document(summary.verdict.value, _VERDICT_TONES[summary.verdict], headline, blocks)


def _blocks(
    summary: ComparisonSummary, detail: Detail, rank: ShownRank | None, mark: str
) -> Iterator[Block]:
    is_brief = detail is Detail.SCREEN
    drawn = rank if detail is Detail.PAGE else None
    most_kernels = _PAGE_KERNELS if detail is Detail.PAGE else None
    prefix = summary.prefix if is_brief else ""
    checks = sections.checks(summary)
    remarks = list(sections.remarks(summary).blocks)
    if not is_brief:
        yield checks
    if detail is Detail.PAGE:  # a page is long, and its problems qualify all the rest
        yield remarks.pop(0)
    for title, finding in wording.findings(summary):
        sides, limit = wording.finding_sides(finding, summary), 6 if is_brief else 12
        values = sections.values(finding.rows, sides, limit, mark)
        yield Section("", [sections.place(title, finding, summary, most_kernels, prefix), values])
        sized = measured(finding)
        others = [] if is_brief else wording.leading_rows(finding.rows, limit)[0]
        yield sections.sizes(sized + [row for row in others if row not in sized], sides)
        if finding is summary.first and len(summary.runs) > 1 and not sized:
            yield sections.missing_size(finding)
        step = rank.tree if rank and detail is Detail.BUG_REPORT else None
        is_bitwise = finding is summary.first and not summary.equivalence
        if step and step.status.is_first and is_bitwise:
            yield Section(
                f"Path to the {wording.first_words(summary)}", [tree.path_to_origin(step)]
            )
    if summary.cause:
        yield sections.cause(summary.cause.without(prefix), wording.paths(summary))
    measured_steps = drawn.comparison.measured if drawn else None
    if measured_steps:
        yield depth_plot(measured_steps)
    yield rounding.distances(summary, is_brief=is_brief)
    yield sections.unstable(summary, most_kernels)
    yield trainings(summary)
    yield sections.ranks(summary, *(rank_map(drawn.comparison) if drawn else ()))

    loss = loss_blocks(rank) if rank else []
    if drawn:
        timeline = Section(f"Loss and timeline{drawn.in_title}", [*loss, *timelines(drawn)])
    else:
        timeline = Section("Loss", loss, "Loss")
    settings, coverage = sections.settings(summary), sections.coverage(summary)
    yield Section("", [timeline, settings, *[checks] * is_brief, coverage])
    yield Section("", remarks)

    if drawn:
        layers = measured_layer_map(measured_steps) if measured_steps else layer_map(drawn)
        yield Section(f"How it spreads{drawn.in_title}", layers)
    if drawn and drawn.tree:
        yield Section(f"Step {drawn.step}{drawn.in_title}", [tree.foldable(drawn.tree, summary)])
    if not is_brief:
        yield Section("To reproduce", [CodeBlock(wording.reproduction(summary), "sh")])
