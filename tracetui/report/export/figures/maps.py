"""Layers by steps and ranks by steps."""

import math

from tracetui.comparison.result import Status

from ...comparison import Comparison
from ...lines import Tone
from ...views.layer_spread import Aspect, LayerSpread, Match, growth_share, origin_aspect
from ...views.timeline import hull, rank_groups
from ...words import count, rank_ranges
from ..html import Child, tag
from ..model import Block, Figure, Phrase, paragraph
from ..wording import legend
from .frame import COLUMNS, STRIP, Frame, ShownRank, label_room, svg

_LAYERS = 48
_STEPS_BEFORE, _STEPS = 2, 14
_RANK_ROWS = 24
_AXIS = 24
_LAYER_HEIGHT = 16


def layer_map(rank: ShownRank) -> list[Block]:
    first = rank.comparison.summary.first
    if first is None or len(rank.comparison.summary.runs) == 1:
        return []
    spread = LayerSpread(rank.comparison, rank.rank, rank.step)
    groups = list(spread.folded(spread.depth_for(_LAYERS)).items())
    origin = next((at for at, (_, rows) in enumerate(groups) if spread.origin in rows), None)
    start = max(0, min((origin or 0) - _LAYERS // 2, len(groups) - _LAYERS))
    shown = dict(groups[start : start + _LAYERS])
    if not shown:
        return []
    earliest = max(rank.steps.span.start, rank.step - _STEPS_BEFORE)
    steps = range(earliest, min(earliest + _STEPS, rank.steps.span.stop))
    frame = Frame(steps, label_room([layer.label for layer in shown]))
    width = (frame.x(earliest + 1) - frame.left - 6) / len(Aspect)
    origin_cell = first.step, None if origin is None else origin - start, origin_aspect(first)
    parts: list[Child] = [frame.axis(8)]
    for at, layer in enumerate(shown):
        middle = _AXIS + (at + 0.5) * _LAYER_HEIGHT - 1
        parts.append(frame.label(layer.label, middle, "origin" if at == origin_cell[1] else ""))
    statuses = set()
    for step in steps:
        matches, growth = spread.at(step).folded(shown.values())
        shares = growth_share(growth)
        differs = Status.HEALED if rank.steps.status(step) is Status.HEALED else Status.DOWNSTREAM
        for at, aspect in zip(*matches.nonzero(), strict=True):
            status = Status.EQUAL if matches[at, aspect] == Match.EQUAL else differs
            status = Status.ORIGIN if (step, at, aspect) == origin_cell else status
            statuses.add(status)
            is_sized = status is differs and not math.isnan(shares[at, aspect])
            tall = (_LAYER_HEIGHT - 2) * (shares[at, aspect] if is_sized else 1)
            box = {
                "x": frame.x(step) + 3 + aspect * width,
                "y": _AXIS + (at + 1) * _LAYER_HEIGHT - 2 - tall,
                "width": width - 1,
                "height": tall,
            }
            parts.append(tag("rect", class_=status.value, **box))
    words = "Each step has three cells: the layer's outputs, its gradients and its weights."
    if spread.has_growth:
        words += " Their height is the relative gap between A's and B's norms, from 1e-8 to 1."
    if len(groups) > len(shown):
        words += f" These are {len(shown)} of {len(groups):,} layers."
    picture = svg("Layers by steps", _AXIS + len(shown) * _LAYER_HEIGHT, *parts)
    return [paragraph(Phrase(words, Tone.MUTED)), Figure(picture, legend(statuses))]


def rank_map(comparison: Comparison) -> list[Block]:
    groups = rank_groups(comparison) if len(comparison.ranks) > 1 else []
    shown, steps = groups[:_RANK_ROWS], hull(group.steps.span for group in groups)
    if not steps:
        return []
    labels = [f"rank{'s' * (len(each.ranks) > 1)} {rank_ranges(each.ranks, 2)}" for each in shown]
    frame = Frame(steps, label_room(labels))
    parts = [frame.axis(8)]
    for at, (label, group) in enumerate(zip(labels, shown, strict=True)):
        y = _AXIS + at * (STRIP + 4)
        parts.append(frame.label(label, y + STRIP / 2, ""))
        parts.append(frame.strip(group.steps.columns(steps, COLUMNS // 2), y))
    rest = sum(len(group.ranks) for group in groups[_RANK_ROWS:])
    more = Phrase(f"and {count(rest, 'more rank')}" if rest else "", Tone.MUTED)
    picture = svg("Ranks by steps", _AXIS + len(shown) * (STRIP + 4), *parts)
    statuses = (each for group in shown for each in group.steps.statuses)
    return [Figure(picture, legend(statuses)), paragraph(more)]
