"""`torchrun --nproc-per-node 2 named_stages.py FOLDER`: one model, wrapped and split many ways."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed._composable.replicate import replicate
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import recorder

STEPS, BLOCKS, CPU = 3, 4, torch.device("cpu")


class GPT(nn.Module):
    def __init__(self, blocks=range(BLOCKS)):
        super().__init__()
        self.blocks = nn.ModuleDict({str(at): nn.Linear(4, 4) for at in blocks})

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x).tanh()
        return x


def loop(model, checkpoints=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        if checkpoints:
            get_state_dict(model, optimizer)
        model(torch.ones(8, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def pipeline(kind, stages):
    schedule = kind(stages if len(stages) > 1 else stages[0], 4, loss_fn=nn.functional.mse_loss)
    optimizers = [torch.optim.SGD(stage.submod.parameters(), lr=0.1) for stage in stages]
    for _ in range(STEPS):
        if rank == 0:
            schedule.step(torch.ones(8, 4))
        else:
            schedule.step(target=torch.zeros(8, 4))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def ddp():
    loop(nn.parallel.DistributedDataParallel(GPT()))


def replicated():
    loop(replicate(GPT()))


def fsdp():
    model, mesh = GPT(), init_device_mesh("cpu", (2,))
    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh)
    loop(model, checkpoints=True)


def pruned():
    stage = pipelining.PipelineStage(GPT([2 * rank, 2 * rank + 1]), rank, 2, CPU)
    pipeline(pipelining.Schedule1F1B, [stage])


def regrouped():
    model = GPT()
    part = nn.Sequential(*list(model.blocks.values())[2 * rank : 2 * rank + 2])
    pipeline(pipelining.ScheduleGPipe, [pipelining.PipelineStage(part, rank, 2, CPU)])


def traced():
    model = GPT()
    cut = {"blocks.2": pipelining.SplitPoint.BEGINNING}
    pipe = pipelining.pipeline(model, (torch.ones(2, 4),), split_spec=cut)
    pipeline(pipelining.ScheduleGPipe, [pipe.build_stage(rank, CPU)])


def interleaved(kind=pipelining.ScheduleInterleaved1F1B):
    pipeline(kind, [pipelining.PipelineStage(GPT([at]), at, 4, CPU) for at in (rank, rank + 2)])


def zero_bubble():
    interleaved(pipelining.ScheduleInterleavedZeroBubble)


dist.init_process_group("gloo")
rank = dist.get_rank()
for way in (ddp, replicated, fsdp, pruned, regrouped, traced, interleaved, zero_bubble):
    for side in "ab":
        torch.manual_seed(0)
        with recorder.record(f"{sys.argv[1]}/{way.__name__}-{side}"):
            way()
dist.barrier()
dist.destroy_process_group()
