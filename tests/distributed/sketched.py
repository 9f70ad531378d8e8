"""Two ranks mark DTensors of every placement, and train under FSDP2 and tensor parallelism."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import recorder
from tests.training import mlp, train

WHOLE = torch.randn(8, 3, 5, generator=torch.Generator().manual_seed(0))


def placed(mesh, rank):
    cuts = Replicate(), Shard(0), Shard(1), Shard(2)
    yield from (distribute_tensor(WHOLE, mesh, [each]) for each in cuts)
    terms = [WHOLE.round(), WHOLE - WHOLE.round()]
    yield DTensor.from_local(terms[rank], mesh, [Partial()])
    yield DTensor.from_local(2 * terms[rank], mesh, [Partial("avg")])
    interleaved = torch.cat(WHOLE.chunk(4)[rank::2])
    strided = [_StridedShard(0, split_factor=2)]
    yield DTensor.from_local(interleaved, mesh, strided, shape=WHOLE.shape, stride=WHOLE.stride())


def main(folder):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    with recorder.record(folder / "placed", sketch=True, run_id="job") as run:
        for tensor in placed(mesh, dist.get_rank()):
            run.mark("tensor", tensor)
        run.step()
    plan = {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()}
    layouts = {
        "fsdp": lambda model: fully_shard(model, mesh=mesh),
        "tensor": lambda model: parallelize_module(model, mesh, plan),
    }
    for name, lay_out in layouts.items():
        for option in "sketch", "jitter":
            torch.manual_seed(0)
            model = lay_out(mlp())
            with recorder.record(folder / f"{name}-{option}", run_id="job", **{option: True}):
                train(model, steps=2)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
