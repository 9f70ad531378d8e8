"""Plots in braille dots: a line through points, and distance and floor along the model's depth."""

import math
from collections.abc import Sequence
from itertools import pairwise

from tracetui.comparison.result import Status
from tracetui.report.lines import Line, Span, Tone
from tracetui.report.views.depth import DepthProfile

from .lines import STATUS_STYLES

Spot = tuple[int, int]  # a row and a cell
BRAILLE = 0x2800
DEPTH_GUTTER = 6
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # by column, then from the top
_DISTANCE_TONES = {Status.ORIGIN: Tone.BAD, Status.BEYOND: Tone.BAD, Status.NEAR: Tone.WARNING}


def line_dots(
    points: Sequence[tuple[int, float] | None], *, is_steep: bool = False
) -> dict[Spot, int]:
    """Through points in dots, from the top left; None is a gap. `is_steep` joins up the jumps."""
    dots: dict[Spot, int] = {}
    for start, end in pairwise([*points, None]):
        if start is not None:
            (x0, y0), (x1, y1) = start, end or start
            xs = range(x0, max(x1, x0 + 2) + 1)
            ys = [round(y0 + (y1 - y0) * min(1, (x - x0) / max(1, x1 - x0))) for x in xs]
            for x, y, following in zip(xs, ys, ys[1:], strict=False):
                for at in range(y, following, 1 if y < following else -1) if is_steep else ():
                    dots[at // 4, x // 2] = dots.get((at // 4, x // 2), 0) | _DOTS[x % 2][at % 4]
                dots[y // 4, x // 2] = dots.get((y // 4, x // 2), 0) | _DOTS[x % 2][y % 4]
    return dots


def depth_cells(profile: DepthProfile, width: int) -> list[int]:
    """The cell of each point."""
    room, count = width - DEPTH_GUTTER, len(profile.points)
    return [DEPTH_GUTTER + at * room // count for at in range(count)]


def depth_plot(profile: DepthProfile, width: int, height: int) -> list[Line]:
    """`height` rows of plot, under the parts' names. The floor is a row of dashes."""
    cells, points = depth_cells(profile, width), profile.points
    ends = [*cells[1:], width]
    spans: dict[Spot, Span] = {}
    tones: dict[int, Tone] = {}
    for (each, status, _), start, stop in zip(points, cells, ends, strict=True):
        tones |= dict.fromkeys(range(start, stop), _DISTANCE_TONES.get(status, Tone.PLAIN))
        if each.floor is not None:
            row = round((1 - profile.share(each.floor)) * (4 * height - 1)) // 4
            spans |= {(row, x): Span("─", Tone.LABEL) for x in range(start, stop)}
    levels = [(1 - profile.share(each.distance)) * (4 * height - 1) for each, _, _ in points]
    dots = line_dots([(2 * x, y) for x, y in zip(cells, levels, strict=True)], is_steep=True)
    for (row, x), bits in dots.items():
        spans[row, x] = Span(chr(BRAILLE | bits), tones.get(x, Tone.PLAIN))
    for (_, status, _), x, level in zip(points, cells, levels, strict=True):
        if status is Status.ORIGIN:
            spans[round(level) // 4, x] = STATUS_STYLES[status].mark

    stride = math.ceil((profile.high - profile.low) / max(1, height // 2))
    powers = range(profile.high, profile.low - 1, -stride)
    labels = {round((1 - profile.share(10.0**p)) * (4 * height - 1)) // 4: p for p in powers}
    names = [Span(" " * DEPTH_GUTTER)]
    for name, own in profile.parts():
        room = ends[own[-1]] - cells[own[0]]
        names.append(Span(f"│{name}"[:room].ljust(room), Tone.MUTED))
    return [names] + [
        [
            Span(f"{f'1e{labels[row]}' if row in labels else '':>{DEPTH_GUTTER - 1}}│", Tone.MUTED),
            *(spans.get((row, x), Span(" ")) for x in range(DEPTH_GUTTER, width)),
        ]
        for row in range(height)
    ]


def depth_legend(profile: DepthProfile) -> Line:
    line = [Span("⠒⠒ distance")]
    if any(each.floor is not None for each, _, _ in profile.points):
        line += [Span("  ── floor", Tone.LABEL), Span("  ⠒⠒ beyond rounding", Tone.BAD)]
    if any(status is Status.ORIGIN for _, status, _ in profile.points):
        line.append(Span(f"  {STATUS_STYLES[Status.ORIGIN].glyph} first", Tone.BAD))
    return line
