"""Real runs of Hugging Face's Trainer, Accelerate and Lightning."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training import records_in, steps_in, summary_of
from tracetui.job.traces import open_trace
from tracetui.trace.records import Kind

ROOT = Path(__file__).parents[2]
NEEDS = {
    "accelerate": ["accelerate"],
    "lightning": ["lightning"],
    "transformers": ["accelerate", "transformers"],
}


def runs_of(name):
    for library in NEEDS[name]:
        pytest.importorskip(library, reason=f"{library} is not installed")
    return importlib.import_module(f"tests.trainers.with_{name}")


@pytest.fixture(autouse=True)
def fresh_process_state(monkeypatch):
    """The trainers keep their settings in variables and singletons."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def trained(recorded, tmp_path):
    def train(trainer, name="a", level="layer", **settings):
        models = []
        runs = runs_of(trainer)
        path = recorded(lambda _: models.append(runs.train(tmp_path, **settings)), level, name)
        return path, models[0].state_dict()

    return train


def same_weights(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


def digests_of(step, kind, slot_name):
    """Of the slots so named, in records of that kind that no other call encloses."""
    digests = iter(step.digests.tolist())
    return [
        digest
        for record in step.records
        for slot, digest in zip((*record.inputs, *record.outputs), digests, strict=False)
        if record.kind is kind and not record.nested and slot.name.endswith(slot_name)
    ]


def check_steps(steps, runs):
    assert [len(records_in(step, Kind.LOSS)) for step in steps if step.complete] == [2] * 6
    for step in steps[:6]:
        named = {(record.model, record.module) for record in records_in(step, Kind.GRADIENT)}
        assert (runs.MODEL, runs.LAYER) in named
        assert {model for model, _ in named} == {runs.MODEL}
        assert runs.LAYER in {record.module for record in records_in(step, Kind.OUTPUT)}


@pytest.mark.parametrize("trainer", NEEDS)
@pytest.mark.parametrize("variant", ["plain", "stream", "mixed"])
def test_a_step_holds_the_batches_that_it_trains_on(trained, trainer, variant):
    path, _ = trained(trainer, **{variant: True} if variant != "plain" else {})
    steps = steps_in(path)
    check_steps(steps, runs_of(trainer))
    for step in steps:
        fetched = digests_of(step, Kind.BATCH, "input_ids")
        assert fetched and fetched == digests_of(step, Kind.INPUT, "input_ids")


@pytest.mark.parametrize("trainer", NEEDS)
def test_recording_changes_no_bit_and_lines_are_the_users(trained, trainer, tmp_path):
    path, weights = trained(trainer, level="kernel", dropout=0.1, shuffle=True)
    plain = runs_of(trainer).train(tmp_path / "plain", dropout=0.1, shuffle=True)
    assert same_weights(weights, plain.state_dict())
    sources = {record.source for record in steps_in(path)[1].records if record.source}
    theirs = [each for each in sources if "tests/trainers/" not in each]
    assert [each for each in theirs if "transformers/" not in each or "trainer" in each] == []
    assert any(f"with_{trainer}.py" in each for each in sources)


# Step 3 starts the second epoch. The cause is None where the trainer resumes exactly.
RESUMES = [
    ("transformers", {"dropout": 0.1, "shuffle": True}, {"resume": 2}, None),
    ("transformers", {"dropout": 0.1}, {"resume": 3}, None),
    ("transformers", {"stream": True}, {"resume": 1}, None),
    ("transformers", {"shuffle": True}, {"resume": 1, "ignore_data_skip": True}, "data"),
    ("accelerate", {}, {"resume": 1}, None),
    ("accelerate", {"stream": True}, {"resume": 2}, None),
    ("accelerate", {"dropout": 0.1, "shuffle": True}, {"resume": 3}, None),
    ("accelerate", {"dropout": 0.1}, {"resume": 2}, "rng"),
    ("accelerate", {"shuffle": True}, {"resume": 4}, "data"),
    ("lightning", {}, {"resume": 3}, None),
    ("lightning", {"stream": True}, {"resume": 3}, None),
    ("lightning", {"dropout": 0.1}, {"resume": 3}, "rng"),
    ("lightning", {"shuffle": True}, {"resume": 4}, "data"),
]


@pytest.mark.parametrize("level", ["step", "layer", pytest.param("kernel", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("trainer", "settings", "resumed", "cause"), RESUMES, ids=str)
def test_the_verdict_on_a_resume_agrees_with_the_weights(
    trained, level, trainer, settings, resumed, cause
):
    a, weights_a = trained(trainer, "a", level, **settings)
    b, weights_b = trained(trainer, "b", level, **settings, **resumed)
    summary = summary_of(a, b)
    assert same_weights(weights_a, weights_b) == (cause is None)
    if cause is None:
        assert (summary.verdict, summary.compared.steps) == ("identical", 6 - resumed["resume"])
    else:
        assert (summary.verdict, summary.first.step) == ("diverged", resumed["resume"])
        assert summary.cause.kind == cause


def test_lightning_steps_that_the_scaler_skips_count(trained):
    runs = runs_of("lightning")
    from lightning.pytorch.plugins import MixedPrecision

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    path, _ = trained("lightning", plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert scaler.get_scale() < 2.0**22
    check_steps(steps_in(path), runs)


def test_lightning_closures_that_run_many_times_make_one_step(trained):
    class Searching(runs_of("lightning").Lit):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    path, _ = trained("lightning", kind=Searching, accumulate_grad_batches=1)
    assert [len(records_in(step, Kind.LOSS)) for step in steps_in(path) if step.complete] == [3] * 6


def test_a_wrapped_optimizer_keeps_the_name_that_it_was_given(tmp_path):
    runs_of("accelerate")
    from accelerate import Accelerator

    import recorder

    net = torch.nn.Linear(2, 2)
    model, optimizer = Accelerator(cpu=True).prepare(net, torch.optim.SGD(net.parameters()))
    with recorder.record(tmp_path / "a", model, {"main": optimizer}):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    (step,) = steps_in(tmp_path / "a")
    assert "main group 0" in {record.name for record in step.records}


@pytest.mark.slow
@pytest.mark.parametrize("trainer", NEEDS)
def test_two_ranks_under_the_command_and_resumed_under_the_api(trainer, python, tmp_path):
    runs = runs_of(trainer)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    script = [*torchrun, "-m", "tests.trainers.run", trainer, tmp_path]
    a, b = tmp_path / "a", tmp_path / "b"
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    for command in (
        [sys.executable, "-m", "tracetui", "record", "-o", a, "--", python, *script],
        [python, *script, "--resume=3", f"--record={b}"],
    ):
        subprocess.run(command, cwd=ROOT, env=os.environ | loopback, check=True, timeout=600)
    trace = open_trace(a)
    assert list(trace.ranks) == [0, 1]
    for rank in trace.ranks.values():
        check_steps([rank.read(number) for number in rank.index["step"].tolist()], runs)
    is_exact = same_weights(*(torch.load(tmp_path / f"weights-{each}.pt") for each in (None, 3)))
    # On several ranks, Lightning puts in a sampler that shuffles.
    assert is_exact or trainer == "lightning"
    summary = summary_of(a, b)
    assert summary.verdict == ("identical" if is_exact else "diverged")
    assert (summary.compared.steps, summary.compared.ranks) == (3, 2)
