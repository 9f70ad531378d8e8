"""Run the app, and hand the terminal back whole on every way out."""

import asyncio
import io
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from tracetui.diff.comparison import Comparison

from .app import TraceApp
from .charset import terminal_is_utf8


def run(comparison: Comparison) -> None:
    """Block until the user quits. A crash is raised as a RuntimeError."""
    app = TraceApp(comparison, ascii_only=not terminal_is_utf8())
    # Textual reports a crash here, with every local variable.
    app.error_console = Console(file=io.StringIO())
    # Even where the parent ignores hang-ups, a dropped connection must leave no process behind.
    on_hang_up = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with _drawing_on_the_terminal():
            terminated = asyncio.run(_run_until_terminated(app))
    finally:
        signal.signal(signal.SIGHUP, on_hang_up)
    if terminated:
        signal.raise_signal(signal.SIGTERM)
    if app.crash:
        raise RuntimeError(f"the UI failed: {app.crash!r}") from app.crash
    if app.return_code is None:
        raise RuntimeError("the UI failed: the terminal's input could not be read")


async def _run_until_terminated(app: TraceApp) -> bool:
    """Whether SIGTERM ended the app. Left alone, it would leave the terminal in raw mode."""
    terminated = False

    def terminate() -> None:
        nonlocal terminated
        terminated = True
        app.exit()

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminate)
    await app.run_async()
    return terminated


@contextmanager
def _drawing_on_the_terminal() -> Iterator[None]:
    """Textual draws on stderr, so `2>log` would leave the user a blank, raw terminal."""
    if os.isatty(2) or not os.isatty(1):
        yield
        return
    stderr = os.dup(2)
    os.dup2(1, 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
