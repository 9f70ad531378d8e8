"""One small language model, and the other ways to compute its training. Each has a bug to plant."""

import os
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, VOCABULARY, LENGTH, BATCH = 24, 4, 40, 12, 8
HEAD = WIDTH // HEADS


def attend(q, k, v, *, written_out=False, scale=HEAD**-0.5):
    q, k, v = (each.unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (q, k, v))
    if written_out:
        hidden = torch.ones(LENGTH, LENGTH).triu(1).bool()
        mixed = (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1) @ v
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    return mixed.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.options = {}

    def forward(self, x):
        return self.o(attend(self.q(x), self.k(x), self.v(x), **self.options))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.between, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.0)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x):
        x = x + self.drop(self.attention(self.before(x)))
        return x + self.feed(self.between(x))


class LanguageModel(nn.Module):
    """Its biases start at zero, as most libraries' do: their values cannot pair them."""

    def __init__(self, depth=2, tied=False):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(depth)))
        self.last, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
        if tied:
            self.words.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.last(self.layers(self.words(tokens))))


def batches(steps, seed=1):
    """Rows have unequal numbers of labels."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        text = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
        lengths = torch.randint(2, LENGTH, (BATCH, 1), generator=generator)
        yield text[:, :-1], text[:, 1:].masked_fill(torch.arange(LENGTH) > lengths, -100)


def summed_loss(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="sum")


@dataclass
class Training:
    change: object = None  # takes the model, and may return another
    parts: int = 1
    divisor: str = "tokens"  # of each microbatch's loss
    dtype: object = None
    optimizer: object = None
    clip: float | None = None
    clears: bool = True
    tied: bool = False
    depth: int = 2
    steps: int = 2
    seed: int = 0
    data_seed: int = 1

    def model(self):
        torch.manual_seed(self.seed)
        model = LanguageModel(self.depth, self.tied)
        other = self.change(model) if self.change else None
        return model if other is None else other

    def __call__(self):
        model = self.model()
        optimizer = (self.optimizer or torch.optim.AdamW)(model.parameters(), lr=1e-3)
        for tokens, labels in batches(self.steps, self.data_seed):
            if self.clears:
                optimizer.zero_grad()
            count = (labels >= 0).sum()
            for x, y in zip(tokens.chunk(self.parts), labels.chunk(self.parts), strict=True):
                with torch.autocast("cpu", self.dtype, enabled=self.dtype is not None):
                    loss = summed_loss(model(x), y)
                divisors = {"tokens": count, "own": (y >= 0).sum() * self.parts}
                (loss / divisors.get(self.divisor, count / self.parts)).backward()
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()


def written_out(*, wrong_scale=False):
    def change(model):
        for layer in model.layers:
            layer.attention.options = {"written_out": True}
        if wrong_scale:
            model.layers[-1].attention.options["scale"] = 1 / HEAD

    return change


def reordered(model, *, wrong_scale=False):
    """As a port to another rotary layout does: each head's rows of q and k, alike."""
    order = torch.arange(WIDTH).view(HEADS, HEAD).flip(1).flatten()
    for layer in model.layers:
        for projection in layer.attention.q, layer.attention.k:
            projection.weight.data = projection.weight.data[order]
    written_out(wrong_scale=wrong_scale)(model)


class Packed(nn.Module):
    """One projection, as [v, q, k] or head by head."""

    def __init__(self, old, by_head, swapped):
        super().__init__()
        self.packed, self.mix = nn.Linear(WIDTH, 3 * WIDTH), old.o
        self.groups, self.swapped = HEADS if by_head else 1, swapped
        for name in "weight", "bias":
            parts = (
                getattr(f, name).data.unflatten(0, (self.groups, -1)) for f in (old.v, old.q, old.k)
            )
            getattr(self.packed, name).data = torch.cat(list(parts), 1).flatten(0, 1)

    def forward(self, x):
        v, q, k = (
            each.flatten(2)
            for each in self.packed(x).unflatten(-1, (self.groups, 3, -1)).unbind(-2)
        )
        return self.mix(attend(*((k, q) if self.swapped else (q, k)), v, written_out=True))


def packed(*, by_head=False, swapped=False):
    def change(model):
        for layer in model.layers:
            layer.attention = Packed(layer.attention, by_head, swapped)

    return change


class Transposed(nn.Module):
    def __init__(self, old, *, turns=True):
        super().__init__()
        self.w = nn.Parameter((old.weight.T if turns else old.weight).detach().clone().contiguous())
        self.b = old.bias

    def forward(self, x):
        y = torch.einsum("...i,io->...o", x.flip(-1), self.w.flip(0))
        return y if self.b is None else y + self.b


class Port(nn.Module):
    """No name is the same, its layers are flat, and its weights are transposed."""

    def __init__(self, old, *, forgets_one=False):
        super().__init__()
        self.out = nn.Sequential(old.last, Transposed(old.head))
        self.table, self.stack = old.words, nn.ModuleList()
        for layer in old.layers:
            attention, (up, _, down) = layer.attention, layer.feed
            parts = {f"w{name}": Transposed(getattr(attention, name)) for name in "qko"}
            parts["wv"] = Transposed(attention.v, turns=not (forgets_one and self.stack))
            parts |= {"n2": layer.between, "n1": layer.before}
            self.stack.append(nn.ModuleDict(parts | {"w1": Transposed(up), "w2": Transposed(down)}))

    def forward(self, ids):
        x = self.table(ids)
        for each in self.stack:
            h = each.n1(x)
            x = x + each.wo(attend(each.wq(h), each.wk(h), each.wv(h)))
            x = x + each.w2(F.gelu(each.w1(each.n2(x))))
        return self.out(x)


