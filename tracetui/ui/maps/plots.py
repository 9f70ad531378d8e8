"""The loss as lines of braille dots, and the gap between them on a log scale."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeGuard

from tracetui.report.lines import Line, Span, Tone
from tracetui.report.views.losses import StepLoss

from .strips import middle

GUTTER = 13
_BARS = " ▁▂▃▄▅▆▇█"
_BRAILLE = 0x2800
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # by column, then from the top
_SIDES = {"A": Tone.LABEL, "B": Tone.WARNING}
_NOT_FINITE = Span("!", Tone.BAD)
_TALLEST_BARS = 3  # a taller plot is a line, which costs far fewer bytes

Dots = dict[tuple[int, int], int]  # by row and cell


def loss_plot(losses: Sequence[StepLoss | None], cells: Sequence[range], height: int) -> list[Line]:
    """Both losses. Lines that separate take their side's colour, and end in its letter."""
    series = [[each and each.a for each in losses], [each and each.b for each in losses]]
    finite = [value for side in series for value in side if _is_finite(value)]
    low, high = (min(finite), max(finite)) if finite else (0.0, 0.0)
    a, b = (_line_dots(side, cells, low, high, height) for side in series)
    spans = {}
    for place in {*a, *b}:
        tone = Tone.PLAIN if not b or (place in a and place in b) else _SIDES["AB"[place in b]]
        spans[place] = Span(chr(_BRAILLE | a.get(place, 0) | b.get(place, 0)), tone)
    for name, own, other in (("A", a, b), ("B", b, a)):
        if other and (apart := own.keys() - other.keys()):
            spans[max(apart, key=lambda place: place[::-1])] = Span(name, _SIDES[name])
    for side in series:
        for value, room in zip(side, cells, strict=True):
            if value is not None and not math.isfinite(value):
                spans[0, middle(room)] = _NOT_FINITE
    ends = (_number(high), _number(low)) if finite else ("", "")
    return _framed("loss", ends, spans, cells, height)


def gap_plot(losses: Sequence[StepLoss | None], cells: Sequence[range], height: int) -> list[Line]:
    gaps = [each.gap if each else None for each in losses]
    powers = [math.log10(gap) if gap else None for gap in gaps]
    finite = list(filter(_is_finite, powers))
    low, high = math.floor(min(finite, default=0)), math.floor(max(finite, default=0)) + 1
    spans = {}
    if height > _TALLEST_BARS:
        dots = _line_dots(powers, cells, low, high, height)
        spans = {place: Span(chr(_BRAILLE | bits), Tone.WARNING) for place, bits in dots.items()}
    for gap, power, room in zip(gaps, powers, cells, strict=True):
        if gap == 0:
            xs = [middle(room)] if room[2:] else room
            spans |= {(height - 1, x): Span("·", Tone.MUTED) for x in xs}
        elif gap == math.inf:
            spans[0, middle(room)] = _NOT_FINITE
        elif power is not None and height <= _TALLEST_BARS:
            eighths = max(1, round((power - low) / (high - low) * 8 * height))
            for row in range(-(-eighths // 8)):
                bar = Span(_BARS[min(8, eighths - 8 * row)], Tone.WARNING)
                spans |= {(height - 1 - row, x): bar for x in (room[:-1] if room[2:] else room)}
    ends = (f"1e{high}", f"1e{low}") if finite else ("0" if 0 in gaps else "", "")
    return _framed("gap", ends, spans, cells, height)


def _is_finite(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def _number(value: float) -> str:
    spellings = (f"{value:.{digits}g}" for digits in (4, 3, 2, 1))
    return next(text for text in spellings if len(text) <= GUTTER - 6)


def _line_dots(
    values: Sequence[float | None], cells: Sequence[range], low: float, high: float, height: int
) -> Dots:
    def level(value: float) -> float:
        share = (high / 2 - value / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5
        return share * (4 * height - 1)

    points = [
        (2 * middle(room), level(value)) if _is_finite(value) else None
        for value, room in zip(values, cells, strict=True)
    ]
    dots: Dots = {}
    for start, end in pairwise([*points, None]):
        if start is not None:
            (x0, y0), (x1, y1) = start, end or start
            for x in range(x0, max(x1, x0 + 2)):
                y = round(y0 + (y1 - y0) * (x - x0) / max(1, x1 - x0))
                dots[y // 4, x // 2] = dots.get((y // 4, x // 2), 0) | _DOTS[x % 2][y % 4]
    return dots


def _framed(
    title: str,
    ends: tuple[str, str],
    spans: dict[tuple[int, int], Span],
    cells: Sequence[range],
    height: int,
) -> list[Line]:
    labels = {height - 1: ends[1], 0: ends[0]}
    blank = Span(" ")
    return [
        [
            Span(f"{'' if row else title:4}", Tone.LABEL),
            Span(f"{labels.get(row, ''):>{GUTTER - 5}}│", Tone.MUTED),
            *(spans.get((row, x), blank) for x in range(GUTTER, cells[-1].stop)),
        ]
        for row in range(height)
    ]
