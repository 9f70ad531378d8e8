"""The figures of the HTML page, as inline SVG: the timeline, the layer map and the rank map."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tracetui.comparison.result import Status

from ..comparison import Comparison
from ..lines import Tone
from ..summary import Node
from ..views.layer_spread import Aspect, Layers, LayerSpread, Match, growth_share, origin_aspect
from ..views.losses import Losses, LossLag, StepLoss
from ..views.timeline import Column, StepStatuses, hull, leading_rank, rank_groups
from ..words import count, rank_ranges
from .html import Child, joined, tag
from .model import Block, Figure, Marker, Markup, Phrase, paragraph
from .wording import MARKERS, first_words, legend

_COLUMNS = 200  # the most steps that a figure tells apart
_WIDTH = 1000
_STRIP = 18
_LEFT, _RIGHT = 84, 24
CHARACTER = 7.3  # wide, in the figures' font
_THINNEST_MARK = 3
_AXIS, LAYER_HEIGHT = 24, 16
_LAYERS, _RANK_ROWS = 48, 24  # the most rows of each map
_STEPS_BEFORE, _STEPS = 2, 14  # of the layer map
_CLOSE_UP = 20, 60  # steps before and after the origin
_PALE = Status.EQUAL, Status.RECORDED, Status.WITHIN, Status.MEASURED, Status.UNCHECKED
_CURVES = Marker("a", "--", "──", "A"), Marker("b", "- ", "╌╌", "B")
_LOSS_HEIGHT, _GAP_HEIGHT, _BETWEEN = 150, 80, 30

Sample = tuple[Column, StepLoss]


class ShownRank:
    """The rank of which an export shows more than the summary holds. It is read on demand."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.rank = leading_rank(comparison.summary, comparison.ranks) if comparison.ranks else 0
        self.in_title = f" on rank {self.rank}" if len(comparison.ranks) > 1 else ""

    @cached_property
    def steps(self) -> StepStatuses:
        return StepStatuses(self.comparison.stretches(self.rank))

    @cached_property
    def losses(self) -> Losses:
        return Losses(self.comparison, self.rank)

    @cached_property
    def lag(self) -> LossLag | None:
        return self.losses.lag() if self.comparison.summary.first else None

    @cached_property
    def step(self) -> int:
        first, steps = self.comparison.summary.first, self.steps
        return first.step if first and steps.status(first.step) else steps.first_notable_step

    @cached_property
    def tree(self) -> Node | None:
        return self.comparison.tree(self.step, self.rank) if self.steps.span else None


