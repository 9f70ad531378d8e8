"""The Textual app: the terminal's own colours, no animation, and nothing sent while idle."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from textual import events
from textual.app import App
from textual.binding import Binding, BindingType
from textual.driver import Driver
from textual.filter import LineFilter
from textual.screen import Screen

from tracetui.report.lines import Tone
from tracetui.report.views.following import Update
from tracetui.trace.errors import TraceError

from .jobs import Updates
from .navigator import Navigator
from .opening import Opening
from .terminal.charset import AsciiOnly
from .terminal.repaint import Painter


class TraceApp(App[None]):
    TITLE = "tracetui"
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c", "quit", "quit, from any screen", priority=True),
        Binding("ctrl+z", "suspend_process", "suspend, until the shell's fg", priority=True),
        Binding("ctrl+l", "redraw", "draw the screen again", priority=True),
    ]

    def __init__(
        self, updates: Updates, *, ascii_only: bool = False, driver: type[Driver] | None = None
    ) -> None:
        super().__init__(driver_class=driver, ansi_color=True)
        self.theme = "ansi-dark"
        self.animation_level = "none"
        self.crash: BaseException | None = None
        self.painter = Painter()
        self.navigator: Navigator | None = None
        self.shown: Update | None = None
        self._updates = updates
        self._extra_filters = [AsciiOnly()] if ascii_only else []

    def get_default_screen(self) -> Screen[None]:
        self.shown = self._updates.latest
        self.navigator = Navigator(self.shown) if self.shown else None
        return Opening() if self.navigator is None else self.navigator

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._extra_filters]

    def on_mount(self) -> None:
        self._updates.listen(partial(self.call_later, self._take_news))

    async def on_event(self, event: events.Event) -> None:
        """Keys act here, in the order typed.

        Left to bubble up from the focused widget, a key could overtake the one before it, or go to
        a screen that is closing, whenever a slow link delivers several at once.
        """
        if isinstance(event, events.Resize):
            self.painter.resize(*event.size)
            self.call_later(self.action_redraw)
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded:
            self.app_focus = True
            if isinstance(self.screen, Navigator) and self.screen.footer.take(event):
                return
            if isinstance(event, events.Key) and (bound := self.active_bindings.get(event.key)):
                await self.run_action(bound.binding.action, bound.node)
                return
        await super().on_event(event)

    def action_redraw(self) -> None:
        self.painter.forget()
        self.screen.refresh()

    def bell(self) -> None:
        """Textual has no public hook for a crash, but it rings while it handles the exception."""
        if error := sys.exc_info()[1]:
            self.crash = self.crash or error
        else:
            super().bell()

    async def _take_news(self) -> None:
        if not self.is_running:  # its widgets are being removed
            return
        job, latest = self._updates.job, self._updates.latest
        if latest and latest is not self.shown:
            self.shown = latest
            if self.navigator is None:
                self.navigator = Navigator(latest)
                await self.push_screen(self.navigator)
            else:
                self.navigator.show(latest)
        if self.navigator is not None and isinstance(job.error, TraceError):
            self.navigator.footer.say(f"No longer following: {job.error}", Tone.BAD)
        elif job.error:
            self.exit()
        elif isinstance(self.screen, Opening):
            self.screen.show(job.progress)
