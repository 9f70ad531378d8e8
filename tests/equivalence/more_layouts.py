"""Layouts of two ranks that cut the sequence, the vocabulary or the experts, and PyTorch's own."""

import contextlib
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.nn import functional as collectives

from tests.equivalence import language_model as lm
from tests.equivalence.layouts import (
    WORLD,
    Across,
    Cut,
    mine,
    on_all_rows,
    on_own_rows,
    record_each,
    train,
)


class OwnPositions(torch.autograd.Function):
    """Keeps this rank's half of each sequence, or gathers the halves. Backward does the other."""

    @staticmethod
    def forward(ctx, x, gathers):
        ctx.gathers = gathers
        return (
            torch.cat(collectives.all_gather(x.contiguous()), 1) if gathers else mine(x, 1).clone()
        )

    @staticmethod
    def backward(ctx, gradient):
        return OwnPositions.apply(gradient, not ctx.gathers), None


def sequence(*, sums_norms=True):
    model = lm.Training().model()

    def forward(self, x):
        x = x + self.attention(self.before(x))
        return x + self.feed(OwnPositions.apply(self.between(OwnPositions.apply(x, False)), True))

    def finish():
        for layer in model.layers if sums_norms else ():
            for each in layer.between.parameters():
                dist.all_reduce(each.grad)

    for layer in model.layers:
        layer.feed[0], layer.feed[2] = Cut(layer.feed[0], 0), Cut(layer.feed[2], 1)
        layer.forward = partial(forward, layer)
    train(model, on_all_rows(model), finish)


class OwnWords(nn.Module):
    def __init__(self, old, is_masked):
        super().__init__()
        self.part, self.is_masked = (
            nn.Embedding.from_pretrained(mine(old.weight.data).clone(), freeze=False),
            is_masked,
        )

    def forward(self, tokens):
        size = len(self.part.weight)
        is_mine = (tokens // size == dist.get_rank()) | (not self.is_masked)
        return Across.apply(self.part(tokens % size) * is_mine[..., None], "forward")


def vocabulary(*, is_masked=True, wrong_scale=False):
    model = lm.Training(lm.written_out(wrong_scale=wrong_scale)).model()
    model.words = OwnWords(model.words, is_masked)
    train(model, on_all_rows(model))


class OwnExperts(nn.Module):
    """Rank 0 has two experts and rank 1 the third, and each numbers them from 0."""

    def __init__(self, old):
        super().__init__()
        self.gate, self.first = old.gate, 2 * dist.get_rank()
        self.each = nn.ModuleList(old.each[self.first : self.first + 2])

    def forward(self, x):
        score, chosen = self.gate(x).softmax(-1).max(-1)
        shared, y = Across.apply(x, "backward"), torch.zeros_like(x)
        for number, expert in enumerate(self.each, self.first):
            y[chosen == number] = expert(shared[chosen == number])
        return Across.apply(y, "forward") * score[..., None]


def experts(*, halves=False):
    model = lm.Training(lm.experts()).model()
    own = model.layers[1].feed = OwnExperts(model.layers[1].feed)
    train(
        model, on_all_rows(model), lambda: [p.grad.div_(1 + halves) for p in own.each.parameters()]
    )


def schedule(*, scales=False):
    model, count = lm.Training().model(), None
    halves = (model.words, model.layers[0]), (model.layers[1], model.last, model.head)
    own = nn.Sequential(*halves[dist.get_rank()])
    del model, halves
    stage = pipelining.PipelineStage(own, dist.get_rank(), WORLD, torch.device("cpu"))
    runner = pipelining.Schedule1F1B(
        stage, 4, lambda x, y: lm.summed_loss(x, y) / count, scale_grads=scales
    )

    def backward(tokens, labels, labelled):
        nonlocal count
        count = labelled
        runner.step(target=labels) if dist.get_rank() else runner.step(tokens)

    train(own, backward)


def accumulating(*, syncs=True):
    model = nn.parallel.DistributedDataParallel(lm.Training().model())

    def backward(tokens, labels, count):
        for at, (x, y) in enumerate(zip(tokens.chunk(2), labels.chunk(2), strict=True)):
            with contextlib.nullcontext() if at == syncs else model.no_sync():
                on_own_rows(model)(x, y, count)

    train(model, backward)


def fsdp1():
    model = FullyShardedDataParallel(lm.Training().model(), device_id=torch.device("cpu"))
    train(model, on_own_rows(model))


LAYOUTS = {
    "sequence": sequence,
    "sequence-norms-apart": partial(sequence, sums_norms=False),
    "vocabulary": vocabulary,
    "vocabulary-unmasked": partial(vocabulary, is_masked=False),
    "vocabulary-wrong-scale": partial(vocabulary, wrong_scale=True),
    "experts": experts,
    "experts-halved": partial(experts, halves=True),
    "schedule": schedule,
    "schedule-scaled": partial(schedule, scales=True),
    "accumulating": accumulating,
    "accumulating-early-sync": partial(accumulating, syncs=False),
    "fsdp1": fsdp1,
}

if __name__ == "__main__":
    record_each(LAYOUTS)
