import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pexpect
import pytest

NAMES = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTERM"]

# Logs each signal that it gets, and exits 9 on SIGTERM.
LISTENER = f"""
import os, signal, sys
watched = [getattr(signal, name) for name in {NAMES}]
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
for number in watched:
    signal.signal(number, signal.SIG_DFL)
print("ready", flush=True)
while (number := signal.sigwait(watched)) != signal.SIGTERM:
    print("got", number.name, flush=True)
sys.exit(9)
"""

SIGNAL_STATE = """
import signal
print([signal.getsignal(number) for number in range(1, 32) if number not in (9, 19)])
print(sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])))
"""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(params=["as on Linux", "as on macOS"])
def record(request):
    hide = "vars(signal).pop('sigwaitinfo', None);" if request.param == "as on macOS" else ""
    code = f"import signal, sys; {hide} from tracetui.cli import main; sys.exit(main())"
    return [sys.executable, "-c", code, "record", "-o", "a.trace", "--"]


def test_signals_are_passed_on(record):
    command = [*record, sys.executable, "-c", LISTENER]
    with detached(command) as process:
        assert process.stdout.readline() == "ready\n"
        for name in NAMES[:-1]:
            process.send_signal(getattr(signal, name))
            assert process.stdout.readline() == f"got {name}\n"
        process.terminate()
        assert (process.wait(120), process.stdout.read()) == (9, "")


def test_a_command_that_a_passed_signal_kills_gives_128_plus_its_number(record):
    with detached([*record, "sh", "-c", "echo ready; exec sleep 600"]) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM


@pytest.mark.parametrize(("key", "name"), [("c", "SIGINT"), ("\\", "SIGQUIT")])
def test_a_terminals_key_arrives_once(record, key, name):
    with on_terminal(record) as terminal:
        # Held back until the first has been taken, or two signals could merge into one.
        terminal.kill(signal.SIGSTOP)
        terminal.sendcontrol(key)
        terminal.expect_exact(f"got {name}")
        terminal.kill(signal.SIGCONT)
        terminal.kill(signal.SIGUSR2)
        terminal.expect(r"got (\w+)\s")
        assert terminal.match[1] == "SIGUSR2"
        terminal.kill(signal.SIGTERM)
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 9


def test_a_terminals_key_reaches_a_command_that_left_the_process_group(record):
    with on_terminal(record, "import os; os.setpgid(0, 0)") as terminal:
        terminal.sendcontrol("c")
        terminal.expect_exact("got SIGINT")
        terminal.kill(signal.SIGTERM)
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 9


@linux_only
def test_kill_is_passed_on_from_a_terminals_foreground_too(program):
    with on_terminal([*program, "record", "-o", "a.trace", "--"]) as terminal:
        terminal.kill(signal.SIGINT)
        terminal.expect_exact("got SIGINT")
        terminal.kill(signal.SIGTERM)
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 9


def test_a_hang_up_reaches_the_command_when_tracetui_leads_the_session(record):
    command = [*record, "sh", "-c", "echo ready; exec sleep 600"]
    terminal = pexpect.spawn(command[0], command[1:], timeout=120)
    terminal.expect_exact("ready")
    terminal.ptyproc.fileobj.close()
    assert terminal.wait() == 128 + signal.SIGHUP


@pytest.mark.parametrize("unusual", [False, True])
def test_the_command_starts_with_the_mask_and_dispositions_it_would_have_had(record, unusual):
    def prepare():
        if unusual:
            for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
                signal.signal(number, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGALRM])

    command = [sys.executable, "-c", SIGNAL_STATE + "raise SystemExit(4)"]
    plain, recorded = (
        subprocess.run(each, capture_output=True, preexec_fn=prepare, timeout=120)
        for each in (command, [*record, *command])
    )
    assert (recorded.stdout, recorded.returncode) == (plain.stdout, 4)


@linux_only
def test_pythons_own_ignored_signals_do_not_leak_into_the_command(record):
    command = ["grep", "^Sig[BI]", "/proc/self/status"]
    # preexec_fn rules out posix_spawn, which leaves two of glibc's own signals ignored.
    plain, recorded = (
        subprocess.check_output(each, preexec_fn=os.getpid) for each in (command, record + command)
    )
    assert recorded == plain


def on_terminal(record, prelude=""):
    command = [*record, sys.executable, "-c", prelude + LISTENER]
    terminal = pexpect.spawn(command[0], command[1:], encoding="utf-8", timeout=120)
    terminal.expect_exact("ready")
    return terminal


@contextmanager
def detached(command):
    """Start a command with no terminal, and leave nothing of it behind."""
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
