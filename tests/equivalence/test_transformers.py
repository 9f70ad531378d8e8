"""Hugging Face's code: another attention kernel in distilgpt2, and the Trainer's accumulation."""

from functools import partial

import pytest
import torch

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
STEPS = 2
TEXT = (
    "Floating-point addition is not associative, so two correct programs that add the same "
    "numbers in another order may disagree in the last few bits of every result that they compute."
)


def place(summary):
    first = summary["first"]
    return first["step"], first["phase"], first["module"], summary["equivalence"]["pattern"]


def fine_tune(folder, attention, *, unscaled_layer=None):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation=attention, **NO_DROPOUT
    ).train()
    if unscaled_layer is not None:
        model.transformer.h[unscaled_layer].attn.scaling = 1.0
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for batch in tokens[0, : STEPS * 16].view(STEPS, 2, 8):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture(scope="module")
def eager(distilgpt2):
    return partial(fine_tune, distilgpt2, "eager")


def test_eager_attention_is_equivalent_to_sdpa_in_distilgpt2(bench, eager, distilgpt2):
    summary = bench.compare(eager, partial(fine_tune, distilgpt2, "sdpa"))
    assert summary["verdict"] == "equivalent", summary["headline"]
    assert summary["equivalence"]["matched_parameters"] == 76


def test_an_unscaled_attention_is_placed_in_distilgpt2(bench, eager, distilgpt2):
    summary = bench.compare(eager, partial(fine_tune, distilgpt2, "sdpa", unscaled_layer=3))
    assert place(summary) == (0, "forward", "transformer.h.3.attn", "forward-differs")


class MeanOfMeans(transformers.Trainer):
    """A custom loss that takes each microbatch's mean, whatever its number of labels."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss / self.args.gradient_accumulation_steps


class NotDivided(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def by_trainer(folder, batch, trainer=transformers.Trainer, *, is_ragged=True):
    """Eight rows a step, with the Trainer's shuffling, clipping and schedule."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)
    rows = []
    for tokens in torch.randint(32, (8 * STEPS, 12)):
        prompt = torch.arange(12) < (torch.randint(1, 9, ()) if is_ragged else 1)
        rows.append({"input_ids": tokens, "labels": tokens.masked_fill(prompt, -100)})
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=8 // batch,
        max_steps=STEPS,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=rows).train()


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return partial(by_trainer, tmp_path_factory.mktemp("trainer"))


@pytest.fixture(scope="module")
def whole(training):
    return partial(training, 8)


def test_the_trainer_at_batch_8_is_equivalent_to_2_by_4(bench, training, whole):
    summary = bench.compare(whole, partial(training, 4))
    assert summary["verdict"] == "equivalent", summary["headline"]


def test_a_mean_of_means_in_the_trainer_is_placed_in_the_loss(bench, training, whole):
    summary = bench.compare(whole, partial(training, 4, MeanOfMeans))
    assert place(summary) == (0, "forward", None, "loss-differs")
    assert summary["headline"].endswith("at step 0, in the loss.")


def test_a_loss_that_the_trainer_does_not_divide_is_named_in_spite_of_clipping(bench, training):
    even = partial(training, is_ragged=False)
    summary = bench.compare(partial(even, 8), partial(even, 4, NotDivided))
    assert summary["first"]["scale"] == 2
    assert "the 2 microbatches of B. After clipping it is 1." in summary["cause"]["evidence"]
