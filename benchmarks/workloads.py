"""The models that the recorder's cost is measured on. Each function gives one training step."""

from collections.abc import Callable

import torch
from torch import nn

Step = Callable[[], None]
LAYERS, WIDTH, SEQUENCE, BATCH, VOCABULARY = 4, 256, 128, 8, 1024


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.norm1(hidden)).split(WIDTH, dim=2)
        heads = (part.view(BATCH, SEQUENCE, 4, -1).transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.proj(mixed.transpose(1, 2).reshape(hidden.shape))
        return hidden + self.mlp(self.norm2(hidden))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(SEQUENCE, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.places(torch.arange(SEQUENCE))
        return self.head(self.norm(self.blocks(hidden))).flatten(0, 1)


def training(
    model: nn.Module, batch: Callable[[], torch.Tensor], labels: Callable[[], torch.Tensor]
) -> Step:
    optimizer = torch.optim.AdamW(model.parameters())

    # Fresh random batches: a model that has learnt one by heart slows down on denormals.
    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch()), labels()).backward()
        optimizer.step()

    return step


def gpt() -> Step:
    return training(
        GPT(),
        lambda: torch.randint(VOCABULARY, (BATCH, SEQUENCE)),
        lambda: torch.randint(VOCABULARY, (BATCH * SEQUENCE,)),
    )


def cnn() -> Step:
    stages = (
        nn.Sequential(
            nn.Conv2d(few, many, 3, padding=1), nn.BatchNorm2d(many), nn.ReLU(), nn.MaxPool2d(2)
        )
        for few, many in ((3, 64), (64, 128), (128, 256))
    )
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(256 * 4 * 4, 10))
    return training(model, lambda: torch.randn(16, 3, 32, 32), lambda: torch.randint(10, (16,)))


def tiny() -> Step:
    """So small that dispatch is all of its time."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)))
    return training(model, lambda: torch.randn(4, 16), lambda: torch.randint(16, (4,)))


def llama() -> Step:
    """Transformers' Llama with 32 layers and tiny tensors: all the host's work, and no other."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=32,
        num_attention_heads=2,
        num_key_value_heads=1,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step() -> None:
        optimizer.zero_grad()
        tokens = torch.randint(config.vocab_size, (1, 8))
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def one_layer() -> Step:
    """The least that is still training, for runs of very many steps."""
    model = nn.Linear(16, 16, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(4, 16)).sum().backward()
        optimizer.step()

    return step
