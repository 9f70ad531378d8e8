"""Textual's terminal driver, made frugal and hard to break."""

from contextlib import suppress
from typing import Any

from textual.drivers.linux_driver import LinuxDriver

from ..app import TraceApp


class FrugalDriver(LinuxDriver):
    def __init__(self, app: TraceApp, **options: Any) -> None:
        super().__init__(app, **options)
        self._painter = app.painter

    def write(self, data: str) -> None:
        if sent := self._painter.translate(data):
            super().write(sent)

    def run_input_thread(self) -> None:
        """A key in a Latin-1 locale, or a click in an old screen, is not UTF-8: it is dropped."""
        while True:
            with suppress(UnicodeDecodeError):
                return super().run_input_thread()
