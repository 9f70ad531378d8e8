"""Train a tiny character-level GPT for a few steps, with one fault switched on if asked.

Two runs with the same arguments end with bit-identical weights.
"""

import argparse
import ctypes
import hashlib
import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

TEXT = """\
Two runs start from the same weights and read the same words in the same order.
For a while they agree to the last bit. Then one of them rounds a sum another way,
or draws one random number too many, or a cosmic ray turns a zero into a one.
The loss curves still look alike, and nobody can say when the two runs parted.
"""
CONTEXT, WIDTH, HEADS, BLOCKS, BATCH, DROPOUT = 16, 32, 4, 2, 8, 0.1

FAULTS = {
    "none": "no fault",
    "bit-flip": "one bit of the output of blocks.1.attn flips in memory",
    "healed": "one bit flips in a negative number that the ReLU of blocks.0.mlp then drops",
    "rng": "something draws one extra random number",
    "lr": "the learning rate grows by 1%",
    "batch": "two batches trade places",
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("future", torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).triu(1))

    def forward(self, x):
        query, key, value = self.qkv(x).view(len(x), CONTEXT, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = query @ key.transpose(-2, -1) / math.sqrt(WIDTH // HEADS)
        weights = scores.masked_fill(self.future, -math.inf).softmax(-1)
        return self.proj((weights @ value).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(F.relu(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = MLP()
        self.drop = nn.Dropout(DROPOUT)

    def forward(self, x):
        x = x + self.drop(self.attn(self.norm1(x)))
        return x + self.drop(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(CONTEXT))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def flip_next_output(module, bit, *, negative=False):
    """Flip one bit of one float32, behind PyTorch's back, as failing memory would."""

    def flip(module, inputs, output):
        words = (ctypes.c_uint32 * output.numel()).from_address(output.data_ptr())
        index = next(i for i, word in enumerate(words) if word >> 31 == negative)
        words[index] ^= 1 << bit
        handle.remove()

    handle = module.register_forward_hook(flip)


def inject(fault, model, optimizer):
    if fault == "bit-flip":
        flip_next_output(model.blocks[1].attn, bit=12)
    elif fault == "healed":
        flip_next_output(model.blocks[0].mlp.up, bit=12, negative=True)
    elif fault == "rng":
        torch.rand(1)
    elif fault == "lr":
        optimizer.param_groups[0]["lr"] *= 1.01


def make_loader(alphabet, steps, swap_at):
    windows = torch.tensor([alphabet.index(char) for char in TEXT]).unfold(0, CONTEXT + 1, 1)
    order = torch.randint(len(windows), (steps + 1, BATCH)).tolist()
    if swap_at is not None:
        order[swap_at], order[swap_at + 1] = order[swap_at + 1], order[swap_at]
    return DataLoader(TensorDataset(windows[:, :-1], windows[:, 1:]), batch_sampler=order[:steps])


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="faults:\n" + "\n".join(f"  {name:10}{text}" for name, text in FAULTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fault", choices=FAULTS, default="none")
    parser.add_argument("--at", type=int, default=3, help="the step of the fault (default 3)")
    args = parser.parse_args()
    if args.fault != "none" and not 0 <= args.at < args.steps:
        parser.error(f"--at {args.at} is not among the {args.steps} steps")
    return args


def main():
    args = parse_arguments()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    alphabet = sorted(set(TEXT))
    model = GPT(len(alphabet))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = make_loader(alphabet, args.steps, args.at if args.fault == "batch" else None)

    for step, (tokens, targets) in enumerate(loader):
        if step == args.at:
            inject(args.fault, model, optimizer)
        logits = model(tokens)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}  loss {loss.item():.4f}")

    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    print("weights", hashlib.sha256(weights).hexdigest()[:16])


if __name__ == "__main__":
    main()
