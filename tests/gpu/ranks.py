"""Under torchrun: train unrecorded and at each level, and save each run's weights.

Arguments: a folder, `ddp` or `fsdp2`, and the backend. Ranks share the cards if they must.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import recorder
from recorder.tensors.digest.deferred import defer_on_host
from tests.gpu import gpt
from tests.gpu.device import DEVICE, IS_REHEARSAL
from tests.training import LEVELS


def train(kind, is_faulty=False):
    """In a faulty run, the last rank scales a gradient at step 2."""
    torch.manual_seed(0)
    model = wrapped = gpt.GPT().to(DEVICE)
    if kind == "ddp":
        wrapped = DistributedDataParallel(model, bucket_cap_mb=0.05)
    else:
        mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
        for module in *model.blocks, model:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def scale_gradient(module, inputs, output):
        output.register_hook(lambda gradient: gradient * 1.5)

    for step, tokens in enumerate(gpt.copied(gpt.loader(dist.get_rank()))):
        if is_faulty and (step, dist.get_rank()) == (2, dist.get_world_size() - 1):
            model.blocks[1].qkv.register_forward_hook(scale_gradient)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = gpt.loss_of(wrapped, tokens)
        loss.backward()
        optimizer.step()
    return gpt.bits_of(each if kind == "ddp" else each.to_local() for each in model.parameters())


def main(folder, kind, backend):
    if not IS_REHEARSAL:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(backend, timeout=timedelta(seconds=120))
    defer_on_host(IS_REHEARSAL)
    weights = {"plain": train(kind)}
    print("trained unrecorded", file=sys.stderr)
    for level in LEVELS:
        for name in "a", "b", "faulty":
            gpt.spoil_free_memory()
            with recorder.record(Path(folder, f"{level}-{name}"), level=level):
                weights[f"{level}-{name}"] = train(kind, name == "faulty")
    torch.save(weights, Path(folder, f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    with gpt.deterministic_kernels():
        main(*sys.argv[1:])
