"""Record Inductor's Triton kernels to PREFIX-{good,same,bad}.trace, with no GPU.

The interpreter runs them, so the two steps that need a driver are left out. In the bad run, a
kernel gets one bit wrong at step 1.
"""

import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import torch
import torch.utils._triton
from torch import nn
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import recorder
from tests.training import batches, flip, update

config.cpu_backend, config.compile_threads = "triton", 1
torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"
CachingAutotuner.precompile = lambda *args, **kwargs: None
launch, is_faulty = CachingAutotuner.run, False


def run(tuner, *args, **kwargs):
    launch(tuner, *args, **kwargs)
    if is_faulty and "relu" in tuner.fn.__name__:
        flip(args[0], bit=20)


CachingAutotuner.run = run
for name in "good", "same", "bad":
    torch.manual_seed(0)
    model = torch.compile(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with recorder.record(f"{sys.argv[1]}-{name}.trace", level="kernel", force=True):
        for step, batch in enumerate(batches(2)):
            is_faulty = (name, step) == ("bad", 1)
            update(model, optimizer, batch)
