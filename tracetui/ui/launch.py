"""Runs the app, and restores the terminal on every way out."""

import gc
import io
import os
import select
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from tracetui.report.views.following import Feed, Update
from tracetui.trace.errors import TraceError

from .background.threads import FeedThread

if TYPE_CHECKING:
    from .app import TraceApp

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_SECONDS_TO_END = 3
_QUICK_SECONDS = 0.2
_SECONDS_BEFORE_PROGRESS = 0.5
_SWITCH_SECONDS = 0.001  # how long background work may hold up a key each time it gets the GIL
_FULL_GC_INTERVAL = 40  # a full collection holds up the keys while it walks the decoded steps


def run(feed: Feed) -> Update:
    """Block until the user quits, and return what was on screen.

    Raises the feed's error, KeyboardInterrupt if the user left before there was a verdict,
    SystemExit after a signal, and RuntimeError for a crash.
    """
    thread = FeedThread(feed)
    try:
        with _gc_paused():
            is_quick = thread.answered.wait(_QUICK_SECONDS)
            thread.answered.wait(_SECONDS_BEFORE_PROGRESS)
        if thread.latest is None and thread.error:
            raise thread.error
        with ExitStack() as undo:
            _draw_on_the_terminal(undo)
            if thread.latest and not is_quick:
                _print_headline(thread.latest, undo)
            with _gc_paused():
                app = _make_app(thread)
            _favour_keys(undo)
            _run_until_signalled(app, undo)
    finally:
        thread.cancelled.set()
    if app.crash:
        raise RuntimeError(f"the UI failed: {app.crash!r}") from app.crash
    if (error := thread.error) and not (app.shown and isinstance(error, TraceError)):
        raise error
    if app.return_code is None:
        raise RuntimeError("the UI failed: the terminal's input could not be read")
    if app.shown is None:
        raise KeyboardInterrupt
    return app.shown


def _make_app(thread: FeedThread) -> "TraceApp":
    """Textual takes 0.3 s to import, so it is imported only once the comparison is under way."""
    from rich.console import Console

    from .app import TraceApp
    from .terminal import DiffingDriver, terminal_is_utf8

    app = TraceApp(thread, ascii_only=not terminal_is_utf8(), driver=DiffingDriver)
    # Textual reports a crash here, with every local variable.
    app.error_console = Console(file=io.StringIO())
    return app


def _run_until_signalled(app: "TraceApp", undo: ExitStack) -> None:
    """Run the app, and end it on a signal, which would otherwise leave the terminal raw."""
    import asyncio

    caught: list[int] = []

    async def main() -> None:
        loop = asyncio.get_running_loop()

        def end(number: int, frame: object) -> None:
            caught.append(number)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_SECONDS_TO_END)  # writing to a terminal that is gone may never return
            loop.call_soon_threadsafe(app.exit)

        for number in _ENDING_SIGNALS:
            signal.signal(number, end)
        await app.run_async()

    # Textual leaves its own handlers of the last two in place.
    for number in (*_ENDING_SIGNALS, signal.SIGTSTP, signal.SIGCONT):
        undo.callback(signal.signal, number, signal.getsignal(number))
    threading.Thread(target=_watch_for_hang_up, daemon=True).start()
    asyncio.run(main())
    if caught:
        raise SystemExit(128 + caught[0])


def _watch_for_hang_up() -> None:
    """Raise SIGHUP when the terminal goes. The real one reaches only its own session."""
    terminal = select.poll()
    terminal.register(0, select.POLLHUP)
    if terminal.poll()[0][1] & select.POLLHUP:
        os.kill(os.getpid(), signal.SIGHUP)


def _print_headline(update: Update, undo: ExitStack) -> None:
    """Print a slow comparison's verdict at once, without waiting for Textual's import."""
    room = (os.get_terminal_size(2).columns or 80) - 1
    os.write(2, update.headline.encode("ascii", "backslashreplace")[:room])

    @undo.callback
    def erase() -> None:
        with suppress(OSError):
            os.write(2, b"\r\x1b[K")


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the collector, then freeze the heap: what is imported stays, and need not be walked."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _favour_keys(undo: ExitStack) -> None:
    """Make background work and the collector hold up keys less."""
    undo.callback(gc.set_threshold, *gc.get_threshold())
    undo.callback(sys.setswitchinterval, sys.getswitchinterval())
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_GC_INTERVAL)
    sys.setswitchinterval(_SWITCH_SECONDS)


def _draw_on_the_terminal(undo: ExitStack) -> None:
    """Point stderr at the terminal: Textual draws there, so `2>log` would leave it blank."""
    if os.isatty(1) and not os.isatty(2):
        stderr = os.dup(2)
        undo.callback(os.close, stderr)
        undo.callback(os.dup2, stderr, 2)
        os.dup2(1, 2)
