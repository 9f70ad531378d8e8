"""Where PyTorch lacks a private name, one feature turns off, says so, and the rest records."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from recorder.probes.batches import BatchCapture
from recorder.torch_compat import features as features
from tests.training import summary_of, train
from tracetui.comparison.result import Verdict
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import CaveatKind, EndKind

SCRIPT = Path(__file__).with_name("without_names.py")


def scenario_of(feature):
    if feature.is_distributed:
        return "ranks"
    return "compiled" if "_inductor" in feature.module else "plain"


def names_in(scenario):
    chosen = [each for each in features.FEATURES if scenario_of(each) == scenario]
    return sorted({name for each in chosen for name in each.names})


def record_without(names, directory, scenario="plain", level="kernel"):
    command = [sys.executable, SCRIPT, scenario, level, directory, "unrecorded", "intact", *names]
    environment = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    subprocess.run(command, check=True, timeout=900, env=environment)


def warnings_of(directory, name):
    lines = (directory / f"{name}.0.stderr").read_text().splitlines()
    assert "Traceback (most recent call last):" not in lines, "\n".join(lines)
    return [line for line in lines if line.startswith("tracetui: ")]


def check(directory, name, scenario):
    usual = warnings_of(directory, "intact")
    warnings = [line for line in warnings_of(directory, name) if line not in usual]
    assert len(warnings) == 1, (name, warnings)
    # Names may share their older spelling, and then the first of them is the one that is told.
    assert " has no torch." in warnings[0] and f"{name.rpartition('|')[2]}, so " in warnings[0]
    weights = (directory / f"{name}.0.weights").read_bytes()
    assert weights == (directory / "unrecorded.0.weights").read_bytes(), name

    path = directory / f"{name}.trace"
    lost = [each for each in features.FEATURES if name in each.names]
    lost = [each for each in lost if scenario == "ranks" or not each.is_distributed]
    for rank in open_trace(path).ranks.values():
        assert rank.ending.kind is EndKind.FINISHED, (name, rank.ending)
        caveats = {(each.kind, each.text.partition(": torch ")[0]) for each in rank.caveats}
        assert caveats >= {(each.kind, each.consequence) for each in lost}, name
    is_blind = any(each.kind is CaveatKind.UNREAD for each in lost)
    for other in path, directory / "intact.trace":
        summary = summary_of(path, other)
        assert summary.verdict is (Verdict.INCONCLUSIVE if is_blind else Verdict.IDENTICAL), name
        assert summary.compared.steps == 3, name


def test_this_release_has_every_name():
    for feature in features.FEATURES:
        importlib.import_module(feature.module)
    assert [name for feature in features.FEATURES for name in feature.missing()] == []


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["plain", "ranks", "compiled"])
def test_a_missing_name_costs_one_warning_and_only_its_feature(tmp_path, scenario):
    names = names_in(scenario)
    record_without(names, tmp_path, scenario)
    for name in names:
        check(tmp_path, name, scenario)


@pytest.mark.slow
def test_a_run_hears_nothing_of_names_that_it_does_not_need(tmp_path):
    names = [features.OPS.names[0], features.KERNEL_NAMES.names[0], features.DDP.names[0]]
    record_without(names, tmp_path, level="layer")
    for name in names:
        assert warnings_of(tmp_path, name) == []
        summary = summary_of(tmp_path / f"{name}.trace", tmp_path / "intact.trace")
        assert summary.verdict is Verdict.IDENTICAL


def test_hooks_that_fail_to_install_come_off_alone(compared, monkeypatch, capsys):
    install, hooked = BatchCapture.install, []
    iterator = type(iter(torch.utils.data.DataLoader([0])))
    original = iterator.__next__

    def install_and_fail(capture):
        install(capture)
        raise AttributeError("moved")

    def script(is_b, run, *, parts):
        hooked.append(iterator.__next__ is not original)
        train(before_step=lambda step: run.mark("side", parts and is_b and step == 2))

    monkeypatch.setattr(BatchCapture, "install", install_and_fail)
    assert compared(lambda *given: script(*given, parts=False)).verdict is Verdict.INCONCLUSIVE
    assert capsys.readouterr().err.count("so batches are not recorded") == 2  # one for each run
    assert compared(lambda *given: script(*given, parts=True)).verdict is Verdict.DIVERGED
    assert not any(hooked)
