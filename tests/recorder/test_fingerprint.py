import importlib
import json
import os
import shutil
import subprocess
import sys
from operator import attrgetter
from types import ModuleType, SimpleNamespace

import pytest
import torch
import zstandard
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader

import recorder
from recorder.fingerprint import code, context, machine, process
from recorder.probes import fingerprint as probe
from recorder.torch_compat import features
from recorder.torch_compat import inductor as private
from tests.training import batches, mlp, train, update
from tracetui.cli import main
from tracetui.diagnose.fingerprint import RULES, _fits
from tracetui.job.traces import open_trace


def fingerprint(path):
    return open_trace(path).ranks[0].fingerprint


def script(rate=0.1, dropout=0.1, batch_size=1, autocast=False):
    model = mlp(drop=nn.Dropout(dropout))
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for batch in DataLoader(batches(2), batch_size=batch_size):
        with torch.autocast("cpu", enabled=autocast):
            update(model, optimizer, batch)


@pytest.mark.parametrize(
    ("change", "keys"),
    [
        ({}, []),
        ({"rate": 0.2}, ["optimizer.SGD.lr"]),
        ({"dropout": 0.2}, ["model.Sequential.structure"]),
        ({"batch_size": 2}, ["loader.batch_size"]),
        ({"autocast": True}, ["autocast.cpu"]),
    ],
)
def test_each_change_shows_under_its_own_key(compared, change, keys):
    summary = compared(lambda is_b, _: script(**(change if is_b else {})))
    assert [each.key for each in summary.fingerprint] == keys


def test_the_comparison_has_a_rule_for_every_key(recorded):
    found = fingerprint(recorded(lambda _: script()))
    assert found["package.pytest"] == pytest.__version__
    assert (found["layout.world_size"], found["model.Sequential.parameters"]) == (1, 212)
    assert [key for key in found if not any(_fits(rule, key) for rule in RULES[:-1])] == []


def test_variables_go_by_allowlist(monkeypatch):
    for name in "NCCL_PROTO", "TORCH_HUB_TOKEN", "MY_ADDRESS", "TORCHELASTIC_RUN_ID":
        monkeypatch.setenv(name, "Simple")
    found = process.environment()
    assert (found["env.NCCL_PROTO"], found["env.TORCH_HUB_TOKEN"]) == ("Simple", "***")
    assert not {"env.MY_ADDRESS", "env.TORCHELASTIC_RUN_ID"} & found.keys()


@pytest.mark.parametrize("given", ["", "{", "[]", "[1]", '"text"'])
def test_the_launchers_command_is_used_when_it_is_one(monkeypatch, given):
    monkeypatch.setattr(sys, "orig_argv", ["python", "t.py", "a b"])
    monkeypatch.setenv("TRACETUI_COMMAND", given)
    assert process.command() == {"command": "python t.py 'a b'"}
    monkeypatch.setenv("TRACETUI_COMMAND", json.dumps(["sh", "go.sh"]))
    assert process.command() == {"command": "sh go.sh", "command.process": "python t.py 'a b'"}


def test_reading_it_draws_nothing_and_starts_no_device():
    before = recorder.rng_state(), torch.cuda.is_initialized()
    assert context.fingerprint()["version.torch"] == torch.__version__
    assert (recorder.rng_state(), torch.cuda.is_initialized()) == before


