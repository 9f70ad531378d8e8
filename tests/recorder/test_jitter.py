"""--jitter moves results by one ULP at most, says so, and reaches no other recording."""

import copy
import subprocess

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import recorder
from tests.training import mlp, summary_of, train
from tracetui.job.traces import open_trace
from tracetui.trace.errors import TraceError


@pytest.fixture
def jittered(recorded):
    def run(work, name="noise", **options):
        results = []
        recorded(lambda _: results.append(work()), name=name, jitter=True, **options)
        return results[0]

    return run


def ulps(a, b):
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return (a.detach().view(bits) - b.detach().view(bits)).abs()


class Doubling(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return x * self.factor


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_outputs_and_their_gradients_move_by_one_ulp_at_most(jittered, dtype):
    special = torch.tensor([0.0, torch.inf, -torch.inf, torch.finfo(dtype).max / 2], dtype=dtype)
    x = torch.cat([torch.randn(60, 4, dtype=dtype), special.expand(20, 4)]).requires_grad_()
    incoming = torch.randn_like(x)

    def work():
        (y := Doubling().to(dtype)(x)).backward(incoming)
        return y

    y = jittered(work)
    assert torch.equal(y[60:], 2 * x[60:])
    for moved in ulps(y[:60], 2 * x[:60]), ulps(x.grad, 2 * incoming):
        assert moved.max() == 1
        assert 0.3 < moved.float().mean() < 0.95


def test_it_is_announced_once_and_marked_in_the_trace(recorded, capfd):
    path = recorded(lambda run: train(steps=2), jitter=True, jitter_seed=7)
    assert capfd.readouterr().err.count("--jitter is on (seed 7)") == 1
    header = open_trace(path).ranks[0].header
    assert (header.jitter, header.sketch) == (7, True)


def test_the_seed_or_else_the_path_chooses_the_noise(jittered):
    def weight(name, **options):
        return jittered(lambda: train(steps=2).fc1.weight, name, **options)

    assert torch.equal(weight("a", jitter_seed=0), weight("b", jitter_seed=0))
    assert not torch.equal(weight("a", jitter_seed=0), weight("a", jitter_seed=1))
    assert not torch.equal(weight("a"), weight("b"))


def test_it_draws_from_no_generator_and_ends_with_its_block(recorded):
    states = []

    def script(run):
        train(mlp(drop=nn.Dropout()), steps=2)
        states.append(torch.get_rng_state())

    before = recorded(script, name="before")
    recorded(script, name="noise", jitter=True)
    assert summary_of(before, recorded(script, name="after")).verdict.value == "identical"
    assert torch.equal(states[0], states[1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replica_and_a_recomputation_get_the_same_noise(jittered, reentrant):
    plain, x = mlp(), torch.randn(32, 8, requires_grad=True)
    recomputed, undisturbed = copy.deepcopy(plain), copy.deepcopy(plain)

    def work():
        plain(x).square().sum().backward()
        checkpoint(recomputed, x, use_reentrant=reentrant).square().sum().backward()

    jittered(work)
    undisturbed(x).square().sum().backward()
    assert torch.equal(plain.fc1.weight.grad, recomputed.fc1.weight.grad)
    assert not torch.equal(plain.fc1.weight.grad, undisturbed.fc1.weight.grad)


def test_views_whole_numbers_and_the_transforms_of_data_stay(jittered):
    class Positions(Doubling):
        def forward(self, x):
            return {"at": torch.arange(100.0), "pair": (x, x * self.factor)}

    x = torch.randn(100)
    with torch.inference_mode():
        found, transformed = jittered(lambda: (Positions()(x), nn.Tanh()(x)))
    assert torch.equal(found["at"], torch.arange(100.0))
    assert found["pair"][0] is x
    assert ulps(found["pair"][1], 2 * x).max() == 1
    assert torch.equal(transformed, x.tanh())


def test_a_run_with_nothing_to_move_is_told_so(recorded, capfd):
    recorded(lambda run: run.step(), jitter=True)
    assert "adds no noise" in capfd.readouterr().err


def test_it_is_refused_where_bits_are_compared(recorded, tmp_path):
    noise = recorded(lambda run: train(steps=1), jitter=True)
    with pytest.raises(TraceError, match="--jitter changed the bits"):
        recorded(lambda run: train(steps=1), name="b", against=noise)
    for options in {"against": noise}, {"replay": True}:
        with pytest.raises(ValueError, match="jitter does not go with"):
            recorder.record(tmp_path / "b.trace", jitter=True, **options)
    with pytest.raises(ValueError, match="needs jitter"):
        recorder.record(tmp_path / "b.trace", jitter_seed=1)


SCRIPT = """\
import torch
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    model(torch.randn(4, 8)).square().sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_a_recording_started_under_it_is_an_ordinary_one(tmp_path, programs_on_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    inner = "tracetui record -o {} -- python train.py"
    outer = f"tracetui record -o noise --jitter -- sh -c 'python train.py; {inner.format('b')}'"
    subprocess.run(f"{inner.format('a')} && {outer}", shell=True, cwd=tmp_path, check=True)
    assert open_trace(tmp_path / "noise").ranks[0].header.jitter is not None
    assert summary_of(tmp_path / "a", tmp_path / "b").verdict.value == "identical"
