"""Layers by steps under the `equivalent` guarantee: each distance against its floor."""

import math

from tracetui.comparison.equivalence.result import Measurement
from tracetui.comparison.result import Status
from tracetui.report.comparison import Comparison
from tracetui.report.equivalence.words import amount
from tracetui.report.lines import Line, Span, Tone
from tracetui.report.measured_tree import MeasuredSteps, against_floor, in_floors
from tracetui.report.step_tree import furthest
from tracetui.report.views.measured_layers import ASPECT_NAMES, MeasuredLayers
from tracetui.report.views.timeline import StepStatuses

from ..widgets.lines import STATUS_STYLES, shorten
from .layer_map import LayerGrid

_BLANK = Span(" ")


class MeasuredMap(LayerGrid):
    def __init__(self, comparison: Comparison, steps: MeasuredSteps) -> None:
        super().__init__(comparison, comparison.ranks[0])
        self._measured, self._cells = steps, MeasuredLayers(steps)
        self.show_layers(StepStatuses(steps.stretches()), self._cells)

    def cells(self, rows: range, cells: list[range]) -> list[Line]:
        steps = [self.steps.column(each).step for each in self.view.columns]
        groups = list(self.groups.values())[rows.start : rows.stop]
        return [
            [
                span
                for step in steps
                for span in (*map(self._glyph, self._cells.cell(step, group)), _BLANK)
            ]
            for group in groups
        ]

    def _glyph(self, each: Measurement | None) -> Span:
        if each is None:
            return _BLANK
        status = self._measured.status_of(each)
        if status is not Status.BEYOND or not each.ratio:
            return STATUS_STYLES[status].mark
        return Span(str(round(min(math.log10(each.ratio), 9))), Tone.WARNING)

    def cell_lines(self, width: int) -> list[Line]:
        step, label = self.cursor_column.step, shorten(self.labels[self.row].text, width // 3)
        cell = self._cells.cell(step, list(self.groups.values())[self.row])
        place = [Span(f"{label}, step {step}", Tone.STRONG)]
        if worst := furthest(cell):
            what = "distance" if worst.floor is None else "distance / floor"
            place += [Span(f"  {what}: ", Tone.MUTED), Span(against_floor(worst))]
        parts: Line = []
        for name, each in zip(ASPECT_NAMES, cell, strict=True):
            if each is not None:
                size = amount(each.distance) if each.ratio is None else in_floors(each.ratio)
                tone = STATUS_STYLES[self._measured.status_of(each)].tone
                parts += [Span(f"{name} "), Span(f"{size}  ", tone)]
        return [place, parts, self._legend()]

    def _legend(self) -> Line:
        line = [Span(", ".join(ASPECT_NAMES) + ": ", Tone.MUTED)]
        if Status.MEASURED in self.steps.statuses:
            return [*line, STATUS_STYLES[Status.MEASURED].legend]
        for status, word in (
            (Status.WITHIN, "within"),
            (Status.NEAR, "near"),
            (Status.ORIGIN, "first"),
        ):
            line += [STATUS_STYLES[status].mark, Span(f" {word}  ")]
        return [*line, Span("N", Tone.WARNING), Span(" 10^N floors")]
