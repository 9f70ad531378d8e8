import json
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import recorder
from recorder import determinism
from recorder.fingerprint import machine
from tests.training import train
from tracetui.job.guarantees import check
from tracetui.job.launchers import PLACE_VARIABLES
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import Guarantee

UNSEEDED = 2**63 + 12345
ALGORITHMS = "torch.deterministic_algorithms"


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    monkeypatch.setattr(determinism.mode, "guarantee", None)
    monkeypatch.setattr(determinism.mode, "late", {})
    monkeypatch.setattr(determinism.mode, "unreached", set(), raising=False)
    monkeypatch.setattr(determinism.mode, "seeded_python", False)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = False


def draws():
    return torch.rand(1).item(), random.random(), np.random.rand()


def about(problems, word):
    return [each for each in problems if word in each]


def fingerprint(path):
    return open_trace(path).ranks[0].fingerprint


def python(*arguments, **options):
    variables = {**os.environ, "PYTHONPATH": str(Path(recorder.__file__).parents[1])}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=variables, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_it_seeds_every_generator_and_sets_the_switches():
    torch.backends.cudnn.benchmark = True
    recorder.deterministic(7)
    first = draws()
    recorder.deterministic(7)
    assert draws() == first
    recorder.deterministic(None)
    assert set(draws()).isdisjoint(first)
    assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    "bad", [{"seed": -1}, {"seed": 2**32}, {"seed": "0"}, {"seed": True}, {"guarantee": "all"}]
)
def test_a_bad_argument_changes_nothing(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        recorder.deterministic(**bad)
    assert not torch.are_deterministic_algorithms_enabled() and "NCCL_ALGO" not in os.environ


def test_a_reshard_needs_no_slow_kernels():
    recorder.deterministic(guarantee="reshard")
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_seed_after_the_weights_were_drawn_is_too_late():
    torch.manual_seed(UNSEEDED)
    assert not about(recorder.deterministic(), "seed came too late")
    torch.manual_seed(UNSEEDED)
    torch.nn.Linear(2, 2)
    assert about(recorder.deterministic(), "seed came too late")


def test_a_variable_that_was_already_read_is_reported_and_fails_the_check(recorded, capsys):
    (late,) = about(recorder.deterministic(guarantee="cluster"), "OMP_NUM_THREADS")
    assert "torch is imported" in late and late in capsys.readouterr().err
    path = recorded(lambda run: train(steps=1))
    assert open_trace(path).ranks[0].header.guarantee is Guarantee.CLUSTER
    broken = [c for c in check(fingerprint(path), Guarantee.CLUSTER) if c.status == "broken"]
    assert [each.requirement.key for each in broken] == ["env.OMP_NUM_THREADS"]


def test_nccl_reads_its_variables_when_the_group_is_made(monkeypatch):
    monkeypatch.setattr(machine, "group_is_up", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 8)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: "nccl")
    os.environ["NCCL_NVLS_ENABLE"] = "1"
    problems = recorder.deterministic()
    assert about(problems, "NCCL_ALGO came too late, as the process group exists")
    assert about(problems, "NCCL_NVLS_ENABLE is '1', and was left so")


def test_flash_attention_is_made_deterministic_through_transformers(monkeypatch):
    for name in "transformers", "flash_attn":
        monkeypatch.setitem(sys.modules, name, SimpleNamespace())
    assert not about(recorder.deterministic(), "Flash")
    assert os.environ["FLASH_ATTENTION_DETERMINISTIC"] == "1"
    os.environ["FLASH_ATTENTION_DETERMINISTIC"] = "0"
    assert about(recorder.deterministic(), "FLASH_ATTENTION_DETERMINISTIC is '0'")


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_flash_attention_beyond_its_reach_is_reported_once(
    monkeypatch, recorded, capsys, is_imported_first
):
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    if is_imported_first:
        monkeypatch.setitem(sys.modules, "flash_attn_interface", SimpleNamespace())
    assert bool(about(recorder.deterministic(), "FlashAttention")) == is_imported_first
    monkeypatch.setitem(sys.modules, "flash_attn_interface", SimpleNamespace())
    recorded(lambda run: train(steps=3), "step")
    assert capsys.readouterr().err.count("deterministic=True") == 1


@pytest.mark.parametrize("is_built", [False, True])
def test_transformer_engine_is_in_time_until_its_attention_is_built(monkeypatch, is_built):
    class DotProductAttention:
        deterministic = False

    engine = SimpleNamespace(DotProductAttention=DotProductAttention)
    for name in "transformer_engine", "transformer_engine.pytorch":
        monkeypatch.setitem(sys.modules, name, engine)
    engine.built = is_built and type("Subclass", (DotProductAttention,), {})()
    assert bool(about(recorder.deterministic(), "NVTE")) == is_built
    assert ("NVTE_ALLOW_NONDETERMINISTIC_ALGO" in determinism.mode.late) == is_built


def switch_off_at_2(step):
    if step == 2:
        torch.use_deterministic_algorithms(False)


