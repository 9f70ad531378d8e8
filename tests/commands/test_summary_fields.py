"""From real recordings to what a script reads: the command's JSON, files and exit code."""

import json
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import recorder

FIRST = {"step", "rank", "phase", "model", "module", "tensor", "op", "kernels", "source"}


def build():
    model = nn.Sequential(OrderedDict(body=nn.Linear(4, 4), head=nn.Linear(4, 1)))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def train(model, optimizer, steps=range(4), scale=lambda step: 1.0):
    for step in steps:
        optimizer.zero_grad()
        (model(torch.full((2, 4), float(step))).sum() * scale(step)).backward()
        optimizer.step()


@pytest.fixture
def summary(call):
    def summary(*arguments):
        outcome = call(*arguments, "--format", "json")
        document = json.loads(outcome.out)
        assert (
            outcome.code == {"identical": 0, "diverged": 1, "inconclusive": 3}[document["verdict"]]
        )
        return document

    return summary


@pytest.fixture
def diverging(recorded):
    """B scales its loss from step 2 on, and runs on another number of threads."""

    def other(_):
        torch.set_num_threads(2)
        train(*build(), scale=lambda step: 1.0 if step < 2 else 2.0)

    return recorded(lambda _: train(*build()), "kernel"), recorded(other, "kernel", "b")


def test_a_divergence_fills_every_promised_field(summary, diverging):
    found = summary(*diverging)
    assert (found["schema"], found["verdict"]) == (1, "diverged")
    first = found["first"]
    assert first.keys() >= FIRST
    assert (first["step"], first["rank"], first["phase"]) == (2, 0, "forward")
    assert (first["op"], first["kernels"], first["tensor"]) == ("aten.mul", [], "output 0")
    assert first["inputs_match"] is True
    file, line = first["source"].rsplit(":", 1)
    assert Path(file).name == Path(__file__).name
    assert "* scale(step)" in Path(__file__).read_text().splitlines()[int(line) - 1]
    assert found["cause"]["kind"] == "config"
    assert "2.0" in found["cause"]["evidence"] and found["cause"]["fix"]
    threads = next(each for each in found["fingerprint"] if each["key"] == "torch.num_threads")
    assert (threads["a"], threads["b"]) == (1, 2)
    assert found["compared"].items() >= {"steps": 4, "ranks": 1, "level": "kernel"}.items()


@pytest.mark.parametrize(
    ("name", "suffix", "mark"),
    [
        ("text", "txt", "The runs diverge"),
        ("md", "md", "# "),
        ("json", "json", '"schema": 1'),
        ("html", "html", "<html"),
    ],
)
def test_a_format_is_the_same_by_flag_and_by_suffix(call, diverging, name, suffix, mark):
    printed = call(*diverging, "--format", name)
    assert printed.code == 1 and mark in printed.out and "aten.mul" in printed.out
    assert call(*diverging, "--export", f"out.{suffix}").code == 1
    assert Path(f"out.{suffix}").read_text("utf-8") == printed.out


def test_one_trace_takes_export_too(call, recorded):
    assert call(recorded(lambda _: train(*build())), "--export", "out.json").code == 3
    assert json.loads(Path("out.json").read_text())["verdict"] == "inconclusive"


def test_a_matching_prefix_is_inconclusive_unless_steps_names_it(summary, recorded):
    whole = recorded(lambda _: train(*build()))
    prefix = recorded(lambda _: train(*build(), steps=range(2)), name="b")
    found = summary(whole, prefix)
    assert (found["verdict"], found["first"], found["cause"]) == ("inconclusive", None, None)
    assert summary(whole, prefix, "--steps", "0:2")["verdict"] == "identical"


@pytest.mark.parametrize(
    ("guarantee", "verdict"),
    [
        ("rerun", "diverged"),
        ("resume", "diverged"),
        ("cluster", "diverged"),
        ("reshard", "identical"),
    ],
)
def test_only_reshard_stops_at_the_starting_state(summary, diverging, guarantee, verdict):
    found = summary(*diverging, "--guarantee", guarantee)
    assert (found["guarantee"], found["verdict"]) == (guarantee, verdict)


def test_verify_finds_damage_in_a_step_that_the_index_calls_equal(summary, recorded):
    a, b = (recorded(lambda _: train(*build()), name=name) for name in "ab")
    assert summary(a, b, "--verify")["verdict"] == "identical"
    content = bytearray(b.read_bytes())
    content[content.index(b"CHNKSTEP") + 40] ^= 1
    b.write_bytes(content)
    assert summary(a, b)["verdict"] == "identical"
    found = summary(a, b, "--verify")
    assert found["verdict"] == "inconclusive" and "damage" in " ".join(found["problems"])


@pytest.mark.parametrize(
    ("given", "name"),
    [(list, "Sequential#2"), (lambda two: dict(zip(["g", "d"], two, strict=True)), "d")],
    ids=["lists", "dicts"],
)
def test_models_and_optimizers_come_in_lists_or_under_names(summary, given, name):
    for side, shift in ("a", 0), ("b", 1):
        torch.manual_seed(0)
        models, optimizers = zip(build(), build(), strict=True)
        models[1].head.bias.data += shift
        with recorder.record(side, given(models), given(optimizers)):
            for model, optimizer in zip(models, optimizers, strict=True):
                train(model, optimizer, steps=range(1))
    found = summary("a", "b")
    assert [found["first"][key] for key in ("phase", "model", "module")] == ["init", name, "head"]
    assert (found["cause"]["kind"], found["first"]["op"]) == ("init", None)


def test_the_details_hold_no_secret(summary, recorded, monkeypatch):
    token = "hf_" + "aB3dE6gH9" * 4

    def run(lr, secret):
        monkeypatch.setenv("NCCL_AUTH_TOKEN", secret)
        model, optimizer = build()
        optimizer.param_groups[0].update(lr=lr, hub_token=secret)
        train(model, optimizer)

    a = recorded(lambda _: run(0.1, token))
    found = summary(a, recorded(lambda _: run(0.2, token[::-1]), name="b"))
    assert found["cause"]["rule"] and found["cause"]["evidence_details"]
    assert token not in json.dumps(found) and token[::-1] not in json.dumps(found)
