"""Four steps of DDP under any launcher.

`api PATH` records from Python, entering before the process group exists, and `spawn PATH` does so
in two processes of its own. With DIE_AT set, rank 1 of the first attempt dies at that step.
"""

import os
import sys
import time
from contextlib import nullcontext
from glob import glob

import torch
import torch.distributed as dist

import recorder


def train(rank, world_size, path=None):
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    with recorder.record(path) if path else nullcontext():
        # A store of its own for each attempt, as torchrun's keeps the dead workers' addresses.
        store = dist.FileStore(f"{os.environ['STORE']}-{attempt}", world_size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            if (rank, attempt, str(step)) == (1, "0", os.environ.get("DIE_AT")):
                if step == 0:
                    while path and not glob(f"{path}/*"):  # so that there is a first attempt
                        time.sleep(0.05)
                    os._exit(1)  # before it has a file
                raise RuntimeError("a failing node")
            optimizer.zero_grad()
            model(torch.full((2, 4), float(rank + step))).sum().backward()
            optimizer.step()
            print("stepped", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1:2] == ["spawn"]:
        torch.multiprocessing.spawn(train, (2, *sys.argv[2:]), nprocs=2)
    else:
        names = ("RANK", "WORLD_SIZE") if "RANK" in os.environ else ("SLURM_PROCID", "SLURM_NTASKS")
        train(*(int(os.environ[name]) for name in names), *sys.argv[2:])
