"""Layers by steps: where a difference starts, how it spreads, and with --stats how it grows."""

from functools import lru_cache
from itertools import chain
from typing import ClassVar

import numpy as np
from textual.binding import Binding, BindingType

from tracetui.comparison.result import Status
from tracetui.report.comparison import Comparison
from tracetui.report.lines import Line, Span, Tone
from tracetui.report.prefixes import shared_prefix, without
from tracetui.report.views import captions, layer_spread
from tracetui.report.views.layer_spread import Aspect, Layer, Layers, LayerSpread, Match, Spread
from tracetui.report.views.timeline import Column, StepStatuses

from ..background.tasks import UiTask
from ..widgets.lines import ELLIPSIS, STATUS_STYLES, shorten
from .canvas import Check, StepGrid
from .columns import status_words

_LETTERS = "ogw"  # by Aspect
_SHADES = ".:+x#@"  # one byte each: a screen of block glyphs is too much to send for a key
_STEPS_BEFORE = 2
_UNCOMPARED = (Status.ONLY_A, Status.ONLY_B, Status.UNREADABLE, Status.RECORDED)


class LayerGrid(StepGrid):
    """A map whose rows are layers that fold, with three cells a step."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("<,comma", "depth(-1)", "fold the innermost layers"),
        Binding(">,full_stop,space", "depth(1)", "unfold them"),
    ]
    STRIDE = 1
    KEEPS_LABEL_ENDS = True
    NARROWEST = WIDEST = len(Aspect) + 1

    def __init__(self, comparison: Comparison, rank: int) -> None:
        super().__init__(comparison, rank)
        self.title = "Layers by steps" + f" on rank {rank}" * (len(comparison.ranks) > 1)
        self.groups: dict[Layer, list[int]] = {}
        self._layers: Layers | None = None
        self._listed: list[Layer] = []
        self._origin: int | None = None  # its row
        self._depth = 0  # until the height is known

    @property
    def module(self) -> str | None:
        return self._listed[self.row].module if self._listed else None

    def show_layers(self, steps: StepStatuses, layers: Layers) -> None:
        self.steps, self._layers = steps, layers
        self.empty_text = "No step with layers was compared."
        self.view.start_near(self.steps.first_notable_step, _STEPS_BEFORE)

    def redraw(self) -> None:
        if self._layers and not self._depth and self.size.area:
            self.span = self.steps.span
            self._fold(self._layers, self._layers.depth_for(self.rows_in_view))
        super().redraw()

    def _fold(self, spread: Layers, depth: int) -> None:
        """List the layers down to `depth`. The cursor stays on its layer, or the origin in it."""
        under = self.groups[self._listed[self.row]] if self._listed else [spread.origin or 0]
        selected = next((row for row in under if row == spread.origin), under[-1])
        self._depth, self.groups = depth, spread.folded(depth)
        self._listed = list(self.groups)
        row_of = {row: at for at, rows in enumerate(self.groups.values()) for row in rows}
        self.row = row_of.get(selected, 0)
        self._origin = None if spread.origin is None else row_of[spread.origin]
        names = {layer.module for layer in self._listed if layer.module}
        # A module that holds others has a part of the prefix for its whole name.
        outer = {name[:at] for name in names for at, each in enumerate(name) if each == "."}
        prefix = shared_prefix(names - outer)
        self.labels = [
            Span(
                without(prefix, layer.label, ELLIPSIS),
                Tone.BAD if row == self._origin else Tone.PLAIN,
            )
            for row, layer in enumerate(self._listed)
        ]

    def scale(self) -> str:
        return f"1 step in {self.view.stride:,}" if self.view.stride > 1 else ""

    def keys(self) -> list[tuple[str, str]]:
        return [("< >", "depth")]

    def action_depth(self, change: int) -> None:
        if self._layers and self._listed:
            self._fold(self._layers, max(1, min(self._depth + change, self._layers.depth)))
            self.redraw()


class LayerMap(LayerGrid):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "sizes", "show how large the differences are (needs --stats)"),
    ]

    def __init__(self, comparison: Comparison, rank: int) -> None:
        super().__init__(comparison, rank)
        self._spread: LayerSpread | None = None
        self._folded: dict[int, Spread] = {}  # of the steps in view
        self._has_sizes = self._shows_sizes = False

    def on_mount(self) -> None:
        def load(check: Check) -> tuple[StepStatuses, LayerSpread]:
            steps = StepStatuses(self.comparison.stretches(self.rank))
            return steps, LayerSpread(self.comparison, self.rank, steps.first_notable_step)

        self.decode(UiTask.LOAD, load, self._loaded)

    def _loaded(self, loaded: tuple[StepStatuses, LayerSpread]) -> None:
        self._spread = loaded[1]
        self._has_sizes = self._shows_sizes = self._spread.has_growth
        self.show_layers(*loaded)

    def _fold(self, spread: Layers, depth: int) -> None:
        self._folded = {}
        super()._fold(spread, depth)

    def cells(self, rows: range, cells: list[range]) -> list[Line]:
        columns = [self.steps.column(each) for each in self.view.columns]
        steps = [each.step for each in columns if each.status not in (None, *_UNCOMPARED)]
        assert self._spread is not None
        self.read_steps(self._spread, steps)
        self._folded = {
            step: self._folded.get(step) or known.folded(self.groups.values())
            for step in steps
            if (known := self._spread.known(step))
        }
        drawn = [self._column(column, rows) for column in columns]
        return [list(chain.from_iterable(row)) for row in zip(*drawn, strict=True)]

    def _column(self, column: Column, rows: range) -> list[Line]:
        folded = self._folded.get(column.step)
        if folded is None:
            mark = STATUS_STYLES[column.status].mark if column.status in _UNCOMPARED else Span(" ")
            return [[Span(f" {mark.text}  ", mark.tone)]] * len(rows)
        status = Status.HEALED if column.status is Status.HEALED else Status.DOWNSTREAM
        codes = matches = folded.matches[rows.start : rows.stop]
        if self._shows_sizes:
            shares = layer_spread.growth_share(folded.growth[rows.start : rows.stop])
            is_sized = (matches == Match.DIFFERS) & ~np.isnan(shares)
            codes = np.where(is_sized, Match.DIFFERS + np.ceil(len(_SHADES) * shares), matches)
        lines = [_cell(STATUS_STYLES[status].tone, *each) for each in codes.astype(int).tolist()]
        first, origin = self.comparison.summary.first, self._origin
        if first and first.step == column.step and origin is not None and origin in rows:
            cell = lines[origin - rows.start] = list(lines[origin - rows.start])
            cell[layer_spread.origin_aspect(first)] = STATUS_STYLES[Status.ORIGIN].mark
        return lines

    def cell_lines(self, width: int) -> list[Line]:
        column, label = self.cursor_column, shorten(self.labels[self.row].text, width // 2)
        place = Span(f"{label}, step {column.step} ", Tone.STRONG)
        parts: Line = []
        if folded := self._folded.get(column.step):
            parts = captions.layer_caption(folded, self.row)
        elif len(self.comparison.summary.runs) == 1:
            parts = [Span(captions.ONE_TRACE)]
        step = [Span(" the step is ", Tone.MUTED), status_words(column.status)]
        return [[place, *step], parts, self._legend()]

    def _legend(self) -> Line:
        if self._shows_sizes:
            scale = " gap between norms, 1e-8 to 1, of outputs, gradients, weights  "
            line = [Span(_SHADES, Tone.WARNING), Span(scale)]
        else:
            line = [Span("differing: ", Tone.MUTED)]
            for letter, aspect in zip(_LETTERS, Aspect, strict=True):
                line += [Span(letter, Tone.WARNING), Span(f" {aspect.name.lower()}  ")]
            line += [] if self._origin is None else [status_words(Status.ORIGIN), Span("  ")]
        return [*line, Span("= equal", Tone.MUTED)]

    def keys(self) -> list[tuple[str, str]]:
        sizes = [("s", "letters" if self._shows_sizes else "sizes")] if self._has_sizes else []
        return [*super().keys(), *sizes]

    def action_sizes(self) -> None:
        self._shows_sizes = self._has_sizes and not self._shows_sizes
        self.redraw()


@lru_cache(4096)
def _cell(tone: Tone, *codes: int) -> Line:
    """One cell, from a code for each aspect: a Match or, above those, a shade."""
    glyphs = (f" ={letter}{_SHADES}"[code] for letter, code in zip(_LETTERS, codes, strict=True))
    return [*(Span(glyph, Tone.MUTED if glyph == "=" else tone) for glyph in glyphs), Span(" ")]
