"""Causes that precede the first tensor. Each test then applies the printed fix."""

import glob
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import recorder
from tests.diagnose.jobs import Layer, fit, job, line, loader, weights_and_optimizer, wins
from tests.training import CLOSE_LEVELS, batches, mlp, summary_of, update
from tracetui.diagnose.sources import suspects
from tracetui.job.traces import open_trace


class Samples:
    def __init__(self, value, size=8):
        self.value, self.size, self.epoch = value, size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full((8,), index + float(self.value(index))), torch.zeros(4)


def on(value, **options):
    fit(mlp(), DataLoader(Samples(value), batch_size=4, **options))


def suspects_of(cause):
    return next(each.data["suspects"] for each in cause.evidence_details if "suspects" in each.data)


def pasted(snippet, **names):
    """The value of a printed line."""
    expression = snippet.splitlines()[0].removeprefix("names = ")
    return eval(expression, {"np": np, "random": random, "torch": torch, "os": os, **names})


@pytest.mark.parametrize(
    ("function", "make"),
    [
        ("numpy.random.default_rng", lambda: np.random.default_rng()),
        ("numpy.random.RandomState", lambda: np.random.RandomState(None)),
        ("random.Random", lambda: random.Random()),
    ],
)
@wins("generator-object")
def test_an_unseeded_transform_gets_its_line(cause_of, compared, function, make):
    def script(make):
        rng = make()
        on(lambda _: rng.random(), shuffle=True)

    cause = cause_of(lambda _: script(make), "step")
    (suspect,) = suspects_of(cause)
    assert suspect["function"] == function
    assert suspect["source"].endswith(f"test_sources.py:{make.__code__.co_firstlineno}")
    assert (cause.confidence, "same indices" in cause.evidence) == ("likely", True)
    assert compared(lambda *_: script(lambda: pasted(cause.snippet))).verdict == "identical"


def test_one_that_is_made_in_a_worker(cause_of, compared):
    cause = cause_of(
        lambda _: on(lambda _: np.random.default_rng().random(), num_workers=1), "step"
    )
    assert f"{line('default_rng()')}, in a loader's worker" in cause.evidence
    fixed = compared(lambda *_: on(lambda _: pasted(cause.snippet).random(), num_workers=1), "step")
    assert fixed.verdict == "identical"


def test_a_torch_generator_that_seeds_itself(cause_of):
    def script(_):
        generator = torch.Generator()
        generator.seed()
        on(lambda _: torch.rand((), generator=generator))

    assert line("generator.seed()") in cause_of(script, "layer").evidence


def test_a_seed_from_the_clock(cause_of):
    def script(_):
        rng = np.random.RandomState(time.perf_counter_ns() % 2**32)
        on(lambda _: rng.rand())

    assert f"{line('rng = ')}, whose seed is" in cause_of(script, "step").evidence


def test_generators_that_only_happen_to_differ_are_not_blamed(cause_of):
    def script(is_b):
        random.seed(int(is_b))
        np.random.seed(int(is_b))
        idle = np.random.default_rng()
        late = random.Random()
        legacy = np.random.RandomState(0)
        late.seed(0)
        model = mlp()
        torch.manual_seed(int(is_b))
        fit(model, DataLoader(Samples(lambda _: is_b + late.random() + legacy.rand()), 4))
        return idle

    for level in CLOSE_LEVELS:
        cause = cause_of(script, level)
        assert "likely source" not in cause.evidence
        assert not any(name in cause.evidence for name in ("torch's", "numpy", "`random`"))
        assert cause.confidence == "likely"


@pytest.fixture
def copies(tmp_path):
    """Two folders with the same shards, which the file system lists in two orders."""
    names = [f"{number}.pt" for number in range(8)]
    for base in tmp_path, Path("/dev/shm"):
        if os.access(base, os.W_OK):
            with tempfile.TemporaryDirectory(dir=base) as root:
                folders = [Path(root, side) for side in "ab"]
                for folder, order in zip(folders, (names, names[::-1]), strict=True):
                    folder.mkdir()
                    for name in order:
                        torch.save(torch.full((8,), float(name[0])), folder / name)
                if os.listdir(folders[0]) != os.listdir(folders[1]):
                    yield folders
                    return
    pytest.skip("no file system here lists by age")


