"""Paths as people type them, from recording to the export."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import recorder
from tests.training import train
from tracetui import TraceError
from tracetui.cli import main

PATHS = {
    "spaces": "my runs/first try.trace",
    "non-ASCII": "läufe/実験.trace",
    "not UTF-8": os.fsdecode(b"caf\xe9.trace"),
    "trailing slash": "runs/a.trace/",
    "through a link": "link/a.trace",
    "like an attempt": "me@2",
    "like markup": "[bold]a[/].trace",
    "leading dash": "./-a.trace",
}


def record(path, steps=2):
    torch.manual_seed(0)
    with recorder.record(path):
        train(steps=steps)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("real").mkdir()
    Path("link").symlink_to("real")


@pytest.mark.parametrize("kind", PATHS)
def test_it_records_compares_and_dumps(kind, capfd):
    path = PATHS[kind]
    if kind == "not UTF-8" and sys.platform == "darwin":
        pytest.skip("the file system refuses such a name")
    record(path)
    Path("alias").symlink_to(Path(path).absolute())
    assert main([path, "alias"]) == 0
    for suffix in "md", "html", "json":
        assert main([path, "alias", "--export", f"the summary ü.{suffix}"]) == 0
    assert json.loads(Path("the summary ü.json").read_text())["verdict"] == "identical"
    capfd.readouterr()
    assert main(["dump", path]) == 0
    assert json.loads(capfd.readouterr().out.splitlines()[-1])["kind"] == "finished"


def test_a_link_to_nothing_is_refused_as_that():
    Path("a.trace").symlink_to("gone")
    with pytest.raises(TraceError, match="is a link to gone, which is not there"):
        record("a.trace")


def test_a_dump_into_head_ends_quietly():
    record("a.trace", steps=40)
    script = '"$0" -m tracetui dump a.trace | head -1'
    done = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, timeout=120)
    assert (json.loads(done.stdout)["type"], done.stderr) == ("header", b"")
