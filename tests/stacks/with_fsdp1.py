"""FSDP1 around a small model with a tied weight, and layers that lie across the ranks' shards."""

import contextlib
import gc
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from tests.stacks.job import SPARSE, STEPS, Outcome, Variant


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 13), nn.Linear(13, 7)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(11, 7), nn.Sequential(Block(), Block())
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def shard(net, **settings):
    policy, device = ModuleWrapPolicy({Block}), torch.device("cpu")
    return FullyShardedDataParallel(net, auto_wrap_policy=policy, device_id=device, **settings)


def own_elements(model, net):
    """What rank 1 keeps of blocks.1.down.weight, which is all of it."""
    if not isinstance(model, FullyShardedDataParallel):
        return net.blocks[1].down.weight
    block = next(m for m in net.blocks[1].modules() if isinstance(m, FullyShardedDataParallel))
    flat = block._handle.flat_param
    info = flat._shard_param_infos[flat._fqns.index("down.weight")]
    return flat._local_shard[info.offset_in_shard :][: info.numel_in_shard]


def train(fault, wrap=shard, accumulate=False, evaluate=False, **settings):
    net = Net()
    elements = sum(each.numel() for each in net.parameters())

    def hook_gradient(module, _):
        if module.weight.requires_grad:  # a new view of the flat parameter in every pass
            module.weight.register_hook(fault.in_gradient)

    net.blocks[1].down.register_forward_pre_hook(hook_gradient)
    if accumulate:
        net.blocks[0] = checkpoint_wrapper(net.blocks[0])
    model = wrap(net, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    source = torch.Generator().manual_seed(dist.get_rank())
    for fault.step in range(STEPS):
        for syncs in [False, True] if accumulate else [True]:
            tokens = torch.randint(11, (2, 5), generator=source)
            with contextlib.nullcontext() if syncs else model.no_sync():
                logits = model(tokens).float().flatten(0, 1)
                nn.functional.cross_entropy(logits, tokens.roll(1).flatten()).backward()
        if accumulate:
            model.clip_grad_norm_(0.5)
        optimizer.step()
        optimizer.zero_grad()
        fault.in_weight(own_elements(model, net))
        if evaluate:
            with torch.no_grad():
                model(tokens)
            with FullyShardedDataParallel.summon_full_params(model):
                pass
    steps = max(int(each["step"]) for each in optimizer.state.values())
    return Outcome(list(model.parameters()), steps, elements)


def collected(fault):
    """The model is freed before the recording ends."""
    outcome = train(fault)
    outcome = outcome._replace(weights=[each.detach().clone() for each in outcome.weights])
    gc.collect()
    return outcome


def variant(levels=("step", "layer", "kernel", SPARSE), **settings):
    return Variant(partial(train, **settings), levels)


MIXED = {
    "mixed_precision": MixedPrecision(torch.bfloat16, torch.float32),
    "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP,
    "accumulate": True,
    "evaluate": True,
}
VARIANTS = {
    "flat": variant(),
    "original": variant(use_orig_params=True),
    "flat_mixed": variant(["layer"], **MIXED),
    "original_mixed": variant(["layer"], use_orig_params=True, **MIXED),
    "unsharded": variant(["layer"], sharding_strategy=ShardingStrategy.NO_SHARD),
    "collected": Variant(collected, ["step"], ["a"]),
    "ddp": Variant(partial(train, wrap=DistributedDataParallel), ["step"], ["a"]),
}
