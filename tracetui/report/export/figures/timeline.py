"""Both losses, the gap between them and each step's status, over a range of steps."""

import math
from collections.abc import Callable, Iterable, Sequence

from tracetui.comparison.result import Status

from ...lines import Tone
from ...views.losses import StepLoss
from ...views.timeline import Column
from ..html import Child, joined, tag
from ..model import Block, Figure, Marker, Markup, Phrase, paragraph
from ..wording import MARKERS, legend
from .frame import COLUMNS, STRIP, Frame, ShownRank, svg

_CLOSE_UP = 20, 60  # steps before and after the origin
_CURVES = Marker("a", "--", "──", "A"), Marker("b", "- ", "╌╌", "B")
_LEFT = 84
_LOSS_HEIGHT, _GAP_HEIGHT, _BETWEEN = 150, 80, 30

Sample = tuple[Column, StepLoss]


def timelines(shown: ShownRank) -> list[Block]:
    """All steps and, if they are too many to tell apart, those around the origin."""
    span = shown.steps.span
    blocks = _timeline(shown, span) if span else []
    if shown.comparison.summary.first and span.stop - span.start > COLUMNS:
        before, after = _CLOSE_UP
        near = range(max(span.start, shown.step - before), min(span.stop, shown.step + after))
        blocks += [paragraph(Phrase("Around the origin", Tone.STRONG)), *_timeline(shown, near)]
    return blocks


def _timeline(shown: ShownRank, steps: range) -> list[Block]:
    frame = Frame(steps, _LEFT)
    columns = shown.steps.columns(steps, COLUMNS)
    samples = [(column, shown.losses.at(column.step)) for column in columns]
    parts: list[Child] = []
    top = 0
    for plot, height in ((_losses, _LOSS_HEIGHT), (_gaps, _GAP_HEIGHT)):
        if drawn := plot(frame, samples, top + _BETWEEN, height):
            parts.append(drawn)
            top += _BETWEEN + height
    if top and shown.comparison.summary.first and shown.step in steps:
        x = frame.x(shown.step + 0.5)
        parts.append(tag("path", d=f"M{x:.1f} {_BETWEEN}V{top + 12}", class_="origin"))
    parts += [frame.strip(columns, top + 12), frame.axis(top + STRIP + 24)]
    parts += (_tooltip(frame, *sample, top) for sample in samples if top)
    description = f"The loss and the status of steps {steps.start} to {steps.stop - 1}"
    keys = legend(column.status for column in columns)
    keys += _CURVES if any(loss.b is not None for _, loss in samples) else ()
    every = len(columns[0].steps)
    sampled = f"The plots show one step in {every:,}." if top and every > 1 else ""
    figure = Figure(svg(description, top + STRIP + 36, *parts), keys)
    return [figure, paragraph(Phrase(sampled, Tone.MUTED))]


def _losses(frame: Frame, samples: Sequence[Sample], top: float, height: float) -> Markup | None:
    sides = {"a": [loss.a for _, loss in samples], "b": [loss.b for _, loss in samples]}
    known = [value for side in sides.values() for value in side if value is not None]
    if not known:
        return None
    finite = [value for value in known if math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    y = _scale(low, high, top, height)
    parts = [_title("loss", top), *_levels(frame, y, {low, low / 2 + high / 2, high}, "{:.4g}")]
    for side, values in sides.items():
        path, is_joined = "", False
        for (column, _), value in zip(samples, values, strict=True):
            x = frame.x(column.step + 0.5)
            if value is not None and math.isfinite(value):
                path += f"L{x:.1f} {y(value):.1f}" if is_joined else f"M{x:.1f} {y(value):.1f}h0"
            elif value is not None:
                parts.append(tag("text", "!", x=x, y=top - 2, class_="origin"))
            is_joined = value is not None and math.isfinite(value)
        parts += [tag("path", d=path, class_=side)] if path else []
    return joined(parts)


def _gaps(frame: Frame, samples: Sequence[Sample], top: float, height: float) -> Markup | None:
    gaps = [(column, math.log10(loss.gap)) for column, loss in samples if loss.gap]
    if not gaps:
        return None
    finite = [power for _, power in gaps if math.isfinite(power)] or [0.0]
    low, high = math.ceil(min(finite)) - 1, math.floor(max(finite)) + 1
    y = _scale(low, high, top, height)
    parts = [_title("gap between A and B", top), *_levels(frame, y, {low, high}, "1e{}")]
    for column, power in gaps:
        start, stop = frame.x(column.steps.start), frame.x(column.steps.stop)
        width, tall = min(0.8 * (stop - start), 24), max(1.5, y(low) - y(min(power, high)))
        box = {"x": (start + stop - width) / 2, "y": y(low) - tall, "width": width, "height": tall}
        status = Status.DOWNSTREAM if math.isfinite(power) else Status.ORIGIN
        parts.append(tag("rect", class_=status.value, **box))
    return joined(parts)


def _scale(low: float, high: float, top: float, height: float) -> Callable[[float], float]:
    half = high / 2 - low / 2  # the whole may overflow
    return lambda value: top + height * ((high / 2 - value / 2) / half if half else 0.5)


def _title(text: str, top: float) -> Markup:
    return tag("text", text, x=_LEFT, y=top - 7, class_="muted")


def _levels(
    frame: Frame, y: Callable[[float], float], values: Iterable[float], spelling: str
) -> list[Markup]:
    return [
        part
        for value in sorted(values)
        for part in (frame.rule(y(value)), frame.label(spelling.format(value), y(value)))
    ]


def _tooltip(frame: Frame, column: Column, loss: StepLoss, height: float) -> Markup:
    words = [
        f"step {column.step}",
        MARKERS[column.status].word if column.status else "not recorded",
    ]
    numbers = {"A": loss.a, "B": loss.b, "gap": loss.gap}
    words += [f"{name} {value:.9g}" for name, value in numbers.items() if value is not None]
    start, stop = frame.x(column.steps.start), frame.x(column.steps.stop)
    title = tag("title", ", ".join(words))
    return tag("rect", title, x=start, width=stop - start, height=height, class_="hover")
