"""Small training programs, put together from a seed. Each returns the bytes that it yields."""

import copy
import io
import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9),
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=0.01, foreach=True),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, lr=0.01),
}
CHOICES = {
    "loop": [
        "optimizer",
        "closure",
        "two optimizers",
        "by hand",
        "plain class",
        "func",
        "inference",
    ],
    "optimizer": list(OPTIMIZERS),
    "entry": ["__call__", "__call__", "forward", "predict"],
    "extra": [None, "norm", "dropout", "frozen", "extra state"],
    "copies": [None, "average", "average of a part", "late average", "swa", "best", "tensors"],
    "evaluation": [None, "each step", "at the end"],
    "saving": [None, "each step", "at the end"],
    "has_loader": [False, True],
    "ends_steps": [False, False, True],
    "microbatches": [1, 1, 2],
    "steps": [1, 2, 3],
    "harmless": [None, "renamed", "timer field", "metric"],
    "level": ["step", "layer", "kernel"],
}


class Net(nn.Module):
    def __init__(self, extra, name):
        super().__init__()
        middle = {"norm": nn.BatchNorm1d(6), "dropout": nn.Dropout(0.3)}.get(extra, nn.Tanh())
        self.name, self.spoil = name, None
        self.stem = nn.Linear(4, 6).requires_grad_(extra != "frozen")
        setattr(self, name, nn.Sequential(middle, nn.Linear(6, 2)))

    def forward(self, inputs):
        outputs = getattr(self, self.name)(self.stem(inputs)) * 2
        if self.spoil:
            self.spoil(outputs)
        return outputs

    def predict(self, inputs):
        return self.forward(inputs)


class NetWithExtraState(Net):
    def __init__(self, *args):
        super().__init__(*args)
        self.history = torch.ones(2)

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state.clone()


class PlainSgd:
    def __init__(self, weights):
        self.weights = weights

    @torch.no_grad()
    def step(self):
        for weight in self.weights:
            weight.sub_(weight.grad, alpha=0.1)


class Seconds(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, seconds):
        self.total = self.total + seconds
        return self.total


@dataclass(frozen=True)
class Program:
    seed: int
    loop: str
    optimizer: str
    entry: str
    extra: str | None
    copies: str | None
    evaluation: str | None
    saving: str | None
    has_loader: bool
    ends_steps: bool  # by run.step()
    microbatches: int
    steps: int
    harmless: str | None  # how B differs from A in every case
    level: str

    @classmethod
    def of(cls, seed):
        source = random.Random(seed)
        chosen = {key: source.choice(values) for key, values in CHOICES.items()}
        if chosen["loop"] == "func":  # its plain tensors are a yield only once they are saved
            chosen |= {"copies": None, "extra": None, "saving": "at the end"}
        if chosen["loop"] == "inference":
            chosen["copies"] = None
        return cls(seed, **chosen)

    def run(self, run, *, is_b=False, flips=False):
        return _Training(self, is_b, flips).main(run)


