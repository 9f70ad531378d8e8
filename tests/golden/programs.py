"""Small training programs whose traces each release leaves in this folder.

    python programs.py FOLDER [--against GOLDEN_FOLDER]

It uses the public interface alone, so that any release can run it. A program that has a golden
trace never changes; add another instead.
"""

# ruff: noqa: E402

import argparse
import copy
import hashlib
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

# The same bits on every x86 CPU. PyTorch and MKL read these as they load.
PORTABLE = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "1"}
if __name__ == "__main__":
    os.environ.update(PORTABLE, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import recorder

LEVELS = ("step", "layer", "kernel")
STEPS = 3


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.linspace(1, 2, 4), persistent=False)
        self.calls = 0

    def forward(self, x, *, shift=0.0, training=True):
        self.calls += 1
        return F.dropout(x * self.scale + shift, 0.25, training)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 4)
        self.norm = nn.BatchNorm1d(4)
        self.gate = Gate()
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.gate(self.norm(self.embed(tokens)), shift=0.5, training=True))


def mlp(outputs=2):
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, outputs))


def full_loop(run):
    """A loader, tied weights, buffers, clipping, a schedule, an average, marks and an eval."""
    model = Net()
    average = copy.deepcopy(model)
    groups = [{"params": model.embed.parameters()}, {"params": model.norm.parameters(), "lr": 0.2}]
    optimizer = torch.optim.AdamW(groups, lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    data = TensorDataset(*torch.randint(6, (2, 4 * STEPS)))
    for step, (tokens, labels) in enumerate(DataLoader(data, 4, shuffle=True)):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 0.25)
        run.mark("progress", {"step": step, "lr": schedule.get_last_lr()})
    with torch.no_grad():
        model.eval()(torch.arange(6))
    return model, average


def scaled(run):
    """Accumulation, recomputation, and a first step that the scaler skips."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-120)
    for _ in range(STEPS):
        optimizer.zero_grad()
        for x in torch.randn(2, 3, 4):
            scaler.scale(checkpoint(model, x, use_reentrant=False).square().sum() * 64).backward()
        scaler.step(optimizer)
        scaler.update()
    return (model,)


def two_optimizers(run):
    generator, critic = mlp(4), mlp(1)
    optimizers = [torch.optim.Adam(each.parameters(), lr=0.1) for each in (critic, generator)]
    for _ in range(STEPS):
        for sign, optimizer in zip((1, -1), optimizers, strict=True):
            optimizer.zero_grad()
            (sign * critic(generator(torch.randn(3, 4))).mean()).backward()
            optimizer.step()
    return generator, critic


def closure(run):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    x = torch.randn(3, 4)

    def loss():
        optimizer.zero_grad()
        value = model(x).square().sum()
        value.backward()
        return value

    for _ in range(STEPS):
        optimizer.step(loss)
    return (model,)


def by_hand(run):
    model = mlp()
    for _ in range(STEPS):
        gradients = torch.autograd.grad(model(torch.randn(3, 4)).sum(), list(model.parameters()))
        with torch.no_grad():
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter -= gradient / 8
        run.step()
    return (model,)


def plain(run, wrap=lambda model: model, flip_at=None):
    model = wrap(mlp())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for step in range(STEPS):
        x = torch.randn(3, 4) + (dist.get_rank() if dist.is_initialized() else 0)
        if step == flip_at:
            x.numpy().view("uint32")[0, 0] ^= 1 << 22
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return (model,)


def ddp(run):
    return plain(run, nn.parallel.DistributedDataParallel)


def fsdp(run):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return plain(run, lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))))


def fsdp1(run, **settings):
    from torch.distributed.fsdp import FullyShardedDataParallel

    def shard(model):
        model[0] = FullyShardedDataParallel(model[0], device_id=torch.device("cpu"), **settings)
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **settings)

    return plain(run, shard)


def fsdp1_original(run):
    return fsdp1(run, use_orig_params=True)


def inference(run):
    """With gradients enabled, as a script that forgot `no_grad` has them."""
    model = mlp()
    for _ in range(STEPS):
        run.mark("scores", model(torch.randn(3, 4)))
        run.step()
    return (model,)


ALONE = (plain, full_loop, scaled, two_optimizers, closure, by_hand, inference)
ON_TWO_RANKS = (ddp, fsdp, fsdp1, fsdp1_original)


def weights_of(models):
    tensors = (each for model in models for each in model.state_dict().values())
    local = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in local)).hexdigest()[:16]


def record(name, program, folder, **options):
    """The hash of the weights that it ends with, or the exit code that stopped it."""
    torch.manual_seed(0)
    try:
        with recorder.record(folder / f"{name}.trace", run_id=name, **options) as run:
            return weights_of(program(run))
    except SystemExit as stop:
        return stop.code


def checking(golden, name):
    return {"against": golden / f"{name}.trace", "stop_on_divergence": True} if golden else {}


def record_all(programs, folder, golden):
    outcomes = {}
    for program in programs:
        torch.manual_seed(0)
        outcomes[program.__name__] = weights_of(program(mock.Mock()))
        for level in LEVELS:
            name = f"{program.__name__}-{level}"
            outcomes[name] = record(name, program, folder, level=level, **checking(golden, name))
    return outcomes


def record_rank(rank, scratch, folder, golden):
    dist.init_process_group("gloo", f"file://{scratch}/meeting", rank=rank, world_size=2)
    programs = ON_TWO_RANKS if torch.__version__ >= "2.7" else ON_TWO_RANKS[:1]
    Path(scratch, str(rank)).write_text(json.dumps(record_all(programs, folder, golden)))
    dist.destroy_process_group()


def record_on_two_ranks(folder, golden):
    with tempfile.TemporaryDirectory() as scratch:
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=record_rank, args=(rank, scratch, folder, golden)) for rank in (0, 1)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        return json.loads(Path(scratch, "0").read_text())


def main(folder, golden):
    torch.set_num_threads(1)
    plain(None)  # the first optimizer imports Dynamo, which the ranks then need not do again
    outcomes = {"torch": torch.__version__.partition("+")[0]}
    outcomes |= record_on_two_ranks(folder, golden)
    outcomes |= record_all(ALONE, folder, golden)
    for level in LEVELS if golden else ():
        name, options = f"flipped-{level}", checking(golden, f"plain-{level}")
        outcomes[name] = record(
            name, lambda run: plain(run, flip_at=1), folder, level=level, **options
        )
    (folder / "outcomes.json").write_text(json.dumps(outcomes, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--against", type=Path)
    arguments = parser.parse_args()
    with mock.patch("socket.gethostname", return_value="node"):
        main(arguments.folder, arguments.against)
