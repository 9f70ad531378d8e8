"""--force, `~`, archives, a trace against itself, and secrets in a trace of the first release."""

import bz2
import gzip
import json
import lzma
import os
import shutil
from pathlib import Path

import pytest
import zstandard

import recorder
import tracetui
from tracetui.job.paths import claim
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.trace.records import Level


def mark_once(path, **options):
    with recorder.record(path, **options) as run:
        run.mark("value", 1)
        run.step()


def fail_at_once(path):
    with pytest.raises(ZeroDivisionError), recorder.record(path, force=True):
        raise ZeroDivisionError


@pytest.mark.parametrize("name", ["train.py", "link", "code", "ranks"])
@pytest.mark.parametrize("force", [True, False])
def test_force_replaces_traces_only(call, name, force):
    files = ["train.py", "code/model.py", "ranks/rank-00000.trace"]
    for file in map(Path, files):
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    Path("link").symlink_to("train.py")
    said = call("record", "-o", name, *["--force"] * force, "--", "touch", "ran").error
    assert "not a trace" in said or "more than a trace" in said
    with pytest.raises(tracetui.TraceError):
        mark_once(name, force=force)
    assert [Path(file).read_text() for file in [*files, "link"]] == ["mine"] * 4
    assert not Path("ran").exists()


def test_force_replaces_a_damaged_trace(write_trace):
    path = write_trace("a")
    path.write_bytes(path.read_bytes()[:20])
    mark_once("a", force=True)
    assert open_trace("a").first_rank.last_step == 0


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_forced_run_that_fails_at_once_does_not_pass_for_the_old_one(write_trace, world_size):
    for rank in range(world_size):
        for name in "ab":
            write_trace(name, rank=rank, world_size=world_size)
    for _ in range(2):
        fail_at_once("a")
    summary = tracetui.compare("a", "b")
    assert summary["verdict"] == "inconclusive" and "--force" in summary["headline"]
    assert tracetui.compare("a@1", "b")["compared"]["steps"] == 3
    mark_once("a", force=True)
    assert sorted(os.listdir()) == ["a", "b"] and open_trace("a").damage == []


def test_a_tilde_is_the_home_folder(call, spawn, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    mark_once("~/a")
    mark_once(Path("~/b"), against="~/a")
    assert tracetui.compare("~/a", Path("~/b"))["verdict"] == "identical"
    assert call("~/a", "~/b", "--export=~/c.md").code == call("dump", "~/a").code == 0
    assert call("audit", "~/a").code != 2
    assert spawn("record", "-o", "~/d", "--against=~/a", "--", "true").code == 0
    assert f"{tmp_path}/home/e" in call("hunt", "-o", "~/e", "--plan", "--", "true").out
    assert (os.listdir(), sorted(os.listdir("home"))) == (["home"], ["a", "b", "c.md", "d"])


@pytest.mark.parametrize("make", [shutil.copy, os.link, os.symlink])
def test_a_trace_compared_with_itself_says_so(call, make):
    mark_once("a")
    mark_once("b")
    make("a", "same")
    for other in "a", "same":
        assert "compared with itself" in tracetui.compare("a", other)["headline"]
    assert "itself" not in call("a", "b").out


@pytest.mark.parametrize(
    ("suffix", "pack", "advice"),
    [
        ("gz", gzip.compress, "gunzip a.gz"),
        ("zst", zstandard.compress, "unzstd a.zst"),
        ("xz", lzma.compress, "unxz a.xz"),
        ("bz2", bz2.compress, "bunzip2 a.bz2"),
        ("tar", None, "tar -xf a.tar"),
        ("gztar", None, "tar -xf a.tar.gz"),
        ("zip", None, "unzip a.zip"),
    ],
)
def test_an_archive_is_named_with_the_way_to_unpack_it(call, write_trace, suffix, pack, advice):
    trace, name = write_trace("a"), advice.split()[-1]
    if pack:
        Path(name).write_bytes(pack(trace.read_bytes()))
    else:
        shutil.make_archive("a", suffix, base_dir="a")
    assert call(name, "a").error.endswith(f"unpack it first: {advice}")


def test_packed_ranks_are_named_too(call):
    Path("a").mkdir()
    Path("a/rank-00000.trace.gz").write_bytes(gzip.compress(b"x"))
    assert "a gzip archive" in call("a").error


@pytest.mark.parametrize("format", ["json", "md", "html", "text"])
def test_secrets_that_an_earlier_release_stored_are_not_shown(call, format):
    for name in "ab":
        writer = claim(Path(name), Header(name, Level.STEP), force=False)
        flags = f"--token_hf hunter2{name} --api-keys '***' hunter3{name} --seed {name}"
        settings = {"command": f"python t.py {flags}", "command.process": f'sh -c "t {flags}"'}
        settings |= {"env.TORCH_KEY_WANDB": f"hunter4{name}"}
        writer.fingerprint(settings | {"optimizer.SGD.token_hf": f"hunter5{name}"})
        writer.close(Ending(EndKind.FINISHED))
    shown = call("a", "b", "--format", format).out + call("dump", "a").out
    assert "hunter" not in shown and "--seed" in shown
    assert "--seed a" in json.dumps(tracetui.compare("a", "b")["fingerprint"])
