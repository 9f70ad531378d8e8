"""The language model on two ranks. `torchrun -m tests.equivalence.layouts FOLDER` records each."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn import functional as collectives
from torch.distributed.tensor import parallel
from torch.nn import functional as F

import recorder
from tests.equivalence import language_model as lm

WORLD = 2


def train(model, backward, finish=lambda: None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    for tokens, labels in lm.batches(2):
        optimizer.zero_grad()
        backward(tokens, labels, (labels >= 0).sum())
        finish()
        optimizer.step()


def mine(whole, dim=0):
    return whole.chunk(WORLD, dim)[dist.get_rank()]


def on_own_rows(model, times=WORLD):
    return lambda x, y, count: (lm.summed_loss(model(mine(x)), mine(y)) * times / count).backward()


def on_all_rows(model):
    return lambda x, y, count: (lm.summed_loss(model(x), y) / count).backward()


def ddp(times=WORLD, *, is_bypassed=False, faulty_rank=None):
    wrapped = nn.parallel.DistributedDataParallel(lm.Training().model())
    if dist.get_rank() == faulty_rank:
        wrapped.module.last.eps = 0.1
    train(wrapped, on_own_rows(wrapped.module if is_bypassed else wrapped, times))


def fsdp2(*, clips_shards=False):
    model, mesh = lm.Training().model(), init_device_mesh("cpu", (WORLD,))
    for module in *model.layers, model:
        fsdp.fully_shard(module, mesh=mesh)

    def clip():
        if not clips_shards:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            return
        shards = [each.grad.to_local() for each in model.parameters()]
        torch._foreach_mul_(shards, 0.1 / nn.utils.get_total_norm(shards))

    train(model, on_own_rows(model), clip)


def dtensor(*, wrong_scale=False):
    """Tensor parallelism, with the norms of the feed-forward part sequence-parallel."""
    model = lm.Training(lm.written_out(wrong_scale=wrong_scale)).model()
    mesh, by_position = init_device_mesh("cpu", (WORLD,)), tensor.Shard(1)
    for layer in model.layers:
        plan = {f"attention.{name}": parallel.ColwiseParallel() for name in "qkv"}
        plan["attention.o"] = parallel.RowwiseParallel()
        plan["between"] = parallel.SequenceParallel()
        plan["feed.0"] = parallel.ColwiseParallel(input_layouts=by_position)
        plan["feed.2"] = parallel.RowwiseParallel()
        layouts = {"input_layouts": tensor.Replicate(), "desired_input_layouts": by_position}
        parallel.parallelize_module(layer.between, mesh, parallel.PrepareModuleInput(**layouts))
        parallel.parallelize_module(layer, mesh, plan)
    train(model, on_all_rows(model))


class Across(torch.autograd.Function):
    """Sums over ranks in the forward pass, in the backward pass, or in neither."""

    @staticmethod
    def forward(ctx, x, when):
        ctx.when, x = when, x.clone()
        if when == "forward":
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        if ctx.when == "backward":
            dist.all_reduce(gradient)
        return gradient, None


class Cut(nn.Module):
    def __init__(self, old, dim, is_summed=True):
        super().__init__()
        self.dim, self.when = dim, ("forward" if dim else "backward") if is_summed else "never"
        self.weight = nn.Parameter(mine(old.weight.data, dim).clone())
        self.bias = nn.Parameter((old.bias.data if dim else mine(old.bias.data)).clone())

    def forward(self, x):
        if self.dim:
            return Across.apply(F.linear(x, self.weight), self.when) + self.bias
        return F.linear(Across.apply(x, self.when), self.weight, self.bias)


def by_hand(*, packed=False, sums_gradient=True, sums_output=True):
    model = lm.Training().model()
    for layer in model.layers:
        attention, feed = layer.attention, layer.feed
        attention.o, feed[2] = Cut(attention.o, 1, sums_output), Cut(feed[2], 1)
        feed[0] = Cut(feed[0], 0, sums_gradient)
        if packed:
            layer.attention = lm.Packed(attention, by_head=True, swapped=False)
            layer.attention.packed = Cut(layer.attention.packed, 0)
            layer.attention.groups //= WORLD
        else:
            attention.q, attention.k, attention.v = (Cut(getattr(attention, n), 0) for n in "qkv")
    train(model, on_all_rows(model))


def context(*, is_offset=True):
    """Each rank has half of every sequence, and gathers the keys and values."""
    model, half = lm.Training().model(), lm.LENGTH // WORLD

    def forward(self, x):
        k, v = (torch.cat(collectives.all_gather(f(x)), 1) for f in (self.k, self.v))
        q, k, v = (each.unflatten(-1, (-1, lm.HEAD)).transpose(1, 2) for each in (self.q(x), k, v))
        seen = torch.ones(half, lm.LENGTH).tril(half * dist.get_rank() * is_offset).bool()
        return self.o(F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2))

    def backward(x, y, count):
        (lm.summed_loss(model(mine(x, 1)), mine(y, 1)) / count).backward()

    for layer in model.layers:
        layer.attention.forward = partial(forward, layer.attention)
    train(model, backward, lambda: [dist.all_reduce(each.grad) for each in model.parameters()])


def pipeline(*, sums_tied=True, wrong_scale=False):
    """Each stage numbers its modules from 0."""
    whole = lm.Training(lm.written_out(wrong_scale=wrong_scale), tied=True).model()
    first, last = (whole.words, whole.layers[0]), (whole.layers[1], whole.last, whole.head)
    stage, tied = nn.Sequential(*(last if dist.get_rank() else first)), whole.head.weight
    del whole

    def backward(tokens, labels, count):
        for x, y in zip(tokens.chunk(2), labels.chunk(2), strict=True):
            passed = torch.empty(len(x), lm.LENGTH, lm.WIDTH)
            if dist.get_rank():
                dist.recv(passed, 0)
                (lm.summed_loss(stage(passed.requires_grad_()), y) / count).backward()
                dist.send(passed.grad, 0)
            else:
                hidden = stage(x)
                dist.send(hidden.detach(), 1)
                dist.recv(passed, 1)
                hidden.backward(passed)

    train(stage, backward, lambda: sums_tied and dist.all_reduce(tied.grad))


LAYOUTS = {
    "ddp": ddp,
    "ddp-halved": partial(ddp, 1),
    "ddp-bypassed": partial(ddp, is_bypassed=True),
    "ddp-one-rank": partial(ddp, faulty_rank=1),
    "fsdp2": fsdp2,
    "fsdp2-clips-shards": partial(fsdp2, clips_shards=True),
    "dtensor": dtensor,
    "dtensor-wrong-scale": partial(dtensor, wrong_scale=True),
    "by-hand": by_hand,
    "by-hand-packed": partial(by_hand, packed=True),
    "by-hand-unsummed": partial(by_hand, sums_gradient=False),
    "by-hand-partial": partial(by_hand, sums_output=False),
    "context": context,
    "context-no-offset": partial(context, is_offset=False),
    "pipeline": pipeline,
    "pipeline-untied": partial(pipeline, sums_tied=False),
    "pipeline-wrong-scale": partial(pipeline, wrong_scale=True),
}
WITH_NOISE = "ddp", "by-hand", "pipeline"


def record_each(layouts):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for name, layout in layouts.items():
        for suffix in ("", "-noise") if name in WITH_NOISE else ("",):
            with recorder.record(
                Path(sys.argv[1], name + suffix), sketch=True, jitter=bool(suffix)
            ):
                layout()
    dist.destroy_process_group()


if __name__ == "__main__":
    record_each(LAYOUTS)