@pytest.mark.parametrize(
    ("function", "listing", "level"),
    [
        ("os.listdir", lambda path: os.listdir(path), "kernel"),
        ("glob.glob", lambda path: glob.glob(f"{path}/*.pt"), "step"),
        ("Path.iterdir", lambda path: list(path.iterdir()), "step"),
        ("os.scandir", lambda path: list(os.scandir(path)), "step"),
    ],
)
@wins("listing-order")
def test_an_unsorted_listing_gets_its_line(cause_of, compared, copies, function, listing, level):
    def script(is_b, listing):
        harmless = sorted(os.listdir(copies[is_b]))
        shards = [torch.load(copies[is_b] / name) for name in listing(copies[is_b])]
        fit(mlp(), DataLoader([(each, torch.zeros(4)) for each in shards], len(harmless) // 2))

    def fixed(path):
        return pasted(cause.snippet, glob=glob, path=path, pattern=f"{path}/*.pt")

    if function == "glob.glob":
        (copies[1] / "log.txt").touch()
    cause = cause_of(lambda is_b: script(is_b, listing), level)
    (suspect,) = suspects_of(cause)
    assert suspect["function"] == function
    assert suspect["source"].endswith(f"test_sources.py:{listing.__code__.co_firstlineno}")
    assert "unfilled-memory" not in cause.other_rules
    assert compared(lambda is_b, _: script(is_b, fixed), "step").verdict == "identical"


@wins("persistent-workers")
def test_workers_that_keep_their_epoch(recorded, explained, tmp_path):
    def run(name, persistent):
        def script(_):
            dataset, work = Samples(lambda _: dataset.epoch, size=4), job()
            data = DataLoader(dataset, 2, num_workers=1, persistent_workers=persistent)
            if name == "b":
                weights_and_optimizer(work, torch.load(path))
            for dataset.epoch in range(name == "b", 2):
                fit(work.model, data, work.optimizer)
                if dataset.epoch == 0:
                    torch.save({k: v.state_dict() for k, v in vars(work).items()}, path)

        return recorded(script, "step", name)

    path = tmp_path / "saved.pt"
    cause = explained(summary_of(run("a", True), run("b", True)))
    assert "never saw dataset.epoch change" in cause.evidence
    assert "persistent_workers=False" in cause.snippet
    assert summary_of(run("a", False), run("b", False)).verdict == "identical"


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_a_script_with_no_sampler_is_not_told_of_one(resumed_traces, explained, level):
    def draw():
        return torch.randn(64, 8, generator=torch.Generator())[torch.randint(64, (5,))]

    def step(work, _):
        loss = work.model(work.batch).sum()
        work.batch = draw()
        work.optimizer.zero_grad()
        loss.backward()
        work.optimizer.step()

    def fixed(work, saved):
        weights_and_optimizer(work, saved)
        torch.set_rng_state(saved["rng"])
        work.batch = saved["batch"]

    def resumed(restore):
        return summary_of(*resumed_traces(lambda: job(batch=draw()), step, restore, level))

    cause = explained(resumed(weights_and_optimizer))
    assert "torch's generator" in cause.evidence
    assert "batch" in cause.fix or "carried" in cause.snippet
    assert "sampler" not in cause.evidence + cause.fix + cause.snippet
    assert resumed(fixed).verdict == "identical"


def test_a_generator_object_that_a_resume_starts_again(recorded, explained, tmp_path):
    def run(name, restores):
        def script(_):
            work, rng = job(), np.random.default_rng(3)
            if name == "b":
                weights_and_optimizer(work, checkpoint := torch.load(tmp_path / "saved.pt"))
                if restores:
                    rng.bit_generator.state = checkpoint["own"]
            for step in range(2 * (name == "b"), 4):
                inputs, targets = batches()[step]
                update(work.model, work.optimizer, (inputs + rng.random(), targets))
                if step == 1:
                    parts = {key: part.state_dict() for key, part in vars(work).items()}
                    torch.save({**parts, "own": rng.bit_generator.state}, tmp_path / "saved.pt")

        return recorded(script, "layer", name)

    cause = explained(summary_of(run("a", False), run("b", False)))
    assert f"{line('work, rng')}. A had drawn from it" in cause.evidence
    assert summary_of(run("a", True), run("b", True)).verdict == "identical"


def test_other_samples_are_told_from_other_transforms(cause_of):
    def script(is_b):
        fit(mlp(), loader(sampler=[0, 1, 2, 3, 4 + is_b, 6, 7, 8], num_workers=1))

    cause = cause_of(script, "step")
    assert "other indices: the first is 4 in A and 5 in B" in cause.evidence
    assert "sampler" in cause.fix and "files" not in cause.evidence


@wins("setup-generator")
def test_a_split_by_a_global_generator(cause_of):
    def script(is_b):
        np.random.seed(int(is_b))
        order = np.random.permutation(8)
        on(lambda index: order[index])

    assert "`numpy.random`, which was drawn from before" in cause_of(script, "step").evidence


@pytest.mark.parametrize(
    "level",
    [
        pytest.param("layer", marks=wins("object-in-step")),
        pytest.param("kernel", marks=wins("drawn-from-object")),
    ],
)
def test_an_unseeded_generator_in_the_model(cause_of, level):
    def script(_):
        rng = random.Random()
        fit(mlp(noise=Layer(lambda x: x * rng.random())), batches(3))

    assert line("rng = ") in cause_of(script, level).evidence


@wins("object-in-setup")
def test_weights_from_an_unseeded_generator(cause_of):
    def script(_):
        model, rng = mlp(), np.random.default_rng()
        nn.init.constant_(model.fc1.bias, rng.random())
        fit(model, batches(1))

    assert line("model, rng") in cause_of(script, "step").evidence


class Cached(nn.Linear):
    def forward(self, rows, use_cache):
        return super().forward(rows)[-1:]


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@wins("call-option")
def test_a_switch_of_the_call_is_a_setting(cause_of, level):
    def script(is_b):
        model, rows = Cached(8, 8), torch.ones(2, 8)
        with torch.no_grad():
            for step in range(3):
                given = rows if is_b or not step else rows[-1:]
                rows = torch.cat([rows, model(given, use_cache=not is_b)])

    cause = cause_of(script, level)
    assert (cause.kind, "use_cache" in cause.evidence) == ("config", True)


@pytest.mark.parametrize("level", CLOSE_LEVELS)
def test_a_constant_between_two_models_is_not_blamed_on_a_generator(cause_of, level):
    def script(is_b):
        encoder, model = nn.Linear(8, 8).requires_grad_(False), mlp()
        fit(model, ((encoder(x) * (0.5 if is_b else 0.18215), y) for x, y in batches(3)))

    cause = cause_of(script, level)
    assert "generator" not in cause.evidence + cause.fix


EARLY = """\
from os import listdir
from random import Random
import numpy as np
rng = np.random.default_rng()
other = Random()
names = listdir({folder!r})
import torch
from torch.utils.data import DataLoader

class Samples(list):
    def __getitem__(self, index):
        return torch.tensor([Random().random()])

if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(Samples([0]), num_workers=1, multiprocessing_context="spawn"):
        model(batch).sum().backward()
        optimizer.step()
"""


@pytest.mark.slow
def test_record_sees_what_precedes_torch_and_what_spawned_workers_do(tmp_path):
    (tmp_path / "early.py").write_text(EARLY.format(folder=os.path.dirname(recorder.__file__)))
    record = [sys.executable, "-m", "tracetui", "record", "-o", "a.trace", "--"]
    subprocess.run([*record, sys.executable, "early.py"], cwd=tmp_path, check=True)
    trace = open_trace(tmp_path / "a.trace").first_rank
    found = {(each.source, each.in_worker) for each in suspects(trace, trace)}
    assert found == {("early.py:4", False), ("early.py:5", False), ("early.py:12", True)}
    assert "source.listing.early.py:6" in trace.fingerprint
