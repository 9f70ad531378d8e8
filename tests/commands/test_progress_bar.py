import os
import pty
import sys

import pytest

from tracetui.commands import console
from tracetui.commands.console import StatusLine


@pytest.fixture
def drawn(monkeypatch):
    """What a terminal gets from work that is half done."""

    def drawn():
        ours, theirs = pty.openpty()
        with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as terminal:
            with monkeypatch.context() as patch:
                patch.setenv("TERM", "xterm")
                patch.setattr(sys, "stderr", terminal)
                with StatusLine() as line:
                    line.progress("Comparing", 1, 2)
            os.write(theirs, b"$")
            received = b""
            while not received.endswith(b"$"):
                received += screen.read(1000)
            return received[:-1].decode()

    return drawn


def test_quick_work_draws_nothing(drawn, monkeypatch):
    monkeypatch.setattr(console, "QUIET_SECONDS", 60)
    assert drawn() == ""


def test_long_work_gets_a_bar_that_is_then_erased(drawn, monkeypatch):
    monkeypatch.setattr(console, "QUIET_SECONDS", 0)
    assert drawn() == f"\rComparing [{'#' * 12}{' ' * 12}]  50%\x1b[K\r\x1b[K"


def test_a_log_gets_no_bar(call, pair, monkeypatch):
    monkeypatch.setattr(console, "QUIET_SECONDS", 0)
    assert call(*pair("lr"), "--verify").err == ""
