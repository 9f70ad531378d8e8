"""Ops that leave a part of their result unwritten, against differences that heal."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.diagnose.jobs import Layer
from tests.training import mlp, poisoned, train

LEFTOVER = {"value": 0.0, "noise": 0.0}


def leftover(*shape):
    """What `at::empty` gives a kernel."""
    return torch.from_numpy(np.full(shape, LEFTOVER["value"], np.float32))


def attention(library, name):
    """As FlashAttention 2 without dropout: its generator's state is never written."""

    @torch.library.custom_op(f"{library}::{name}_forward", mutates_args=())
    def forward(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        return x * 2, x + 1, x.new_zeros(0), leftover(2)

    @torch.library.custom_op(f"{library}::{name}_gradient", mutates_args=())
    def backward(gradient: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        return gradient * 2 + LEFTOVER["noise"]

    forward.register_autograd(
        lambda context, gradient, *_: backward(gradient, *context.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[3]),
    )
    return lambda x: forward(x)[0]


UNKNOWN, FLASH = attention("tracetui_unknown", "attend"), attention("flash_attn", "_flash_attn")


@torch.library.custom_op("tracetui_unknown::padded", mutates_args=())
def padded(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, leftover(3, x.shape[1])])


def with_padding(function):
    return lambda x: x + function(padded(x.detach()).sin())


@pytest.fixture
def compare(compared, monkeypatch):
    def compare(function, *, noise=0.0, **options):
        def script(is_b, _):
            monkeypatch.setitem(LEFTOVER, "value", 1.0 + is_b)
            monkeypatch.setitem(LEFTOVER, "noise", noise * is_b)
            train(mlp(inner=Layer(function)), steps=2)

        return compared(script, "kernel", **options)

    return compare


@pytest.mark.parametrize(
    "function",
    [
        UNKNOWN,
        with_padding(lambda rows: rows[:5]),
        with_padding(lambda rows: rows[torch.arange(5)]),
        with_padding(lambda rows: rows.where(torch.arange(8)[:, None] < 5, 0).sum(0)),
    ],
    ids=["given back to its library", "cut off", "left out", "masked"],
)
def test_what_differs_and_is_never_computed_with_is_a_note(compare, function):
    summary = compare(function)
    assert summary.verdict == "identical", summary.headline
    assert any("tracetui_unknown." in note for note in summary.notes)


@pytest.mark.parametrize(
    ("function", "heals"),
    [
        (lambda rows: (rows * 1e-20 + 1).mean(0), True),
        (lambda rows: rows.mean(0), False),
        (lambda rows: torch.ones(()).where(rows > 0.87, 1).mean(0), True),
        (lambda rows: torch.ones(2)[(rows > 0.87).long()].mean(0), True),
    ],
    ids=["rounded away", "summed", "a condition", "an index"],
)
def test_what_is_computed_with_is_a_divergence(compare, function, heals):
    summary = compare(with_padding(function))
    assert (summary.verdict, summary.first.op) == ("diverged", "tracetui_unknown.padded")
    assert summary.first.healed is heals


def test_a_race_in_flash_attentions_backward_is_not_blamed_on_its_unwritten_state(compare):
    first = compare(FLASH, noise=1e-3).first
    assert (first.op, first.inputs_match) == ("flash_attn._flash_attn_gradient", True)


groups_on_cpu = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="_grouped_mm does not run on the CPU"
)


class Experts(nn.Module):
    """Three rows lie past the last offset, in the results and in the gradients."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 16, 16))
        self.act = nn.Tanh()

    def forward(self, x):
        offsets = torch.tensor([2, 5], dtype=torch.int32)
        rows = torch._grouped_mm(torch.cat([x, torch.zeros(3, 16)]), self.weight, offsets)
        return torch._grouped_mm(self.act(rows), self.weight, offsets)[:5]


@groups_on_cpu
@pytest.mark.parametrize("replay", [False, True])
def test_the_rows_that_grouped_mm_leaves_are_a_note(compared, replay):
    def script(is_b, _):
        with poisoned(0x3C + is_b):
            train(mlp(experts=Experts()), steps=2)

    summary = compared(script, "kernel", record={"replay": replay})
    assert summary.verdict == "identical", summary.headline
    assert any("aten._grouped_mm" in note for note in summary.notes)


@groups_on_cpu
def test_those_rows_count_in_what_a_model_returns(compared):
    def script(is_b, _):
        weight, offsets = torch.randn(1, 16, 16), torch.tensor([2], dtype=torch.int32)
        model = nn.Sequential(
            nn.Linear(8, 16), Layer(lambda x: torch._grouped_mm(x, weight, offsets))
        )
        with poisoned(0x3C + is_b), torch.no_grad():
            model(torch.ones(5, 8))

    assert compared(script, "kernel").verdict == "diverged"
