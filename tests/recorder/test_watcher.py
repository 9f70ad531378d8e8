"""The wrappers of listings and generators behave as what they wrap, and decide nothing."""

import copy
import os
import pickle
import random
import shutil

import numpy as np
import torch
from torch.utils.data import DataLoader

from tests.training import mlp, train, update
from tracetui.job.traces import open_trace
from tracetui.trace.sources import site_in, sites_in


def wrapped():
    seeding = random.seed, random.Random.seed, np.random.default_rng, torch.Generator.seed
    return os.listdir, os.scandir, set(os.supports_fd), torch.Generator.manual_seed, *seeding


def uses(folder):
    class Accessor:
        listdir = os.listdir

    (folder / "tree" / "leaf").mkdir(parents=True)
    with os.scandir(folder) as entries:
        names = [next(entries).name]
    shutil.rmtree(folder / "tree")
    made = np.random.RandomState([1, 2]), np.random.default_rng(seed=3), random.Random(4)
    copies = [pickle.loads(pickle.dumps(copy.deepcopy(each))) for each in made]
    listings = Accessor().listdir(folder), pickle.loads(pickle.dumps(os.listdir))(path=folder)
    return names, listings, os.scandir in os.supports_fd, [each.random() for each in copies]


def test_they_give_the_same_results_and_are_taken_off(recorded, tmp_path):
    (folder := tmp_path / "data").mkdir()
    before, found = wrapped(), []
    path = recorded(lambda _: (found.append(uses(folder)), train(steps=1)))
    assert (found, wrapped()) == ([uses(folder)], before)
    sites = sites_in(open_trace(path).first_rank.fingerprint)
    assert sites and not any(getattr(site, "is_unseeded", False) for site in sites)


def test_a_generator_whose_state_cannot_be_read_is_made_all_the_same(recorded):
    class Opaque(np.random.PCG64):
        state = property(lambda _: 1 / 0)

    drawn = []
    recorded(lambda _: (drawn.append(np.random.default_rng(Opaque(0)).random()), train(steps=1)))
    assert drawn == [np.random.default_rng(0).random()]


def test_other_sources_of_the_same_data_are_identical(compared):
    def script(is_b, _):
        np.random.default_rng().random()
        model, rows = mlp(), [(torch.ones(8), torch.ones(4))] * 4
        optimizer = torch.optim.SGD(model.parameters())
        torch.manual_seed(int(is_b))
        for batch in DataLoader(rows, 2, sampler=[0, 1, 2, 3][:: -1 if is_b else 1]):
            update(model, optimizer, batch)

    summary = compared(script)
    assert summary.verdict == "identical"
    assert not any(each.key.startswith("source.") for each in summary.fingerprint)


def test_an_entry_that_is_malformed_is_passed_over():
    for value in None, 3, "[]", "{}", '{"caller": 1, "function": [], "source": 2, "step": 1e999}':
        assert site_in("source.generator.train.py:1", value) is None
