"""Ranks by steps. Ranks that show the same thing share a row, which unfolds."""

from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType

from tracetui.comparison.result import RankRole
from tracetui.report.comparison import Comparison
from tracetui.report.export.wording import hosts_words
from tracetui.report.lines import Line, Span, Tone, wrap
from tracetui.report.views.timeline import Column, RankSteps, hull, leading_rank, rank_groups
from tracetui.report.words import rank_ranges

from ..background.tasks import UiTask
from ..widgets.lines import CLOSED, OPEN
from .canvas import StepGrid
from .columns import legend, status_strip, status_words

_WIDEST_RANGES = 15
_ROLE_TONES = {
    RankRole.ORIGIN: Tone.BAD,
    RankRole.LAGGING: Tone.WARNING,
    RankRole.MISSING: Tone.WARNING,
}


class RankMap(StepGrid):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "fold", "unfold a row into its ranks, or fold them"),
    ]
    title = "Ranks by steps"

    def __init__(self, comparison: Comparison) -> None:
        super().__init__(comparison)
        self._groups: list[RankSteps] = []
        self._unfolded: set[RankSteps] = set()
        self._rows: list[tuple[RankSteps, int | None]] = []  # a whole group, or one of its ranks
        self._legend: Line = []

    def on_mount(self) -> None:
        self.decode(UiTask.LOAD, partial(rank_groups, self.comparison), self._loaded)

    def _loaded(self, groups: list[RankSteps]) -> None:
        self._groups = groups
        self.empty_text = "No step was recorded."
        self.span = hull(group.steps.span for group in groups)
        self._legend = legend(each for group in groups for each in group.steps.statuses)
        self._list_rows()

    def _list_rows(self) -> None:
        self._rows = [
            (group, rank)
            for group in self._groups
            for rank in (None, *(group.ranks if group in self._unfolded else ()))
        ]
        self.labels = [self._label(*row) for row in self._rows]

    def _label(self, group: RankSteps, rank: int | None) -> Span:
        if rank is not None:
            return Span(f"    rank {rank}")
        role, tone = "", Tone.PLAIN
        if group.finding:
            role, tone = f" {group.finding.role.value}", _ROLE_TONES.get(group.finding.role, tone)
        if len(group.ranks) == 1:
            return Span(f"  rank {group.ranks[0]}{role}", tone)
        fold = OPEN if group in self._unfolded else CLOSED
        ranges = rank_ranges(group.ranks)
        who = f"ranks {ranges}" if len(ranges) <= _WIDEST_RANGES else f"{len(group.ranks):,} ranks"
        return Span(f"{fold} {who}{role}", tone)

    def cells(self, rows: range, cells: list[range]) -> list[Line]:
        groups, columns = [self._rows[row][0] for row in rows], self.view.columns
        strips = {
            group: status_strip([group.steps.column(each).status for each in columns], cells, " ")
            for group in set(groups)
        }
        return [strips[group] for group in groups]

    def column_of(self, steps: range) -> Column:
        return self._rows[self.row][0].steps.column(steps)

    def _cell(self) -> Column:
        column, steps = self.cursor_column, self._rows[self.row][0].steps
        is_as_severe = steps.status(self.view.cursor) is column.status
        return column._replace(step=self.view.cursor) if is_as_severe else column

    def choice(self) -> tuple[Column, int]:
        group, rank = self._rows[self.row]
        first = leading_rank(self.comparison.summary, group.ranks)
        return self._cell(), first if rank is None else rank

    def cell_lines(self, width: int) -> list[Line]:
        (group, rank), cell = self._rows[self.row], self._cell()
        ranks = group.ranks if rank is None else (rank,)
        place = f"step {cell.step}, rank{'s' * (len(ranks) > 1)} {rank_ranges(ranks, 4)} "
        line = [Span(place, Tone.STRONG), status_words(cell.status)]
        finding = group.finding
        if finding and finding.hosts and ranks == finding.ranks:
            line.append(Span(f"  {hosts_words(finding.hosts)}", Tone.MUTED))
        return [line, [Span(finding.text if finding else "")], self._legend]

    def remarks(self, width: int) -> list[Line]:
        return wrap(self.comparison.summary.spread, width)

    def keys(self) -> list[tuple[str, str]]:
        return [("Space", "unfold")] if any(group.ranks[1:] for group in self._groups) else []

    def action_fold(self) -> None:
        if self._rows and (group := self._rows[self.row][0]).ranks[1:]:
            self._unfolded ^= {group}
            self._list_rows()
            self.row = self._rows.index((group, None))
            self.redraw()
