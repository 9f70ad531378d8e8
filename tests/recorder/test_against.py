"""Comparing while training: it warns at the first differing step, and never falsely."""

import copy
import re
import time

import pytest
import torch
from torch import nn

import recorder
import tracetui
from recorder.tensors.digest import deferred
from tests.training import LEVELS, batches, flip, mlp, update
from tracetui.comparison import resume
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import EndKind

STEPS = 6


def loop(before=None, after=None, *, steps=range(STEPS), build=mlp, load=None):
    """A script whose hooks get the step, the model and the optimizer."""

    def script(run):
        model = build()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        if load:
            model.load_state_dict(load["model"])
            optimizer.load_state_dict(copy.deepcopy(load["optimizer"]))
        data = batches(12)
        for step in steps:
            if before:
                before(step, model, optimizer)
            update(model, optimizer, data[step])
            if after:
                after(step, model, optimizer)

    return script


def at(wanted, action):
    return lambda step, model, optimizer: step == wanted and action(model, optimizer)


def raise_rate(model, optimizer):
    optimizer.param_groups[0]["lr"] *= 2


def flip_weight(model, optimizer):
    flip(model.fc2.weight)


def flip_output(model, optimizer, where="argmax"):
    def hook(module, inputs, output):
        flip(output, where=where)
        handle.remove()

    handle = model.fc1.register_forward_hook(hook)


def flip_moment(model, optimizer):
    flip(optimizer.state[model.fc1.weight]["exp_avg"])


def flip_gradient(model, optimizer):
    model.fc2.weight.register_post_accumulate_grad_hook(lambda weight: flip(weight.grad) and None)


def freeze_weight(model, optimizer):
    model.fc2.bias.requires_grad_(False)


def draw(model, optimizer):
    torch.rand(1)


def untrain(model, optimizer):
    model.eval()


def evaluate(model, optimizer):
    model.eval()
    with torch.no_grad():
        model(torch.ones(3, 8))
    model.train()


def evaluate_with_gradients(model, optimizer):
    model(torch.ones(5, 8))


def evaluate_other_weights(model, optimizer):
    saved = copy.deepcopy(model.state_dict())
    model.load_state_dict({name: value * 0.5 for name, value in saved.items()})
    evaluate(model, optimizer)
    model.load_state_dict(saved)


def log_and_time(model, optimizer):
    torch.tensor(time.perf_counter()).mul(2).item()
    model.fc1.weight.norm().item()


@pytest.fixture
def against(recorded, tmp_path, capfd):
    """Record `golden`, then `script` against it. Returns the warnings."""

    def run(golden, script, golden_level="layer", level="layer", *, first=None, **options):
        path = recorded(golden, golden_level, "golden", **(first or {})) if golden else None
        capfd.readouterr()
        recorded(script, level, "new", against=path or tmp_path / "golden.trace", **options)
        return capfd.readouterr().err.splitlines()

    return run


@pytest.fixture
def checkpoint(recorded):
    def after_step(step):
        saved = {}

        def save(model, optimizer):
            saved.update(model=model.state_dict(), optimizer=optimizer.state_dict())

        recorded(loop(after=at(step, save), steps=range(step + 1)), "step", "prepare")
        return saved

    return after_step


def differing_step(warnings):
    (line,) = warnings
    return int(re.match(r"tracetui: step (\d+) differs from", line)[1])


def verdict(tmp_path):
    return tracetui.compare(tmp_path / "golden.trace", tmp_path / "new.trace")


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "fault",
    [
        raise_rate,
        flip_weight,
        flip_output,
        flip_moment,
        flip_gradient,
        freeze_weight,
        draw,
        untrain,
    ],
)
def test_it_warns_once_at_the_step_that_the_comparison_names(against, tmp_path, level, fault):
    def build():
        return mlp(drop=nn.Dropout(0.5)) if fault in (draw, untrain) else mlp()

    warnings = against(loop(build=build), loop(at(3, fault), build=build), level, level)
    assert differing_step(warnings) == verdict(tmp_path)["first"]["step"]
    assert len(open_trace(tmp_path / "new.trace").ranks[0].index) == STEPS


@pytest.mark.parametrize("level", ["layer", "kernel"])
def test_a_difference_that_heals_is_seen(against, tmp_path, level):
    def build():
        model = mlp(drop=nn.Dropout(0.1))
        model.act = nn.ReLU()
        return model

    healing = at(2, lambda model, _: flip_output(model, None, where="argmin"))
    assert differing_step(against(loop(build=build), loop(healing, build=build), level, level)) == 2
    assert verdict(tmp_path)["first"]["healed"]


