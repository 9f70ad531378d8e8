"""One process against two ranks, under each kind of parallelism."""

import os
import subprocess

import pytest

import tracetui
from tests.distributed.launching import LOOPBACK, ROOT
from tests.equivalence.language_model import Training, experts

pytestmark = pytest.mark.slow
PLAIN = Training()
ALONE = {
    "fsdp2": Training(clip=0.1),
    "pipeline": Training(tied=True),
    "experts": Training(experts()),
}


@pytest.fixture(scope="module")
def folder(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    command = [python, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    for module in "layouts", "more_layouts":
        job = [*command, "-m", f"tests.equivalence.{module}", str(folder)]
        done = subprocess.run(job, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def against_one_process(bench, folder):
    def compare(name, *, is_a=False):
        alone = ALONE.get(name.partition("-")[0], PLAIN)
        sides = [bench.record(alone), folder / name][:: -1 if is_a else 1]
        return tracetui.compare(*sides, guarantee="equivalent", noise=bench.record(alone, 1))

    return compare


@pytest.mark.parametrize("is_a", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "ddp",
        "fsdp2",
        "dtensor",
        "by-hand",
        "by-hand-packed",
        "context",
        "pipeline",
        "sequence",
        "vocabulary",
        "experts",
        "schedule",
        "accumulating",
        "fsdp1",
    ],
)
def test_a_layout_is_equivalent_to_one_process(against_one_process, name, is_a):
    summary = against_one_process(name, is_a=is_a)
    assert summary["verdict"] == "equivalent", summary["headline"]
    located = [each for each in summary["equivalence"]["measurements"] if not each["dismissed"]]
    assert [each for each in located if each["grade"] == "beyond"] == []


@pytest.mark.parametrize(
    ("name", "phase", "module", "pattern"),
    [
        ("ddp-halved", "reduce", "head", "constant-factor"),
        ("ddp-bypassed", "reduce", "head", "not-reduced"),
        ("fsdp2-clips-shards", "optimizer", "head", "gradient-changed"),
        ("dtensor-wrong-scale", "forward", "layers.1.attention", "forward-differs"),
        ("by-hand-unsummed", "backward", "layers.1.feed.0", "not-summed"),
        ("by-hand-partial", "forward", "layers.0.attention.o", "not-summed"),
        ("context-no-offset", "forward", "layers.0.attention", "forward-differs"),
        ("sequence-norms-apart", "reduce", "layers.1.between", "not-reduced"),
        ("vocabulary-unmasked", "forward", "words", "forward-differs"),
        ("vocabulary-wrong-scale", "forward", "layers.1.attention", "forward-differs"),
        ("schedule-scaled", "optimizer", "head", "constant-factor"),
        ("accumulating-early-sync", "reduce", "head", "not-reduced"),
        ("experts-halved", "reduce", "layers.1.feed.each.2.2", "constant-factor"),
        ("pipeline-untied", "reduce", "words", "not-reduced"),
        ("pipeline-wrong-scale", "forward", "layers.1.attention", "forward-differs"),
    ],
)
def test_a_bug_of_a_layout_is_placed(against_one_process, name, phase, module, pattern):
    summary = against_one_process(name)
    first, found = summary["first"], summary["equivalence"]["pattern"]
    assert (first["step"], first["phase"], first["module"], found) == (0, phase, module, pattern)


def test_a_factor_is_named_as_the_world_size(against_one_process):
    summary = against_one_process("ddp-halved")
    assert summary["first"]["scale"] == 0.5
    assert "0.50 times A's, which is one over the 2 ranks of B" in summary["cause"]["evidence"]


@pytest.mark.parametrize(
    ("name", "other"), [("by-hand", "dtensor"), ("by-hand", "by-hand-packed"), ("by-hand", "ddp")]
)
def test_both_sides_and_the_noise_may_be_distributed(folder, name, other):
    tracetui.assert_equivalent(folder / name, folder / other, noise=folder / f"{name}-noise")


def test_the_ranks_of_a_stage_are_walked_together(folder):
    sides, noise = (folder / "by-hand", folder / "by-hand-partial"), folder / "by-hand-noise"
    found = tracetui.compare(*sides, guarantee="equivalent", noise=noise)["equivalence"]
    modules = [each["module"] for each in found["measurements"] if each["quantity"] == "output"]
    assert modules[1:4] == ["layers.0.before", "layers.0.attention.q", "layers.0.attention.q"]


def test_a_pipeline_as_a_is_walked_stage_by_stage(folder):
    sides, noise = (folder / "pipeline", folder / "pipeline-wrong-scale"), folder / "pipeline-noise"
    first = tracetui.compare(*sides, guarantee="equivalent", noise=noise)["first"]
    assert (first["phase"], first["module"]) == ("forward", "0.attention")


def test_a_rank_is_named_if_both_runs_have_it_and_it_alone_differs(folder, against_one_process):
    def first(name):
        sides, noise = (folder / "ddp", folder / name), folder / "ddp-noise"
        return tracetui.compare(*sides, guarantee="equivalent", noise=noise)["first"]

    assert (first("ddp-one-rank")["rank"], first("ddp-one-rank")["module"]) == (1, "last")
    assert first("ddp-halved")["rank"] is None
    assert against_one_process("ddp-one-rank")["first"]["rank"] is None
