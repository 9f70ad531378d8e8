"""Megatron-Core's GPT, with its schedules, its DDP and its optimizers, on the CPU."""

import contextlib
import warnings
from functools import partial

import torch

from tests.stacks.job import STEPS, Outcome, Variant

with warnings.catch_warnings(action="ignore"):  # of Apex and Transformer Engine
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

WORDS, LENGTH, BATCH = 32, 8, 2


def redirect_cuda():
    """Megatron names the device outright, and tells dtypes apart by their CUDA type names."""

    def on_cpu(make):
        def made(*args, **kwargs):
            return make(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

        return made

    def type_name(tensor, *args, original=torch.Tensor.type, **kwargs):
        found = original(tensor, *args, **kwargs)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    for name in "tensor", "zeros", "empty":
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.type, torch.Tensor.cuda = type_name, lambda tensor: tensor
    torch.cuda.FloatTensor = torch.FloatTensor
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()


def make_layouts(*sizes):
    """Megatron keeps one layout's process groups in globals. Each variant puts its own there."""

    def current():
        return {name: each for name, each in vars(parallel_state).items() if name.isupper()}

    unset, layouts = current(), {}
    for tensor, pipeline in sizes:
        vars(parallel_state).update(unset)
        parallel_state.initialize_model_parallel(tensor, pipeline)
        layouts[tensor, pipeline] = current()
    return layouts


def build(tp, dtype, **settings):
    vars(parallel_state).update(LAYOUTS[tp, settings.get("pipeline_model_parallel_size", 1)])
    config = TransformerConfig(
        num_layers=2,
        hidden_size=12,
        num_attention_heads=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        gated_linear_unit=True,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tp,
        finalize_model_grads_func=finalize_model_grads,
        pipeline_dtype=dtype,
        **precision(dtype),
        **settings,
    )
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    spec = get_gpt_layer_local_spec()
    return GPTModel(config, spec, WORDS, LENGTH, share_embeddings_and_output_weights=True, **ends)


def precision(dtype):
    return {"params_dtype": dtype, "bf16": dtype is torch.bfloat16, "fp16": dtype is torch.float16}


def forward(source, _, model):
    tokens = torch.randint(WORDS, (BATCH, LENGTH), generator=source)
    positions = torch.arange(LENGTH).expand(BATCH, LENGTH)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    losses = model(tokens, positions, mask, labels=tokens.roll(-1, 1))
    return losses, lambda losses: (losses.mean(), {})


def train(fault, tp=1, dtype=torch.float32, distributed=False, overlap=False, change=None, **more):
    gpt = build(tp, dtype, **more)
    if change:
        change(gpt)
    config, weight = gpt.config, gpt.decoder.layers[0].mlp.linear_fc1.weight
    late = {"use_distributed_optimizer": distributed, "overlap_param_gather": overlap}
    model = DistributedDataParallel(
        config,
        DistributedDataParallelConfig(overlap_grad_reduce=overlap, bucket_size=1000, **late),
        gpt if dtype is torch.float32 else Float16Module(config, gpt),
    )
    scaling = {"initial_loss_scale": 2.0**20, "hysteresis": 1}  # the first steps overflow
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=0.01, **precision(dtype), **late, **scaling), [model]
    )
    config.no_sync_func = model.no_sync if overlap else None
    config.grad_scale_func = optimizer.scale_loss
    weight.register_hook(fault.in_gradient)
    source = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    updates = []
    for fault.step in range(STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=partial(forward, source),
            data_iterator=None,
            model=[model],
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        updates.append(optimizer.step()[0])
        # The copy that the next update, or with overlap the next gather, starts from.
        master = getattr(weight, "main_param", None)
        fault.in_weight(weight if master is None else master)
    assert any(updates) and all(updates) == (dtype is not torch.float16), updates
    cut = [each for each in gpt.parameters() if getattr(each, "tensor_model_parallel", False)]
    elements = sum(p.numel() for p in gpt.parameters()) + (tp - 1) * sum(p.numel() for p in cut)
    return Outcome([*gpt.parameters(), *optimizer.get_parameters()], len(updates), elements)


def swap_gate_and_up(gpt):
    """What a converter does that takes a rank's rows for one block of the whole."""
    weight = gpt.decoder.layers[1].mlp.linear_fc1.weight
    weight.data = weight.data.roll(len(weight) // 2, 0)


def forget_partition_marks(gpt):
    """As with `perform_initialization=False`."""
    for parameter in gpt.parameters():
        if parameter.dim() == 2 and hasattr(parameter, "partition_dim"):
            parameter.partition_dim, parameter.partition_stride = -1, 1


redirect_cuda()
LAYOUTS = make_layouts((1, 1), (2, 1), (1, 2))
EVERY_LEVEL = "step", "layer", "kernel"
BF16, ONCE = torch.bfloat16, {"levels": ["step"], "sides": ["a"]}
VARIANTS = {
    "data_parallel": Variant(train, ["step"]),
    "distributed": Variant(partial(train, distributed=True), EVERY_LEVEL),
    "overlapped": Variant(partial(train, dtype=BF16, distributed=True, overlap=True), EVERY_LEVEL),
    "overflowing": Variant(partial(train, dtype=torch.float16, distributed=True), sides="ab"),
    "tensor_parallel": Variant(partial(train, tp=2), EVERY_LEVEL),
    "master_weights": Variant(partial(train, tp=2, dtype=BF16)),
    "swapped": Variant(partial(train, tp=2, change=swap_gate_and_up), **ONCE),
    "unmarked": Variant(partial(train, tp=2, change=forget_partition_marks), **ONCE),
    "pipeline": Variant(partial(train, pipeline_model_parallel_size=2), ["step"]),
}
