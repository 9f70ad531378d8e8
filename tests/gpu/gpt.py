"""A small GPT, trained as GPU jobs train. As a script, it takes the step of a fault."""

import contextlib
import itertools
import os
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.gpu.device import DEVICE, IS_REHEARSAL

STEPS = 4  # CUDA graphs warm up, are captured, and then replay
BATCH, VOCABULARY, HEAD = 4, 96, 64
# On a card, enough keys for attention to split them, and a length that needs padding.
WIDTH, LENGTH = (HEAD, 6) if IS_REHEARSAL else (4 * HEAD, 328)
_spoiling_bytes = itertools.cycle(range(1, 256, 37))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        heads = self.qkv(self.norm(hidden)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return hidden + nn.functional.dropout(self.out(mixed.transpose(1, 2).flatten(2)), 0.1)


class GPT(nn.Module):
    def __init__(self, call_block=lambda block, hidden: block(hidden)):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.call_block = call_block

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = self.call_block(block, hidden)
        return self.head(hidden)


def checkpointed(*, use_reentrant):
    return lambda block, hidden: checkpoint(block, hidden, use_reentrant=use_reentrant)


def loader(seed=0, workers=0):
    source = torch.Generator().manual_seed(seed)
    tokens = torch.randint(VOCABULARY, (STEPS * BATCH, LENGTH + 1), generator=source)
    options = {"num_workers": workers, "pin_memory": not IS_REHEARSAL, "generator": source}
    return DataLoader(TensorDataset(tokens), BATCH, shuffle=True, **options)


def copied(batches):
    return (tokens.to(DEVICE, non_blocking=True) for (tokens,) in batches)


def loss_of(model, tokens):
    logits = model(tokens[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(
    fault_at=None,
    autocast=None,
    workers=0,
    feed=copied,
    wrap=lambda model: model,
    around_forward=contextlib.nullcontext,
    **model_options,
):
    """Returns the last weights' bits. At `fault_at`, one gradient is scaled."""
    torch.manual_seed(0)
    model = GPT(**model_options).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=128, enabled=autocast is torch.float16)
    wrapped = wrap(model)
    for step, tokens in enumerate(feed(loader(workers=workers))):
        if step == fault_at:
            model.blocks[1].qkv.weight.register_hook(lambda gradient: gradient * 1.5)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, autocast, enabled=autocast is not None), around_forward():
            loss = loss_of(wrapped, tokens)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return bits_of(model.parameters())


def bits_of(weights):
    return torch.cat([each.detach().flatten() for each in weights]).cpu().view(torch.int32)


@contextlib.contextmanager
def deterministic_kernels():
    """Without torch's filling of new memory, which would hide a read of unwritten bytes."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = True


def spoil_free_memory():
    """Leave other bytes than last time in the allocator's small and large blocks."""
    if not IS_REHEARSAL:
        torch.cuda.empty_cache()
        byte, sizes = next(_spoiling_bytes), [1 << 19] * 128 + [1 << 29]
        held = [torch.full((size,), byte, dtype=torch.uint8, device=DEVICE) for size in sizes]
        held.clear()


if __name__ == "__main__":
    with deterministic_kernels():
        train(*map(int, sys.argv[1:]), autocast=torch.bfloat16)
    print("trained to the end")
