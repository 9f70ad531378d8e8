"""Pages: whole screens under a title, for the help, the checkpoints and the fingerprint."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import ClassVar, TypeVar

from rich.cells import cell_len
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widget import Widget

from tracetui.diagnose.result import Relevance
from tracetui.report.export import sections, text, wording
from tracetui.report.lines import Line, Span, Tone, hanging, paragraphs, plain, wrap
from tracetui.report.summary import ComparisonSummary, SettingRow
from tracetui.report.views import captions
from tracetui.report.views.checkpoints import checkpoints

from .widgets.lines import (
    CLOSED,
    OPEN,
    OUTCOME_MARKS,
    STATUS_STYLES,
    KeyHints,
    break_lines,
    hints,
    rule,
)
from .widgets.text import Caption, LinesForWidth, Scroller

_Chosen = TypeVar("_Chosen")
_SCROLL_HINTS = (("↑↓", "scroll"), ("Esc", "back"))
_KEY_NAMES = {
    "up": "↑",
    "down": "↓",
    "left": "←",
    "right": "→",
    "pageup": "PgUp",
    "pagedown": "PgDn",
    "escape": "Esc",
    "comma": ",",
    "full_stop": ".",
}
_KEY_COLUMN = 20
_HELP_COLUMN = 88
_QUESTIONS = (
    "Which runs must match, and do they? --guarantee picks another promise.",
    "The same code, settings, machine, weights and data? Press 2.",
    "When, and on which rank, did the bits part? Press 3, or R for the ranks.",
    "In which module and phase? Press 4 to see it spread through the layers.",
    "In which op, kernel and source line, and why? Press 5 to go there.",
)

_RELEVANCE_MARKS = {
    Relevance.CHANGES_BITS: Span("!", Tone.BAD),
    Relevance.MAY_CHANGE_BITS: Span("?", Tone.WARNING),
    Relevance.HARMLESS: Span("·", Tone.MUTED),
}
_INDENT = 2
_WIDEST_SETTING = 40
_WIDEST_VALUE = 32
_NARROWEST_REASON = 50
_SIDE_LABELS = len("  A   B ")


class TitledScreen(Screen[_Chosen]):
    """One widget between a title and key hints. If it scrolls, the title counts the lines below."""

    def __init__(self, title: str, body: Widget, keys: KeyHints, hint: str = "") -> None:
        super().__init__()
        self._rule = partial(rule, [Span(title, Tone.STRONG)], focused=True)
        self._heading = Caption(partial(self._rule, hint), id="page-rule")
        self._widgets = self._heading, body, Caption(partial(hints, keys), id="footer")

    def compose(self) -> ComposeResult:
        yield from self._widgets

    def on_mount(self) -> None:
        for body in self.query(Scroller):
            self.watch(body, "lines_below", self._show_lines_below)

    def _show_lines_below(self, below: int) -> None:
        self._heading.show(partial(self._rule, f"↓{below}" if below else ""))


class TextPage(TitledScreen[str | None]):
    """Text to scroll through."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,s,?", "dismiss")]

    def __init__(self, title: str, layout: LinesForWidth) -> None:
        super().__init__(title, Scroller(layout, id="page"), _SCROLL_HINTS)


def help_lines(
    groups: Mapping[str, Iterable[BindingType]], width: int, *, is_measured: bool = False
) -> list[Line]:
    """The keys and the glyphs, built from the bindings themselves so that it cannot go stale."""
    has_two_columns = width >= 2 * _HELP_COLUMN
    width = min(width, _HELP_COLUMN)

    def item(lead: Span, meaning: str) -> list[Line]:
        lead = lead._replace(text=f"  {lead.text}".ljust(_KEY_COLUMN))
        return hanging(lead, wrap(meaning, width - _KEY_COLUMN))

    blocks = []
    for title, bindings in groups.items():
        lines = [[Span(title, Tone.STRONG)]]
        for binding in bindings:
            if isinstance(binding, Binding) and binding.description:
                keys = binding.key.split(",")
                names = (_KEY_NAMES.get(key, key.title() if key[1:] else key) for key in keys)
                lines += item(Span(" ".join(names), Tone.LABEL), binding.description)
        blocks.append(lines)
    legend = [[Span("Glyphs", Tone.STRONG)]]
    meanings = captions.MEASURED_MEANINGS if is_measured else captions.STATUS_MEANINGS
    for status in filter(meanings.__contains__, STATUS_STYLES):
        legend += item(STATUS_STYLES[status].legend, meanings[status])
    left, right = paragraphs(*blocks[:2], legend), paragraphs(*blocks[2:])
    if not has_two_columns:
        return paragraphs(left, right)
    both = zip_longest(left, right, fillvalue=[Span("")])
    return [[*one, Span(" " * (width - len(plain(one)))), *other] for one, other in both]


