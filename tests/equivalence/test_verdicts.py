"""What is `diverged` for another reason than a bug, what is `inconclusive`, and the options."""

import json
from functools import partial

import pytest
import torch
from torch import nn

import tracetui
from tests.equivalence import language_model as lm
from tests.equivalence.language_model import Training
from tracetui.cli import main

small = partial(Training, depth=1)
PLAIN, SPLIT, WRONG = small(), small(parts=2), small(lm.written_out(wrong_scale=True))


def reason(summary):
    assert summary["verdict"] == "inconclusive", summary["headline"]
    return summary["problem_details"][0]


def test_equal_bits_are_identical_and_need_no_noise(bench):
    assert bench.compare(PLAIN, small(), runs=0)["verdict"] == "identical"


def test_with_no_noise_the_distances_are_shown_with_the_command_for_the_floor(bench):
    summary = bench.compare(PLAIN, WRONG, runs=0)
    assert reason(summary)["code"] == "no-noise"
    assert "tracetui record -o noise-1.trace --jitter --max-steps 2 -- " in summary["problems"][0]
    furthest = summary["equivalence"]["deciding"]
    assert (furthest["floor"], furthest["grade"]) == (None, "unjudged")
    assert furthest["distance"] > 0.1


@pytest.mark.slow
def test_traces_without_sketches_get_the_command_that_hunts(bench):
    sides = bench.record(PLAIN), bench.record(SPLIT, sketch=False)
    found = reason(tracetui.compare(*sides, guarantee="equivalent"))
    assert (found["code"], found["data"]["side"]) == ("no-sketches", "B")
    assert "tracetui hunt --guarantee equivalent --versus" in found["text"]


def test_other_weights_diverge_at_the_start_with_no_noise(bench):
    summary = bench.compare(PLAIN, small(seed=1), runs=0)
    assert (summary["first"]["phase"], summary["cause"]["kind"]) == ("init", "init")


def test_other_data_diverges_in_the_data(bench):
    summary = bench.compare(PLAIN, small(parts=2, data_seed=2))
    assert (summary["first"]["phase"], summary["cause"]["kind"]) == ("data", "data")


@pytest.mark.slow
def test_other_data_need_no_floor_and_are_not_taken_for_noise(bench):
    a, b = bench.record(PLAIN), bench.record(small(data_seed=2))
    for noise in (), bench.record(small(data_seed=3), 1):
        summary = tracetui.compare(a, b, guarantee="equivalent", noise=noise)
        assert summary["cause"]["kind"] == "data"


def dropout(model, **options):
    model.layers[0].drop.p = 0.2
    lm.written_out(**options)(model)


@pytest.mark.slow
def test_other_dropout_masks_are_inconclusive_and_equal_ones_hide_no_bug(bench):
    a = small(dropout)
    found = reason(bench.compare(a, small(lambda m: (dropout(m), torch.manual_seed(5))[0])))
    assert (found["code"], found["data"]["names"]) == ("dropout-masks-differ", ["layers.0.drop"])
    assert "Set every dropout to 0" in found["text"]
    wrong = bench.compare(a, small(partial(dropout, wrong_scale=True)))
    assert wrong["first"]["module"] == "layers.0.attention"
    assert bench.compare(a, PLAIN)["first"]["module"] == "layers.0.drop"  # one side has none


@pytest.mark.slow
def test_at_step_level_masks_are_told_from_a_bug_by_the_generator(bench):
    def compare(a, b):
        sides = (bench.record(each, level="step") for each in (a, b))
        return tracetui.compare(
            *sides, guarantee="equivalent", noise=bench.record(a, 1, level="step")
        )

    reseeded = small(lambda model: (dropout(model), torch.manual_seed(5))[0])
    assert reason(compare(small(dropout), reseeded))["code"] == "dropout-masks-differ"
    assert compare(PLAIN, SPLIT)["verdict"] == "equivalent"
    assert compare(PLAIN, WRONG)["first"]["module"] is None


