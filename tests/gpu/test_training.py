"""Recorded training on a real GPU."""

import contextlib

import pytest
import torch

from tests.gpu.device import DEVICE
from tests.training import LEVELS, batches, mlp, place, records_in, steps_in, summary_of, update
from tracetui.trace.records import Kind, Phase


def train(around_steps=contextlib.nullcontext, before_step=lambda model, step: None):
    model = mlp().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    data = [(inputs.to(DEVICE), targets.to(DEVICE)) for inputs, targets in batches(4)]
    with around_steps():
        for step, batch in enumerate(data):
            before_step(model, step)
            update(model, optimizer, batch)
    return [weight.detach() for weight in model.parameters()]


@pytest.mark.parametrize("level", LEVELS)
def test_recording_changes_no_bit_and_reruns_match(recorded, level):
    torch.manual_seed(0)
    plain, weights = train(), []
    a, b = (recorded(lambda _: weights.append(train()), level, name) for name in "ab")
    assert all(map(torch.equal, plain, weights[0]))
    assert summary_of(a, b).verdict.value == "identical"


@pytest.mark.parametrize("level", ["step", "layer"])
def test_no_step_synchronises(recorded, no_synchronising, level):
    path = recorded(lambda _: train(no_synchronising), level)
    assert sum(step.complete for step in steps_in(path)) == 4


@pytest.mark.parametrize("option", ["sketch", "jitter"])
def test_sketches_do_not_synchronise_and_match_the_statistics(recorded, no_synchronising, option):
    unwaited = steps_in(recorded(lambda _: train(no_synchronising), **{option: True}))[2]
    measured = steps_in(recorded(lambda _: train(), stats=True, **{option: True}))[2]
    sketches = {at: found for at in range(len(unwaited.digests)) if (found := unwaited.sketch(at))}
    assert len(sketches) > 20
    norms = [each.norm for each in sketches.values()]
    assert norms == pytest.approx(measured.stats[list(sketches), 0])


@pytest.mark.parametrize("level", ["layer", "kernel"])
def test_a_fault_on_autograds_thread_is_placed(compared, level):
    def script(is_b, _):
        def before_step(model, step):
            if step == 2:
                model.fc1.weight.register_hook(lambda gradient: gradient * (1.5 if is_b else 1.0))

        train(before_step=before_step)

    assert place(compared(script, level).first)[:2] == (2, "backward")


def test_a_side_stream_gives_the_same_digests(cuda_only, recorded):
    def on_a_side_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            train(before_step=lambda *_: torch.cuda._sleep(100_000_000))

    a, b = recorded(lambda _: train(), name="a"), recorded(on_a_side_stream, name="b")
    assert summary_of(a, b).verdict.value == "identical"


def test_ops_carry_their_kernels(cuda_only, recorded):
    step = steps_in(recorded(lambda _: train(), "kernel"))[2]
    ops = records_in(step, Kind.OP)
    products = [op for op in ops if op.name in ("aten.mm", "aten.addmm")]
    assert {op.phase for op in products} == {Phase.FORWARD, Phase.BACKWARD}
    assert all(op.kernels for op in products)
    (tanh,) = next(op for op in ops if op.name == "aten.tanh").kernels
    assert "tanh" in tanh.name
    assert tanh.stream is not None
    assert torch.version.hip or len(tanh.grid) == len(tanh.block) == 3
    assert not any("tracetui" in kernel.name for op in ops for kernel in op.kernels)


@pytest.mark.parametrize("option", [None, "stats", "sketch"])
@pytest.mark.parametrize("level", LEVELS)
def test_a_captured_model_replays_as_it_would_unrecorded(cuda_only, recorded, level, option):
    def infer(run=None):
        model, batch = mlp().cuda(), torch.ones(5, 8, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad():
            model(batch)
            if run:
                run.step()
            with torch.cuda.graph(graph):
                output = model(batch)
            batch.mul_(2)
            graph.replay()
        results.append(output.tolist())

    results = []
    torch.manual_seed(0)
    infer()
    recorded(infer, level, **({option: True} if option else {}))
    assert results[0] == results[1]
