"""The import hook, between a stand-in for torch and a stand-in for the recorder."""

import ast
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tracetui.commands.launch import BOOT, OPTIONS_VARIABLE

INSTALLATION = {
    "tracetui/__init__.py": "",
    "tracetui/trace/version.py": "VERSION = 'ours'",
    "recorder/__init__.py": "",
    "recorder/session.py": "import torch\nRUNS = []",
    "recorder/attach.py": """
import torch
from tracetui.trace.version import VERSION
from .session import RUNS
def attach(options):
    RUNS.append(options)
    print("attached", options["level"], torch.WHOLE)
""",
    "neighbour.py": "",
}
LIBRARIES = {
    "torch/__init__.py": "import torch.nn\nWHOLE = True",
    "torch/nn.py": "import torch",
    "msgpack.py": "",
    "numpy.py": "",
    "zstandard.py": "",
}
ATTACHED = "attached step True"


def write(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


@pytest.fixture
def python(bare_python, tmp_path):
    """Run code in an interpreter without tracetui; `path` follows the hook on PYTHONPATH."""
    write("ours", INSTALLATION)
    write("libraries", LIBRARIES)
    shutil.copytree(BOOT, "ours/tracetui/boot")
    Path("project").mkdir()

    def python(code, *path, hooked=True, warning=None):
        folders = ["ours/tracetui/boot"] * hooked + ["libraries", *path]
        env = {
            "PYTHONPATH": os.pathsep.join(str(tmp_path / folder) for folder in folders),
            "PYTHONDONTWRITEBYTECODE": "1",
            OPTIONS_VARIABLE: '{"level": "step"}',
        }
        command = [bare_python, "-W", "error", "-c", code]
        done = subprocess.run(command, env=env, cwd="project", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert len(done.stderr.splitlines()) == bool(warning), done.stderr
        assert (warning or "") in done.stderr
        return done.stdout.splitlines()

    return python


@pytest.mark.parametrize("statement", ["import torch", "from torch import nn", "import torch.nn"])
def test_the_recorder_attaches_once_torch_is_whole(python, statement):
    code = f"print('before'); {statement}; import importlib, torch; importlib.reload(torch)"
    assert python(code) == ["before", ATTACHED]


def test_a_program_without_torch_sees_no_difference(python):
    code = "import sys; print(sys.path, {'json', 'tracetui', 'sitecustomize'} & set(sys.modules))"
    assert python(code) == python(code, hooked=False)


def test_looking_torch_up_does_not_use_the_hook_up(python):
    code = "from importlib.util import find_spec; print(find_spec('torch').loader.name)"
    assert python(f"{code}; import torch") == ["torch", ATTACHED]


def test_a_lazy_import_attaches_when_torch_really_loads(python):
    code = """
import sys
from importlib.util import LazyLoader, find_spec, module_from_spec
spec = find_spec("torch")
spec.loader = LazyLoader(spec.loader)
torch = sys.modules["torch"] = module_from_spec(spec)
spec.loader.exec_module(torch)
print("before")
torch.WHOLE
"""
    assert python(code) == ["before", ATTACHED]


def test_torch_keeps_its_own_loader(python):
    code = "import torch; print(type(torch.__loader__), torch.__spec__.loader is torch.__loader__)"
    assert python(code) == [ATTACHED, *python(code, hooked=False)]


def test_a_missing_torch_is_still_an_import_error(python):
    shutil.rmtree("libraries/torch")
    assert python("try: import torch\nexcept ImportError as e: print(e.name)") == ["torch"]


def test_the_users_sitecustomize_runs_and_keeps_its_name(python):
    write("site", {"sitecustomize.py": "import torch\nOWNER = 'user'"})
    assert python("import sitecustomize; print(sitecustomize.OWNER)", "site") == [ATTACHED, "user"]


def test_torch_imported_by_a_pth_file_is_not_missed(python):
    (packages,) = Path("other").glob("lib/*/site-packages")
    write(packages, {"early.pth": "import torch"})
    assert python("pass") == [ATTACHED]


def test_one_recording_inside_another_attaches_once(python):
    shutil.copytree(BOOT, "outer")
    assert python("import torch", "outer", "ours/tracetui/boot") == [ATTACHED]


def test_our_site_packages_stay_off_the_path(python):
    code = "import torch; from importlib.util import find_spec; print(find_spec('neighbour'))"
    assert python(code) == [ATTACHED, "None"]


@pytest.mark.parametrize("path", [[], ["ours"]])
@pytest.mark.parametrize(
    "code",
    [
        "import recorder, torch",
        "import torch, recorder",
        "import torch, sys; sys.path.insert(0, 'late'); import recorder",
    ],
)
def test_the_users_own_recorder_module_keeps_working(python, code, path):
    write("project/late" if "late" in code else "project", {"recorder.py": "import torch\nX = 1"})
    assert python(f"{code}; print(recorder.X)", *path) == [ATTACHED, "1"]


@pytest.mark.parametrize("first", ["import torch", "import recorder, torch", "pass"])
def test_a_script_that_imports_our_recorder_gets_the_one_that_is_attached(python, first):
    code = f"{first}; import recorder.session; print(recorder.session.RUNS)"
    assert python(code, "ours") == [ATTACHED, "[{'level': 'step'}]"]


def test_missing_packages_give_one_warning_for_the_whole_job(python):
    for name in ("msgpack", "zstandard"):
        Path(f"libraries/{name}.py").unlink()
    worker = "subprocess.run([sys.executable, '-c', 'import torch'])"
    code = f"import subprocess, sys, torch; {worker}; print('trained')"
    assert python(code, warning="-m pip install msgpack zstandard") == ["trained"]


def test_a_broken_recorder_does_not_stop_training(python):
    write("ours", {"recorder/attach.py": "raise RuntimeError('two\\nlines')"})
    assert python("import torch; print('trained')", warning="two lines") == ["trained"]


def test_the_folder_suits_old_interpreters_and_shadows_nothing():
    grammars = {
        "sitecustomize.py": (3, 4),
        "_tracetui_hook.py": (3, 7),
        "_tracetui_checkout.py": (3, 7),
        "_tracetui_changes.py": (3, 7),
    }
    assert {file.name for file in BOOT.glob("*.py")} == set(grammars)
    for name, version in grammars.items():
        ast.parse((BOOT / name).read_text(), feature_version=version)
