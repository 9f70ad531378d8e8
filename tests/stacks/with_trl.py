"""TRL's SFTTrainer on a small random Llama with PEFT's LoRA, two batches a step."""

import tempfile

import torch
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig, SFTTrainer

from tests.stacks import words
from tests.stacks.job import STEPS, Outcome, Variant

LAYER = "base_model.model.model.layers.0.self_attn.v_proj.lora_B.default"


class Faulting(TrainerCallback):
    def __init__(self, fault, weight):
        self.fault, self.weight = fault, weight
        weight.register_hook(fault.in_gradient)

    def on_step_begin(self, args, state, control, **_):
        self.fault.step = state.global_step

    def on_step_end(self, args, state, control, **_):
        self.fault.in_weight(self.weight)


def train(fault):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=words.WORDS, num_hidden_layers=1, **sizes))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words.tokenizer(), pad_token="0", eos_token="1"
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=STEPS,
            learning_rate=0.01,
            logging_steps=1,
            save_steps=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = SFTTrainer(
            model,
            settings,
            train_dataset=Dataset.from_list(words.texts()),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
        )
        trainer.add_callback(Faulting(fault, trainer.model.get_submodule(LAYER).weight))
        trainer.train()
        torch.distributed.barrier()
    weights = list(trainer.model.parameters())
    return Outcome(weights, trainer.state.global_step, sum(each.numel() for each in weights))


disable_progress_bars()
VARIANTS = {"lora": Variant(train, ["step", "layer", "kernel"])}
