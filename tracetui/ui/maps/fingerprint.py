"""The settings in which the runs differ, gravest first, with the harmless ones folded."""

from functools import partial
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from tracetui.diff.result import Relevance, SettingDifference, Summary
from tracetui.export import wording
from tracetui.export.lines import Line, Span, Tone, hanging, paragraphs, wrap

from ..chrome import hints, rule
from ..glyphs import CLOSED, OPEN
from ..views import Caption, Scroller, fold
from .grid import Choice

_MARKS = {
    Relevance.CHANGES_BITS: Span("●", Tone.BAD),
    Relevance.MAY_CHANGE_BITS: Span("?", Tone.WARNING),
    Relevance.HARMLESS: Span("·", Tone.MUTED),
}
_INDENT = 2
_WIDEST_KEY = 40


class FingerprintDiff(Screen[Choice | None]):
    DEFAULT_CSS = "FingerprintDiff Scroller { height: 1fr; padding: 0 1; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "fold", "Show or hide the harmless settings; or click"),
        Binding("escape,q", "dismiss", "Back"),
    ]

    def __init__(self, summary: Summary) -> None:
        super().__init__()
        self._summary = summary
        self._unfolded = not wording.grave_settings(summary)
        self._heading = Caption(id="fingerprint-rule")
        self._body = Scroller(self._lines, id="fingerprint")

    def compose(self) -> ComposeResult:
        has_fold = Relevance.HARMLESS in wording.ranked_settings(self._summary)
        keys = [*[("Enter", "harmless ones")] * has_fold, ("↑↓", "scroll"), ("Esc", "back")]
        yield self._heading
        yield self._body
        yield Caption(partial(hints, keys), id="footer")

    def on_mount(self) -> None:
        self.watch(self._body, "lines_below", self._retitle)

    def on_click(self) -> None:
        self.action_fold()

    def action_fold(self) -> None:
        self._unfolded = not self._unfolded
        self._body.on_resize()

    def _retitle(self, below: int) -> None:
        title = [Span(f"Fingerprint, judged for {self._summary.guarantee.value}", Tone.STRONG)]
        self._heading.show(partial(rule, title, f"↓{below}" if below else "", focused=True))

    def _lines(self, width: int) -> list[Line]:
        summary = self._summary
        if len(summary.runs) == 1:
            return wrap("One trace alone has no other fingerprint to be compared with.", width)
        if not summary.fingerprint:
            return wrap("No recorded version, setting or environment variable differs.", width)
        keys = min(_WIDEST_KEY, width // 2, max(cell_len(each.key) for each in summary.fingerprint))
        room = (width - _INDENT - keys - 10) // 2
        sizes = (cell_len(wording.setting(each.a)) for each in summary.fingerprint)
        values = max((size for size in sizes if size <= room), default=0)
        blocks = []
        for relevance, settings in wording.ranked_settings(summary).items():
            mark = _MARKS[relevance]
            is_folded = relevance is Relevance.HARMLESS and not self._unfolded
            if relevance is Relevance.HARMLESS:
                mark = Span(CLOSED if is_folded else OPEN)
            title = f" {wording.RELEVANCE[relevance].capitalize()} ({len(settings):,})"
            lines = [[mark, Span(title, Tone.STRONG)]]
            for each in [] if is_folded else settings:
                lines += hanging(Span(" " * _INDENT), _setting(each, keys, values, width - _INDENT))
            blocks.append(lines)
        caution = "A setting is evidence for the cause. Only the recorded bits decide the verdict."
        return paragraphs(*blocks, wrap(caution, width, Tone.MUTED))


def _setting(setting: SettingDifference, keys: int, values: int, width: int) -> list[Line]:
    """On one line if it fits; otherwise a side to a line, so that long values line up."""
    a, b = wording.setting(setting.a), wording.setting(setting.b)
    tone = Tone.PLAIN if setting.relevance is Relevance.HARMLESS else Tone.WARNING
    ours, theirs = _lit(a, b, tone), _lit(b, a, tone)
    used = keys + values + cell_len(b) + 8
    if cell_len(setting.key) <= keys and cell_len(a) <= values and used <= width:
        line = [Span(set_cell_size(setting.key, keys)), Span("  A ", Tone.LABEL), *ours]
        line += [Span(" " * (values - cell_len(a))), Span("  B ", Tone.LABEL), *theirs]
        if setting.why and used + 2 + cell_len(setting.why) <= width:
            return [[*line, Span(f"  {setting.why}", Tone.MUTED)]]
        lines = [line]
    else:
        lines = fold([[Span(setting.key)]], width)
        for side, value in (("  A ", ours), ("  B ", theirs)):
            lines += hanging(Span(side, Tone.LABEL), fold([value], max(1, width - len(side))))
    return lines + hanging(Span("  "), wrap(setting.why, width - 2, Tone.MUTED))


def _lit(value: str, other: str, tone: Tone) -> Line:
    """Of a value with several words, only those that the other lacks."""
    shared = set(other.split(" "))
    spans = (Span(word, Tone.PLAIN if word in shared else tone) for word in value.split(" "))
    return [span for word in spans for span in (Span(" "), word)][1:]
