"""Tasks for job.py other than the plain kinds of parallelism. Each runs on every rank."""

import contextlib
import os
import signal
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import recorder
from tests.distributed import parallel
from tests.distributed.parallel import Fault, mesh, mlp, train


def recording(path, level="step", *subjects):
    dist.barrier()
    torch.manual_seed(0)
    return recorder.record(path, *subjects, level=level, run_id="test")


def own(size=3):
    return torch.full((size,), dist.get_rank() + 1.0)


def every_collective(directory):
    """On three ranks, with one step for each topic."""
    rank, pair = dist.get_rank(), dist.new_group([0, 2])
    with recording(directory / "collectives.trace") as run:
        dist.all_reduce(own(), dist.ReduceOp.MAX)
        dist.all_gather(list(torch.empty(3, 3)), own())
        if torch.__version__ < "2.7":  # whose Gloo takes no list
            dist.reduce_scatter_tensor(torch.empty(3), own(9))
        else:
            dist.reduce_scatter(torch.empty(3), [own(), own(), own()])
        dist.broadcast(own(), src=1)
        dist.reduce(own(), dst=1)
        dist.gather(own(), [torch.empty(3) for _ in range(3)] if rank == 1 else None, dst=1)
        dist.scatter(torch.empty(3), [own(), own(), own()] if rank == 1 else None, src=1)
        dist.all_to_all_single(torch.empty(3), own())
        dist.barrier()
        run.step()

        if rank != 1:
            dist.broadcast(own(), src=2, group=pair)
        for _ in range(2):
            if rank == 0:
                dist.send(own(), dst=2)
            elif rank == 2:
                dist.recv(torch.empty(3))
        run.step()

        pending = own()
        work = dist.all_reduce(pending, async_op=True)
        run.mark("early", pending)
        work.wait()
        run.mark("late", pending)
        dist.all_reduce(own(), async_op=True).get_future().wait()
        functional.all_reduce(own(), "sum", dist.group.WORLD).wait()
        forgotten = dist.all_reduce(own(), async_op=True)
        run.step()

        forgotten.wait()
        dist.all_gather_object([None] * 3, "x" * 40 * rank)
        run.step()

        with contextlib.suppress(RuntimeError):
            dist.all_gather_into_tensor(torch.empty(8), own())


def timer(directory):
    def log():
        dist.all_reduce(torch.tensor([time.time() % 1]) * 2)

    for side in "ab":
        with recording(directory / "timer" / f"{side}.trace", "kernel"):
            train(DistributedDataParallel(mlp(Fault())), Fault(), reduce=log)


def replicas(directory):
    model = DistributedDataParallel(mlp(Fault(), norm=nn.BatchNorm1d(12)))
    with recording(directory / "wrapped-before.trace"):
        train(model, Fault())
    with recording(directory / "never-reduced.trace"):
        model = DistributedDataParallel(mlp(Fault()))
        with model.no_sync():
            train(model, Fault())


def late_gather(directory):
    """The weights are gathered after the update, and waited for only in the next forward pass."""
    works = []

    def wait(*_):
        while works:
            works.pop().wait()

    with recording(directory / "late-gather.trace"):
        model = mlp(Fault())
        optimizer = torch.optim.Adam(model.parameters())
        rows = list(model.fc2.weight.data.chunk(2))
        optimizer.register_step_post_hook(
            lambda *_: works.append(
                dist.all_gather(rows, rows[dist.get_rank()].clone(), async_op=True)
            )
        )
        model.fc2.register_forward_pre_hook(wait)
        train(model, Fault(), optimizer=optimizer)
        wait()


def whole_tensors():
    source = torch.Generator().manual_seed(0)
    values = 100 * torch.randn(7, 5, 2, generator=source)
    return {
        str(dtype).removeprefix("torch."): values.to(dtype)
        for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int8)
    }


def shards(directory):
    """Uneven and empty shards, and on four ranks a mesh of two dimensions."""
    on, layouts = mesh(), [[Shard(0)], [Shard(1)], [Shard(2)], [Replicate()]]
    if dist.get_world_size() == 4:
        on = mesh(2, 2)
        layouts = [[Shard(0), Shard(1)], [Shard(1), Shard(1)], [Replicate(), Shard(0)]]
    holder = nn.Module()
    for name, whole in whole_tensors().items():
        for at, layout in enumerate(layouts):
            holder.register_buffer(f"{name} {at}", distribute_tensor(whole, on, layout))
    holder.register_buffer(
        "partial", type(holder.get_buffer("int8 0")).from_local(own(), on, [Partial()] * on.ndim)
    )
    with recording(directory / "shards.trace", "step", holder) as run:
        run.step()


def checkpointed(layout):
    torch.manual_seed(dist.get_world_size())
    model = nn.Sequential(nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 2))
    by_columns = {
        "shard_placement_fn": lambda each: Shard(each.dim() - 1) if each.dim() > 1 else None
    }
    parallel.fully_shard(model, mesh=mesh(), **(by_columns if layout == "columns" else {}))
    return model, torch.optim.Adam(model.parameters())


def update(model, optimizer):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(4, 12)).square().mean().backward()
        optimizer.step()


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(directory):
    model, optimizer = checkpointed("rows")
    update(model, optimizer)
    dcp.save(state_of(model, optimizer), checkpoint_id=directory / "checkpoint")


def load(directory):
    for layout in "rows", "columns":
        for change in "", "-changed":
            with recording(directory / f"{layout}-{dist.get_world_size()}{change}.trace"):
                model, optimizer = checkpointed(layout)
                state = state_of(model, optimizer)
                dcp.load(state, checkpoint_id=directory / "checkpoint")
                set_state_dict(
                    model,
                    optimizer,
                    model_state_dict=state["model"],
                    optim_state_dict=state["optimizer"],
                )
                if change and dist.get_rank() == 1:
                    model[2].weight.detach().to_local()[0, 1] += 1e-6
                update(model, optimizer)


def killed(directory):
    """The last task of its launch."""

    class Killer(Fault):
        def steps(self):
            for step in super().steps():
                if step == 3 and dist.get_rank() == 1:
                    time.sleep(2)  # for its writer to catch up
                    os.kill(os.getpid(), signal.SIGKILL)
                yield step

    for side, fault in ("a", Fault()), ("b", Killer()):
        with recording(directory / "killed" / f"{side}.trace"):
            parallel.ddp(fault)
