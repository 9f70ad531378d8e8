"""Each kind of change in one process: equivalent as it should be, and placed when it has a bug."""

from functools import partial

import pytest
import torch

from tests.equivalence import language_model as lm
from tests.equivalence.language_model import Training

PLAIN, LOW = Training(), Training(dtype=torch.bfloat16)
EXPERTS = Training(lm.experts())
DECAYING = Training(optimizer=partial(lm.OwnAdamW, decay=0.1))
slow = partial(pytest.param, marks=pytest.mark.slow)


def compiled(model, wrong_scale=False):
    lm.written_out(wrong_scale=wrong_scale)(model)
    return torch.compile(model, backend="aot_eager")


HARMLESS = [
    slow(PLAIN, Training(lm.Functional), id="functional"),
    slow(PLAIN, Training(lm.reordered), id="rows of q and k reordered"),
    slow(PLAIN, Training(parts=2, optimizer=lm.MasterWeights), id="master weights"),
    pytest.param(PLAIN, Training(parts=4), id="accumulation"),
    slow(PLAIN, Training(lm.written_out()), id="attention kernel"),
    pytest.param(PLAIN, Training(lm.packed()), id="fused"),
    pytest.param(PLAIN, Training(lm.Port), id="port"),
    slow(PLAIN, Training(optimizer=lm.OwnAdamW), id="optimizer"),
    slow(PLAIN, Training(lm.packed(by_head=True)), id="fused head by head"),
    slow(Training(lm.packed()), PLAIN, id="unfused"),
    slow(Training(lm.packed()), Training(lm.Port), id="fused against a port"),
    slow(Training(tied=True), Training(tied=True, parts=2), id="tied"),
    slow(PLAIN, Training(lm.custom_backward()), id="custom backward"),
    slow(EXPERTS, Training(lm.experts(stacked=True)), id="stacked experts"),
    slow(LOW, Training(dtype=torch.bfloat16, parts=4), id="accumulation in bfloat16"),
    slow(PLAIN, Training(compiled), id="compiled"),
    slow(PLAIN, Training(compiled, dtype=torch.bfloat16), id="compiled in bfloat16"),
]


@pytest.mark.parametrize(("a", "b"), HARMLESS)
def test_another_way_to_compute_the_same_is_equivalent(bench, a, b):
    summary = bench.compare(a, b)
    assert summary["verdict"] == "equivalent", summary["headline"]
    assert summary["first"] is summary["cause"] is None
    assert summary["coverage"]["elements"] == sum(p.numel() for p in a.model().parameters())


def case(name, b, phase, module, pattern, a=PLAIN, step=0, param=pytest.param):
    return param(a, b, (step, phase, module, pattern), id=name)


FAULTY = [
    case(
        "frozen",
        Training(lambda m: m.last.requires_grad_(False) and None),
        "backward",
        "last",
        "gradient-missing",
        param=slow,
    ),
    case(
        "reordered, and a bug",
        Training(partial(lm.reordered, wrong_scale=True)),
        "forward",
        "layers.1.attention",
        "forward-differs",
        param=slow,
    ),
    case("mean of means", Training(parts=4, divisor="own"), "forward", None, "loss-differs"),
    case(
        "attention scale",
        Training(lm.written_out(wrong_scale=True)),
        "forward",
        "layers.1.attention",
        "forward-differs",
    ),
    case(
        "fused in another order",
        Training(lm.packed(swapped=True)),
        "forward",
        "layers.0.attention",
        "forward-differs",
    ),
    case(
        "not transposed",
        Training(partial(lm.Port, forgets_one=True)),
        "forward",
        "layers.1.attention.v",
        "forward-differs",
    ),
    case(
        "custom backward",
        Training(lm.custom_backward(is_whole=False)),
        "backward",
        "layers.0.feed.1",
        "backward-differs",
    ),
    case(
        "weight decay",
        DECAYING,
        "optimizer",
        "words",
        "update-differs",
    ),
    case("clipping", Training(clip=0.1), "optimizer", "head", "gradient-changed", param=slow),
    case(
        "no zero_grad",
        Training(clears=False),
        "backward",
        "head",
        "not-cleared",
        step=1,
        param=slow,
    ),
    case(
        "expert scores",
        Training(lm.experts(stacked=True, is_scored=False)),
        "forward",
        "layers.1.feed",
        "forward-differs",
        EXPERTS,
        param=slow,
    ),
    case(
        "untied",
        Training(
            lambda m: setattr(m.words, "weight", torch.nn.Parameter(m.head.weight.detach().clone()))
        ),
        "backward",
        "words",
        "not-tied",
        Training(tied=True),
        param=slow,
    ),
    case(
        "compiled",
        Training(partial(compiled, wrong_scale=True)),
        "forward",
        "",
        "forward-differs",
        param=slow,
    ),
]


@pytest.mark.parametrize(("a", "b", "expected"), FAULTY)
def test_a_bug_is_placed_in_the_names_of_a(bench, a, b, expected):
    summary = bench.compare(a, b)
    assert summary["verdict"] == "diverged", summary["headline"]
    first = summary["first"]
    assert (
        first["step"],
        first["phase"],
        first["module"],
        summary["equivalence"]["pattern"],
    ) == expected
    assert first["distance"] >= 8 * first["floor"] > 0


def test_a_loss_that_was_not_divided_is_a_factor_of_the_microbatches(bench):
    summary = bench.compare(PLAIN, Training(parts=4, divisor="none"))
    assert (summary["first"]["phase"], summary["first"]["scale"]) == ("backward", 4)
    assert summary["first"]["distance"] == pytest.approx(3)
    assert (
        "B's gradients are 4.00 times A's, which is the 4 microbatches of B." in summary["headline"]
    )


def test_an_update_that_differs_names_the_hyperparameter(bench):
    summary = bench.compare(PLAIN, DECAYING)
    assert "weight_decay is 0.01 in A and 0.1 in B" in summary["cause"]["evidence"]


@pytest.mark.slow
def test_bfloat16_takes_its_own_floor_and_says_what_it_hides(bench):
    summary = bench.compare(PLAIN, LOW, noisy=LOW)
    assert summary["verdict"] == "equivalent"
    assert summary["equivalence"]["precision"] == "bfloat16"
    assert summary["equivalence"]["noise"][0]["side"] == "B"
    too_fine = bench.compare(PLAIN, LOW)
    assert too_fine["verdict"] == "inconclusive"
    assert too_fine["problem_details"][0]["code"] == "noise-too-fine"


def inference(change=None, rows=8):
    def run():
        model = Training(change).model().eval()
        with torch.no_grad():
            for tokens, _ in lm.batches(2):
                for part in tokens.split(rows):
                    model(part)

    return run


@pytest.mark.parametrize("rows", [8, slow(2)])
def test_in_inference_the_outputs_decide_whatever_the_batch_size(bench, rows):
    a = inference()
    same = bench.compare(a, inference(lm.written_out(), rows))
    assert (same["verdict"], same["compared"]["steps"]) == ("equivalent", 2)
    assert same["equivalence"]["sensitivity"][0]["quantity"] == "output"
    wrong = bench.compare(a, inference(lm.written_out(wrong_scale=True), rows))
    assert (wrong["verdict"], wrong["first"]["module"]) == ("diverged", "layers.1.attention")
