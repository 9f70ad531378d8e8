"""A small training run with the faults that are named as its arguments."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

faults, is_b = sys.argv[1:], os.environ.get("TRACETUI_SIDE") == "b"
torch.set_num_threads(2 if "race" in faults or ("threads" in faults and is_b) else 1)
if "flag" in faults and is_b:
    torch.backends.mkldnn.enabled = False
if "unseeded" not in faults:
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
scale = 1 + random.random() + np.random.rand() + float(os.environ.get("TORCH_SCALE", 0))
idle = random.Random() if "idle" in faults else None
augment = np.random.default_rng(None if "generator" in faults else 0)
noise = torch.Generator().manual_seed(0)
if "generators" in faults:
    own = torch.Generator()
    scale += random.Random().random() + random.SystemRandom().random() + own.seed() % 997 / 997
if "listing" in faults:
    # One folder may be listed in the same order on both sides, so each has a copy of its own.
    names = [path.name for path in Path(os.environ["SHARDS"], "ab"[is_b]).glob("*")]
    scale += sum(at * int(name) for at, name in enumerate(names)) / 1000
if "hash" in faults:
    scale += hash("label") % 997 / 997

inputs, rows = torch.randn(8, 16, 8, 4), torch.randint(32, (32768,))
model = nn.Sequential(nn.Conv1d(8, 32, 3), nn.LayerNorm(2), nn.Dropout(0.2))
model.table = nn.Embedding(32, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
start = 0
if "resume" in faults and is_b:
    start = 3
    model.load_state_dict(torch.load("weights.pt"))

for step in range(start, 8):
    if "draw" in faults and is_b and step >= 2:
        torch.rand(1)
    batch = inputs[step] * scale * (augment.uniform(1, 2) if step >= 2 else 1)
    batch += torch.rand(4, generator=noise)
    optimizer.zero_grad()
    loss = model[2](model[1](model[0](batch))).square().mean()
    if "race" in faults:
        loss = loss + (model.table.weight[rows] * torch.randn(32768, 1)).mean()
    loss.backward()
    optimizer.step()
    if "resume" in faults and step == 2:
        torch.save(model.state_dict(), "weights.pt")
