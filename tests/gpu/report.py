"""Run the GPU tests and the benchmark with this Python's packages, and write one report.

It needs no network and installs nothing: it works in a temporary copy of the checkout.
"""

import argparse
import contextlib
import ctypes
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPIED = "recorder", "tracetui", "samples", "tests", "benchmarks", "pyproject.toml", "README.md"
NEEDED = "torch", "numpy", "msgpack", "pytest"
SECONDS = 540  # for one part, which leaves a minute of ten for the set-up
GRACE = 15  # for an interrupted part to say what it has found
MOST_OUTPUT = 200_000

_PYTEST = ("-m", "pytest", "-v", "--tb=short", "--show-capture=stderr", "--durations=3")
_PYTEST += ("-o", "faulthandler_timeout=240")  # a hang shows its stacks
_BENCHMARK = "benchmarks/gpu.py", "--only"
PARTS = {
    **{
        name: (*_PYTEST, f"tests/gpu/test_{name}.py")
        for name in ("digest", "training", "models", "options", "compiled", "ranks")
    },
    "short-step": (*_BENCHMARK, "bandwidth", "coverage", "short-step"),
    "long-step": (*_BENCHMARK, "long-step"),
}
REHEARSAL = (
    "**This is a rehearsal on the CPU. Nothing in it ran on a GPU, and its figures say nothing "
    "about one.**"
)
_BUILD = "import setuptools; setuptools.setup(script_args=['build_ext', '--inplace'])"
_DESCRIBE = """
import importlib.metadata, importlib.util, pathlib, platform, torch
from recorder.fingerprint.machine import machine
from tracetui.trace.version import VERSION
if torch.cuda.is_available():
    torch.cuda.init()
found = {key: value for key, value in machine().items() if key not in ("gpu.uuid", "layout.host")}
found |= {"gpu.count": torch.cuda.device_count(), "system": platform.platform()}
found |= {"version.tracetui": VERSION}
if importlib.util.find_spec("triton"):
    found["version.triton"] = __import__("triton").__version__
for source in pathlib.Path("recorder").rglob("*.c"):
    found[f"built.{source.stem}"] = any(source.parent.glob(f"{source.stem}.*so"))
print(*(f"{key}: {found[key]}" for key in sorted(found) if found[key] is not None), sep="\\n")
"""


@dataclass(frozen=True)
class Result:
    code: int | None  # None if it was stopped
    seconds: float
    output: str

    @property
    def outcome(self) -> str:
        """With pytest's counts: a part whose tests were all skipped has not passed."""
        counts = re.findall(r"^=+ (\d+ [a-z].*) in [\d.]+s", self.output, re.MULTILINE)[-1:]
        if self.code == 0:
            return counts[0] if counts else "ran"
        return ": ".join(["STOPPED" if self.code is None else "FAILED", *counts])


def run(arguments, folder, environment, seconds=SECONDS):
    """In a process group of its own, so that nothing that it starts stays on the card."""
    started, code = time.monotonic(), None
    with tempfile.TemporaryFile() as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        child = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment,
            start_new_session=True,
            **streams,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = child.wait(seconds)
        finally:
            for ending in signal.SIGINT, signal.SIGKILL:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, ending)
                    child.wait(GRACE)
        log.seek(0)
        return Result(code, time.monotonic() - started, log.read().decode(errors="replace"))


def missing_packages():
    missing = [name for name in NEEDED if find_spec(name) is None]
    try:
        find_spec("zstandard") or ctypes.CDLL("libzstd.so.1")
    except OSError:
        missing.append("zstandard")
    return missing


def prepare(folder, is_rehearsal):
    """Copy the checkout, and build its C extensions for this Python. Returns the variables."""
    stale = shutil.ignore_patterns("__pycache__", "*.so", "golden")
    for name in COPIED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=stale)
        else:
            shutil.copy(ROOT / name, folder)
    paths = [folder, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    if find_spec("zstandard") is None:
        paths.append(folder / "tests/gpu/system_zstd")
    (folder / "tmp").mkdir()
    (folder / "tests/__init__.py").touch()  # or an installed package of that name would win
    environment = os.environ | {
        "TRACETUI_TEST_DEVICE": "cpu" if is_rehearsal else "cuda",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_DEBUG_TEMPROOT": str(folder / "tmp"),
        # Cold caches, as a user's first run has.
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
    }
    run(["-c", _BUILD], folder, environment, 45)  # they are optional, and the report lists them
    return environment


def commit():
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
    return "unknown"


def render(machine, results, is_rehearsal):
    def block(text):
        if len(text) > MOST_OUTPUT:
            text = f"{text[: MOST_OUTPUT // 2]}\n[...]\n{text[-MOST_OUTPUT // 2 :]}"
        return f"````\n{text.strip()}\n````"

    rows = ["| Part | Outcome | Seconds |", "|---|---|---|"]
    for name in PARTS:
        found = results.get(name)
        cells = f"{found.outcome} | {found.seconds:.0f}" if found else "not run |"
        rows.append(f"| {name} | {cells} |")
    title = f"# tracetui: a rehearsal\n\n{REHEARSAL}" if is_rehearsal else "# tracetui on a GPU"
    details = (f"## {name}\n\n{block(each.output)}" for name, each in results.items())
    return "\n\n".join([title, block(machine), "\n".join(rows), *details]) + "\n"


def anonymous(text, folder):
    """Without the node's name, and the folders that may hold the user's."""
    for path, name in (folder, "."), (ROOT, "."), (sys.prefix, "PYTHON"), (Path.home(), "~"):
        text = re.sub(rf"(?<![\w/]){re.escape(str(path))}(?![\w.-])", name, text)
    return re.sub(rf"(?<![\w./]){re.escape(socket.gethostname())}\b", "HOST", text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", dest="path", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART")
    parser.add_argument("--rehearse", action="store_true", help="run what can run on the CPU")
    args = parser.parse_args()
    if missing := " ".join(missing_packages()):
        parser.error(f"{sys.executable} lacks {missing}: see docs/reference/gpu.md")
    if os.path.lexists(args.path) or not os.access(args.path.parent, os.W_OK):
        parser.error(f"{args.path} exists, or cannot be written: name another file with -o")

    for ending in signal.SIGINT, signal.SIGTERM:  # unwind, which ends the part and its copy
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="tracetui-gpu-") as temporary:
        folder = Path(temporary).resolve()
        environment = prepare(folder, args.rehearse)
        described = run(["-c", _DESCRIBE], folder, environment)
        if described.code != 0 or not (args.rehearse or "gpu.model:" in described.output):
            parser.exit(2, f"{described.output}\nNo GPU can be used. --rehearse needs none.\n")
        zstd = "zstandard" if find_spec("zstandard") else "the system's libzstd"
        machine = f"commit: {commit().strip()}\ncompression: {zstd}\n{described.output}"
        results = {}
        for name in args.only:
            flags = ["--rehearse"] if args.rehearse and PARTS[name][:2] == _BENCHMARK else []
            print(f"{name}: ", end="", flush=True)
            results[name] = run([*PARTS[name], *flags], folder, environment)
            print(results[name].outcome, flush=True)
            text = anonymous(render(machine, results, args.rehearse), folder)
            args.path.write_text(text, encoding="utf-8")  # now, in case the job is ended
    print(f"wrote {args.path}" + (", of a rehearsal on the CPU" if args.rehearse else ""))
    return int(any(each.code != 0 for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