@pytest.mark.slow
def test_reading_it_imports_nothing():
    program = """
import sys
from recorder.fingerprint import code, context, process
before = set(sys.modules)
context.fingerprint(), code.Imports().describe_new(), context.inductor(), process.command()
print(sorted(sys.modules.keys() - before))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_a_gpu_is_described_once_it_is_in_use(monkeypatch):
    gpu = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(machine, "cuda_is_up", lambda: True)
    monkeypatch.setattr(machine, "_gpus", {0})
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    found = machine.machine()
    keys = "gpu.model", "gpu.capability", "gpu.sm_count", "gpu.uuid"
    assert [found[key] for key in keys] == ["H100", "9.0", 132, None]


def test_describing_a_model_runs_none_of_it():
    class Noise(nn.Module):
        def forward(self, tensor):
            return tensor + torch.rand(())

    model = parametrize.register_parametrization(nn.Linear(2, 2), "bias", Noise())
    before = recorder.rng_state()
    assert probe.describe_model("M", model, lambda each: each.shape)["model.M.parameters"] == 6
    assert recorder.rng_state() == before


def test_a_part_that_fails_is_left_out_and_the_recording_goes_on(recorded, monkeypatch):
    monkeypatch.setattr(probe, "describe_model", lambda *_: 1 / 0)
    monkeypatch.setattr(process, "environment", lambda: 1 / 0)
    found = fingerprint(recorded(lambda _: train(steps=2)))
    assert "optimizer.Adam.lr" in found and "model.Sequential.structure" not in found


def test_imports_are_described_as_they_turn_up(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    (site / "other_name-1.5.dist-info").mkdir(parents=True)
    (site / "other_name-1.5.dist-info" / "top_level.txt").write_text("an_installed_one\n")
    (site / "an_installed_one.py").write_text("def __getattr__(name): raise AttributeError")
    (tmp_path / "a_users_one.py").write_text("WIDTH = 3")
    monkeypatch.syspath_prepend(site)
    monkeypatch.syspath_prepend(tmp_path)

    class Lazy(ModuleType):
        def __getattribute__(self, name):
            raise AssertionError("the fingerprint woke a lazy module")

    imports = code.Imports()
    imports.describe_new()
    with monkeypatch.context() as patch:
        for name in "an_installed_one", "a_users_one":
            importlib.import_module(name)
            patch.setitem(sys.modules, name, sys.modules.pop(name))
        patch.setitem(sys.modules, "a_lazy_one", Lazy("a_lazy_one"))
        news = imports.describe_new()
    assert news == {
        "package.an_installed_one": "1.5",
        "code.a_users_one": code.short_hash(b"WIDTH = 3"),
    }


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_is_read_without_writing_to_it(tmp_path):
    def read(text):
        (tmp_path / "t.py").write_text(text)
        return code.checkout.__wrapped__(str(tmp_path))

    def run_git(*arguments):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *who, *arguments], cwd=tmp_path, text=True).strip()

    run_git("init", "-q")
    assert read("lr = 1\n") == {}
    run_git("add", "t.py")
    run_git("commit", "-qm", "Start")
    index = (tmp_path / ".git" / "index").read_bytes()
    assert read("lr = 1\n") == {"git.commit": run_git("rev-parse", "HEAD"), "git.changes": "none"}
    texts = "lr = 1\n", "lr = 2\n", "lr = 3\n", "password = 'a'\n", "password = 'b'\n"
    assert len({read(text)["git.changes"] for text in texts}) == 4
    assert (tmp_path / ".git" / "index").read_bytes() == index


def test_a_git_that_hangs_or_is_missing_is_passed_over(tmp_path, monkeypatch):
    sleep = shutil.which("sleep")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert code.checkout.__wrapped__(".") == {}
    (tmp_path / "git").write_text(f"#!/bin/sh\necho abc\nexec {sleep} 20\n")
    (tmp_path / "git").chmod(0o755)
    monkeypatch.setattr(code, "GIT_SECONDS", 0.1)
    assert code.checkout.__wrapped__(".") == {}


@pytest.mark.slow
def test_inductors_private_names_are_where_we_look():
    importlib.import_module(features.COMPILER)
    config = sys.modules[private.INDUCTOR_CONFIG]
    newer = () if torch.__version__ >= (2, 10) else ("deterministic",)
    for name in set(private.INDUCTOR_OPTIONS).difference(newer):
        assert isinstance(attrgetter(name)(config), bool), name


LEAKY = """
import os, sys, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
optimizer.defaults["api_key"] = optimizer.param_groups[0]["api_key"] = sys.argv[2]
optimizer.param_groups[0]["name"] = os.environ["HF_TOKEN"]
model(torch.ones(2)).sum().backward()
optimizer.step()
"""


def test_no_token_reaches_a_trace_a_dump_or_an_export(
    tmp_path, monkeypatch, capfd, recorded, python
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(LEAKY)
    variables = {"HF_TOKEN": f"hf_SESAME{'a' * 28}", "TORCH_HUB_TOKEN": "SESAME"}
    command = [python, "train.py", "--token", "SESAME-1", "wandb.key=SESAME-2"]
    record = [sys.executable, "-m", "tracetui", "record", "-o", "a.trace", "--"]
    subprocess.run([*record, *command], env=os.environ | variables, check=True)
    recorded(lambda _: train(nn.Linear(8, 4), steps=1), name="b")

    first, *frames = (tmp_path / "a.trace").read_bytes().split(zstandard.FRAME_HEADER)
    opened = (zstandard.ZstdDecompressor().decompressobj() for _ in frames)
    plain = first + b"".join(
        each.decompress(zstandard.FRAME_HEADER + frame)
        for each, frame in zip(opened, frames, strict=True)
    )
    assert b"--token '***'" in plain and b"SESAME" not in plain

    assert main(["dump", "a.trace"]) == 0
    for kind in "text", "md", "json", "html":
        assert main(["a.trace", "b.trace", "--export", "-", "--format", kind]) == 1
    printed = "".join(capfd.readouterr())
    assert "TORCH_HUB_TOKEN" in printed and "SESAME" not in printed
