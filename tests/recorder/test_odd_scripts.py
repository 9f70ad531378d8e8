"""The recorder under scripts and options that stray from the usual."""

import threading
from collections.abc import Mapping

import torch
from torch import nn

from tests.training import (
    batches,
    mlp,
    steps_in,
    train,
    update,
)


def test_a_new_optimizer_at_every_step_still_ends_steps(recorded):
    def script(_):
        model, optimizers = mlp(), []
        for batch in batches(4):
            optimizers.append(torch.optim.SGD(model.parameters()))
            update(model, optimizers[-1], batch)

    assert len(steps_in(recorded(script))) == 4


def test_a_lazy_mapping_is_not_made_to_load(recorded):
    class Lazy(Mapping):
        __iter__, __len__ = lambda _: iter("x"), lambda _: 1

        def __getitem__(self, key):
            loads.append(key)
            return torch.ones(8)

    class Net(nn.Linear):
        def forward(self, sample):
            return super().forward(sample["x"])

    loads = []
    recorded(lambda run: (Net(8, 1)(Lazy()), run.step()))
    assert loads == ["x"]


def test_a_glob_that_matches_no_module_gets_a_warning(recorded, capsys):
    recorded(lambda _: train(), only=["fc1", "blocks.*"])
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'blocks.*' matched no module" in warning


def test_training_on_a_second_thread_is_not_called_identical(compared, capsys):
    def script(is_b, run):
        train(steps=2)
        other = threading.Thread(target=train, kwargs={"steps": 1})
        other.start()
        other.join()
        train(steps=1)

    assert compared(script).verdict == "inconclusive"
    assert "an optimizer stepped on another thread" in capsys.readouterr().err
