"""The settings in which the runs differ, most relevant first, with the harmless ones folded."""

from collections.abc import Sequence
from typing import ClassVar

from rich.cells import cell_len
from textual.binding import Binding, BindingType

from tracetui.diagnose.result import Relevance
from tracetui.report.export import wording
from tracetui.report.lines import Line, Span, Tone, hanging, paragraphs, wrap
from tracetui.report.summary import SettingDifference, Summary
from tracetui.report.views import captions

from ..widgets.glyphs import CLOSED, OPEN
from ..widgets.lines import break_lines
from ..widgets.page import SCROLL_HINTS, TitledScreen
from ..widgets.text import Scroller

_MARKS = {
    Relevance.CHANGES_BITS: Span("!", Tone.BAD),
    Relevance.MAY_CHANGE_BITS: Span("?", Tone.WARNING),
    Relevance.HARMLESS: Span("·", Tone.MUTED),
}
_INDENT = 2
_WIDEST_KEY = 40
_WIDEST_VALUE = 32
_NARROWEST_REASON = 50
_LABELS = len("  A   B ")


class FingerprintPage(TitledScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "fold", "Show or hide the harmless settings; or click"),
        Binding("escape,q", "dismiss", "Back"),
    ]

    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self._unfolded = not wording.grave_settings(summary)
        self._body = Scroller(self._lines, id="page")
        has_fold = Relevance.HARMLESS in wording.ranked_settings(summary)
        keys = [*[("Enter", "harmless ones")] * has_fold, *SCROLL_HINTS]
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
        columns = _columns(summary.fingerprint, width - _INDENT)
        blocks = []
        for relevance, settings in wording.ranked_settings(summary).items():
            mark = _MARKS[relevance]
            is_folded = relevance is Relevance.HARMLESS and not self._unfolded
            if relevance is Relevance.HARMLESS:
                mark = Span(CLOSED if is_folded else OPEN)
            title = f" {wording.RELEVANCE[relevance].capitalize()} ({len(settings):,})"
            lines = [[mark, Span(title, Tone.STRONG)]]
            for each in [] if is_folded else settings:
                lines += hanging(Span(" " * _INDENT), _setting(each, columns, width - _INDENT))
            blocks.append(lines)
        return paragraphs(*blocks, wrap(captions.SETTINGS_CAUTION, width, Tone.MUTED))


def _columns(settings: Sequence[SettingDifference], width: int) -> tuple[int, ...]:
    """The widths of the key, A, B and, if there is room beside them, the reason."""
    sizes = [tuple(map(cell_len, wording.setting_texts(each))) for each in settings]
    key = min(_WIDEST_KEY, width // 2, max(size[0] for size in sizes))
    room = min(_WIDEST_VALUE, (width - key - _LABELS) // 2)
    fitting = [size for size in sizes if max(size[1:]) <= room]
    a, b = (max((size[side] for size in fitting), default=0) for side in (1, 2))
    why = width - key - a - b - _LABELS - 2
    return key, a, b, why if why >= _NARROWEST_REASON else 0


def _setting(setting: SettingDifference, columns: tuple[int, ...], width: int) -> list[Line]:
    """A setting on one line if it fits, or else a side to a line, so that long values line up."""
    texts = key, a, b = wording.setting_texts(setting)
    tone = Tone.PLAIN if setting.relevance is Relevance.HARMLESS else Tone.WARNING
    sides = [
        (Span("  A ", Tone.LABEL), _marked_words(a, b, tone)),
        (Span("  B ", Tone.LABEL), _marked_words(b, a, tone)),
    ]
    spare = [room - cell_len(text) for room, text in zip(columns, texts, strict=False)]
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
