"""`generate` of real transformers: a step for each token, and the token at which two runs part."""

import pytest
import torch
from torch import nn

import tracetui
from tests.training import steps_in, train

PROMPT, NEW = [[3, 4, 5]], 6


class Writer(nn.Module):
    """It has no forward, so its `generate` calls its parts."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)

    def generate(self, tokens, shift_at):
        for at in range(NEW):
            token = self.head(self.embed(tokens[:, -1:])).argmax(-1)
            tokens = torch.cat([tokens, (token + (at == shift_at)) % 50], 1)
        return tokens


def parted(recorded, script, level="layer"):
    """The summary, and the first of the new tokens that truly differs."""
    made = []
    paths = [
        recorded(lambda _, is_b=is_b: made.append(script(is_b)[0, -NEW:]), level, str(is_b))
        for is_b in (False, True)
    ]
    differing = (made[0] != made[1]).nonzero()
    return tracetui.compare(*paths), int(differing[0]) if len(differing) else None, paths[0]


@pytest.mark.parametrize("shift_at", [0, 3, NEW - 1])
def test_a_token_that_is_chosen_otherwise_is_named(recorded, shift_at):
    script = lambda is_b: Writer().generate(torch.tensor(PROMPT), shift_at if is_b else -1)  # noqa: E731
    summary, token, path = parted(recorded, script, "step")
    assert summary["generation"]["token"] == token == shift_at
    assert f"at generated token {token}," in summary["headline"]
    assert len(steps_in(path)) == NEW


def test_the_tokens_of_a_trained_model_count_too(recorded):
    def script(is_b):
        train(steps=2)
        writer = Writer()
        writer.generate(torch.tensor(PROMPT), -1)
        return writer.generate(torch.tensor(PROMPT), NEW - 1 if is_b else -1)

    generation = parted(recorded, script)[0]["generation"]
    assert (generation["call"], generation["token"]) == (1, NEW - 1)


def tiny(kind):
    transformers = pytest.importorskip("transformers")
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    if kind == "gpt2":
        config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=16, **tokens)
        return transformers.GPT2LMHeadModel(config).eval()
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **tokens)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "level", "samples"),
    [("gpt2", "step", False), ("gpt2", "kernel", True), ("t5", "layer", True)],
)
def test_transformers(recorded, kind, level, samples):
    def generate(change=lambda logits: logits):
        model, passes = tiny(kind), iter(range(NEW))
        torch.manual_seed(1)
        model.lm_head.register_forward_hook(
            lambda _, __, logits: change(logits) if next(passes) >= 2 else logits
        )
        return model.generate(torch.tensor(PROMPT), max_new_tokens=NEW, do_sample=samples)

    def redraw(logits):
        torch.manual_seed(2)
        return logits

    torch.manual_seed(0)
    plain = generate()
    summary, _, path = parted(recorded, lambda _: generate(), level)
    assert (summary["verdict"], summary["generation"]) == ("identical", None)
    assert len(steps_in(path)) == NEW
    recorded(lambda _: torch.testing.assert_close(generate(), plain), level)

    change = redraw if samples else torch.neg
    summary, token, _ = parted(recorded, lambda b: generate(change) if b else generate(), level)
    assert summary["generation"]["token"] == token == 2

    nudge = lambda logits: logits * (1 + 2**-20)  # noqa: E731
    summary, token, _ = parted(recorded, lambda b: generate(nudge) if b else generate(), level)
    found = summary["generation"]
    assert (summary["verdict"], token, found["token"], found["origin_pass"]) == (
        "diverged",
        None,
        None,
        2,
    )
    assert "The tokens are equal" in summary["headline"]
