"""The installed command, through a real pseudo-terminal."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pexpect
import pyte
import pytest

TRACETUI = str(Path(sys.executable).with_name("tracetui"))
LEAVE_ALTERNATE_SCREEN = b"\x1b[?1049l"
PATIENCE = 60


class Terminal:
    def __init__(self, command, environment):
        inherited = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
        environment = {**inherited, "TERM": "xterm-256color", "LANG": "C.UTF-8", **environment}
        self.child = pexpect.spawn("sh", ["-c", f"exec {command}"], env=environment)
        self.screen = pyte.Screen(80, 24)
        self.stream = pyte.ByteStream(self.screen)
        self.received = b""

    def wait_for(self, text):
        while text not in "\n".join(self.screen.display):
            data = self.child.read_nonblocking(1 << 16, PATIENCE)
            self.received += data
            self.stream.feed(data)

    def last_words(self):
        """What follows the UI, once the terminal is back as it was."""
        self.child.expect(pexpect.EOF, PATIENCE)
        assert self.child.getecho()
        self.child.wait()
        _, left, after = self.child.before.rpartition(LEAVE_ALTERNATE_SCREEN)
        assert left
        return after.decode()


@pytest.fixture
def start(pair):
    started = []

    def start(program=(TRACETUI,), redirect="", **environment):
        command = shlex.join([*program, *map(str, pair("bit-flip"))])
        started.append(terminal := Terminal(f"{command} {redirect}", environment))
        terminal.wait_for("q quit")
        terminal.wait_for("aten.addmm  ")
        return terminal

    yield start
    for terminal in started:
        terminal.child.close(force=True)


@pytest.mark.parametrize("key", ["q", "\x03"], ids=["q", "ctrl+c"])
def test_it_opens_on_the_origin_moves_and_prints_the_verdict_on_exit(start, key):
    terminal = start()
    terminal.wait_for("● aten.addmm  ← origin")
    terminal.child.send("}")
    terminal.wait_for("─ step 4")
    terminal.child.setwinsize(50, 200)
    terminal.screen.resize(50, 200)
    terminal.wait_for("━  ─ step 4")
    assert not re.search(rb"[34]8;[25];", terminal.received), "more than 16 colours"
    terminal.child.send(key)
    assert "diverge at step 3" in terminal.last_words()
    assert terminal.child.exitstatus == 1


@pytest.mark.parametrize("locale", [{"LANG": "C"}, {"LC_ALL": "POSIX"}])
def test_a_plain_terminal_gets_ascii_and_no_colour(start, locale):
    terminal = start(NO_COLOR="1", **locale)
    terminal.wait_for("* aten.addmm  < origin")
    assert terminal.received.isascii()
    cells = [cell for line in terminal.screen.buffer.values() for cell in line.values()]
    assert {(cell.fg, cell.bg) for cell in cells} == {("default", "default")}
    assert any(cell.reverse and cell.data == "*" for cell in cells)


def test_sigterm_restores_the_terminal_even_with_stderr_redirected(start):
    terminal = start(redirect="2>/dev/null")
    terminal.child.kill(signal.SIGTERM)
    terminal.last_words()
    assert terminal.child.signalstatus == signal.SIGTERM


def test_a_hang_up_ends_it_even_when_the_parent_ignores_them(start):
    terminal = start(program=("sh", "-c", 'trap "" HUP; exec "$@"', "sh", TRACETUI))
    terminal.child.kill(signal.SIGHUP)
    terminal.child.expect(pexpect.EOF, PATIENCE)
    terminal.child.wait()
    assert terminal.child.signalstatus == signal.SIGHUP


CRASH = """
import sys
from tracetui import ui
from tracetui.diff.comparison import Comparison
from tracetui.diff.following import Update
from tracetui.store.trace import open_trace

class Failing(Comparison):
    def tree(self, step, rank):
        private = "a local " + "variable"
        return super().tree(step, rank) if step == 3 else {}["bug"]

try:
    ui.run(lambda report: iter([Update(Failing(*map(open_trace, sys.argv[1:])))]))
except RuntimeError as error:
    print(error, type(error.__cause__).__name__)
"""


def test_a_crash_is_a_plain_error_with_its_cause_and_no_locals(start):
    terminal = start(program=(sys.executable, "-c", CRASH))
    terminal.child.send("}")
    assert "the UI failed: KeyError('bug') KeyError" in terminal.last_words()
    assert b"a local variable" not in terminal.child.before
