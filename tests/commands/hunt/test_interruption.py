"""However a hunt ends, nothing that it started is left, and the traces stay."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pexpect
import pytest

from tracetui.job.traces import open_trace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

# A child, and an orphan in a session of its own. Their ids appear in one file, all at once.
FAMILY = """
import os, signal, subprocess, sys, time
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"]).pid
orphan = subprocess.check_output(["sh", "-c", "sleep 600 >&- & echo $!"], start_new_session=True)
with open("draft", "w") as file:
    print(os.getpid(), child, int(orphan), file=file)
os.rename("draft", "ids")
time.sleep(0 if "brief" in sys.argv else 600)
"""

ENDLESS_TRAINING = """
import itertools, pathlib, time, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in itertools.count():
    model(torch.ones(2)).backward()
    optimizer.step()
    time.sleep(0.05)
"""


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def survivors():
    return [each for each in Path("ids").read_text().split() if os.path.exists(f"/proc/{each}")]


@pytest.fixture
def hunt(program):
    return lambda *arguments: [*program, "hunt", "--", sys.executable, "-c", *arguments]


@pytest.mark.parametrize(
    "kind", ["polite", pytest.param("stubborn", marks=pytest.mark.slow)], ids=str
)
def test_sigterm_leaves_no_process(hunt, kind):
    with subprocess.Popen(hunt(FAMILY, kind), stderr=subprocess.PIPE, text=True) as process:
        wait_for(Path("ids").exists)
        assert len(survivors()) == 3
        process.terminate()
        assert (process.wait(120), survivors()) == (128 + signal.SIGTERM, [])
        assert "the traces so far are in hunt-1" in process.stderr.read()


def test_sigkill_leaves_no_process(hunt):
    with subprocess.Popen(hunt(FAMILY), stderr=subprocess.DEVNULL) as process:
        wait_for(Path("ids").exists)
        process.kill()
    wait_for(lambda: not survivors())


@pytest.mark.parametrize(("event", "code"), [("Ctrl+C", 130), ("hang-up", 129)])
def test_the_terminal_leaves_no_process(hunt, event, code):
    program, *arguments = hunt(FAMILY)
    terminal = pexpect.spawn(program, arguments, timeout=120)
    wait_for(Path("ids").exists)
    if event == "Ctrl+C":
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
    else:
        terminal.ptyproc.fileobj.close()
    wait_for(lambda: not terminal.isalive())
    assert (terminal.exitstatus, survivors()) == (code, [])


def test_what_a_run_leaves_behind_does_not_meet_the_next(hunt):
    subprocess.run(hunt(FAMILY, "brief"), stderr=subprocess.DEVNULL, timeout=120)
    assert survivors() == []


@pytest.mark.slow
def test_a_terminal_shows_the_step_and_ctrl_c_keeps_the_trace(hunt):
    program, *arguments = hunt(ENDLESS_TRAINING)
    terminal = pexpect.spawn(program, arguments, timeout=300, env={**os.environ, "TERM": "xterm"})
    terminal.expect(r"side A, layer level: step (\d+)")
    seen = int(terminal.match[1])
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    rank = open_trace("hunt-1/1-a.trace").ranks[0]
    assert rank.index["step"][-1] >= seen and rank.ending is not None