@pytest.mark.parametrize("levels", [("layer", "layer"), ("step", "kernel"), ("kernel", "kernel")])
@pytest.mark.parametrize(
    "extra", [evaluate, evaluate_with_gradients, evaluate_other_weights, log_and_time]
)
def test_what_one_run_does_in_addition_is_no_difference(against, levels, extra):
    assert against(loop(), loop(after=at(2, extra)), *levels) == []
    assert against(loop(after=at(1, extra)), loop(after=at(3, extra)), *levels) == []


@pytest.mark.parametrize("level", ["step", "layer"])
def test_other_weights_for_an_eval_pass_are_no_difference_beside_a_harmless_setting(against, level):
    def label(text):
        return lambda step, model, optimizer: optimizer.param_groups[0].update(name=text)

    swapping = loop(label("b"), at(2, evaluate_other_weights))
    assert against(loop(label("a")), swapping, level, level) == []


def test_a_golden_trace_recorded_under_reshard_is_left_to_the_full_comparison(against):
    (line,) = against(loop(), loop(at(3, raise_rate)), first={"guarantee": "reshard"})
    assert "under `reshard`" in line


def test_a_difference_behind_an_extra_eval_pass_is_seen(against):
    def both(model, optimizer):
        evaluate(model, optimizer)
        flip_output(model, optimizer)

    assert differing_step(against(loop(), loop(at(3, both)))) == 3


def marking(value_of, fault=None):
    return lambda run: loop(fault, lambda step, *_: run.mark("stats", value_of(step)))(run)


def test_what_is_ignored_is_waived_and_nothing_else(against, tmp_path):
    (line,) = against(marking(float), marking(lambda step: -1.0))
    assert "step 0 differs" in line and "first in mark stats" in line
    assert against(None, marking(lambda step: -1.0), ignore="stat*") == []
    faulty = marking(lambda step: -1.0, at(3, raise_rate))
    assert differing_step(against(None, faulty, ignore=["stat*"])) == 3
    summary = tracetui.compare(tmp_path / "golden.trace", tmp_path / "new.trace", ignore=["stat*"])
    assert summary["first"]["step"] == 3


def test_names_that_a_trace_escapes_or_shortens_still_pair(against):
    def odd(step):
        return {"line\nbreak": step, "x" * 5000: step}

    assert against(marking(odd), marking(odd, at(2, evaluate))) == []


def test_the_search_for_a_resume_reads_a_bounded_number_of_steps(against, checkpoint, monkeypatch):
    read, moments = [], resume.moments

    def counting(trace, numbers):
        read.extend(numbers)
        return moments(trace, numbers)

    monkeypatch.setattr(resume, "moments", counting)
    monkeypatch.setattr(resume, "MOST_STEPS_READ", 8)
    golden = loop(steps=[step % 12 for step in range(60)])
    assert against(golden, loop(steps=range(7, 9), load=checkpoint(6)), "step", "step") == []
    assert 7 in read and len(read) < 20


def test_narrowed_recordings_compare_what_both_hold(against):
    assert against(loop(), loop(), "kernel", first={"only": "fc1"}, only="fc2", steps="2:4") == []


def test_garbage_that_goes_no_further_is_no_difference(against):
    class Padded(nn.Module):
        def __init__(self, filler):
            super().__init__()
            self.filler = filler

        def forward(self, x):
            padded = torch.empty(len(x), 20)
            padded.numpy()[:] = self.filler
            padded[:, :16] = x
            return padded

    class Cut(nn.Module):
        def forward(self, x):
            return x[:, :16].clone()

    def script(filler):
        return loop(build=lambda: mlp(pad=Padded(filler), cut=Cut()))

    assert against(script(1), script(2), "kernel", "kernel") == []


@pytest.mark.parametrize("steps", [3, 9])
def test_a_golden_trace_of_another_length_is_no_difference(against, steps):
    assert against(loop(steps=range(steps)), loop(), stop_on_divergence=True) == []


