"""Two epochs of a loop under Accelerate, with two batches a step and an eval every two steps."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from tests.trainers.data import BATCH, Net, Stream, rows

MODEL, LAYER = "Net", "head"


def train(folder, resume=None, dropout=0.0, shuffle=False, stream=False, mixed=False):
    torch.manual_seed(0)
    precision = "bf16" if mixed else "no"
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision=precision)
    net = Net(dropout)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    model, optimizer, scheduler, loader, held_out = accelerator.prepare(
        net,
        optimizer,
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        DataLoader(Stream() if stream else rows(), BATCH, shuffle=shuffle),
        DataLoader(rows(8), BATCH, generator=torch.Generator()),
    )
    step, batches = resume or 0, loader
    if resume:
        accelerator.load_state(f"{folder}/{resume}")
        if resume % 3:
            batches = accelerator.skip_first_batches(loader, 2 * (resume % 3))
    while step < 6:
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            step += accelerator.sync_gradients
            if accelerator.sync_gradients and step % 2 == 0:
                evaluate(model, held_out)
            if accelerator.sync_gradients and not resume:
                accelerator.save_state(f"{folder}/{step}")
        batches = loader
    return net


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    for batch in loader:
        model(**batch)
    model.train()
