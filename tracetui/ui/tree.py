"""The tree widget: it paints the rows of an outline that are in view, and moves its cursor."""

from typing import ClassVar

from rich.cells import cell_len
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from tracetui.diff.result import Status
from tracetui.export.lines import Line, Span, Tone, plain
from tracetui.export.wording import counted

from .entries import Entry, Fold, Step, Steps
from .glyphs import CLOSED, ELLIPSIS, LOOKS, OPEN
from .outline import Outline
from .views import TONE_CLASSES, elide, paint, shorten

_INDENT = "│ "
_NAMES_IN_A_FOLD = 3
_SHORTEST_REMARK = 12


class StepTree(ScrollView, can_focus=True, inherit_bindings=False):
    COMPONENT_CLASSES: ClassVar[set[str]] = TONE_CLASSES | {"tree--cursor", "tree--origin"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", "up"),
        Binding("down,j", "move(1)", "down"),
        Binding("left,h", "leave", "close the row, or go to its parent"),
        Binding("right,l", "enter", "open the row, or go into it"),
        Binding("enter,space", "toggle_row", "open or close the row"),
        Binding("pageup,ctrl+b", "page(-1)", "a page up"),
        Binding("pagedown,ctrl+f", "page(1)", "a page down"),
        Binding("g,home", "first", "the first row"),
        Binding("G,end", "last", "the last row"),
    ]

    class Moved(Message):
        """The cursor is on another row, or its row opened or closed."""

    def __init__(self, outline: Outline) -> None:
        super().__init__(id="tree")
        self.outline = outline
        self._drawn: list[Entry] = []
        self._drawn_index = 0

    @property
    def rows_out_of_view(self) -> str:
        above = self.scroll_offset.y
        below = len(self.outline.visible) - above - self.size.height
        counts = (("↑", above), ("↓", below))
        return " ".join(f"{arrow}{count}" for arrow, count in counts if count > 0)

    def follow_cursor(self, *, jumped: bool = False) -> None:
        """Show the outline as it now is. After a jump, show what leads to the cursor too."""
        outline, height = self.outline, self.size.height
        if outline.visible is self._drawn:
            self.refresh_line(self._drawn_index)
            self.refresh_line(outline.index)
        else:
            self.virtual_size = Size(0, len(outline.visible))
            self.refresh()
        self._drawn, self._drawn_index = outline.visible, outline.index
        top = self.scroll_offset.y
        if jumped and not top < outline.index < top + height - 1:
            top = outline.index - (height - 1) * 3 // 4
        elif not top <= outline.index < top + height:
            # Half a page at a time: scrolling by one would resend the tree on every key.
            top = outline.index - height // 2
        self._scroll_rows_to(top)
        self.post_message(self.Moved())

    def on_resize(self) -> None:
        self.scroll_to(y=0, animate=False, force=True)
        self.follow_cursor(jumped=True)

    def on_focus(self) -> None:
        self.refresh_line(self.outline.index)

    def on_blur(self) -> None:
        self.refresh_line(self.outline.index)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is None or (index := offset.y + self.scroll_offset.y) >= len(self._drawn):
            return
        on_arrow = offset.x // len(_INDENT) == self._drawn[index].depth
        was_there = index == self.outline.index
        self.outline.move(index)
        if on_arrow or was_there:
            self.outline.toggle()
        self.follow_cursor()

    def action_move(self, rows: int) -> None:
        self.outline.move(self.outline.index + rows)
        self.follow_cursor()

    def action_page(self, pages: int) -> None:
        rows = pages * max(1, self.size.height - 1)
        self._scroll_rows_to(self.scroll_offset.y + rows)
        self.action_move(rows)

    def action_first(self) -> None:
        self.action_move(-len(self._drawn))

    def action_last(self) -> None:
        self.action_move(len(self._drawn))

    def action_leave(self) -> None:
        self.outline.leave()
        self.follow_cursor()

    def action_enter(self) -> None:
        self.outline.enter()
        self._show_what_opened()

    def action_toggle_row(self) -> None:
        self.outline.toggle()
        self._show_what_opened()

    def render_line(self, y: int) -> Strip:
        index = y + self.scroll_offset.y
        if index >= len(self.outline.visible):
            return paint(self, [] if index else [Span("No step was recorded.", Tone.MUTED)])
        entry = self.outline.visible[index]
        line = _row(entry, self.size.width)
        if index != self.outline.index:
            return paint(self, line)
        name = "tree--origin" if entry.is_origin else "tree--cursor"
        style = self.get_component_rich_style(name, partial=True)
        return paint(self, [Span(plain(line))]).apply_style(style)

    def _show_what_opened(self) -> None:
        self.follow_cursor()
        if (entry := self.outline.cursor) and entry.is_open:
            last = self.outline.index + len(entry.children)
            top = min(self.outline.index, last - self.size.height + 1)
            self._scroll_rows_to(max(top, self.scroll_offset.y))

    def _scroll_rows_to(self, top: int) -> None:
        top = max(0, min(top, len(self._drawn) - self.size.height))
        self.scroll_to(y=top, animate=False, force=True)


def _row(entry: Entry, width: int) -> Line:
    arrow = (OPEN if entry.is_open else CLOSED) if entry.can_open else " "
    lead = [
        Span(f"{_INDENT * entry.depth}{arrow} ", Tone.MUTED),
        LOOKS[entry.status].mark,
        Span(" "),
    ]
    tone = Tone.STRONG if entry.holds_origin else Tone.PLAIN
    room = width - len(plain(lead))
    fit = elide if entry.is_kernel else shorten
    label = Span(fit(entry.label, room), Tone.BAD if entry.is_origin else tone)
    remark, room = _remark(entry), room - cell_len(label.text) - 2
    if remark.text and room >= min(cell_len(remark.text), _SHORTEST_REMARK):
        return [*lead, label, Span("  "), remark]
    return [*lead, label]


def _remark(entry: Entry) -> Span:
    """What a row says after its label, when there is room."""
    look = LOOKS[entry.status]
    if entry.is_origin:
        return Span("← origin", Tone.BAD)
    if isinstance(entry, Fold):
        names = ", ".join(node.label for node in entry.nodes[:_NAMES_IN_A_FOLD])
        return Span(f"{names}, {ELLIPSIS}" if entry.nodes[_NAMES_IN_A_FOLD:] else names, Tone.MUTED)
    if isinstance(entry, Steps):
        words = ", ".join(LOOKS[status].word for status in LOOKS if status in entry.statuses)
        return Span(f"{counted(entry.stop - entry.start, 'step')}, {words}", Tone.MUTED)
    usual = (Status.ORIGIN, Status.DOWNSTREAM, Status.EQUAL, Status.RECORDED)
    if entry.status not in usual or (isinstance(entry, Step) and entry.status is Status.DOWNSTREAM):
        return Span(look.word, Tone.MUTED)
    return Span("")
