"""The installed command, through a real pseudo-terminal."""

import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pexpect
import pyte
import pytest

TRACETUI = str(Path(sys.executable).with_name("tracetui"))
LEAVE_ALTERNATE_SCREEN = b"\x1b[?1049l"
PATIENCE = 60


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def environment_with(**more):
    inherited = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    return {**inherited, "TERM": "xterm-256color", "LANG": "C.UTF-8", **more}


class Terminal:
    def __init__(self, command, environment, size=(80, 24)):
        options = {"env": environment_with(**environment), "dimensions": size[::-1]}
        self.child = pexpect.spawn("sh", ["-c", f"exec {command}"], timeout=PATIENCE, **options)
        self.child.delaybeforesend = None
        self.screen = pyte.Screen(*size)
        self.stream = pyte.ByteStream(self.screen)
        self.received = b""

    @property
    def text(self):
        """Not pyte's `display`, which measures every cell."""
        rows, columns = range(self.screen.lines), range(self.screen.columns)
        return "\n".join("".join(self.screen.buffer[y][x].data for x in columns) for y in rows)

    def read(self, seconds):
        try:
            data = self.child.read_nonblocking(1 << 16, seconds)
        except pexpect.TIMEOUT:
            return False
        self.received += data
        self.stream.feed(data)
        return True

    def wait_for(self, text):
        while text not in self.text:
            assert self.read(PATIENCE), self.text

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

    def start(program=(TRACETUI,), redirect="", size=(80, 24), **environment):
        command = shlex.join([*program, *map(str, pair("bit-flip"))])
        started.append(terminal := Terminal(f"{command} {redirect}", environment, size))
        terminal.wait_for("q quit")
        terminal.wait_for("aten.addmm  ")
        return terminal

    yield start
    for terminal in started:
        terminal.child.kill(signal.SIGKILL)
        terminal.child.wait()


def test_it_opens_on_the_origin_moves_and_prints_the_verdict_on_exit(start):
    terminal = start()
    terminal.wait_for("● aten.addmm  ← origin")
    terminal.child.send("}")
    terminal.wait_for("─ step 4")
    terminal.child.setwinsize(50, 200)
    terminal.screen.resize(50, 200)
    terminal.wait_for("━  ─ step 4")
    assert not re.search(rb"[34]8;[25];", terminal.received), "more than 16 colours"
    assert b"\x1b[0m" not in terminal.received, "Textual's own frames were not understood"
    terminal.child.send("q")
    assert "diverge at step 3" in terminal.last_words()
    assert terminal.child.exitstatus == 1


@pytest.mark.parametrize("locale", [{"LANG": "C"}, slow({"LC_ALL": "POSIX"})])
def test_a_plain_terminal_gets_ascii_and_no_colour(start, locale):
    terminal = start(NO_COLOR="1", **locale)
    terminal.wait_for("* aten.addmm  < origin")
    assert terminal.received.isascii()
    cells = [cell for line in terminal.screen.buffer.values() for cell in line.values()]
    assert {(cell.fg, cell.bg) for cell in cells} == {("default", "default")}
    assert any(cell.reverse and cell.data == "*" for cell in cells)


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, *map(slow, [signal.SIGINT, signal.SIGQUIT, signal.SIGHUP])]
)
def test_a_signal_restores_the_terminal_even_with_stderr_redirected(start, number):
    terminal = start(redirect="2>/dev/null")
    terminal.child.kill(number)
    terminal.last_words()
    assert terminal.child.exitstatus == 128 + number


def test_it_ends_with_its_terminal_even_where_no_hang_up_reaches_it(pair):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen([TRACETUI, *pair("lr")], env=environment_with(), **streams)
    try:
        os.close(theirs)
        received = b""
        while b"quit" not in received:
            received += os.read(ours, 1 << 16)
        os.close(ours)
        assert process.wait(PATIENCE) != 0
    finally:
        process.kill()


def test_it_draws_itself_again_after_a_suspension_and_takes_a_burst_of_keys_in_order(start):
    terminal = start()
    terminal.child.send("\x1a")
    terminal.child.expect_exact(LEAVE_ALTERNATE_SCREEN, PATIENCE)
    os.waitpid(terminal.child.pid, os.WUNTRACED)
    assert terminal.child.getecho()
    terminal.screen.reset()
    terminal.child.kill(signal.SIGCONT)
    terminal.wait_for("● aten.addmm  ← origin")
    terminal.wait_for("DIVERGED")

    terminal.child.send(b"?q/softmax\r")
    terminal.wait_for("aten._log_softmax ─")
    terminal.child.send(b"\xff")  # no UTF-8, so it is dropped
    while "Go to step" not in terminal.text:  # a key that comes with the bad byte goes with it
        terminal.child.send(":")
        terminal.read(1)
    terminal.child.send("\x15" + "6\r")
    terminal.wait_for("─ step 6")


@pytest.mark.parametrize("size", [slow((80, 24)), (200, 50)])
@pytest.mark.slow
def test_a_move_and_a_page_stay_within_their_bytes(start, size):
    terminal = start(size=size)
    terminal.wait_for("← origin")
    terminal.child.send("/backward\r")
    terminal.wait_for("backward ─")
    terminal.child.send("l")
    terminal.wait_for("▾ ≠ backward")
    while terminal.read(0.2):
        pass
    for keys, most in (("]]]]]]jjjkkk", 2000), ("\x06\x02G", 6000), ("ok", 6000), ("j", 2000)):
        for key in keys:
            before = len(terminal.received)
            terminal.child.send(key)
            assert terminal.read(PATIENCE), key
            while terminal.read(0.05):
                pass
            assert len(terminal.received) - before < most, key
    while terminal.read(0.5):
        pass
    assert not terminal.read(1), "it sends while idle"


def test_leaving_before_there_is_a_trace_to_follow_is_an_interruption(tmp_path):
    terminal = Terminal(f"{TRACETUI} {tmp_path}/a {tmp_path}/b --follow", {})
    terminal.wait_for("Waiting for")
    terminal.child.send("q")
    assert not terminal.last_words().strip("\x1b[?0123456789hl\r\n")
    assert terminal.child.exitstatus == 130


def test_a_bad_trace_is_one_line_and_opens_nothing(tmp_path):
    terminal = Terminal(f"{TRACETUI} {tmp_path}/missing.trace", {})
    said = terminal.child.read()
    assert said.startswith(b"tracetui: ") and b"\x1b" not in said
    assert terminal.child.wait() == 2


CRASH = """
import sys
from tracetui import ui
from tracetui.report.comparison import Comparison
from tracetui.report.views.following import Update
from tracetui.job.traces import open_trace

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


STUCK = """
import sys, threading
from tracetui import cli
from tracetui.report.comparison import Comparison
from tracetui.report.views.layer_spread import LayerSpread

def stuck(*_):
    threading.Event().wait()

tree = Comparison.tree
Comparison.tree = lambda self, step, rank: tree(self, step, rank) if step == 3 else stuck()
LayerSpread.__init__ = stuck
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.mark.parametrize("keys", ["\x03", slow("qq")], ids=["ctrl+c", "q"])
def test_quitting_does_not_wait_for_work_that_never_ends(start, keys):
    terminal = start(program=(sys.executable, "-c", STUCK))
    terminal.child.send("}")
    terminal.wait_for("Decoding step 4")
    terminal.child.send("m")
    terminal.wait_for("Reading the traces")
    terminal.child.send(keys)
    assert "diverge at step 3" in terminal.last_words()
    assert terminal.child.exitstatus == 1
