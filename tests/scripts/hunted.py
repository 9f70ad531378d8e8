"""A small training run that misbehaves on request, for `tracetui hunt` to find."""

import argparse
import os
from collections import OrderedDict

import torch
from torch import distributed, nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--flip", nargs="*", default=[], metavar="RUN:STEP")
parser.add_argument("--fail", metavar="RUN")
parser.add_argument("--save", nargs=2, metavar=("FILE", "STEP"))
parser.add_argument("--resume", metavar="FILE", help="if it exists")
parser.add_argument("--extra-draw", type=int, metavar="STEP")
parser.add_argument("--no-deterministic-kernel", action="store_true")
parser.add_argument("--cache", metavar="FILE", help="the run that fills it draws for that")
parser.add_argument("--unseeded", action="store_true")
parser.add_argument("--api-token")
args = parser.parse_args()
run, rank = os.environ.get("TRACETUI_RUN"), int(os.environ.get("RANK", -1))
print("this is run", run, "of side", os.environ.get("TRACETUI_SIDE"))
if run == args.fail and run is not None:
    raise OSError("the dataset is gone")

torch.set_num_threads(1)
if not args.unseeded:
    torch.manual_seed(0)
if args.cache and not os.path.exists(args.cache):
    torch.save(torch.randperm(8), args.cache)
inputs = torch.randn(args.steps, 16, 8) + max(rank, 0)
layers = OrderedDict(fc1=nn.Linear(8, 8), drop=nn.Dropout(0.2), fc2=nn.Linear(8, 1))
model = trained = nn.Sequential(layers)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
if rank >= 0:
    distributed.init_process_group("gloo")
    trained = nn.parallel.DistributedDataParallel(model)

start = 0
if args.resume and os.path.exists(args.resume):
    saved = torch.load(args.resume)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["rng"])
    start = saved["step"]


def flip(module, inputs, output):
    if f"{run}:{step}" in args.flip and rank != 0:
        output.detach().numpy().view("uint32")[0] ^= 1 << 20


model.fc1.register_forward_hook(flip)
for step in range(start, args.steps):
    if step == args.extra_draw:
        torch.rand(1)
    if args.no_deterministic_kernel:
        torch.zeros(4).put_(torch.tensor([0]), torch.ones(1))
    optimizer.zero_grad()
    trained(inputs[step]).square().mean().backward()
    optimizer.step()
    if args.save and step + 1 == int(args.save[1]):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({**state, "rng": torch.get_rng_state(), "step": step + 1}, args.save[0])

if rank >= 0:
    distributed.destroy_process_group()
