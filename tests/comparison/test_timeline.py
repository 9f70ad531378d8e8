import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scripted_runs import Script, usual_loss
from tracetui.comparison.result import Status, Stretch
from tracetui.report.views import losses as losses_module
from tracetui.report.views.losses import Losses
from tracetui.report.views.timeline import StepStatuses

GRAVEST_FIRST = [Status.ORIGIN, Status.DOWNSTREAM, Status.HEALED, Status.ONLY_A, Status.EQUAL, None]


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(GRAVEST_FIRST), min_size=1, max_size=40), st.integers(1, 12))
def test_columns_cover_every_step_once_and_hide_nothing_graver(statuses, count):
    steps = StepStatuses(Stretch(at, at + 1, each) for at, each in enumerate(statuses) if each)
    columns = steps.columns(range(len(statuses)), count)
    assert len(columns) <= count
    assert [step for column in columns for step in column.steps] == list(range(len(statuses)))
    for column in columns:
        gravest = min(column.steps, key=lambda step: GRAVEST_FIRST.index(statuses[step]))
        assert (column.step, column.status) == (gravest, statuses[gravest])


def test_one_origin_among_a_trillion_steps_has_its_column():
    at, total = 123_456_789, 10**12
    steps = StepStatuses(
        [
            Stretch(0, at, Status.EQUAL),
            Stretch(at, at + 1, Status.ORIGIN),
            Stretch(at + 1, total, Status.DOWNSTREAM),
        ]
    )
    assert steps.columns(steps.span, 80)[0][1:] == (Status.ORIGIN, at)


def test_the_loss_comes_back_from_its_digest(tmp_path):
    losses = Losses(Script(loss_differs=[6], b_steps=range(10)).compare(tmp_path), 0)
    assert losses.at(2) == (pytest.approx(usual_loss(2)), losses.at(2).a, 0, False)
    assert losses.at(6).differs
    assert losses.at(6).gap == losses.at(6).b - losses.at(6).a > 0
    assert losses.at(11)[1:] == (None, None, None)
    assert losses.at(99) == (None, None, None, None)


def test_accumulated_losses_are_summed_and_a_nan_is_no_gap_of_zero(tmp_path):
    script = Script(losses=lambda step: [1.0, 2.0 if step < 6 else math.nan], loss_differs=[5])
    losses = Losses(script.compare(tmp_path), 0)
    assert losses.at(0).a == 3
    assert 0 < losses.at(5).gap < 1e-5
    assert math.isnan(losses.at(7).a)
    assert losses.at(7).differs is False


@pytest.mark.parametrize(
    ("loss_differs", "sentence"),
    [
        ([4], "The loss differs at once, at step 4."),
        ([9], "The loss first differs 5 steps after the origin, at step 9."),
        ([], "The loss is equal in the 8 steps in which other tensors differ."),
    ],
)
def test_how_long_the_loss_hid_the_difference(tmp_path, loss_differs, sentence):
    assert Losses(Script(loss_differs=loss_differs).compare(tmp_path), 0).lag().sentence == sentence


@pytest.mark.parametrize(
    ("loss_differs", "sentence"),
    [
        (
            range(150, 300),
            "The loss first differs 146 steps after the origin at most: by step 150.",
        ),
        ([150], "The loss is equal in a sample of 15 steps in which other tensors differ."),
    ],
)
def test_far_from_the_origin_it_samples_and_says_so(tmp_path, monkeypatch, loss_differs, sentence):
    monkeypatch.setattr(losses_module, "STEPS_SCANNED", 8)
    script = Script(steps=range(300), layers=("one",), layer=0, loss_differs=loss_differs)
    losses = Losses(script.compare(tmp_path), 0)
    assert losses.lag().sentence == sentence
    assert sum(losses.known(step) is not None for step in range(300)) < 25


def test_there_is_no_lag_without_a_difference_and_no_claim_without_a_loss(tmp_path):
    assert Losses(Script(parts=None).compare(tmp_path / "equal"), 0).lag() is None
    lag = Losses(Script(losses=lambda step: []).compare(tmp_path / "lossless"), 0).lag()
    assert lag.sentence.startswith("No loss was recorded")
