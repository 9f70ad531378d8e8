"""Bytes a key through a real sshd: alone, in tmux and in screen. Then the connection is dropped.

Run: .venv/bin/python benchmarks/ssh_bytes.py
It starts an sshd of its own on 127.0.0.1, with its own keys and port, and counts what that sends
on the wire: SSH's framing included, and no compression. Linux only. As root, Debian's sshd
needs the folder /run/sshd.
"""

import argparse
import getpass
import os
import select
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from terminal import Terminal

LOOPBACK = "127.0.0.1"
SAMPLES = Path(__file__).absolute().parents[1] / "samples" / "traces"
IDLE_SECONDS = 5
# What is measured, keys that lead up to it, the keys, and the target in bytes.
TOUR = (
    ("cursor move", "", [*"kkjjjj", *"]" * 12], 2000),
    ("scrolling", "o/backward\r", ["l", *"j" * 12, *"]" * 24, *"k" * 6], 2000),
    ("page", "", ["PgUp", "PgDn", "PgDn", "g", "G", "o", "}", "}", "o"], 6000),
    ("whole screen", "", [*"?qsqtqmq"], None),
)


class Wire:
    """Relays one connection to the sshd, and counts what comes back."""

    def __init__(self, port: int) -> None:
        self.received = 0
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        self._is_cut = False
        threading.Thread(target=self._relay, args=[port], daemon=True).start()

    def cut(self) -> None:
        self._is_cut = True

    def _relay(self, port: int) -> None:
        with self._listener:
            client, _ = self._listener.accept()
        with client, socket.create_connection((LOOPBACK, port)) as server, suppress(OSError):
            while not self._is_cut:
                for end in select.select([client, server], [], [], 0.1)[0]:
                    if not (data := end.recv(1 << 16)):
                        return
                    self.received += len(data) * (end is server)
                    (client if end is server else server).sendall(data)


@contextmanager
def sshd(folder: Path) -> Iterator[int]:
    program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        raise SystemExit("sshd is not installed (Debian: openssh-server)")
    for name in "host", "user":
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True)
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "known").write_text(f"ours {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"ListenAddress {LOOPBACK}:{port}\nHostKey {folder}/host\nPidFile none\nUsePAM no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nAuthenticationMethods publickey\n"
    )
    command = [program, "-D", "-e", "-f", folder / "config"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            if "listening" not in (said := server.stderr.readline()):
                raise SystemExit(f"sshd did not start: {said.strip()}")
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield port
        finally:
            server.terminate()


def connect(folder: Path, wire: Wire, remote: list[str], size: tuple[int, int]) -> Terminal:
    options = {"HostKeyAlias": "ours", "UserKnownHostsFile": folder / "known", "Compression": "no"}
    options |= {"IdentitiesOnly": "yes", "IdentityAgent": "none", "BatchMode": "yes"}
    ssh = ["ssh", "-t", "-F", "none", "-i", folder / "user", "-p", wire.port]
    ssh += [f"-o{name}={value}" for name, value in options.items()]
    command = shlex.join(["exec", "env", "LC_ALL=C.UTF-8", *remote])
    return Terminal([*ssh, f"{getpass.getuser()}@{LOOPBACK}", command], size, quiet=0.25)


def measure(folder: Path, port: int, way: str, size: tuple[int, int], pair: str) -> None:
    pid_file = folder / "pid"
    ui = [sys.executable, "-m", "tracetui", *(str(SAMPLES / pair / f"{s}.trace") for s in "ab")]
    ui = ["sh", "-c", f'echo $$ >{shlex.quote(str(pid_file))}; exec "$@"', "sh", *ui]
    (folder / "tmux.conf").write_text("set -g status off\n")  # its clock is not ours
    ways = {
        "ssh": ui,
        "tmux": [
            "tmux",
            "-S",
            f"{folder}/tmux",
            "-f",
            f"{folder}/tmux.conf",
            "new",
            shlex.join(ui),
        ],
        "screen": [f"SCREENDIR={folder}/screen", "screen", "-U", "-c", "/dev/null", *ui],
    }
    wire = Wire(port)
    terminal = connect(folder, wire, ways[way], size)

    def cost(key: str) -> int:
        before = wire.received
        terminal.press(key)
        return wire.received - before

    with terminal:
        terminal.wait_for(lambda text: "← origin" in text)
        time.sleep(2)
        terminal.press("")
        row = f"{way:<7}{size[0]:>4}x{size[1]}"
        for kind, lead, keys, target in TOUR:
            terminal.press(lead)
            costs = [cost(key) for key in keys]
            over = " OVER" if target and max(costs) >= target else ""
            row += f"  {kind} {statistics.median(costs):,.0f} (at most {max(costs):,}{over})"
        before = wire.received
        time.sleep(IDLE_SECONDS)
        row += f"  idle {wire.received - before}"
        if "← origin" not in terminal.text:
            raise SystemExit(f"the tour lost its way:\n{terminal.text}")
        # tmux and screen exist to outlive a connection, so there the user quits.
        wire.cut() if way == "ssh" else terminal.child.send("q")
        print(f"{row}  {'dropped' if way == 'ssh' else 'quit'}: {fate(pid_file)}", flush=True)


def fate(pid_file: Path) -> str:
    status = Path(f"/proc/{int(pid_file.read_text())}/status")
    for _ in range(100):
        time.sleep(0.1)
        try:
            if "zombie" in status.read_text():
                return "no process left"
        except OSError:
            return "no process left"
    return f"PROCESS {status.parent.name} IS LEFT"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=("ssh", "tmux", "screen"), action="append")
    parser.add_argument("--pair", default="bit-flip", help="of samples/traces")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sshd(Path(name)) as port:
        for way in options.way or filter(shutil.which, ("ssh", "tmux", "screen")):
            for size in (80, 24), (200, 50):
                measure(Path(name), port, way, size, options.pair)


if __name__ == "__main__":
    main()
