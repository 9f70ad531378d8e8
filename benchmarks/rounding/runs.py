"""One run of the sweep as data, its training loop, and the errors that can be planted in it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from models import ARCHITECTURES, CLASSES, LENGTH, Feed, other_kernels, port
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.nn import functional as F

WORLD = 2
ON_TWO_RANKS = "ddp", "fsdp2", "tensor parallel"
# The dtype of the weights, and that of autocast.
PRECISIONS = {
    "float64": (torch.float64, None),
    "float32": (torch.float32, None),
    "float16 autocast": (torch.float32, torch.float16),
    "bfloat16 autocast": (torch.float32, torch.bfloat16),
    "bfloat16 weights": (torch.bfloat16, None),
}
LOSS_SCALE = 1024.0  # under float16
# Each error of the GPT, and the module that `first` should name. None is no one module.
ERRORS = {
    "a layer's output": "2.feed.up",
    "the attention scale": "2.attention",
    "a layer's backward": "2.feed.up",
    "one weight's gradient": "2.feed.up",
    "the loss": None,
    "the learning rate": None,
}


@dataclass(frozen=True)
class Run:
    architecture: str
    depth: int
    precision: str
    optimizer: str
    seed: int
    layout: str = "plain"
    error: str | None = None
    factor: float = 1.0  # by which the error is off

    def __str__(self) -> str:
        text = f"{self.architecture} depth {self.depth} {self.precision} {self.optimizer}"
        text += f" seed {self.seed}" + f" {self.layout}" * (self.layout != "plain")
        return text + f" {self.error} {self.factor}" * bool(self.error)

    def train(self, steps: int) -> None:
        weights, autocast = PRECISIONS[self.precision]
        torch.manual_seed(self.seed)
        model = ARCHITECTURES[self.architecture].build(self.depth).to(weights)
        self._plant(model)
        model = self._laid_out(model)
        optimizer = self._optimizer(model)
        scale = LOSS_SCALE if autocast is torch.float16 else 1.0
        for inputs, labels in self._batches(steps, weights):
            optimizer.zero_grad()
            for x, y, share in self._pieces(inputs, labels):
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    logits = model(x).flatten(0, -2)
                logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
                loss = F.cross_entropy(logits, y.flatten()) * self._off("the loss")
                (loss * share * scale).backward()
            for each in model.parameters() if scale != 1 else ():
                each.grad /= scale
            optimizer.step()

    def _off(self, error: str) -> float:
        return self.factor if self.error == error else 1.0

    def _plant(self, model: nn.Module) -> None:
        if (name := ERRORS.get(self.error)) is None:
            return
        module = model.get_submodule(name)
        if self.error == "the attention scale":
            module.scale *= self.factor
        elif self.error == "a layer's output":
            module.register_forward_hook(lambda _, inputs, output: output * self.factor)
        elif self.error == "a layer's backward":
            module.register_forward_pre_hook(lambda _, x: _Steeper.apply(x[0], self.factor))
        else:
            module.weight.register_hook(lambda gradient: gradient * self.factor)

    def _laid_out(self, model: nn.Sequential) -> nn.Module:
        if self.layout == "ddp":
            return nn.parallel.DistributedDataParallel(model)
        if self.layout == "fsdp2":
            mesh = init_device_mesh("cpu", (WORLD,))
            return fsdp.fully_shard(model, mesh=mesh)
        if self.layout == "tensor parallel":
            mesh = init_device_mesh("cpu", (WORLD,))
            for feed in (each for each in model.modules() if hasattr(each, "down")):
                columns = ("up",) if isinstance(feed, Feed) else ("up", "gate")
                plan = {name: parallel.ColwiseParallel() for name in columns}
                parallel.parallelize_module(feed, mesh, plan | {"down": parallel.RowwiseParallel()})
        change = {"other kernels": other_kernels, "port": port}.get(self.layout)
        return change(model) if change else model

    def _optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        rate = self._off("the learning rate")
        options = {"fused": True} if self.layout == "fused optimizer" else {"foreach": False}
        if self.optimizer == "sgd":
            return torch.optim.SGD(model.parameters(), 0.02 * rate, momentum=0.9, **options)
        return torch.optim.AdamW(model.parameters(), 1e-3 * rate, **options)

    def _batches(self, steps: int, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
        generator = torch.Generator().manual_seed(self.seed)
        shape = ARCHITECTURES[self.architecture].inputs
        for _ in range(steps):
            if shape is None:
                text = torch.randint(CLASSES, (8, LENGTH + 1), generator=generator)
                yield text[:, :-1], text[:, 1:]
            else:
                inputs = torch.randn(shape, generator=generator).to(dtype)
                yield inputs, torch.randint(CLASSES, shape[:1], generator=generator)

    def _pieces(self, x: Tensor, y: Tensor) -> list[tuple[Tensor, Tensor, float]]:
        """This rank's microbatches, each with the weight of its mean loss."""
        if self.layout in ("ddp", "fsdp2"):
            return [(x[dist.get_rank() :: WORLD], y[dist.get_rank() :: WORLD], 1.0)]
        if self.layout == "accumulation":
            sizes = [len(x) * 5 // 8, len(x) * 3 // 8]
            pieces = zip(x.split(sizes), y.split(sizes), strict=True)
            return [(rows, labels, len(rows) / len(x)) for rows, labels in pieces]
        return [(x, y, 1.0)]


class _Steeper(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None
