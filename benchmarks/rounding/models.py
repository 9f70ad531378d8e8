"""Six small architectures, and other ways to compute their layers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH, HEAD, CLASSES, LENGTH, EXPERTS = 32, 8, 48, 16, 4


class Attention(nn.Module):
    def __init__(self, bias: bool) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias), nn.Linear(WIDTH, WIDTH, bias)
        self.scale, self.is_written_out = HEAD**-0.5, False

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        if self.is_written_out:
            hidden = torch.ones(LENGTH, LENGTH).triu(1).bool()
            mixed = (q @ k.mT * self.scale).masked_fill(hidden, -torch.inf).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Feed(nn.Module):
    def __init__(self, activation: Callable[[Tensor], Tensor], width: int = WIDTH) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    """Each token goes to two ReLU experts."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Feed(F.relu) for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        scores, chosen = self.router(tokens).softmax(-1).topk(2)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            weighted = expert(tokens[rows]) * scores[rows, places, None]
            mixed = mixed.index_add(0, rows, weighted.to(mixed.dtype))
        return mixed.view_as(x)


class Block(nn.Module):
    def __init__(self, feed: nn.Module, norm: type[nn.Module]) -> None:
        super().__init__()
        self.norm1, self.attention = norm(WIDTH), Attention(bias=norm is nn.LayerNorm)
        self.norm2, self.feed = norm(WIDTH), feed

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.feed(self.norm2(x))


def transformer(feed: Callable[[], nn.Module], norm: type[nn.Module], depth: int) -> nn.Sequential:
    blocks = [Block(feed(), norm) for _ in range(depth)]
    head = nn.Linear(WIDTH, CLASSES, bias=False)
    return nn.Sequential(nn.Embedding(CLASSES, WIDTH), *blocks, norm(WIDTH), head)


def llama(depth: int) -> nn.Sequential:
    model = transformer(Gated, partial(nn.RMSNorm, eps=1e-5), depth)
    model[0].weight = model[-1].weight
    return model


def perceptron(depth: int) -> nn.Sequential:
    """Wide enough that a ReLU flips now and then in float32 too."""
    layers = [each for _ in range(depth) for each in (Feed(F.relu, 96), nn.ReLU())]
    model = nn.Sequential(nn.Linear(WIDTH, 96), *layers, nn.Linear(96, CLASSES))
    for weight in (each for each in model.parameters() if each.dim() == 2):
        nn.init.kaiming_normal_(weight)
    return model


def convolutional(depth: int) -> nn.Sequential:
    layers = []
    for at in range(depth):
        layers += [nn.Conv2d(8 if at else 3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU()]
    head = nn.Linear(128, WIDTH), Feed(F.relu), nn.Linear(WIDTH, CLASSES)
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), *head)


class Recurrent(nn.GRU):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


def recurrent(depth: int) -> nn.Sequential:
    layers = Recurrent(WIDTH, WIDTH, depth, batch_first=True), Feed(torch.tanh)
    return nn.Sequential(nn.Embedding(CLASSES, WIDTH), *layers, nn.Linear(WIDTH, CLASSES))


class Architecture(NamedTuple):
    build: Callable[[int], nn.Sequential]
    depths: tuple[int, int]
    inputs: tuple[int, ...] | None = None  # a batch's shape; None for tokens


ARCHITECTURES = {
    "gpt": Architecture(partial(transformer, partial(Feed, F.gelu), nn.LayerNorm), (1, 5)),
    "llama": Architecture(llama, (1, 3)),
    "experts": Architecture(partial(transformer, Mixture, nn.LayerNorm), (1, 2)),
    "relu": Architecture(perceptron, (1, 5), (256, WIDTH)),
    "cnn": Architecture(convolutional, (1, 5), (32, 3, 8, 8)),
    "gru": Architecture(recurrent, (1, 2)),
}


class Transposed(nn.Module):
    """A linear layer as a port might hold it. It sums in the opposite order."""

    def __init__(self, old: nn.Linear) -> None:
        super().__init__()
        self.kernel, self.offset = nn.Parameter(old.weight.data.T.contiguous()), old.bias

    def forward(self, x: Tensor) -> Tensor:
        y = x.flip(-1) @ self.kernel.flip(0)
        return y if self.offset is None else y + self.offset.to(y.dtype)


def port(model: nn.Sequential) -> nn.Module:
    """Other names throughout, and transposed weights, but for those of the head."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear) and child is not model[-1]:
                setattr(parent, name, Transposed(child))
    return nn.Sequential(nn.Sequential(*model[:-1]), model[-1])


def _split_matmul(layer: nn.Linear, x: Tensor) -> Tensor:
    (left, right), (upper, lower) = x.chunk(2, -1), layer.weight.chunk(2, -1)
    return F.linear(left, upper, layer.bias) + F.linear(right, lower)


def _unfolded(layer: nn.Conv2d, x: Tensor) -> Tensor:
    patches = F.unfold(x, 3, padding=1).mT
    return F.linear(patches, layer.weight.flatten(1), layer.bias).mT.unflatten(-1, x.shape[2:])


def _written_out_norm(layer: nn.LayerNorm, x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    spread = (centred.square().mean(-1, keepdim=True) + layer.eps).sqrt()
    return centred / spread * layer.weight + layer.bias


_KERNELS = {nn.Linear: _split_matmul, nn.Conv2d: _unfolded, nn.LayerNorm: _written_out_norm}


def other_kernels(model: nn.Sequential) -> nn.Module:
    for module in model.modules():
        if isinstance(module, Attention):
            module.is_written_out = True
        elif kernel := _KERNELS.get(type(module)):
            module.forward = partial(kernel, module)
    return model
