"""What a user installs, in a new environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAIR = [ROOT / "samples" / "traces" / "bit-flip" / name for name in ("a.trace", "b.trace")]
SOURCES = ["pyproject.toml", "MANIFEST.in", "README.md", "recorder", "samples", "tracetui"]


def run(*command, cwd, expect=0, **variables):
    env = {**os.environ, "PYTHONPATH": "", **variables}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def make_environment(folder):
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    return folder / "env" / "bin"


def check_demo(programs, folder):
    # Lends this Python's torch, which saves fetching gigabytes.
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    code = "import recorder, tracetui; print(recorder.__file__); print(tracetui.__file__)"
    files = run(programs / "python", "-c", code, cwd=folder).stdout.splitlines()
    assert all(Path(file).is_relative_to(folder) for file in files)
    summary = run(programs / "tracetui", "demo", cwd=folder).stdout
    assert "step 3" in summary and "blocks.1.attn" in summary


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__", "*.so")
            shutil.copytree(ROOT / name, folder / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-m", "Copy", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, so that one is tested too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_holds_two_packages_and_one_sample(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    tops = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    assert tops == {"recorder", "tracetui"}
    assert [name for name in names if "samples" in name] == ["tracetui/samples/train_gpt.py"]
    styles = {file.relative_to(ROOT).as_posix() for file in (ROOT / "tracetui").rglob("*.tcss")}
    assert styles <= set(names)


def test_the_wheel_runs_the_demo(wheel, tmp_path):
    programs = make_environment(tmp_path)
    run(programs / "pip", "install", "--no-deps", wheel, cwd=tmp_path)
    check_demo(programs, tmp_path)


def test_a_git_url_runs_the_demo_with_no_compiler(repository, tmp_path):
    programs = make_environment(tmp_path)
    url = f"git+{repository.as_uri()}"
    run(
        programs / "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        url,
        cwd=tmp_path,
        CC="no-such-compiler",
    )
    assert not list(tmp_path.glob("env/lib/*/site-packages/recorder/**/*.so"))
    check_demo(programs, tmp_path)


def test_the_viewer_works_without_torch_and_a_vendors_torch_is_kept(wheel, tmp_path):
    programs = make_environment(tmp_path)
    pip = [programs / "pip", "install", "--constraint", ROOT / "constraints.txt"]
    run(*pip, "msgpack", "numpy", "textual", "zstandard", cwd=tmp_path)
    run(*pip, "--no-deps", wheel, cwd=tmp_path)
    assert "blocks.1.attn" in run(programs / "tracetui", *PAIR, cwd=tmp_path, expect=1).stdout
    assert "no PyTorch" in run(programs / "tracetui", "demo", cwd=tmp_path, expect=2).stderr

    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    vendor = packages / "torch-2.6.0a0+vendor.dist-info"
    vendor.mkdir()
    (vendor / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: torch\nVersion: 2.6.0a0+vendor\n"
    )
    run(programs / "pip", "uninstall", "--yes", "tracetui", cwd=tmp_path)
    output = run(programs / "pip", "install", "--no-index", wheel, cwd=tmp_path).stdout
    assert "Installing collected packages: tracetui\n" in output
