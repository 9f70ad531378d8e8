"""The top of the main screen: the verdict and the five checkpoints."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from rich.cells import cell_len, set_cell_size
from textual import events
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Static

from tracetui.report.lines import Line, Span, Tone, hanging, plain, wrap
from tracetui.report.views.checkpoints import CheckpointOutcome, CheckpointResult, checkpoints
from tracetui.report.views.following import Update
from tracetui.report.words import count

from ..widgets.lines import ELLIPSIS, OUTCOME_MARKS, clip
from ..widgets.text import Caption

_PROBLEM_LINES = 3
_FAILED = CheckpointOutcome.FAILED
_GAP = 2
_COLUMNS_FROM = 96  # cells, below which the checkpoints take one line
_WIDEST_GAP = 12


class VerdictBanner(Horizontal):
    def __init__(self, update: Update) -> None:
        self._badge, self._verdict = Static(id="badge"), Caption(id="verdict")
        super().__init__(self._badge, self._verdict, id="banner")
        self.show(update)

    def show(self, update: Update) -> None:
        word = "following" if update.is_open else update.comparison.summary.verdict.value
        if not self._badge.has_class(word):
            self._badge.set_classes(word)
            self._badge.update(Content(f" {word.upper()} "))
        self._verdict.show(lambda width: _verdict_lines(update, width))


class CheckpointBar(Caption):
    """The checkpoints in a row. A click on one does what its number does."""

    def __init__(self, update: Update, choose: Callable[[int], None]) -> None:
        super().__init__(self._lines_for, id="checkpoints")
        self._choose = choose
        self._checkpoints = checkpoints(update.comparison.summary)
        self._starts: list[int] = []

    def show_update(self, update: Update) -> None:
        self._checkpoints = checkpoints(update.comparison.summary)
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None:
            self._choose(sum(start <= offset.x for start in self._starts[: len(self._checkpoints)]))

    def _lines_for(self, width: int) -> list[Line]:
        if width >= _COLUMNS_FROM and self.screen.has_class("-tall"):
            columns = _column_widths(self._checkpoints, width)
            self._starts = [0, *accumulate(columns)]
            return _columns(self._checkpoints, columns)
        items = _items(self._checkpoints, width)
        self._starts = [0, *accumulate(cell_len(plain(item)) + _GAP for item in items)]
        return [[span for item in items for span in (Span(" " * _GAP), *item)][1:]]


def _verdict_lines(update: Update, width: int) -> list[Line]:
    """The headline and the problems. While runs go on, a trace with no end is no problem."""
    summary = update.comparison.summary
    headline = wrap(update.headline, width, Tone.STRONG)
    if update.training:
        return headline + wrap("" if update.is_open else update.training, width, Tone.MUTED)
    lead = Span("! ", Tone.WARNING)
    others = [each for each in summary.problems if each != summary.problem_in_headline]
    problems = [line for problem in others for line in hanging(lead, wrap(problem, width - 2))]
    if len(problems) > _PROBLEM_LINES:
        rest = f"{ELLIPSIS} press s to read {count(len(summary.problems), 'problem')} in full"
        problems[_PROBLEM_LINES - 1 :] = [[Span(f"  {rest}", Tone.WARNING)]]
    return headline + problems


def _named(checkpoint: CheckpointResult) -> Line:
    number, mark = Span(f"{checkpoint.number} ", Tone.LABEL), OUTCOME_MARKS[checkpoint.outcome]
    return [number, mark, Span(f" {checkpoint.name}")]


def _column_widths(found: Sequence[CheckpointResult], width: int) -> list[int]:
    """Each column as wide as its text, and what is left or lacking shared out."""
    columns = [max(len(each.name) + 4, cell_len(each.detail) + 2) + _GAP for each in found]
    while sum(columns) > width:
        columns[columns.index(max(columns))] -= 1
    spare = min((width - sum(columns)) // len(columns), _WIDEST_GAP)
    return [column + spare for column in columns]


def _columns(found: Sequence[CheckpointResult], columns: Sequence[int]) -> list[Line]:
    names: Line = []
    details: Line = []
    for each, column in zip(found, columns, strict=True):
        name = _named(each)
        names += [*name, Span(" " * (column - cell_len(plain(name))))]
        detail = set_cell_size("  " + clip(each.detail, column - 3), column)
        details.append(Span(detail, Tone.PLAIN if each.outcome is _FAILED else Tone.MUTED))
    return [names, details]


def _items(found: Sequence[CheckpointResult], width: int) -> list[Line]:
    """The checkpoints for one line, with the details that fit: what to do next, then settings."""
    items = {each: _named(each) for each in found}
    unexamined = [each for each in found if each.outcome is CheckpointOutcome.NOT_EXAMINED]
    settings = [each for each in found if each.name == "fingerprint" and each.outcome is _FAILED]
    room = width + _GAP - sum(cell_len(plain(item)) + _GAP for item in items.values())
    for each in dict.fromkeys([*unexamined[:1], *settings]):
        if cell_len(detail := f": {each.detail}") <= room:
            items[each].append(Span(detail, Tone.MUTED))
            room -= cell_len(detail)
        elif each.detail_has_name and (more := len(each.detail) - len(each.name)) <= room:
            items[each][-1] = Span(f" {each.detail}")
            room -= more
    return list(items.values())