class Functional(nn.Module):
    """One module holds every weight, under no telling name and in another order."""

    def __init__(self, old):
        super().__init__()
        self.names = [name for name, _ in old.named_parameters()][::-1]
        self.held = nn.ParameterList(old.get_parameter(name).data.clone() for name in self.names)

    def forward(self, tokens):
        held = dict(zip(self.names, self.held, strict=True))

        def apply(name, x):
            weight, bias = held[f"{name}.weight"], held.get(f"{name}.bias")
            if weight.dim() == 1:
                return F.layer_norm(x, (WIDTH,), weight, bias)
            return F.linear(x, weight, bias)

        x = held["words.weight"][tokens]
        for at in ("layers.0", "layers.1"):
            q, k, v = (apply(f"{at}.attention.{n}", apply(f"{at}.before", x)) for n in "qkv")
            x = x + apply(f"{at}.attention.o", attend(q, k, v))
            x = x + apply(f"{at}.feed.2", F.gelu(apply(f"{at}.feed.0", apply(f"{at}.between", x))))
        return apply("head", apply("last", x))


class GeluFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_whole):
        ctx.save_for_backward(x)
        ctx.is_whole = is_whole
        return x * torch.special.ndtr(x.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].float()
        density = (-x * x / 2).exp() / (2 * torch.pi) ** 0.5
        return gradient * (torch.special.ndtr(x) + x * density * ctx.is_whole), None


class CustomGelu(nn.Module):
    def __init__(self, is_whole):
        super().__init__()
        self.is_whole = is_whole

    def forward(self, x):
        return GeluFunction.apply(x, self.is_whole)


def custom_backward(*, is_whole=True):
    def change(model):
        model.layers[0].feed[1] = CustomGelu(is_whole)

    return change


class OwnAdamW(torch.optim.Optimizer):
    def __init__(self, parameters, lr, decay=0.01):
        super().__init__(parameters, {"lr": lr, "weight_decay": decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            state = self.state[p]
            t = state["t"] = state.get("t", 0) + 1
            state["m"] = 0.9 * state.get("m", 0) + 0.1 * p.grad
            state["v"] = 0.999 * state.get("v", 0) + 0.001 * p.grad**2
            direction = state["m"] / (1 - 0.9**t) / ((state["v"] / (1 - 0.999**t)).sqrt() + 1e-8)
            p -= group["lr"] * (direction + group["weight_decay"] * p)


class MasterWeights:
    """The optimizer holds copies, which no module does."""

    def __init__(self, parameters, lr):
        self.pairs = [(each, each.detach().clone().requires_grad_()) for each in parameters]
        self.inner = torch.optim.AdamW([master for _, master in self.pairs], lr)

    def zero_grad(self):
        for parameter, _ in self.pairs:
            parameter.grad = None

    def step(self):
        for parameter, master in self.pairs:
            master.grad = parameter.grad.clone()
        self.inner.step()
        for parameter, master in self.pairs:
            parameter.data.copy_(master.data)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 3)
        self.each = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU(), nn.Linear(16, WIDTH)) for _ in range(3)
        )

    def forward(self, x):
        score, chosen = self.gate(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.each):
            y[chosen == number] = expert(x[chosen == number]).to(x.dtype)
        return y * score[..., None]


class StackedExperts(nn.Module):
    def __init__(self, old, *, is_scored=True):
        super().__init__()
        self.gate, self.is_scored = old.gate, is_scored
        self.w_in, self.w_out = (
            nn.Parameter(torch.stack([e[at].weight.data.T for e in old.each])) for at in (0, 2)
        )
        self.b_in, self.b_out = (
            nn.Parameter(torch.stack([e[at].bias.data for e in old.each])) for at in (0, 2)
        )

    def forward(self, x):
        score, chosen = self.gate(x).softmax(-1).max(-1)
        hidden = (x[..., None, :] @ self.w_in[chosen] + self.b_in[chosen][..., None, :]).relu()
        y = (hidden @ self.w_out[chosen]).squeeze(-2) + self.b_out[chosen]
        return y * score[..., None] ** (1 if self.is_scored else 0.5)


def experts(*, stacked=False, is_scored=True):
    def change(model):
        loop = Experts()
        model.layers[1].feed = StackedExperts(loop, is_scored=is_scored) if stacked else loop

    return change


def scaled_gradient(share):
    def change(model):
        model.last.weight.register_hook(lambda gradient: gradient * (1 + share))

    return change


if __name__ == "__main__":
    torch.set_num_threads(1)
    change = scaled_gradient(float(os.environ.get("GRADIENT_ERROR", 0)))
    Training(
        change, int(os.environ.get("PARTS", 1)), os.environ.get("DIVISOR", "tokens"), steps=5
    )()
