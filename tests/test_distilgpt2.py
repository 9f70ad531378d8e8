"""A real model, fine-tuned by a script that knows nothing of tracetui."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pexpect
import pyte
import pytest

pytestmark = pytest.mark.slow

TRACETUI = [sys.executable, "-m", "tracetui"]
SCRIPTS = Path(__file__).parent / "scripts"
PLAIN = ("finetune_distilgpt2.py",)
FLIPPED = ("flip_gpt2_bit.py", "3", "1", *PLAIN)
STEP, MODULE = 1, "transformer.h.3.mlp.c_fc"
ALTERNATE_SCREEN_OFF = b"\x1b[?1049l"


@pytest.fixture(scope="module")
def record(distilgpt2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilgpt2")

    @cache
    def record(side, level, script):
        trace = folder / f"{side}-{level}.trace"
        command = ["record", "-o", trace, "--level", level, "--", sys.executable, *script]
        done = subprocess.run([*TRACETUI, *command], cwd=SCRIPTS, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return str(trace)

    return record


def export(traces, file):
    code = subprocess.run([*TRACETUI, *traces, "--export", file], capture_output=True).returncode
    return code, file.read_text()


def first_screen(traces):
    """Open the UI on an 80x24 terminal, and return its lines once they are drawn."""
    screen = pyte.Screen(80, 24)
    stream = pyte.ByteStream(screen)
    options = {"env": {**os.environ, "TERM": "xterm-256color"}, "dimensions": (24, 80)}
    with pexpect.spawn(TRACETUI[0], [*TRACETUI[1:], *traces], timeout=120, **options) as child:
        while not (MODULE in "".join(screen.display) and "quit" in screen.display[-1].lower()):
            stream.feed(child.read_nonblocking(65536, timeout=120))
        lines = list(screen.display)
        child.send("q")
        child.expect_exact(ALTERNATE_SCREEN_OFF)
        child.expect(pexpect.EOF)
        assert MODULE.encode() in child.before
        assert child.wait() == 1
    return lines


@pytest.mark.parametrize("level", ["step", "layer", "kernel"])
def test_two_equal_runs_are_identical(record, tmp_path, level):
    code, text = export([record(side, level, PLAIN) for side in "ab"], tmp_path / "out.json")
    summary = json.loads(text)
    assert (code, summary["verdict"]) == (0, "identical"), text
    assert (summary["compared"]["steps"], summary["compared"]["level"]) == (3, level)


@pytest.mark.parametrize("level", ["layer", "kernel"])
def test_a_flipped_bit_is_found_by_the_ui_and_the_exports(record, tmp_path, level):
    traces = [record("a", level, PLAIN), record("flipped", level, FLIPPED)]
    code, text = export(traces, tmp_path / "out.json")
    first = json.loads(text)["first"]
    assert (code, first["step"], first["phase"], first["module"]) == (1, STEP, "forward", MODULE)
    markdown = export(traces, tmp_path / "out.md")[1]
    assert f"step {STEP}" in markdown and MODULE in markdown

    lines = first_screen(traces)
    assert f"step {STEP}" in " ".join(lines[:3]) and MODULE in " ".join(lines[:3])
    assert any("c_fc" in line for line in lines[3:])
