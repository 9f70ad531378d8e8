"""A model has its one-process names and steps however it is wrapped or split."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training import records_in, summary_of
from tracetui.job.traces import open_trace
from tracetui.trace.records import Kind

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("parallel names")]

SCRIPT = Path(__file__).parents[1] / "scripts" / "named_stages.py"
# The blocks on rank 0 and on rank 1.
BLOCKS = {
    **dict.fromkeys(["ddp", "replicated", "fsdp"], ("0123", "0123")),
    **dict.fromkeys(["pruned", "regrouped", "traced"], ("01", "23")),
    **dict.fromkeys(["interleaved", "zero_bubble"], ("02", "13")),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if torch.__version__ < "2.7":
        pytest.skip("torch 2.6 runs neither FSDP2 nor pipelines on the CPU")
    folder = tmp_path_factory.mktemp("names")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, *torchrun, SCRIPT, folder]
    subprocess.run(command, env=os.environ | loopback, check=True, timeout=600)
    return folder


@pytest.mark.parametrize("way", BLOCKS)
def test_names_and_steps_are_those_of_one_process(folder, way):
    ranks = open_trace(folder / f"{way}-a").ranks.values()
    for rank, blocks in zip(ranks, BLOCKS[way], strict=True):
        assert rank.index["complete"].tolist() == [True] * 3
        expected = {("GPT", f"blocks.{each}") for each in blocks}
        for step in map(rank.read, range(3)):
            for kind in (Kind.STATE, Kind.GRADIENT, Kind.OUTPUT):
                records = [each for each in records_in(step, kind) if each.module]
                assert {(each.model, each.module) for each in records} == expected, kind
            classes = {each.name for each in records_in(step, Kind.INPUT)}
            assert way in ("traced", "regrouped") or classes == {"GPT", "Linear"}
    assert summary_of(folder / f"{way}-a", folder / f"{way}-b").verdict == "identical"