def test_a_damaged_golden_trace_is_no_difference(recorded, against):
    path = recorded(loop(), "layer", "golden")
    whole = path.read_bytes()
    for position in range(len(whole) // 4, len(whole), len(whole) // 8):
        flipped = whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
        for damaged in flipped, whole[:position]:
            path.write_bytes(damaged)
            try:
                warnings = against(None, loop(after=at(2, evaluate)), stop_on_divergence=True)
            except tracetui.TraceError as error:
                assert "cannot compare with" in str(error)
            else:
                assert not any("differs" in line for line in warnings)


@pytest.mark.parametrize("first_step", [None, 3])
def test_a_resumed_run_is_aligned(against, checkpoint, first_step):
    saved = checkpoint(2)
    assert against(loop(), loop(steps=range(3, 6), load=saved), first_step=first_step) == []
    faulty = loop(at(4, raise_rate), steps=range(3, 6), load=saved)
    (line,) = against(None, faulty, first_step=first_step)
    assert ("step 4 differs from /" if first_step else "step 1 differs from step 4 of") in line


def test_a_resume_that_lost_its_optimizer_state_is_placed_by_its_weights(against, checkpoint):
    saved = checkpoint(2)
    saved["optimizer"]["state"] = {}
    (line,) = against(loop(), loop(steps=range(3, 6), load=saved))
    assert "step 0 differs from step 3 of" in line


@pytest.mark.parametrize("first_step", [None, 3])
def test_the_golden_run_may_be_the_resumed_one(against, checkpoint, first_step):
    golden = loop(steps=range(3, 6), load=checkpoint(2))
    assert against(golden, loop(), first={"first_step": first_step}) == []
    assert differing_step(against(None, loop(at(4, raise_rate)))) == 4


def test_a_golden_resume_after_a_skipped_update_is_placed_by_its_buffers(against, recorded):
    saved = {}

    def script(steps, load=False):
        def run(_):
            model = mlp(norm=nn.BatchNorm1d(16))
            optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
            if load:
                model.load_state_dict(saved["model"])
                optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
            data = batches(12)
            for step in steps:
                skip = optimizer.register_step_pre_hook(
                    lambda *_, step=step: optimizer.zero_grad() if step == 2 else None
                )
                update(model, optimizer, data[step])
                skip.remove()
                if step == 2:
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    saved.update(copy.deepcopy(state))

        return run

    recorded(script(range(3)), "step", "prepare")
    assert against(script(range(3, 6), load=True), script(range(6))) == []


def test_a_golden_run_with_frozen_weights_keeps_the_numbers_that_it_was_given(against, recorded):
    def frozen():
        model = mlp()
        model.fc1.requires_grad_(False)
        return model

    saved = {}

    def save(model, optimizer):
        saved.update(model=model.state_dict(), optimizer=optimizer.state_dict())

    epochs = [0, 1, 2, 3, 0, 1, 2, 3]
    recorded(loop(after=at(1, save), steps=epochs[:2], build=frozen), "step", "prepare")
    golden = loop(steps=epochs[2:], build=frozen, load=saved)
    assert against(golden, loop(steps=epochs, build=frozen), first={"first_step": 2}) == []


def test_a_resume_from_beyond_the_golden_trace_is_not_compared(against, checkpoint):
    resumed = loop(steps=range(8, 10), load=checkpoint(7))
    (line,) = against(loop(), resumed, stop_on_divergence=True)
    assert "not comparing" in line and "--first-step" in line


def test_other_starting_weights_differ_at_once(against):
    def reseeded():
        torch.manual_seed(1)
        return mlp()

    (line,) = against(loop(), loop(build=reseeded))
    assert "step 0 differs" in line and "fc1.weight as the run starts" in line


@pytest.mark.parametrize(
    ("script", "options", "steps"),
    [
        (loop(at(2, raise_rate)), {}, 3),
        (loop(at(5, raise_rate)), {}, 6),
        (loop(after=at(5, flip_weight)), {}, 6),
        (loop(after=at(2, flip_weight)), {"max_steps": 3}, 3),
    ],
    ids=["midway", "in the last step", "after the last update", "at max_steps"],
)
def test_it_stops_with_exit_code_1(against, tmp_path, script, options, steps):
    with pytest.raises(SystemExit) as stop:
        against(loop(), script, stop_on_divergence=True, **options)
    rank = open_trace(tmp_path / "new.trace").ranks[0]
    assert (stop.value.code, len(rank.index)) == (1, steps)
    assert steps == STEPS or rank.ending.kind is EndKind.DIVERGED
    assert verdict(tmp_path)["first"]["step"] == steps - 1


def test_a_devices_digests_are_looked_at_one_step_late(against, tmp_path, request):
    deferred.defer_on_host(True)
    request.addfinalizer(lambda: deferred.defer_on_host(False))
    with pytest.raises(SystemExit):
        against(loop(), loop(at(2, raise_rate)), stop_on_divergence=True)
    assert open_trace(tmp_path / "new.trace").ranks[0].index["step"].tolist() == [0, 1, 2, 3]
    assert differing_step(against(None, loop(at(5, raise_rate)))) == 5


def test_an_unusable_golden_trace_is_refused_before_the_block(recorded, tmp_path):
    golden = recorded(loop(), "step", "golden")
    before = golden.read_bytes()
    (tmp_path / "link").symlink_to(golden)
    for output, named in [(golden, golden), (golden, tmp_path / "link"), ("b", tmp_path / "none")]:
        with (
            pytest.raises(tracetui.TraceError, match="compare with"),
            recorder.record(tmp_path / output, against=named, force=True),
        ):
            pytest.fail("the block ran")
    assert golden.read_bytes() == before and not (tmp_path / "b").exists()