def test_a_script_that_switches_back_is_noticed_and_obeyed(recorded, capsys):
    recorder.deterministic()
    path = recorded(lambda run: train(before_step=switch_off_at_2))
    assert capsys.readouterr().err.count(f"has set {ALGORITHMS} to False by step 2") == 1
    assert fingerprint(path)[f"changed.{ALGORITHMS}"] == "False from step 2"
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_option_overrules_the_script(recorded, capsys):
    original, seen = torch.use_deterministic_algorithms, []

    def before_step(step):
        seen.append((torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark))
        torch.backends.cudnn.benchmark = True
        torch.use_deterministic_algorithms(False)
        assert torch.are_deterministic_algorithms_enabled()
        with pytest.warns(UserWarning, match="deterministic implementation"):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    path = recorded(lambda run: train(steps=3, before_step=before_step), deterministic=True)
    assert seen == [(2, False)] * 3
    assert "test_deterministic.py:" in fingerprint(path)[f"overruled.{ALGORITHMS}"]
    assert capsys.readouterr().err.count("overruled") == 2
    assert torch.use_deterministic_algorithms is original


def test_the_option_keeps_the_scripts_own_warn_only(recorded):
    def script(run):
        torch.use_deterministic_algorithms(False)
        torch.use_deterministic_algorithms(True, warn_only=True)
        train(steps=2)

    assert fingerprint(recorded(script, deterministic=True))["torch.deterministic_warn_only"]


@pytest.mark.parametrize(
    ("seed", "options", "is_seeded_anew"),
    [(UNSEEDED, {}, True), (5, {}, False), (UNSEEDED, {"guarantee": "resume"}, False)],
)
def test_the_option_keeps_the_scripts_seeds_and_checkpoint(tmp_path, seed, options, is_seeded_anew):
    torch.manual_seed(seed)
    random.seed(5)
    before = recorder.rng_state()
    with recorder.record(tmp_path / "a.trace", deterministic=True, **options):
        assert (recorder.rng_state() != before) == is_seeded_anew
        assert torch.initial_seed() == (0 if is_seeded_anew else seed)


@pytest.mark.slow
def test_importing_changes_nothing_and_an_early_call_is_in_time():
    code = """
import json, os, sys
before = dict(os.environ)
import recorder
assert "torch" not in sys.modules and dict(os.environ) == before
problems = recorder.deterministic(guarantee="cluster")
import torch
from recorder.fingerprint.context import fingerprint
print(json.dumps([problems, torch.get_num_threads(), fingerprint().get("env.PYTHONHASHSEED")]))
"""
    (problem,), threads, hash_seed = json.loads(python("-c", code).stdout)
    assert "PYTHONHASHSEED came too late" in problem and "export PYTHONHASHSEED=0" in problem
    assert (threads, hash_seed) == (1, None)


CARELESS = """
import random, sys
import numpy as np
if "own" in sys.argv:
    random.seed(5), np.random.seed(5)
import torch
if "own" in sys.argv:
    torch.manual_seed(5)
torch.use_deterministic_algorithms(False)
print(random.random(), np.random.rand(), torch.rand(1).item(), hash("a"))
model = torch.nn.Linear(2, 2)
model(torch.randn(2)).sum().backward()
torch.optim.SGD(model.parameters()).step()
"""


@pytest.mark.parametrize(("argument", "seed"), [("none", 0), ("own", 5)])
@pytest.mark.slow
def test_the_flag_seeds_what_the_script_does_not(tmp_path, argument, seed):
    (tmp_path / "train.py").write_text(CARELESS)
    record = ["-m", "tracetui", "record", "-o", "a.trace", "--deterministic", "--"]
    done = python(*record, sys.executable, "train.py", argument, cwd=tmp_path)
    os.environ["PYTHONHASHSEED"] = "0"
    assert list(map(json.loads, done.stdout.split())) == [
        random.Random(seed).random(),
        np.random.RandomState(seed).rand(),
        torch.rand(1, generator=torch.Generator().manual_seed(seed)).item(),
        int(python("-c", "print(hash('a'))").stdout),
    ]
    found = fingerprint(tmp_path / "a.trace")
    assert found["seed.python"] == found["seed.numpy"] == "seeded"
    assert found[f"overruled.{ALGORITHMS}"] == "train.py:9" and "too late" not in done.stderr
    assert {each.status.value for each in check(found, Guarantee.RERUN)} == {"met"}


@pytest.mark.parametrize("variable", sorted({rank for rank, _ in PLACE_VARIABLES}))
def test_each_launchers_rank_is_the_seed(variable, tmp_path):
    # mpirun in a SLURM job leaves all ranks of a node with one SLURM_PROCID.
    os.environ.update({"SLURM_PROCID": "0", variable: "3"})
    torch.manual_seed(UNSEEDED)
    with recorder.record(tmp_path / "a", deterministic=True):
        assert torch.initial_seed() == 3

    boot = Path(recorder.__file__).parents[1] / "tracetui" / "boot"
    os.environ["TRACETUI_RECORD"] = '{"deterministic": true}'
    program = "import _tracetui_hook as hook, random; hook.install(); print(random.random())"
    assert float(python("-S", "-c", program, cwd=boot).stdout) == random.Random(3).random()
