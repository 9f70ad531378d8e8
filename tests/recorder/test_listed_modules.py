"""A remembered walk of a model is used only while it is true."""

import weakref

import pytest
import torch
from torch import nn

from recorder.state.registry import listed_modules, named_modules


def rename(model):
    inner = model.module
    inner.other = inner._modules.pop("1")


def move_up(model):
    model.module.add_module("2", model.module[1]._modules.pop("0"))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.module.append(nn.ReLU()),
        lambda model: model.module[1].__setitem__(0, nn.Linear(1, 1)),
        lambda model: model.module[0].add_module("child", nn.ReLU()),
        lambda model: model.register_parameter("own", nn.Parameter(torch.ones(1))),
        rename,
        move_up,
    ],
)
def test_a_change_to_the_tree_is_seen(change):
    model = nn.Module()
    model.module = nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1)))
    before = list(listed_modules(model))
    assert list(listed_modules(model)) == before
    change(model)
    assert list(listed_modules(model)) == list(named_modules(model)) != before


def test_no_module_is_kept_alive():
    model = nn.Sequential(nn.Linear(1, 1))
    references = [weakref.ref(module) for _, module in listed_modules(model)]
    del model
    assert [each() for each in references] == [None, None]