class Gained(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.gain = inner, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.inner(x) * (1 + 0 * self.gain)


@pytest.mark.slow
def test_a_trained_parameter_with_no_match_is_named(bench):
    b = small(Gained, parts=2)
    found = reason(bench.compare(PLAIN, b))
    assert (found["code"], found["data"]["side"]) == ("parameters-unmatched", "B")
    assert found["data"]["names"] == ["gain"]
    waived = bench.compare(PLAIN, b, ignore="gain")
    assert waived["verdict"] == "equivalent"
    assert "apart from what --ignore waived" in waived["headline"]


def ported_from_another_seed(_):
    return lm.Port(small(seed=1).model())


@pytest.mark.slow
def test_a_map_pairs_what_values_and_names_cannot(bench):
    b = small(ported_from_another_seed)
    assert bench.compare(PLAIN, b, runs=0)["verdict"] == "inconclusive"
    maps = {"layers.*.attention.q.weight": "stack.*.wq.w", "nothing": "none"}
    summary = bench.compare(PLAIN, b, runs=0, map=maps)
    assert (summary["first"]["phase"], summary["first"]["module"]) == (
        "init",
        "layers.0.attention.q",
    )
    assert [each["data"] for each in summary["note_details"]] == [{"map": "nothing=none"}]


@pytest.mark.slow
def test_the_sensitivity_holds_and_a_near_case_is_no_guess(bench):
    found = bench.compare(PLAIN, SPLIT)["equivalence"]
    assert 1e-7 < found["sensitivity"][0]["typical"] < 1e-4
    baseline = bench.compare(PLAIN, small(lm.scaled_gradient(0.1)))
    floor = baseline["first"]["floor"]
    verdicts = [
        bench.compare(PLAIN, small(lm.scaled_gradient(times * floor), steps=2), steps=":1")
        for times in (2, 6.5, 12, 20)
    ]
    assert [each["verdict"] for each in verdicts] == [
        "equivalent",
        "inconclusive",
        "inconclusive",
        "diverged",
    ]
    assert reason(verdicts[1])["code"] == reason(verdicts[2])["code"] == "near-threshold"
    sure = bench.compare(PLAIN, small(lm.scaled_gradient(12 * floor)), steps=":1", runs=3)
    assert sure["verdict"] == "diverged"


def relu_network(nudge):
    """One unit's input is a hair above zero in one row, or below it."""

    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))
        x, optimizer = torch.randn(64, 32), torch.optim.SGD(model.parameters(), 0.1)
        model[0].bias.data[3], x[5] = nudge, 0
        model(x).square().mean().backward()
        optimizer.step()

    return run


def regression(weight):
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
        optimizer, y = torch.optim.SGD(model.parameters(), 0.1), model(torch.randn(16, 8))
        y.register_hook(lambda gradient: gradient * torch.tensor([1, weight]))
        (y + 0).square().mean().backward()
        optimizer.step()

    return run


@pytest.mark.slow
def test_a_wrong_gradient_of_a_narrow_result_is_no_flip(bench):
    assert bench.compare(regression(1.0), regression(1.1))["verdict"] == "diverged"


def test_a_relu_that_flips_on_rounding_is_not_called_a_bug(bench):
    assert reason(bench.compare(relu_network(1e-9), relu_network(-1e-9)))["code"] == "rounding-flip"


@pytest.mark.slow
def test_a_step_that_rounding_alone_moves_far_is_not_judged(bench):
    def hasty(parameters, lr):
        return torch.optim.Adam(parameters, lr=1.0)

    a, b = (small(dtype=torch.bfloat16, optimizer=hasty, parts=n, steps=4) for n in (1, 2))
    found = reason(bench.compare(a, b, runs=2))
    assert found["code"] == "floor-too-large"
    assert bench.compare(a, b, runs=2, steps=(0, found["data"]["step"]))["verdict"] == "equivalent"


