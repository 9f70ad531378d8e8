"""What a run finds in its worktree, and what is left afterwards. None of these trains."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tracetui.commands.bisect import untracked

FINDER = """\
import sys
from importlib.util import spec_from_file_location

class Finder:
    def find_spec(self, name, path=None, target=None):
        return spec_from_file_location(name, {!r}) if name == "mapped" else None

sys.meta_path.append(Finder())
"""


@pytest.fixture
def at_good(call, project, tmp_path):
    """What a command prints at the first commit. With no step, the bisection ends there."""

    def at_good(*command, options=()):
        first, before = project.git("rev-list", "--max-parents=0", "HEAD"), project.state()
        outcome = call("bisect", first, "HEAD", "-o", tmp_path / "out", *options, "--", *command)
        assert outcome.code == 2 and "GOOD and BAD must both run" in outcome.err
        assert project.state() == before
        at_good.err = outcome.err
        return next((tmp_path / "out").glob("1-*.log")).read_text()

    return at_good


def test_a_run_has_the_commits_files_and_copies_of_the_untracked(project, at_good, monkeypatch):
    project.commit("Start", {"sub/code": "old\n", "gone": "tracked\n", ".gitignore": "data\n"})
    project.git("rm", "-q", "gone")
    project.commit("Change", {"sub/code": "new\n"})
    project.write({"sub/code": "edited\n", "data/x": "data\n", "gone": "mine\n", "../far": "far\n"})
    project.write({".git/hooks/post-checkout": f"#!/bin/sh\ntouch {project.root}/hooked\n"})
    (project.root / ".git/hooks/post-checkout").chmod(0o755)
    (project.root / "alias").symlink_to(project.root / "data")
    monkeypatch.chdir("sub")
    monkeypatch.setenv("CODE", f"{project.root}/sub/code")
    script = f'cat code {project.root}/sub/code "$CODE" ../data/x ../gone "$0"; echo > ../alias/x'
    printed = at_good("sh", "-c", script, "../../far")
    assert printed.split() == ["old", "old", "old", "data", "tracked", "far"]
    assert "uncommitted changes" in at_good.err


def test_large_files_are_named_and_can_be_linked(project, at_good, monkeypatch):
    monkeypatch.setattr(untracked, "MOST_BYTES", 50_000)
    project.commit("Start"), project.commit("Change")
    project.write({"small": "", "shards/0": "x" * 60_000, "runs/0": "x" * 60_000})
    project.write({"env/pyvenv.cfg": "", "env/bin/list": "#!/bin/sh\nls . shards/0\n"})
    Path("env/bin/list").chmod(0o755)
    printed = at_good("env/bin/list", options=["--link", "shards"])
    assert printed.split() == ["shards/0", ".:", "shards", "small"]
    assert "without --link: runs\n" in at_good.err


def test_editable_installs_give_the_commits_code(project, at_good, bare_python):
    script = "import listed, mapped.inner\nprint(listed.AGE, mapped.inner.AGE)\nimport later"
    files = {"src/listed.py": "AGE = 'old'", "lib/inner.py": "AGE = 'old'"}
    project.commit("Start", {**files, "lib/__init__.py": "", "train.py": script})
    project.commit("Change", dict.fromkeys([*files, "src/later.py"], "AGE = 'new'"))
    (site,) = bare_python.parents[1].glob("lib/*/site-packages")
    (site / "finder.py").write_text(FINDER.format(str(project.root / "lib/__init__.py")))
    (site / "project.pth").write_text(f"{project.root}/src\nimport finder\n")
    printed = at_good(bare_python, "train.py")
    assert "old old" in printed and "No module named 'later'" in printed


def test_a_launcher_that_starts_the_checkouts_script_is_refused(project, at_good):
    launcher = f"{sys.executable} {project.root}/train.py"
    project.commit("Start", {"train.py": "import csv\nprint('trained')", "run.sh": launcher})
    project.commit("Change")
    printed = at_good("sh", "run.sh")
    assert "is the checkout's file" in printed and "trained" not in printed


def test_a_submodule_is_at_the_commit_that_was_pinned(project, at_good, tmp_path):
    (tmp_path / "library").mkdir()
    library = type(project)(tmp_path / "library")
    library.commit("Start", {"code": "old"})
    project.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", library.root, "lib")
    project.commit("Start")
    project.write({"lib/code": "new"})
    project.git("-C", "lib", "commit", "-qam", "Change")
    project.git("commit", "-qam", "Change")
    assert at_good("cat", "lib/code") == "old"


def test_ctrl_c_ends_the_run_and_removes_the_worktree(project, program, tmp_path):
    project.commit("Start"), project.commit("Change")
    before, mark = project.state(), tmp_path / "pid"
    command = "sh", "-c", f"echo $$ > {mark}.new; mv {mark}.new {mark}; exec sleep 100"
    bisection = subprocess.Popen(
        [*program, "bisect", "HEAD~", "HEAD", "-o", tmp_path / "out", "--", *command],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not mark.exists() and bisection.poll() is None:
        time.sleep(0.05)
    bisection.send_signal(signal.SIGINT)
    assert "stopped by SIGINT" in bisection.communicate(timeout=60)[1]
    assert (bisection.returncode, project.state()) == (130, before)
    with pytest.raises(ProcessLookupError):
        os.kill(int(mark.read_text()), 0)


def test_bad_requests_are_refused_before_anything_runs(project, call, monkeypatch):
    project.commit("Start", {"old.md": ""}), project.commit("Change")
    before = project.state()
    for arguments, message in {
        "HEAD~": "required: BAD",
        "v9 HEAD": "'v9' is not a commit",
        "HEAD~..HEAD HEAD": "is not a commit",
        "HEAD main": "the same commit",
        "HEAD HEAD~": "name the older commit first",
        "HEAD~ HEAD --guarantee resume": "is not one of rerun, equivalent",
        "HEAD~ HEAD --map a=b": "--map needs",
        "HEAD~ HEAD --link data": "no such file",
        "HEAD~ HEAD --link old.md": "git tracks it",
        "HEAD~ HEAD --link ..": "is not inside",
        "HEAD~ HEAD --export old.md": "exists",
        "HEAD~ HEAD -o .": "in the way",
    }.items():
        assert message in call("bisect", *arguments.split(), "--", "true").error
    assert project.state() == before
    monkeypatch.chdir("..")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd().parent))
    assert "inside a git checkout" in call("bisect", "a", "b", "--", "true").error
