"""Activation checkpointing that recomputes other bits: in one trace alone, and in two."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.diagnose.jobs import Layer, fit, wins
from tests.training import CLOSE_LEVELS, batches, mlp, summary_of


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.middle, self.down = nn.Linear(16, 16), middle, nn.Linear(16, 16)

    def forward(self, x):
        return self.down(self.middle(self.up(x)))


class Checkpointed(nn.Module):
    def __init__(self, middle, **options):
        super().__init__()
        self.block, self.options = Block(middle), {"use_reentrant": False, **options}

    def forward(self, x):
        return checkpoint(self.block, checkpoint(self.block, x, **self.options), **self.options)


def training(middle, **options):
    return lambda _: fit(mlp(part=Checkpointed(middle, **options)), batches(2))


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("middle", "module"),
    [(nn.Dropout(), "part.block.middle"), (nn.functional.dropout, "part.block")],
)
def test_dropout_that_is_not_rewound(recorded, explained, level, reentrant, middle, module):
    def alone(preserve):
        script = training(middle, use_reentrant=reentrant, preserve_rng_state=preserve)
        return summary_of(recorded(script, level))

    summary = alone(preserve=False)
    cause = explained(summary)
    assert (summary.first.step, summary.first.phase, summary.first.module) == (
        0,
        "backward",
        module,
    )
    assert summary.headline.startswith(f"The recomputation of {module} disagrees")
    assert (cause.kind, cause.confidence) == ("rng", "shown")
    assert "preserve_rng_state=True" in cause.snippet
    assert alone(preserve=True).verdict == "inconclusive"


def test_a_counter_is_only_suspected(recorded, explained):
    calls = itertools.count(1)
    cause = explained(summary_of(recorded(training(Layer(lambda x: x * next(calls))))))
    assert (cause.kind, cause.confidence) == ("state", "likely")


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_a_generator_of_its_own_is_not_told_to_preserve_the_default_one(recorded, explained, level):
    own = torch.Generator()
    noisy = Layer(lambda x: x * torch.rand(x.shape, generator=own))
    assert "preserve" not in explained(summary_of(recorded(training(noisy), level))).snippet


def test_running_statistics_that_change_no_result_do_not_convict(recorded):
    assert summary_of(recorded(training(nn.BatchNorm1d(16)), "kernel")).verdict == "inconclusive"


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@wins("recomputation")
def test_it_is_evidence_for_two_runs(cause_of, compared, level):
    def script(preserve):
        training(nn.Dropout(), preserve_rng_state=preserve)(None)

    cause = cause_of(lambda is_b: script(not is_b), level)
    assert cause.evidence.startswith("In B, ")
    assert compared(lambda *_: script(True), level).verdict == "identical"