class _Training:
    def __init__(self, program, is_b, flips):
        self.program, self.flips, self.source = program, flips, random.Random(program.seed)
        self.seconds = torch.tensor(0.5 + is_b)
        name = "ffn" if is_b and program.harmless == "renamed" else "mlp"
        kind = NetWithExtraState if program.extra == "extra state" else Net
        self.model = kind(program.extra, name)
        self.weights = [each for each in self.model.parameters() if each.requires_grad]
        self.plain, self.outputs, self.copy, self.followed = {}, [], None, self.model
        if program.loop == "func" or program.copies == "tensors":
            self.plain = {k: v.detach().clone() for k, v in self.model.named_parameters()}
        if program.copies == "average of a part":
            self.followed = getattr(self.model, name)
        if program.copies in ("average", "average of a part"):
            self.copy = copy.deepcopy(self.followed)
        if program.copies == "swa":
            self.copy = AveragedModel(self.model)
        groups = [self.weights[:1], self.weights[1:]]
        groups = groups if program.loop == "two optimizers" else [self.weights]
        if program.loop in ("optimizer", "closure", "two optimizers"):
            self.optimizers = [OPTIMIZERS[program.optimizer](each) for each in groups]

    def flip(self, tensors):
        """One bit of one of them, with no torch op."""
        memory = self.source.choice(tensors).detach().numpy().reshape(-1).view("uint8")
        memory[self.source.randrange(len(memory))] ^= self.flips << self.source.randrange(7)

    def batches(self):
        program = self.program
        seconds = self.seconds if program.harmless == "timer field" else torch.tensor(0.0)
        count = program.steps * program.microbatches
        data = [(torch.randn(5, 4), torch.randn(5, 2), seconds) for _ in range(count)]
        return iter(DataLoader(data, batch_size=None) if program.has_loader else data)

    def main(self, run):
        program, data, metric = self.program, self.batches(), Seconds()
        spoiled_step = self.source.randrange(program.steps)
        for step in range(program.steps):
            if program.loop == "inference":
                self.model.spoil = (lambda out: self.flip([out])) if step == spoiled_step else None
                with torch.set_grad_enabled(program.optimizer == "sgd"):
                    self.outputs.append(getattr(self.model, program.entry)(next(data)[0]))
            else:
                self.update(data)
                self.follow(step)
            if program.harmless == "metric":
                metric(self.seconds)
            self.look("each step")
            if program.ends_steps:
                run.step()
        return self.finish()

    def backward(self, batch):
        loss = (getattr(self.model, self.program.entry)(batch[0]) - batch[1]).square().mean()
        loss.backward()
        return loss

    def update(self, data):
        loop = self.program.loop
        if loop == "func":
            inputs, targets, _ = next(data)

            def loss(weights):
                return (torch.func.functional_call(self.model, weights, inputs) - targets).sum()

            gradients = torch.func.grad(loss)(self.plain)
            self.plain = {key: self.plain[key] - 0.1 * gradients[key] for key in self.plain}
            return
        self.model.zero_grad()
        if loop == "closure":
            batch = next(data)
            self.optimizers[0].step(lambda: self.backward(batch))
            return
        for _ in range(self.program.microbatches):
            self.backward(next(data))
        if loop == "by hand":
            for weight in self.weights:
                weight.data -= 0.1 * weight.grad
        else:
            for optimizer in [PlainSgd(self.weights)] if loop == "plain class" else self.optimizers:
                optimizer.step()

    @torch.no_grad()
    def follow(self, step):
        kind = self.program.copies
        if kind == "best" and step == 0:
            self.best = copy.deepcopy(self.model.state_dict())
        elif kind == "swa":
            self.copy.update_parameters(self.model)
        elif kind not in (None, "best"):
            if kind == "late average" and step == self.program.steps - 1:
                self.copy = copy.deepcopy(self.model)
            averages = self.copy.parameters() if self.copy else self.plain.values()
            for average, weight in zip(averages, self.followed.parameters(), strict=False):
                average.mul_(0.9).add_(weight, alpha=0.2)

    def look(self, when):
        if self.program.evaluation == when:
            with torch.no_grad():
                self.model.eval()(torch.ones(3, 4))
            self.model.train()
        if self.program.saving == when:
            torch.save({"model": self.model.state_dict(), "epoch": 3}, io.BytesIO())

    def finish(self):
        if self.program.copies == "best":
            self.model.load_state_dict(self.best)
        modules = [self.model] if self.copy is None else [self.model, self.copy]
        held = [[*module.state_dict().values()] for module in modules]
        groups = [each for each in (*held, [*self.plain.values()]) if each]
        if self.program.loop == "func":
            groups = groups[-1:]
        if self.program.loop != "inference":
            self.flip(self.source.choice(groups))
        self.look("at the end")
        if self.plain:
            torch.save(self.plain, io.BytesIO())
        return [
            each.detach().numpy().tobytes() for group in (*groups, self.outputs) for each in group
        ]
