"""Runs recorded with `--every`: against each other, a full trace, a resume and a golden trace."""

import shlex
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.training import batches, evaluate, flip, mlp, summary_of, update
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.export.json import json_summary

STEPS = 24
slow = pytest.mark.slow
EVERIES = [pytest.param((5, 3), marks=slow), pytest.param((5, 5), marks=slow), (None, 5)]


def training(after=lambda step, model, optimizer: None, *, by_hand=False, steps=STEPS):
    def script(run):
        model = mlp()
        model.register_buffer("count", torch.ones(3))  # no loss shows it
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for step, batch in enumerate(batches(STEPS)[:steps]):
            update(model, optimizer, batch)
            after(step, model, optimizer)
            if by_hand:
                run.step()

    return script


def flipping(at, tensor=lambda model, optimizer: model.count, **options):
    return training(lambda step, *held: step == at and flip(tensor(*held), 20), **options)


def moment(model, optimizer):
    return optimizer.state[model.fc1.weight]["exp_avg"]


@pytest.fixture
def both(recorded):
    def compare(a, b, every=(5, 5), level="step", **options):
        paths = recorded(a, level, "a", every=every[0]), recorded(b, level, "b", every=every[1])
        return summary_of(*paths, **options)

    return compare


@pytest.mark.parametrize("every", EVERIES)
def test_equal_runs_are_identical_in_what_both_read(both, every):
    summary = both(training(), training(), every)
    read = 3 if 3 in every else 6
    assert summary.headline == (
        "The runs are identical in steps 0 to 23: the batch and the loss in each, "
        f"and the state in {read}."
    )
    assert (summary.notes, summary.compared.tensors.trained_weights) == ((), 4)
    assert json_summary(summary)["compared"]["loss_only_steps"] == STEPS - read


@pytest.mark.parametrize("every", EVERIES)
def test_a_difference_that_no_loss_shows_is_caught_with_its_window(both, every):
    summary = both(training(), flipping(12), every)
    earliest = 1 if 3 in every else 11
    assert summary.headline == f"The runs diverge between steps {earliest} and 15."
    first = json_summary(summary)["first"]
    assert (first["earliest_step"], first["step"], first["phase"]) == (earliest, 15, None)
    assert summary.cause.kind == "unknown"


@slow
def test_the_command_that_it_gives_finds_the_step(both, recorded):
    summary = both(training(), flipping(12, lambda model, _: model.fc2.weight))
    assert summary.headline == "The runs diverge between steps 11 and 13."
    assert "first shows in the loss" in summary.first.explanation
    words = shlex.split(summary.cause.snippet.splitlines()[0])
    level, steps = (words[words.index(flag) + 1] for flag in ("--level", "--steps"))
    scripts = {"a": training(), "b": flipping(12, lambda model, _: model.fc2.weight)}
    first = summary_of(
        *(recorded(s, level, name, steps=steps) for name, s in scripts.items())
    ).first
    assert (first.step, first.module, first.earliest_step) == (12, "fc2", None)


@slow
@pytest.mark.parametrize("every", [(5, 5), (None, 5)])
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_optimizers_state_after_the_last_step_counts(both, every, by_hand):
    equal = training(by_hand=by_hand)
    ending = "in 5 and at the end." if by_hand else "in 6."
    assert both(equal, equal, every).headline.endswith(f"and the state {ending}")
    # One run then holds that state in its last step, and the other after it.
    verdict = "inconclusive" if by_hand and None in every else "diverged"
    assert both(equal, flipping(STEPS - 1, moment, by_hand=by_hand), every).verdict == verdict


def test_the_steps_of_the_window_are_not_shown_as_equal(recorded):
    paths = recorded(training(), every=5), recorded(flipping(12), name="b", every=5)
    stretches = Comparison(*map(open_trace, paths)).stretches(0)
    assert [(each.start, each.status) for each in stretches[:4]] == [
        *((0, "equal"), (11, "unchecked"), (15, "first-seen"), (16, "unchecked"))
    ]


def test_equal_losses_alone_prove_nothing(both):
    summary = both(training(), flipping(12), steps=(0, 14))
    assert [(each.code, each.data["step"]) for each in summary.problem_details] == [
        ("state-not-compared", 11)
    ]
    assert summary.verdict == "inconclusive"
    assert both(training(), flipping(12), steps=(0, 11)).verdict == "identical"
    assert both(training(), flipping(12), steps=(14, 20)).first.earliest_step == 0


def test_the_steps_that_are_suggested_for_a_shorter_run_end_with_a_state(both):
    summary = both(training(), training(steps=14))
    assert "`--steps 0:11`" in summary.problems[0]


