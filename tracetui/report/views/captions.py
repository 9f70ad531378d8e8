"""What the UI says about a result: of a status, a row, a cell of a map and the settings."""

import math
from collections.abc import Sequence
from itertools import groupby, zip_longest

from tracetui.comparison.equivalence.result import NEAR, THRESHOLD, Measurement
from tracetui.comparison.result import Status, TensorDifference
from tracetui.comparison.tensors import as_matrix

from ..equivalence.words import factor, how_far, subject
from ..lines import LABEL_WIDTH, Line, Span, Tone, labelled, wrap
from ..step_tree import RecordNode, label_of
from ..summary import Node, RankRow, Row
from .layer_spread import Aspect, Match, Spread
from .losses import StepLoss
from .search import inputs_of

STATUS_MEANINGS = {
    Status.ORIGIN: "where the bits part, or a row that holds it",
    Status.FIRST_SEEN: "differs here, and it may have begun earlier",
    Status.DOWNSTREAM: "differs, after the origin",
    Status.RECEIVED: "came in through a collective",
    Status.HEALED: "differs inside, and ends with equal state",
    Status.UNREADABLE: "damaged, so not compared",
    Status.ONLY_A: "B has no counterpart",
    Status.ONLY_B: "A has no counterpart",
    Status.NOTE: "differs, and training does not depend on it",
    Status.WAIVED: "differs, and matches --ignore",
    Status.UNCHECKED: "the batch and the loss are equal, and the rest may differ",
    Status.EQUAL: "the same bits in A and B",
    Status.RECORDED: "there is no other trace to compare with",
}
MEASURED_MEANINGS = {
    Status.ORIGIN: "the first place beyond rounding, or a row that holds it",
    Status.BEYOND: f"{THRESHOLD:.0f} floors apart or more",
    Status.NEAR: f"{NEAR:.0f} to {THRESHOLD:.0f} floors apart, too near to call",
    Status.WITHIN: f"less than {NEAR:.0f} floors apart",
    Status.MEASURED: "with no floor to judge it by, for which --noise is needed",
    Status.NOTE: "differs, and what it feeds does not: the runs lay it out or split it differently",
}
ORIGIN_HERE = "the bits part here"
ORIGIN_INSIDE = "the bits part inside this row"
ORIGIN_IN_OP = "the bits part in the op that launched this kernel"
RANK_UNFINISHED = "not compared to the end"
ONE_TRACE = "One trace alone has nothing to be compared with."
ONE_FINGERPRINT = "One trace alone has no other fingerprint to be compared with."
NO_SETTING_DIFFERS = "No recorded version, setting or environment variable differs."
SETTINGS_CAUTION = "A setting is evidence for the cause. Only the recorded bits decide the verdict."
SHADES = ".░▒▓█"  # from no element that differs to all

_MOST_PRODUCERS = 3
_MOST_HOSTS = 16


def rank_lines(finding: RankRow, ranks: int, spread: str, width: int) -> list[Line]:
    """The finding of some of a row's ranks. The hosts are the whole row's, so they need all."""
    room, hosts = width - LABEL_WIDTH, finding.hosts if ranks == len(finding.ranks) else ()
    more = f" and {len(hosts) - _MOST_HOSTS:,} more" if hosts[_MOST_HOSTS:] else ""
    return [
        *labelled("Finding", wrap(finding.text, room)),
        *labelled("Hosts", wrap(", ".join(hosts[:_MOST_HOSTS]) + more, room)),
        *labelled("Ranks", wrap(spread, room)),
    ]


def producer_lines(node: RecordNode) -> list[Line]:
    lines = []
    for each in inputs_of(node.pair)[:_MOST_PRODUCERS]:
        if each.producer:
            record = each.producer.record
            module = "" if record.module is None else f" in {record.module or '(root)'}"
            name = Span(each.name, Tone.STRONG if each.differs else Tone.PLAIN)
            lines.append([name, Span(f" ← {label_of(record)}{module}")])
    return labelled("From", lines)


def loss_caption(loss: StepLoss | None, is_pair: bool) -> Line:
    if loss is None:
        return []
    if loss.a is None and loss.b is None:
        return [Span("  no loss to show", Tone.MUTED)]
    if loss.differs is False or not is_pair:
        return [Span("  loss ", Tone.MUTED), Span(f"{loss.a:.9g}{' in both' * is_pair}")]
    line = [Span("  loss", Tone.MUTED)]
    for side, value, tone in (("A", loss.a, Tone.LABEL), ("B", loss.b, Tone.WARNING)):
        line += [] if value is None else [Span(f" {side} ", tone), Span(f"{value:.9g}")]
    if loss.gap is not None:
        line += [Span("  gap ", Tone.MUTED), Span(f"{loss.gap:.2g}")]
    return line


def layer_caption(step: Spread, row: int) -> Line:
    """Which of a layer's outputs, gradients and weights differ in a step."""
    line = []
    for aspect, match, gap in zip(Aspect, step.matches[row], step.growth[row], strict=True):
        if match == Match.EQUAL:
            line.append(Span(f"{aspect.name.lower()} equal  "))
        elif match == Match.DIFFERS:
            size = f" ({gap:.0e})" if gap > 0 else ""
            line.append(Span(f"{aspect.name.lower()} differ{size}  ", Tone.WARNING))
    return line


def picture_lines(rows: Sequence[Row], width: int) -> list[Line]:
    """Where two kept tensors differ, as a matrix: of the first output, or else the first input."""
    pictured = [(row, row.difference) for row in rows if row.difference and row.difference.picture]
    if not pictured:
        return []
    row, difference = min(pictured, key=lambda each: not each[0].is_output)
    columns = len(difference.picture[0])
    room = width - LABEL_WIDTH - columns - 2
    drawn = [_shaded(cells) for cells in difference.picture]
    legend = wrap(_legend(row.name, difference), room, Tone.MUTED)
    both = zip_longest(drawn, legend, fillvalue=None)
    lines = [[*(left or [Span(" " * columns)]), Span("  "), *(right or [])] for left, right in both]
    return labelled("Where", lines)


def _shaded(cells: Sequence[int]) -> Line:
    return [
        Span("".join(SHADES[cell] for cell in run), Tone.BAD if differs else Tone.MUTED)
        for differs, run in groupby(cells, bool)
    ]


def _legend(name: str, difference: TensorDifference) -> str:
    height, width = as_matrix(difference.elements, difference.shape)
    down = math.ceil(height / len(difference.picture))
    across = math.ceil(width / len(difference.picture[0]))
    if down * across == 1:
        return f"{name} as {height} x {width}, an element a cell: {SHADES[-1]} differs."
    return (
        f"{name} as {height:,} x {width:,}, up to {down:,} x {across:,} elements a cell: "
        f"{SHADES[1]} a few differ, {SHADES[-1]} all do."
    )


def measurement_lines(node: Node, width: int) -> list[Line]:
    if (each := node.measured) is None:
        return []
    multiple = "" if each.scale is None else f" B's is {factor(each.scale)} times A's."
    return wrap(distance_words(each, is_inside=bool(node.children)) + multiple, width)


def distance_words(each: Measurement, *, is_inside: bool = False) -> str:
    lead = f"Furthest apart in it is {subject(each)}: it" if is_inside else f"Here {subject(each)}"
    return f"{lead} {how_far(each)}."
