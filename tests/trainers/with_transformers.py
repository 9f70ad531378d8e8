"""Two epochs of Hugging Face's Trainer, with two batches a step and an eval every two steps."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from tests.trainers.data import BATCH, Stream, rows

MODEL, LAYER = "GPT2LMHeadModel", "transformer.h.0.mlp.c_fc"


def train(folder, resume=None, dropout=0.0, shuffle=False, stream=False, mixed=False, **extra):
    torch.manual_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0))
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        max_steps=6,
        learning_rate=0.01,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="no" if resume else "steps",
        save_steps=1,
        train_sampling_strategy="random" if shuffle else "sequential",
        bf16=mixed,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **extra,
    )
    data = Stream() if stream else rows()
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=rows(8))
    trainer.train(resume_from_checkpoint=resume and f"{folder}/checkpoint-{resume}")
    return model
