"""Sketches and kept tensors give an origin a size, and an intended change's fix is `hunt`."""

import math
import shlex

import pytest
import torch
from torch import nn

from tests.training import batches, mlp, steps_in, train
from tracetui.comparison.sizes import estimated_size, exact_size
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.export import layout, text
from tracetui.report.export.json import json_summary
from tracetui.report.lines import plain
from tracetui.report.views.losses import Losses
from tracetui.trace.metadata import TensorKey
from tracetui.trace.records import Kind


def kept(tensor):
    key = TensorKey(0, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
    return tensor.contiguous().view(torch.uint8).numpy().tobytes(), key


def errors(a, b):
    gaps = b.double() - a.double()
    return (gaps.norm() / a.double().norm()).item(), gaps.abs().max().item()


def words_of(summary):
    return " ".join(" ".join(map(plain, text.document_lines(layout.build(summary), 80))).split())


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int32]
)
def test_kept_tensors_are_measured_exactly_across_dtypes(dtype):
    a = 10 * torch.randn(300, 300, generator=torch.Generator().manual_seed(0))
    b = (a * 1.01).to(dtype)
    size = exact_size(*kept(a), *kept(b))
    assert size.is_exact
    assert (size.relative, size.largest) == pytest.approx(errors(a, b))


def test_only_a_nan_or_infinity_on_one_side_is_an_infinite_error():
    a = torch.tensor([math.nan, math.inf, 4.0])
    assert exact_size(*kept(a), *kept(a + 1)).relative == 0.25
    assert exact_size(*kept(a), *kept(a.nan_to_num())).relative == math.inf
    assert exact_size(*kept(a), *kept(a[None])) is None


def test_sketches_estimate_errors_of_every_kind(recorded):
    torch.manual_seed(0)
    white, noise = torch.randn(2, 512, 96)
    shared = white + 3 * torch.randn(96)
    centred = white - white.mean(1, keepdim=True)
    one = torch.zeros_like(white).index_put((torch.tensor(5), torch.tensor(7)), torch.tensor(1.0))
    pairs = [
        *((a, a + 0.01 * error) for a in (white, shared) for error in (noise, noise[0], a, one)),
        (centred, centred + 0.01 * (noise - noise.mean(1, keepdim=True))),
        (white, white.flip(0)),
        (white[0], white[0].bfloat16()),
        (torch.ones(4096), torch.full((4096,), 1.01)),
    ]

    def script(run):
        run.mark("pairs", pairs)
        run.step()

    (step,) = steps_in(recorded(script, sketch=True))
    found = list(filter(None, map(step.sketch, range(len(step.digests)))))
    for (a, b), of_a, of_b in zip(pairs, found[::2], found[1::2], strict=True):
        size, (relative, largest) = (
            estimated_size(of_a, of_b, a.numel(), is_float=True),
            errors(a, b),
        )
        assert not size.is_exact
        assert relative / 2 < size.relative < relative * 2
        assert size.least_largest / 2 < largest < size.largest * 2


def in_bfloat16(is_b, run):
    with torch.autocast("cpu", torch.bfloat16, enabled=is_b):
        train(steps=1)


@pytest.mark.parametrize("level", ["layer", "kernel"])
@pytest.mark.parametrize("options", [{"sketch": True}, {"keep": "*"}], ids=["sketch", "keep"])
def test_an_origin_between_dtypes_has_both_errors(compared, level, options):
    summary = compared(in_bfloat16, level, record=options)
    size = json_summary(summary)["first"]["size"]
    assert 5e-4 < size["relative_error"] < 1e-2
    assert 0 < size["least_largest_error"] <= size["largest_error"] < 0.1
    assert size["exact"] == ("keep" in options)
    said = "Relative error" if size["exact"] else "Estimated from sketches: relative error"
    assert f"{said} {size['relative_error']:.2g}, largest absolute" in words_of(summary)


def test_with_neither_there_is_no_size(compared):
    assert json_summary(compared(in_bfloat16))["first"]["size"] is None


def accumulate(parts, *, divides=True):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in batches(2):
        optimizer.zero_grad()
        for x, y in zip(inputs[:4].chunk(parts), targets[:4].chunk(parts), strict=True):
            (nn.functional.mse_loss(model(x), y) / (parts if divides else 1)).backward()
        optimizer.step()


def with_attention(is_b, run):
    backend = torch.nn.attention.SDPBackend
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0)
    with torch.nn.attention.sdpa_kernel(backend.MATH if is_b else backend.FLASH_ATTENTION):
        train(mlp(layer=layer), steps=1)


def compiled(is_b, run):
    class Block(nn.LayerNorm):
        def forward(self, x):
            return nn.functional.gelu(super().forward(x))

    block = Block(16)
    train(mlp(block=torch.compile(block) if is_b else block), steps=1)


@pytest.mark.parametrize(
    ("script", "change"),
    [
        (in_bfloat16, "precision"),
        (lambda is_b, run: accumulate(2 if is_b else 1), "batch-split"),
        (with_attention, "backend"),
        pytest.param(compiled, "compile", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("level", ["step", "layer", "kernel"])
def test_the_fix_for_an_intended_change_is_the_hunt(compared, script, change, level):
    cause = json_summary(compared(script, level))["cause"]
    assert cause["intended_change"] == change
    assert "tracetui hunt --guarantee equivalent" in cause["fix"]
    command, *rest = cause["snippet"].splitlines()
    assert shlex.split(command)[:5] == ["tracetui", "hunt", "--guarantee", "equivalent", "--versus"]
    assert all(line.startswith("#") for line in rest)


def test_other_starting_weights_are_no_intended_change(compared):
    def script(is_b, run):
        torch.manual_seed(is_b)
        in_bfloat16(is_b, run)

    assert compared(script).cause.intended_change is None


def test_the_loss_of_a_step_is_the_sum_over_its_microbatches(recorded):
    whole = recorded(lambda run: accumulate(1))
    gaps = []
    for divides in True, False:
        split = recorded(lambda run, it=divides: accumulate(4, divides=it), name=f"{divides}")
        assert sum(each.kind is Kind.LOSS for each in steps_in(split)[0].records) == 4
        loss = Losses(Comparison(open_trace(whole), open_trace(split)), 0).at(0)
        gaps.append(loss.gap / loss.a)
    assert gaps == pytest.approx([0, 3], abs=1e-6)