class CheckpointsPage(TextPage):
    """The checkpoints at length. It is dismissed with the key of the view asked for, if any."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("1", "dismiss"),
        *(Binding(key, f"dismiss({key!r})") for key in "2345R"),
    ]

    def __init__(self, summary: ComparisonSummary) -> None:
        super().__init__("Checkpoints", partial(_checkpoint_lines, summary))


def _checkpoint_lines(summary: ComparisonSummary, width: int) -> list[Line]:
    blocks = []
    for each, question in zip(checkpoints(summary), _QUESTIONS, strict=True):
        mark = OUTCOME_MARKS[each.outcome]
        title = [Span(f"{each.number} ", Tone.LABEL), mark, Span(f" {each.title}", Tone.STRONG)]
        result = wrap(f"{each.answer}: {each.detail}", width - 4, mark.tone)
        result += wrap(question, width - 4, Tone.MUTED)
        blocks.append([title, *hanging(Span("    "), result)])
    cause = text.lines(sections.cause(summary.cause), min(width, 100)) if summary.cause else []
    return paragraphs(*blocks, cause)


class FingerprintPage(TitledScreen[None]):
    """The settings that differ, most relevant first, with the harmless ones folded."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "fold", "show or hide the harmless settings; or click"),
        Binding("escape,q", "dismiss", "back"),
    ]

    def __init__(self, summary: ComparisonSummary) -> None:
        self._summary = summary
        self._unfolded = not wording.relevant_settings(summary)
        self._body = Scroller(self._lines, id="page")
        has_fold = Relevance.HARMLESS in wording.ranked_settings(summary)
        keys = [*[("Enter", "harmless ones")] * has_fold, *_SCROLL_HINTS]
        super().__init__(f"Fingerprint, judged for {summary.guarantee.value}", self._body, keys)

    def on_click(self) -> None:
        self.action_fold()

    def action_fold(self) -> None:
        self._unfolded = not self._unfolded
        self._body.on_resize()

    def _lines(self, width: int) -> list[Line]:
        summary = self._summary
        if len(summary.runs) == 1:
            return wrap(captions.ONE_FINGERPRINT, width)
        if not summary.fingerprint:
            return wrap(captions.NO_SETTING_DIFFERS, width)
        room = width - _INDENT
        columns = _setting_columns(summary.fingerprint, room)
        blocks = []
        for relevance, settings in wording.ranked_settings(summary).items():
            mark = _RELEVANCE_MARKS[relevance]
            is_folded = relevance is Relevance.HARMLESS and not self._unfolded
            if relevance is Relevance.HARMLESS:
                mark = Span(CLOSED if is_folded else OPEN)
            title = f" {wording.RELEVANCE[relevance].capitalize()} ({len(settings):,})"
            lines = [[mark, Span(title, Tone.STRONG)]]
            for each in [] if is_folded else settings:
                lines += hanging(Span(" " * _INDENT), _setting_lines(each, columns, room))
            blocks.append(lines)
        return paragraphs(*blocks, wrap(captions.SETTINGS_CAUTION, width, Tone.MUTED))


def _setting_columns(settings: Sequence[SettingRow], width: int) -> tuple[int, ...]:
    """The widths of the key, A, B and, if there is room beside them, the reason."""
    sizes = [tuple(map(cell_len, wording.setting_texts(each))) for each in settings]
    key = min(_WIDEST_SETTING, width // 2, max(size[0] for size in sizes))
    room = min(_WIDEST_VALUE, (width - key - _SIDE_LABELS) // 2)
    fitting = [size for size in sizes if max(size[1:]) <= room]
    a, b = (max((size[side] for size in fitting), default=0) for side in (1, 2))
    why = width - key - a - b - _SIDE_LABELS - 2
    return key, a, b, why if why >= _NARROWEST_REASON else 0


def _setting_lines(setting: SettingRow, columns: tuple[int, ...], width: int) -> list[Line]:
    """A setting on one line if it fits, or else a side to a line, so that long values line up."""
    texts = key, a, b = wording.setting_texts(setting)
    tone = Tone.PLAIN if setting.relevance is Relevance.HARMLESS else Tone.WARNING
    sides = [
        (Span("  A ", Tone.LABEL), _marked_words(a, b, tone)),
        (Span("  B ", Tone.LABEL), _marked_words(b, a, tone)),
    ]
    spare = [room - cell_len(each) for room, each in zip(columns, texts, strict=False)]
    if min(spare) < 0:
        lines = break_lines([[Span(key)]], width)
        for side, value in sides:
            lines += hanging(side, break_lines([value], max(1, width - len(side.text))))
    else:
        lines = [[Span(key + " " * spare[0])]]
        for (side, value), pad in zip(sides, spare[1:], strict=True):
            lines[0] += [side, *value, Span(" " * pad)]
        if columns[-1] and setting.why:
            first, *rest = wrap(setting.why, columns[-1], Tone.MUTED)
            indent = Span(" " * (width - columns[-1]))
            return [[*lines[0], Span("  "), *first], *hanging(indent, rest)]
    return lines + hanging(Span("  "), wrap(setting.why, width - 2, Tone.MUTED))


def _marked_words(value: str, other: str, tone: Tone) -> Line:
    """A value, with `tone` on the words that the other side lacks."""
    shared = set(other.split(" "))
    spans = (Span(word, Tone.PLAIN if word in shared else tone) for word in value.split(" "))
    return [span for word in spans for span in (Span(" "), word)][1:]
