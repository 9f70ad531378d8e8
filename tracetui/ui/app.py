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

from .background.tasks import BackgroundTasks, UiTask
from .background.threads import FeedThread
from .main.screen import MainScreen
from .pages import TitledScreen
from .terminal import AsciiOnly, FrameDiffer
from .widgets.lines import progress_line
from .widgets.text import Caption


class LoadingScreen(TitledScreen[None]):
    """Shown while the traces are read, compared or waited for."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "app.quit", "cancel")]

    def __init__(self) -> None:
        self.progress = Caption(id="progress")
        super().__init__("tracetui", self.progress, [("Esc", "cancel")])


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
        self, feed: FeedThread, *, ascii_only: bool = False, driver: type[Driver] | None = None
    ) -> None:
        super().__init__(driver_class=driver, ansi_color=True)
        self.theme = "ansi-dark"
        self.animation_level = "none"
        self.crash: BaseException | None = None
        self.differ = FrameDiffer()
        self.main_screen: MainScreen | None = None
        self.shown: Update | None = None
        self._feed = feed
        self._extra_filters = [AsciiOnly()] if ascii_only else []

    def get_default_screen(self) -> Screen[None]:
        self.shown = self._feed.latest
        self.main_screen = MainScreen(self.shown) if self.shown else None
        return LoadingScreen() if self.main_screen is None else self.main_screen

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._extra_filters]

    def on_mount(self) -> None:
        show_feed = partial(self.call_later, self._show_feed)
        BackgroundTasks(self, show_feed).attach(UiTask.FEED, self._feed)
        show_feed()

    async def on_event(self, event: events.Event) -> None:
        """Run key bindings here, in the order typed.

        Left to bubble up from the focused widget, a key could overtake the one before it, or go to
        a screen that is closing, whenever a slow link delivers several at once.
        """
        if isinstance(event, events.Resize):
            self.differ.resize(*event.size)
            self.call_later(self.action_redraw)
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded:
            self.app_focus = True
            if isinstance(self.screen, MainScreen) and self.screen.footer.take(event):
                return
            if isinstance(event, events.Key) and (bound := self.active_bindings.get(event.key)):
                await self.run_action(bound.binding.action, bound.node)
                return
        await super().on_event(event)

    def action_redraw(self) -> None:
        self.differ.forget()
        self.screen.refresh()

    def bell(self) -> None:
        """Also notes a crash: Textual has no hook for one, but rings while it handles the error."""
        if error := sys.exc_info()[1]:
            self.crash = self.crash or error
        else:
            super().bell()

    async def _show_feed(self) -> None:
        if not self.is_running:  # its widgets are being removed
            return
        latest, error = self._feed.latest, self._feed.error
        if latest and latest is not self.shown:
            self.shown = latest
            if self.main_screen is None:
                self.main_screen = MainScreen(latest)
                await self.push_screen(self.main_screen)
            else:
                self.main_screen.show(latest)
        if self.main_screen is not None and isinstance(error, TraceError):
            self.main_screen.footer.say(f"No longer following: {error}", Tone.BAD)
        elif error:
            self.exit()
        elif isinstance(self.screen, LoadingScreen):
            progress = self._feed.progress
            self.screen.progress.show(lambda width: [progress_line(progress, [], min(width, 100))])
