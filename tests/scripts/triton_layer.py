"""Train through a Triton kernel. With the argument `bad`, it gets one element wrong at step 2."""

import sys

import torch
import triton
import triton.language as tl
from torch import nn

GLITCH = 0.0  # hidden from the launch's arguments, as a race or a bad card would be


@triton.jit
def double_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    doubled = tl.load(x_ptr + at, mask=at < count) * 2
    tl.store(out_ptr + at, tl.where(at == 3, doubled + GLITCH, doubled), mask=at < count)


class Double(nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        double_kernel[(triton.cdiv(x.numel(), 16),)](x, out, x.numel(), BLOCK=16)
        return x - x.detach() + out


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), Double(), nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, batch in enumerate(torch.randn(4, 5, 4)):
    GLITCH = 0.25 if (sys.argv[1], step) == ("bad", 2) else 0.0
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
