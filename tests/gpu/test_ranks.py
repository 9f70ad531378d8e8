"""DDP and FSDP2. Two gloo ranks can share a card; NCCL needs a card for each rank."""

import sys

import pytest
import torch

from tests.distributed.launching import launch
from tests.gpu.device import IS_REHEARSAL
from tests.training import LEVELS, summary_of

JOBS = [("gloo", 2), ("gloo", 1)] if IS_REHEARSAL else [("gloo", 2), ("nccl", 1), ("nccl", 2)]


@pytest.mark.parametrize(("backend", "ranks"), JOBS)
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_job_keeps_its_bits_and_its_faulty_rank_is_named(tmp_path, kind, backend, ranks):
    if backend == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip("NCCL needs a GPU for each rank")
    launch(sys.executable, ranks, tmp_path, kind, backend, package="gpu", module="ranks")
    saved = [torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks)]
    for level in LEVELS:
        assert all(torch.equal(each["plain"], each[f"{level}-a"]) for each in saved), level
        a, b, faulty = (tmp_path / f"{level}-{name}" for name in ("a", "b", "faulty"))
        rerun, found = summary_of(a, b), summary_of(a, faulty)
        assert rerun.verdict.value == "identical", (level, rerun.headline)
        assert found.first and found.first.step == 2, (level, found.headline)
        if level != "step":
            place = found.first.rank, found.first.phase.value
            assert place == (ranks - 1, "backward"), (level, found.headline)
