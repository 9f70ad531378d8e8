"""Record the golden traces of ranks and of broken runs: python tests/golden/record_jobs.py FOLDER.

The folders of released versions are never recorded again.
"""

import itertools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

sys.path.insert(0, str(Path(__file__).parents[2]))

import recorder
from recorder.output.sink import Sink
from tests.faults.jobs import live_rank, wait_for
from tests.golden.contents import job_contents
from tests.training import mlp, train

JOBS = ("ddp", "fsdp", "killed", "terminated", "jittered")


def record_rank(folder, meeting, rank):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    wrappers = torch.nn.parallel.DistributedDataParallel, lambda net: fully_shard(net, mesh=mesh)
    for job, wrap in zip(JOBS, wrappers, strict=False):
        torch.manual_seed(0)
        with recorder.record(folder / f"{job}.trace", run_id=job, guarantee="rerun", sketch=True):
            train(wrap(mlp()), steps=2, before_step=lambda _: dist.all_reduce(torch.ones(1)))
    dist.destroy_process_group()


def record_hang(path, ending):
    def hang(*_):
        if next(calls) == 2:
            wait_for(lambda: 2 in live_rank(path).index["step"] and live_rank(path).last_position)
            os.kill(os.getpid(), ending)

    torch.manual_seed(0)
    model, calls = mlp(), itertools.count()
    model.act.register_forward_hook(hang)
    with recorder.record(path):
        train(model)


def record_jitter(path):
    torch.manual_seed(0)
    with recorder.record(path, jitter=True, jitter_seed=7):
        train(steps=1)


def run(work, *calls):
    forks = [multiprocessing.get_context("fork").Process(target=work, args=each) for each in calls]
    for fork in forks:
        fork.start()
    for fork in forks:
        fork.join()


def describe_versions_only(sink, settings, describe=Sink.describe):
    """The rest of a fingerprint names this machine's paths."""
    describe(sink, {key: settings[key] for key in settings if key.startswith("version.")})


if __name__ == "__main__":
    os.chdir(Path(__file__).parents[2])
    folder = Path(sys.argv[1])
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    with (
        mock.patch("socket.gethostname", return_value="node"),
        mock.patch.object(Sink, "describe", describe_versions_only),
        tempfile.TemporaryDirectory() as scratch,
    ):
        run(record_rank, *((folder, f"{scratch}/meeting", rank) for rank in range(2)))
        run(record_hang, (folder / "killed.trace", signal.SIGKILL))
        run(record_hang, (folder / "terminated.trace", signal.SIGTERM))
        run(record_jitter, (folder / "jittered.trace",))
    expected = {job: job_contents(folder / f"{job}.trace") for job in JOBS}
    (folder / "jobs.json").write_text(json.dumps(expected, indent=1) + "\n")
