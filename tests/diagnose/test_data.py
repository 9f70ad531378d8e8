"""Other data: its order, its augmentation, its labels and the sampler's place."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.diagnose.jobs import LEVELS, fit, job, line, loader, weights_and_optimizer, wins
from tests.training import batches, mlp, update


class Jittered:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full((8,), index + float(self.draw())), torch.full((4,), float(index))


@pytest.mark.parametrize(
    "level",
    [
        pytest.param("step", marks=pytest.mark.slow),
        pytest.param("layer", marks=wins("loader-settings")),
        pytest.param("kernel", marks=wins("random-preprocessing")),
    ],
)
def test_a_shuffle_with_another_seed(cause_of, level):
    def script(is_b):
        fit(mlp(), loader(shuffle=True, generator=torch.Generator().manual_seed(int(is_b))))

    cause = cause_of(script, level)
    assert cause.kind == "data"
    assert level != "kernel" or "seed is 0 in A and 1 in B" in cause.evidence


@pytest.mark.parametrize("level", LEVELS)
def test_a_draw_that_reshuffles_the_next_epoch(cause_of, level):
    def script(is_b):
        model, data = mlp(), loader(shuffle=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            fit(model, data, optimizer, lambda step: is_b and step == 1 and torch.rand(1))

    cause = cause_of(script, level)
    assert cause.kind == "data"
    assert "torch's generator" in cause.evidence
    assert (
        line("torch.rand(") in cause.evidence
        if level == "kernel"
        else "--steps 1:3" in cause.snippet
    )


@pytest.mark.parametrize("level", ["step", "kernel"])
@pytest.mark.parametrize(("draw", "name"), [(random.random, "`random`"), (np.random.rand, "numpy")])
@wins("data-generator")
def test_augmentation_names_its_generator(cause_of, level, draw, name):
    def script(is_b):
        random.seed(int(is_b))
        np.random.seed(int(is_b))
        fit(mlp(), DataLoader(Jittered(draw), batch_size=4))

    cause = cause_of(script, level)
    assert cause.kind == "data"
    assert name in cause.evidence.partition("likely source")[2]


def test_augmentation_in_place_is_not_corruption(cause_of):
    def script(is_b):
        np.random.seed(int(is_b))

        def jittered():
            for inputs, targets in batches():
                inputs = inputs.clone()
                inputs.numpy()[:] += np.random.rand()
                yield inputs, targets

        fit(mlp(), jittered())

    assert cause_of(script).kind == "data"


@pytest.mark.slow
def test_another_number_of_workers(cause_of):
    def script(is_b):
        fit(mlp(), DataLoader(Jittered(lambda: torch.rand(())), batch_size=4, num_workers=1 + is_b))

    cause = cause_of(script, "layer")
    assert cause.kind == "data"
    assert "num_workers is 1 in A and 2 in B" in cause.evidence


@wins("batch-size")
def test_another_batch_size_is_a_setting(cause_of):
    cause = cause_of(lambda is_b: fit(mlp(), loader(batch_size=6 if is_b else 4)), "step")
    assert cause.kind == "config"
    assert "float32[4, 8] in A and float32[6, 8] in B" in cause.evidence


@pytest.mark.parametrize("level", LEVELS)
def test_a_resume_that_starts_the_epoch_again(cause_of_resume, level):
    def step(job, _):
        update(job.model, job.optimizer, batches()[job.done])
        job.done += 1

    cause = cause_of_resume(lambda: job(done=0), step, weights_and_optimizer, level=level)
    assert cause.kind == "data"
    assert "is A's of step 0: its place was not restored" in cause.evidence
    assert "sampler" not in cause.fix + cause.snippet


def with_labels(labels):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (inputs, _) in enumerate(batches(4)):
        nn.functional.cross_entropy(model(inputs), labels[step]).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("level", "step"),
    [
        ("layer", 0),
        pytest.param("layer", 2, marks=wins("labels")),
        pytest.param("kernel", 0, marks=wins("data-hash-seed")),
        ("kernel", 2),
    ],
)
def test_labels_under_another_hash_seed(cause_of, monkeypatch, level, step):
    def script(is_b):
        # A process keeps the hash seed that it started with.
        monkeypatch.setattr("recorder.fingerprint.process._hash_seed", lambda: str(1 + is_b))
        with_labels(torch.tensor([[int(is_b and n == step)] * 5 for n in range(4)]))

    cause = cause_of(script, level)
    assert cause.kind == "data"
    assert "PYTHONHASHSEED is 1 in A and 2 in B" in cause.evidence


@wins("unknown")
def test_a_differing_loss_alone_is_not_blamed_on_the_labels(cause_of):
    cause = cause_of(lambda is_b: with_labels(torch.full((4, 5), int(is_b))), "layer")
    assert (cause.kind, cause.confidence) == ("unknown", "none")


@wins("batch-order")
def test_a_list_of_batches_in_another_order_is_not_corruption(cause_of):
    cause = cause_of(lambda is_b: fit(mlp(), batches()[:: -1 if is_b else 1]))
    assert cause.kind == "data"
    assert "the order differs" in cause.evidence


@wins("data")
def test_a_generator_object_in_the_dataset_is_among_the_suspects(cause_of):
    def script(is_b):
        fit(mlp(), DataLoader(Jittered(random.Random(str(is_b)).random), batch_size=16))

    assert "a generator object" in cause_of(script, "layer").evidence


@wins("preprocessing-code")
def test_preprocessing_in_one_run(cause_of):
    cause = cause_of(lambda is_b: fit(mlp(), ((x.sin() if is_b else x, y) for x, y in batches(1))))
    assert "only B made it with aten.sin" in cause.evidence