@dataclass(frozen=True)
class Frame:
    """The horizontal scale of a figure: steps, to the right of a margin for labels."""

    steps: range
    left: float

    def x(self, step: float) -> float:
        share = (step - self.steps.start) / (self.steps.stop - self.steps.start)
        return self.left + share * (_WIDTH - _RIGHT - self.left)

    def label(self, text: str, y: float, class_: str = "muted") -> Markup:
        room = int((self.left - 10) / CHARACTER)
        shown = text if len(text) <= room else "…" + text[1 - room :]
        whole = tag("title", text) if shown != text else None
        return tag("text", shown, whole, x=self.left - 8, y=y + 4, text_anchor="end", class_=class_)

    def grid(self, title: str, top: float, levels: Iterable[tuple[float, str]]) -> list[Markup]:
        """A plot's title, and a labelled line at each height."""
        parts = [tag("text", title, x=self.left, y=top - 7, class_="muted")]
        for y, text in levels:
            line = tag("path", d=f"M{self.left:.0f} {y:.1f}H{_WIDTH - _RIGHT}", class_="grid")
            parts += [line, self.label(text, y)]
        return parts

    def axis(self, y: float) -> Markup:
        needed = (len(str(self.steps.stop)) + 3) * CHARACTER
        rounds = (first * 10**power for power in itertools.count() for first in (1, 2, 5))
        every = next(n for n in rounds if self.x(self.steps.start + n) - self.left >= needed)
        numbers = (
            tag("text", str(step), x=self.x(step + 0.5), y=y + 4, text_anchor="middle")
            for step in range(-(-self.steps.start // every) * every, self.steps.stop, every)
        )
        return tag("g", tag("text", "step", x=0, y=y + 4), *numbers, class_="muted")

    def strip(self, columns: Sequence[Column], y: float) -> Markup:
        """The origin is drawn last, and wide enough to be seen."""
        runs = [list(run) for _, run in itertools.groupby(columns, lambda column: column.status)]
        parts: list[Child] = []
        for run in sorted(runs, key=lambda run: bool(run[0].status and run[0].status.is_first)):
            if (status := run[0].status) is None:
                continue
            start, stop = self.x(run[0].steps.start), self.x(run[-1].steps.stop)
            width = max(stop - start - 1, _THINNEST_MARK)
            marker = MARKERS[status]
            title = tag("title", f"{marker.word}, from step {run[0].step}")
            box = {"x": start, "y": y, "width": width, "height": _STRIP}
            parts.append(tag("rect", title, **box, class_=status.value))
            if width > 2 * CHARACTER:
                tone = status.value if status in _PALE else "inside"
                at = {"x": start + width / 2, "y": y + 13}
                parts.append(tag("text", marker.glyph, text_anchor="middle", class_=tone, **at))
        return joined(parts)


def _frame_for(steps: range, labels: Sequence[str]) -> Frame:
    return Frame(steps, min(max(map(len, ["step", *labels])), 40) * CHARACTER + 12)


def svg(label: str, height: float, *parts: Child) -> Markup:
    return tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {height:.0f}", role="img", aria_label=label)


def timelines(shown: ShownRank) -> list[Block]:
    """All steps and, if they are too many to tell apart, those around the origin."""
    span = shown.steps.span
    blocks = _timeline(shown, span) if span else []
    if shown.comparison.summary.first and span.stop - span.start > _COLUMNS:
        before, after = _CLOSE_UP
        near = range(max(span.start, shown.step - before), min(span.stop, shown.step + after))
        title = f"Around the {first_words(shown.comparison.summary)}"
        blocks += [paragraph(Phrase(title, Tone.STRONG)), *_timeline(shown, near)]
    return blocks


def _timeline(shown: ShownRank, steps: range) -> list[Block]:
    frame = Frame(steps, _LEFT)
    columns = shown.steps.columns(steps, _COLUMNS)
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
    parts += [frame.strip(columns, top + 12), frame.axis(top + _STRIP + 24)]
    parts += (_tooltip(frame, *sample, top) for sample in samples if top)
    description = f"The loss and the status of steps {steps.start} to {steps.stop - 1}"
    keys = legend(column.status for column in columns)
    keys += _CURVES if any(loss.b is not None for _, loss in samples) else ()
    every = len(columns[0].steps)
    sampled = f"The plots show one step in {every:,}." if top and every > 1 else ""
    figure = Figure(svg(description, top + _STRIP + 36, *parts), keys)
    return [figure, paragraph(Phrase(sampled, Tone.MUTED))]


def _losses(frame: Frame, samples: Sequence[Sample], top: float, height: float) -> Markup | None:
    sides = {"a": [loss.a for _, loss in samples], "b": [loss.b for _, loss in samples]}
    known = [value for side in sides.values() for value in side if value is not None]
    if not known:
        return None
    finite = [value for value in known if math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    y = _scale(low, high, top, height)
    levels = sorted({low, low / 2 + high / 2, high})
    parts = frame.grid("loss", top, ((y(level), f"{level:.4g}") for level in levels))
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
    parts = frame.grid("gap between A and B", top, ((y(end), f"1e{end}") for end in (low, high)))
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


def _tooltip(frame: Frame, column: Column, loss: StepLoss, height: float) -> Markup:
    status = MARKERS[column.status].word if column.status else "not recorded"
    numbers = {"A": loss.a, "B": loss.b, "gap": loss.gap}
    values = [f"{name} {value:.9g}" for name, value in numbers.items() if value is not None]
    start, stop = frame.x(column.steps.start), frame.x(column.steps.stop)
    title = tag("title", ", ".join([f"step {column.step}", status, *values]))
    return tag("rect", title, x=start, width=stop - start, height=height, class_="hover")


class LayerWindow:
    """The layers and the steps around the origin that a layer map has room for."""

    def __init__(self, layers: Layers, span: range, step: int) -> None:
        groups = list(layers.folded(layers.depth_for(_LAYERS)).items())
        origin = next((at for at, (_, rows) in enumerate(groups) if layers.origin in rows), None)
        start = max(0, min((origin or 0) - _LAYERS // 2, len(groups) - _LAYERS))
        self.shown, self._total = dict(groups[start : start + _LAYERS]), len(groups)
        self.origin = None if origin is None else origin - start
        earliest = max(span.start, step - _STEPS_BEFORE)
        self.steps = range(earliest, min(earliest + _STEPS, span.stop))
        self._frame = _frame_for(self.steps, [layer.label for layer in self.shown])

    def labels(self) -> list[Child]:
        parts: list[Child] = [self._frame.axis(8)]
        for at, layer in enumerate(self.shown):
            middle = _AXIS + (at + 0.5) * LAYER_HEIGHT - 1
            parts.append(self._frame.label(layer.label, middle, "origin" * (at == self.origin)))
        return parts

    def box(self, step: int, row: int, aspect: int, share: float) -> dict[str, float]:
        """A cell that is filled to this share of its height."""
        frame, tall = self._frame, (LAYER_HEIGHT - 2) * share
        width = (frame.x(self.steps.start + 1) - frame.left - 6) / len(Aspect)
        x, y = frame.x(step) + 3 + aspect * width, _AXIS + (row + 1) * LAYER_HEIGHT - 2 - tall
        return {"x": x, "y": y, "width": width - 1, "height": tall}

    def figure(self, words: str, parts: list[Child], statuses: Iterable[Status]) -> list[Block]:
        if not self.shown:
            return []
        if self._total > len(self.shown):
            words += f" These are {len(self.shown)} of {self._total:,} layers."
        picture = svg("Layers by steps", _AXIS + len(self.shown) * LAYER_HEIGHT, *parts)
        return [paragraph(Phrase(words, Tone.MUTED)), Figure(picture, legend(statuses))]


def layer_map(rank: ShownRank) -> list[Block]:
    first = rank.comparison.summary.first
    if first is None or len(rank.comparison.summary.runs) == 1:
        return []
    spread = LayerSpread(rank.comparison, rank.rank, rank.step)
    if not spread.layers:
        return []
    window = LayerWindow(spread, rank.steps.span, rank.step)
    origin_cell = first.step, window.origin, origin_aspect(first)
    parts, statuses = window.labels(), set()
    for step in window.steps:
        matches, growth = spread.at(step).folded(window.shown.values())
        shares = growth_share(growth)
        differs = Status.HEALED if rank.steps.status(step) is Status.HEALED else Status.DOWNSTREAM
        for at, aspect in zip(*matches.nonzero(), strict=True):
            status = Status.EQUAL if matches[at, aspect] == Match.EQUAL else differs
            status = Status.ORIGIN if (step, at, aspect) == origin_cell else status
            statuses.add(status)
            is_sized = status is differs and not math.isnan(shares[at, aspect])
            box = window.box(step, at, aspect, shares[at, aspect] if is_sized else 1)
            parts.append(tag("rect", class_=status.value, **box))
    words = "Each step has three cells: the layer's outputs, its gradients and its weights."
    if spread.has_growth:
        words += " Their height is the relative gap between A's and B's norms, from 1e-8 to 1."
    return window.figure(words, parts, statuses)


def rank_map(comparison: Comparison) -> list[Block]:
    groups = rank_groups(comparison) if len(comparison.ranks) > 1 else []
    shown, steps = groups[:_RANK_ROWS], hull(group.steps.span for group in groups)
    if not steps:
        return []
    labels = [f"rank{'s' * (len(each.ranks) > 1)} {rank_ranges(each.ranks, 2)}" for each in shown]
    frame = _frame_for(steps, labels)
    parts = [frame.axis(8)]
    for at, (label, group) in enumerate(zip(labels, shown, strict=True)):
        y, columns = _AXIS + at * (_STRIP + 4), group.steps.columns(steps, _COLUMNS // 2)
        parts += [frame.label(label, y + _STRIP / 2, ""), frame.strip(columns, y)]
    rest = sum(len(group.ranks) for group in groups[_RANK_ROWS:])
    more = Phrase(f"and {count(rest, 'more rank')}" if rest else "", Tone.MUTED)
    picture = svg("Ranks by steps", _AXIS + len(shown) * (_STRIP + 4), *parts)
    statuses = (each for group in shown for each in group.steps.statuses)
    return [Figure(picture, legend(statuses)), paragraph(more)]
