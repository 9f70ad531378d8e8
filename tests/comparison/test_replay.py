"""--replay: one run names the ops that disagree with themselves."""

import itertools
import threading

import pytest
import torch
from torch import nn

import recorder
from recorder.replay import replayer
from tests.training import mlp, summary_of, train
from tracetui.comparison.result import Status
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison


@pytest.fixture
def flaky_sign():
    """Make aten.sign disagree with itself in every other recorded call."""
    calls = []

    def sign(tensor):
        calls.append(None)
        return (tensor > 0).float() + (len(calls) % 4 == 3)

    library = torch.library.Library("aten", "IMPL")
    library.impl("sign", sign, "CPU")
    yield
    library._destroy()


class Signed(nn.Module):
    def forward(self, x):
        return x * x.detach().sign()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_replayed_run_names_the_op_that_disagrees_with_itself(recorded, flaky_sign):
    path = recorded(lambda _: train(mlp(signed=Signed())), "kernel", replay=True)
    comparison = Comparison(open_trace(path))
    summary = comparison.summary
    (caught,) = summary.unstable
    assert (caught.calls, caught.mismatches) == (6, 3)
    first = summary.first
    assert (summary.verdict, first.step, first.module, first.op) == (
        "diverged",
        1,
        "signed",
        "aten.sign",
    )
    assert first.difference.differing == 80
    assert (summary.cause.kind, summary.cause.confidence) == ("nondeterministic-op", "shown")
    assert comparison.tree(1, 0).status is comparison.tree(5, 0).status is Status.ORIGIN
    assert comparison.tree(2, 0).status is Status.RECORDED


def test_an_op_that_may_have_effects_is_not_run_twice(recorded):
    calls = []

    @torch.library.custom_op("tracetui_tests::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x.clone()

    def script(_):
        model = mlp()
        model.register_forward_pre_hook(lambda _, inputs: count(inputs[0]))
        train(model)

    summary = summary_of(recorded(script, "kernel", replay=True))
    assert len(calls) == 6
    assert "Not replayed in A: tracetui_tests.count." in summary.notes


def test_a_replayed_run_that_was_cut_short_proves_nothing(recorded):
    path = recorded(lambda _: train(), "kernel", replay=True)
    path.write_bytes(path.read_bytes()[:-60])
    assert summary_of(path).verdict == "inconclusive"


def test_replay_leaves_alone_a_generator_that_the_op_does_not_use(recorded, monkeypatch):
    drawn = []

    def script(run):
        run.step()
        real = replayer.copy_of

        def copy_while_another_thread_draws(values):
            thread = threading.Thread(target=lambda: drawn.append(torch.rand(1).item()))
            thread.start()
            thread.join()
            return real(values)

        monkeypatch.setattr(replayer, "copy_of", copy_while_another_thread_draws)
        torch.ones(4).sin().cos()

    recorded(script, "kernel", replay=True)
    assert len(set(drawn)) == len(drawn) > 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_replay_sees_a_race_into_fresh_memory(recorded):
    calls = itertools.count()
    library = torch.library.Library("aten", "IMPL")
    library.impl("put_", lambda self, *_, **__: self.fill_(next(calls)), "CPU")

    def script(run):
        run.step()
        torch.empty(2).put_(torch.tensor([0, 1]), torch.ones(2))
        run.step()

    try:
        assert summary_of(recorded(script, "kernel", replay=True)).first.op == "aten.put_"
    finally:
        library._destroy()


def test_a_marked_kernel_is_named_as_not_replayed(recorded):
    marked = recorder.kernel("rope")(lambda x: x.clone())

    def script(_):
        model = mlp()
        model.register_forward_pre_hook(lambda _, inputs: marked(inputs[0]))
        train(model)

    summary = summary_of(recorded(script, "kernel", replay=True))
    assert "Not replayed in A: rope." in summary.notes
    assert "some ops were not replayed" in summary.headline
