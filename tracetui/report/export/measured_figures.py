"""The HTML figures under the `equivalent` guarantee: along the depth, and layers by steps."""

import math

from tracetui.comparison.equivalence.result import THRESHOLD, Measurement
from tracetui.comparison.result import Status

from ..equivalence.words import how_far, sentence, subject
from ..lines import Tone
from ..measured_tree import MeasuredSteps, floors_share
from ..views.depth import DepthProfile, depth_profile, leading_step
from ..views.layer_spread import Aspect
from ..views.measured_layers import MeasuredLayers
from .figures import CHARACTER, LAYER_HEIGHT, Frame, LayerWindow, svg
from .html import Child, tag
from .model import Block, Figure, Marker, Phrase, Section, paragraph
from .wording import legend

_POINTS = 400
_LEFT, _TOP, _HEIGHT = 64, 30, 240
_MOST_LEVELS = 8
_KEYS = (
    Marker("distance", "--", "──", "distance"),
    Marker("a", "--", "──", "floor"),
    Marker("a", "..", "▒▒", f"up to {THRESHOLD:.0f} floors"),
)


def depth_plot(steps: MeasuredSteps) -> Section:
    step = leading_step(steps)
    profile = depth_profile(steps, step, _POINTS)
    points = profile.points
    if not points:
        return Section("", [])
    frame = Frame(range(len(points)), _LEFT)
    stride = math.ceil((profile.high - profile.low) / _MOST_LEVELS)
    powers = range(profile.high, profile.low - 1, -stride)
    parts: list[Child] = [*frame.grid("", _TOP, ((_y(profile, 10.0**p), f"1e{p}") for p in powers))]
    for name, own in profile.parts():
        left, room = frame.x(own.start), frame.x(own.stop) - frame.x(own.start)
        parts.append(tag("path", d=f"M{left:.1f} {_TOP - 18}V{_TOP + _HEIGHT}", class_="grid"))
        shown = name[: int((room - 6) / CHARACTER)]
        parts.append(tag("text", shown, tag("title", name), x=left + 5, y=_TOP - 7, class_="muted"))
        parts += _curves(frame, profile, own)
    for at, (each, status, _) in enumerate(points):
        if status in (Status.NEAR, Status.BEYOND):
            centre = {"cx": frame.x(at + 0.5), "cy": _y(profile, each.distance)}
            parts.append(tag("circle", r=2.5, class_=status.value, **centre))
    if steps.first and (first := profile.place_of(steps.first)) is not None:
        parts += _first_place(frame.x(first + 0.5), _y(profile, steps.first.distance), steps.first)
    for at, (each, _, _) in enumerate(points):
        box = {"x": frame.x(at), "y": _TOP, "width": frame.x(1) - frame.x(0), "height": _HEIGHT}
        parts.append(tag("rect", _tooltip(each), class_="hover", **box))
    has_floor = any(each.floor is not None for each, _, _ in points)
    marked = (it for _, it, _ in points if it in (Status.ORIGIN, Status.BEYOND, Status.NEAR))
    keys = [
        *_KEYS[: 3 if has_floor else 1],
        *(Marker(m.name, "o", "●", m.word) for m in legend(marked)),
    ]
    words = (
        "Each tensor's distance between A and B, over its norm, in the order in which A computed "
        "them. Rounding follows the floor, and a bug jumps away from it. Smaller distances lie "
        "at the bottom. Hover for the values."
    )
    picture = svg(f"Distance and floor along the model in step {step}", _TOP + _HEIGHT + 30, *parts)
    blocks: list[Block] = [paragraph(Phrase(words, Tone.MUTED)), Figure(picture, keys)]
    return Section(f"Along the model, in step {step}", blocks)


def _y(profile: DepthProfile, value: float) -> float:
    return _TOP + _HEIGHT * (1 - profile.share(value))


def _curves(frame: Frame, profile: DepthProfile, own: range) -> list[Child]:
    def through(values: list[tuple[int, float]]) -> str:
        return "L".join(f"{frame.x(at + 0.5):.1f} {_y(profile, y):.1f}" for at, y in values)

    measured = [(at, profile.points[at].measured) for at in own]
    curves: list[Child] = []
    if floors := [(at, each.floor) for at, each in measured if each.floor is not None]:
        limits = [(at, THRESHOLD * floor) for at, floor in reversed(floors)]
        curves.append(tag("path", d=f"M{through(floors + limits)}Z", class_="band"))
        curves.append(tag("path", d=f"M{through(floors)}h0", class_="floor"))
    distances = through([(at, each.distance) for at, each in measured])
    return [*curves, tag("path", d=f"M{distances}h0", class_="distance")]


def _first_place(x: float, y: float, first: Measurement) -> list[Child]:
    bottom, name = _TOP + _HEIGHT, subject(first, article="")[-60:]
    side = "start" if x < 500 else "end"
    return [
        tag("path", d=f"M{x:.1f} {y:.1f}V{bottom + 8}", class_="origin"),
        tag("circle", cx=x, cy=y, r=5, class_="origin"),
        tag("text", name, x=x, y=bottom + 22, text_anchor=side, class_="origin"),
    ]


def _tooltip(each: Measurement) -> Child:
    return tag("title", sentence(f"in step {each.step}, {subject(each)} {how_far(each)}"))


def measured_layer_map(steps: MeasuredSteps) -> list[Block]:
    layers, span = MeasuredLayers(steps), range(min(steps.by_step), max(steps.by_step) + 1)
    window = LayerWindow(layers, span, leading_step(steps))
    parts, statuses = window.labels(), set()
    for step in window.steps:
        for at, rows in enumerate(window.shown.values()):
            for aspect, each in zip(Aspect, layers.cell(step, rows), strict=True):
                if each is not None:
                    statuses.add(status := steps.status_of(each))
                    share = 1 if each.ratio is None else floors_share(each.ratio)
                    box = window.box(step, at, aspect, max(share, 2 / LAYER_HEIGHT))
                    parts.append(tag("rect", _tooltip(each), class_=status.value, **box))
    words = (
        "Each step has three cells: the layer's outputs, its gradients and its updates. Their "
        "height is the furthest distance in floors, from a tenth to a million. Hover for values."
    )
    return window.figure(words, parts, statuses)
