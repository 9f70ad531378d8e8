"""Runs the tutorials as they stand: their commands, exit codes and excerpts."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def blocks(page):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(r"```sh\n(.*?)```\s*```text\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize("page", ["tutorial.md", "rounding.md"])
def test_every_block_of_commands_has_an_excerpt_to_check(page):
    assert len(blocks(page)) == (ROOT / "docs" / page).read_text().count("```sh") > 3


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="the race needs two cores")
def test_the_walk_through_does_what_the_page_says(tmp_path, programs_on_path):
    walk_through("tutorial.md", "train_graph.py", tmp_path)


@pytest.mark.slow
def test_the_page_on_rounding_does_what_it_says(tmp_path, programs_on_path, monkeypatch):
    walk_through("rounding.md", "train_accumulated.py", tmp_path)
    page = (ROOT / "docs" / "rounding.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(code)


def walk_through(page, script, folder):
    (folder / "samples").mkdir()
    shutil.copy(ROOT / "samples" / script, folder / "samples")
    for commands, excerpts in blocks(page):
        printed = "".join(run(line, folder) for line in re.split(r"(?<!\\)\n", commands.strip()))
        for excerpt in excerpts.splitlines():
            pattern = ".*".join(re.escape(part.strip()) for part in excerpt.split("..."))
            assert re.search(pattern, " ".join(printed.split())), f"{excerpt}\n{printed}"


def run(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, text=True, capture_output=True)
    promised = re.search(r"# exits (\d+)$", command)
    printed = done.stdout + done.stderr
    assert done.returncode == (int(promised[1]) if promised else 0), f"{command}\n{printed}"
    return printed
