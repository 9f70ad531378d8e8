"""Runs docs/tutorial.md as it stands: its commands, exit codes and excerpts."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(
    r"```sh\n(.*?)```\s*```text\n(.*?)```",
    PAGE := (ROOT / "docs" / "tutorial.md").read_text(),
    re.DOTALL,
)


def test_every_block_of_commands_has_an_excerpt_to_check():
    assert len(BLOCKS) == PAGE.count("```sh") > 5


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="the race needs two cores")
def test_the_walk_through_does_what_the_page_says(tmp_path, programs_on_path):
    (tmp_path / "samples").mkdir()
    shutil.copy(ROOT / "samples" / "train_graph.py", tmp_path / "samples")
    for commands, excerpts in BLOCKS:
        printed = "".join(run(line, tmp_path) for line in re.split(r"(?<!\\)\n", commands.strip()))
        for excerpt in excerpts.splitlines():
            pattern = ".*".join(re.escape(part.strip()) for part in excerpt.split("..."))
            assert re.search(pattern, " ".join(printed.split())), f"{excerpt}\n{printed}"


def run(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, text=True, capture_output=True)
    promised = re.search(r"# exits (\d+)$", command)
    printed = done.stdout + done.stderr
    assert done.returncode == (int(promised[1]) if promised else 0), f"{command}\n{printed}"
    return printed
