"""Record a compiled GPT of one block to PREFIX-layer.trace and PREFIX-kernel.trace."""

import sys

import torch

import recorder
from samples import train_gpt

train_gpt.BLOCKS = 1
torch.set_num_threads(1)
for level in "layer", "kernel":
    torch.manual_seed(0)
    model = torch.compile(train_gpt.GPT(20))
    optimizer = torch.optim.AdamW(model.parameters())
    with recorder.record(f"{sys.argv[1]}-{level}.trace", level=level):
        for tokens in torch.randint(20, (2, 8, 16)):
            optimizer.zero_grad()
            logits = model(tokens).flatten(0, 1)
            torch.nn.functional.cross_entropy(logits, tokens.flatten()).backward()
            optimizer.step()
