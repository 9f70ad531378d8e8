"""`tracetui demo`: two real runs of the sample GPT, one of them with a flipped bit."""

import os
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.trace.options import RecordingOptions
from tracetui.trace.records import Level

from .compare import show
from .console import CommandError, Exit, say
from .launch import recording_environment
from .parsing import Parser

SCRIPT = "train_gpt.py"
PACKAGE = Path(__file__).absolute().parent.parent
SCRIPT_PATHS = [root / "samples" / SCRIPT for root in (PACKAGE, PACKAGE.parent)]  # wheel, checkout

DESCRIPTION = """\
Train a tiny GPT twice, flipping one bit in the second run, and open the two
traces. With no terminal, print the summary. It needs PyTorch, works in a
temporary folder that it removes, and exits 0."""

EPILOG = """\
examples:
  tracetui demo
  tracetui demo | less"""


def parse(arguments: Sequence[str]) -> Namespace:
    return Parser("tracetui demo", "tracetui demo", DESCRIPTION, EPILOG).parse(arguments)


def run(options: Namespace) -> int:
    if find_spec("torch") is None:
        raise CommandError(
            "the demo trains a model, and this Python has no PyTorch: install torch, "
            "or open the recorded pairs in samples/traces/ of a checkout"
        )
    if (script := next(filter(Path.is_file, SCRIPT_PATHS), None)) is None:
        raise CommandError(f"this installation lacks {SCRIPT}: install tracetui again")
    with TemporaryDirectory(prefix="tracetui-demo-") as name:
        folder = Path(name).absolute()
        shutil.copyfile(script, folder / SCRIPT)
        say("training a tiny GPT twice; in the second run one bit flips at step 3")
        a = _record(folder / "a.trace")
        b = _record(folder / "b.trace", "--fault", "bit-flip")
        say("$ tracetui a.trace b.trace")
        show(Comparison(open_trace(a), open_trace(b)))
    return Exit.OK


def _record(trace: Path, *arguments: str) -> Path:
    command = " ".join([SCRIPT, *arguments])
    say(f"$ tracetui record -o {trace.name} --level kernel -- python {command}")
    done = subprocess.run(
        [sys.executable, SCRIPT, *arguments],
        cwd=trace.parent,
        env=recording_environment(RecordingOptions(trace, Level.KERNEL), os.environ),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    if done.returncode or not trace.exists():
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        reason = lines[-1] if lines else f"exit code {done.returncode}"
        raise CommandError(f"the demo's training run was not recorded: {reason}")
    return trace