@pytest.mark.slow
def test_a_nan_on_one_side_is_placed(bench):
    b = small(lambda model: setattr(model.layers[0].between, "eps", -1e9))
    summary = bench.compare(PLAIN, b)
    assert (summary["first"]["module"], summary["first"]["distance"]) == ("layers.0.between", "inf")
    json.dumps(summary, allow_nan=False)


@pytest.mark.slow
def test_the_noise_of_a_faulty_side_does_not_pass_its_bug_for_rounding(bench):
    summary = bench.compare(PLAIN, WRONG, noisy=WRONG)
    assert (summary["verdict"], summary["equivalence"]["noise"][0]["side"]) == ("diverged", "B")


@pytest.mark.slow
def test_a_shorter_run_or_noise_is_inconclusive(bench):
    sides = bench.record(PLAIN), bench.record(SPLIT)
    short = small(steps=1)
    found = tracetui.compare(*sides, guarantee="equivalent", noise=bench.record(short, 1))
    assert reason(found)["code"] == "noise-too-short"
    assert reason(bench.compare(short, SPLIT))["code"] == "steps-differ"
    assert bench.compare(short, SPLIT, steps=":1")["verdict"] == "equivalent"


def test_a_trace_that_is_cut_short_is_never_equivalent(bench, tmp_path):
    cut = tmp_path / "cut.trace"
    cut.write_bytes(bench.record(SPLIT).read_bytes()[:-40])
    noise = bench.record(PLAIN, 1)
    assert reason(tracetui.compare(bench.record(PLAIN), cut, guarantee="equivalent", noise=noise))


def test_wrong_traces_and_options_are_refused(bench):
    a, b, noise = bench.record(PLAIN), bench.record(SPLIT), bench.record(PLAIN, 1)
    with pytest.raises(tracetui.TraceError, match="no noise trace: record it with --jitter"):
        tracetui.assert_equivalent(a, b, noise=a)
    with pytest.raises(tracetui.TraceError, match="the noise of neither run"):
        tracetui.assert_equivalent(a, b, noise=bench.record(small(seed=1, steps=1), 1))
    with pytest.raises(tracetui.TraceError, match="--jitter changed the bits"):
        tracetui.compare(a, noise)
    with pytest.raises(tracetui.TraceError, match="under --guarantee equivalent"):
        tracetui.compare(a, b, noise=noise)
    with pytest.raises(ValueError, match="against compares bits"):
        bench.record(SPLIT, against=a, guarantee="equivalent")
    with pytest.raises(ValueError, match="GLOB_A=GLOB_B"):
        tracetui.assert_equivalent(a, b, map="head")


def test_assert_equivalent_raises_the_summary(bench):
    a, noise = bench.record(PLAIN), bench.record(PLAIN, 1)
    tracetui.assert_equivalent(a, bench.record(SPLIT), noise=noise)
    with pytest.raises(AssertionError, match=r"(?s)DIVERGED.*layers\.0\.attention"):
        tracetui.assert_equivalent(a, bench.record(WRONG), noise=noise)


@pytest.mark.parametrize("format", ["text", "md", "html", "json"])
def test_every_format_says_how_far_and_never_claims_a_proof(bench, capsys, format):
    def printed(b):
        sides = (str(bench.record(each)) for each in (PLAIN, b))
        flags = "--guarantee", "equivalent", "--noise", str(bench.record(PLAIN, 1))
        code = main([*sides, *flags, "--format", format])
        return code, " ".join(capsys.readouterr().out.split())

    code, text = printed(SPLIT)
    assert code == 0
    assert "in a typical gradient would have shown" in text
    assert "identical" not in text.lower() and "proven" not in text.lower()
    code, text = printed(WRONG)
    assert code == 1
    assert "times its rounding floor of" in text
