"""Two ranks with a worker each. B resumes without its generators, and no worker has a seed."""

import os

import numpy as np
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader


def collate(rows):
    return torch.stack(rows) * (np.random.default_rng().uniform(1, 2) if epoch else 1)


distributed.init_process_group("gloo")
rank, start = distributed.get_rank(), int(os.environ["TRACETUI_SIDE"] == "b")
torch.manual_seed(rank)
noise = torch.Generator().manual_seed(rank)
model, inputs = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), torch.randn(8, 8)
trained = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if start:
    model.load_state_dict(torch.load("weights.pt"))

for epoch in range(start, 2):
    for batch in DataLoader(inputs, 4, num_workers=1, collate_fn=collate):
        optimizer.zero_grad()
        trained(batch + torch.rand(8, generator=noise)).square().mean().backward()
        optimizer.step()
    if epoch == 0 and rank == 0:
        torch.save(model.state_dict(), "weights.pt")
distributed.destroy_process_group()