def with_loss(change, data=lambda step, batch: batch):
    def script(run):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, batch in enumerate(batches(STEPS)):
            (model(data(step, batch[0])).sum() + change(step)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return script


def test_a_loss_that_differs_once_has_healed(both):
    first = both(with_loss(lambda _: 0), with_loss(lambda step: step == 7)).first
    assert (first.step, first.healed, first.earliest_step) == (7, True, None)


def test_another_batch_is_placed_at_its_step(both):
    other = with_loss(lambda _: 0, lambda step, batch: batch + (step == 8))
    summary = both(with_loss(lambda _: 0), other)
    assert (summary.first.step, summary.first.phase, summary.cause.kind) == (8, "data", "data")
    assert "not read in steps 6 to 7" in summary.first.explanation


def test_an_input_that_weights_have_made_is_not_taken_for_data(both):
    def stages(flips):
        def script(run):
            first, second = nn.Linear(8, 8), mlp()
            optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
            for step, (inputs, labels) in enumerate(batches(10)):
                update(second, optimizer, (first(inputs).detach(), labels))
                if flips and step == 6:
                    flip(first.weight, 20)

        return script

    assert both(stages(False), stages(True)).headline == "The runs diverge between steps 6 and 7."


def test_a_mark_that_differs_beside_equal_state_is_placed_at_its_step(compared):
    def script(is_b, run):
        training(lambda step, *_: run.mark("score", is_b and step == 7))(run)

    first = compared(script, "step", record={"every": 5}).first
    assert (first.step, first.tensor, first.earliest_step) == (7, "score", None)


class Meter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, seconds):
        self.total += seconds


def with_extras(run):
    """A timer in the batch, a meter that is seldom fed, and an average that starts late."""
    model, average, meter = mlp(), mlp(), Meter()
    optimizer = torch.optim.Adam(model.parameters())
    timed = [(*batch, torch.tensor(time.perf_counter_ns() % 9973.0)) for batch in batches(STEPS)]
    for step, batch in enumerate(DataLoader(timed, batch_size=None)):
        update(model, optimizer, batch)
        if step > 2:
            average.fc1.weight.data.lerp_(model.fc1.weight.data, 0.1)
        if step % 7 == 1:
            meter(batch[2])


@slow
@pytest.mark.parametrize("every", [(5, 3), (5, None)])
def test_what_feeds_nothing_stays_a_note(both, every):
    summary = both(with_extras, with_extras, every)
    assert summary.verdict == "identical"
    assert "extra-model" not in {note.code for note in summary.note_details}


def checkpointing(path, *, resumes=False, evaluates=False, loses=None):
    def script(run):
        model = mlp()
        parts = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.01)}
        for name, state in torch.load(path).items() if resumes else ():
            if name != loses:
                parts[name].load_state_dict(state)
        data = batches(STEPS)[8 if resumes and loses != "data" else 0 :]
        for step, batch in enumerate(data[: STEPS - 8 * resumes]):
            update(*parts.values(), batch)
            if step == 7 and not resumes:
                if evaluates:  # which ends the step before the save
                    evaluate(model)
                torch.save({name: each.state_dict() for name, each in parts.items()}, path)

    return script


@slow
@pytest.mark.parametrize("evaluates", [False, True])
@pytest.mark.parametrize("loses", [None, "optimizer", "data"])
def test_a_resume_is_found_between_the_steps_that_were_read(both, tmp_path, evaluates, loses):
    whole = checkpointing(tmp_path / "saved", evaluates=evaluates)
    summary = both(whole, checkpointing(tmp_path / "saved", resumes=True, loses=loses))
    assert (summary.compared.offset, summary.compared.offset_is_guess) == (8, False)
    assert summary.verdict == ("diverged" if loses else "identical")
    if loses == "optimizer":
        seen = summary.first.earliest_step, summary.first.step
        assert seen == (8 if evaluates else None, 8)


@slow
@pytest.mark.parametrize("every", [(5, 3), (None, 5)])
def test_against_warns_at_the_first_step_that_shows_it(recorded, capfd, every):
    golden = recorded(training(), every=every[0])
    recorded(training(), name="b", every=every[1], against=golden)
    assert not capfd.readouterr().err
    recorded(flipping(12), name="b", every=every[1], against=golden)
    said = capfd.readouterr().err
    assert "step 15 differs" in said and f"from step {1 if 3 in every else 11} on" in said


@slow
def test_a_state_that_was_read_between_two_optimizers_is_left_out(both, tmp_path):
    def gan(run):
        models = mlp(), mlp()
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in models]
        for step, batch in enumerate(DataLoader(batches(9), batch_size=None)):
            if step == 3:
                torch.save(models[0].state_dict(), tmp_path / "saved")
            for model, optimizer in zip(models, optimizers, strict=True):
                update(model, optimizer, batch)

    summary = both(gan, gan, (None, 5))
    assert (summary.verdict, summary.compared.loss_only_steps) == ("identical", 5)
