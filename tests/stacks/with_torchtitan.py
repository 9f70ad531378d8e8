"""torchtitan's Trainer and its Llama 3 debug model, under FSDP2 or tensor parallelism."""

import json
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

from tests.stacks import words
from tests.stacks.job import STEPS, Outcome, Variant

# It looks for an accelerator as it is imported, and asks that for the figures in its log.
utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    current_device=lambda: 0,
    set_device=torch.cpu.set_device,
    synchronize=torch.cpu.synchronize,
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)
if not hasattr(torch.distributed, "set_timeout"):  # it is written for a later torch
    torch.distributed.set_timeout = lambda timeout, group: None


def configure(folder, tp):
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    words.tokenizer().save(f"{folder}/tokenizer.json")
    Path(folder, "data").mkdir()
    Path(folder, "data", "train.jsonl").write_text("\n".join(map(json.dumps, words.texts())))
    config = llama3_debugmodel()
    config.hf_assets_path = config.dump_folder = folder
    config.dataloader.dataset_path = f"{folder}/data"
    config.training.steps, config.training.seq_len, config.training.local_batch_size = STEPS, 16, 1
    config.training.disable_cuda_graphs = True
    config.debug.seed = 0
    config.loss.num_chunks = 2
    config.parallelism.tensor_parallel_degree = tp
    config.parallelism.spmd_backend = "partial_dtensor"  # the default needs a newer torch
    for layer in config.model_spec.model.layers:  # FlexAttention has no backward on the CPU
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    return config


def train(fault, tp=1):
    with tempfile.TemporaryDirectory() as folder:
        trainer = configure(folder, tp).build()
        (model,) = trainer.model_parts
        for module in model.modules():
            if isinstance(module, FSDPModule):  # Gloo has no sum that scales its inputs
                module.set_force_sum_reduction_for_comms(True)
        layer = model.layers["1"].feed_forward.w2
        sharded, train_step = layer.weight, trainer.train_step

        def hook_gradient(module, _):
            module.weight.register_hook(lambda gradient: fault.in_gradient(local(gradient)))

        def faulty_step(batches):
            fault.step = trainer.step - 1
            train_step(batches)
            fault.in_weight(local(sharded))

        layer.register_forward_pre_hook(hook_gradient)
        trainer.train_step = faulty_step
        trainer.train()
        trainer.close()
    weights = list(model.parameters())
    return Outcome(list(map(local, weights)), trainer.step, sum(each.numel() for each in weights))


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


VARIANTS = {"fsdp": Variant(train), "tensor_parallel": Variant(partial(train, tp=2))}
