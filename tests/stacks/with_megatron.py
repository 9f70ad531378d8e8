"""Megatron-Core's GPT, with its schedules, its DDP and its optimizers, on the CPU."""

import contextlib
import gc
import warnings
from functools import partial

import torch

import recorder
from tests.stacks.job import SPARSE, STEPS, Outcome, Variant

with warnings.catch_warnings(action="ignore"):  # of Apex and Transformer Engine
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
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

WORDS, LENGTH, BATCH, SAVED_STEPS = 32, 8, 2, 2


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


class Training:
    def __init__(self, tp=1, dtype=torch.float32, distributed=False, overlap=False, **settings):
        change = settings.pop("change", lambda gpt: None)
        self.gpt = gpt = build(tp, dtype, **settings)
        change(gpt)
        late = {"use_distributed_optimizer": distributed, "overlap_param_gather": overlap}
        self.model = DistributedDataParallel(
            gpt.config,
            DistributedDataParallelConfig(overlap_grad_reduce=overlap, bucket_size=1000, **late),
            gpt if dtype is torch.float32 else Float16Module(gpt.config, gpt),
        )
        scaling = {"initial_loss_scale": 2.0**20, "hysteresis": 1}  # the first steps overflow
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(lr=0.01, **precision(dtype), **late, **scaling), [self.model]
        )
        gpt.config.no_sync_func = self.model.no_sync if overlap else None
        gpt.config.grad_scale_func = self.optimizer.scale_loss

    def update(self, step):
        """Returns whether the weights were changed."""
        seed = 2 * step + parallel_state.get_data_parallel_rank()
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=partial(forward, torch.Generator().manual_seed(seed)),
            data_iterator=None,
            model=[self.model],
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        return self.optimizer.step()[0]

    def checkpoint(self, is_loading=False):
        metadata = {"distrib_optim_sharding_type": "fully_reshardable"}
        model = self.gpt.sharded_state_dict()
        optimizer = self.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)
        return {"model": model, "optimizer": optimizer}

    def load(self, folder):
        loaded = dist_checkpointing.load(self.checkpoint(is_loading=True), str(folder))
        self.gpt.load_state_dict(loaded["model"])
        # Its loader is written for Apex's Adam, which has no `step` in each parameter's state.
        for part in self.optimizer.chained_optimizers:
            put = part._set_main_param_and_optimizer_states
            part._set_main_param_and_optimizer_states = lambda weight, state, put=put: put(
                weight, {**state, "step": torch.tensor(float(SAVED_STEPS))}
            )
        self.optimizer.load_state_dict(loaded["optimizer"])
        # It gives them all one tensor, which AdamW would then count up once for each.
        for part in self.optimizer.chained_optimizers:
            for state in part.optimizer.state.values():
                state["step"] = state["step"].clone()


def train(fault, **settings):
    training = Training(**settings)
    gpt, optimizer = training.gpt, training.optimizer
    weight = gpt.decoder.layers[0].mlp.linear_fc1.weight
    weight.register_hook(fault.in_gradient)
    updates = []
    for fault.step in range(STEPS):
        updates.append(training.update(fault.step))
        master = getattr(weight, "main_param", None)
        fault.in_weight(weight if master is None else master)
    assert any(updates) and all(updates) != gpt.config.fp16, updates
    tp = gpt.config.tensor_model_parallel_size
    sizes = (p.numel() * tp ** getattr(p, "tensor_model_parallel", 0) for p in gpt.parameters())
    return Outcome([*gpt.parameters(), *optimizer.get_parameters()], len(updates), sum(sizes))


def recording(directory, name):
    gc.collect()
    torch.distributed.barrier()
    return recorder.record(directory / f"{name}.trace", level="step", run_id="test")


def reshard(directory):
    """Megatron's own checkpoint of step 2, loaded in other layouts before recording begins."""
    folder, settings = directory / "checkpoint", {"dtype": BF16, "distributed": True}
    folder.mkdir(parents=True, exist_ok=True)
    with recording(directory, "saved"):
        training = Training(**settings)
        for step in range(STEPS):
            training.update(step)
            if step + 1 == SAVED_STEPS:
                dist_checkpointing.save(training.checkpoint(), str(folder))
    layouts = {"resumed": {}, "tp2": {"tp": 2}, "overlapped": {"overlap": True}}
    layouts["pp2"] = {"pipeline_model_parallel_size": 2}
    for name, layout in (layouts | {"rounded": {"tp": 2}}).items():
        training = Training(**settings, **layout)
        training.update(9)  # with torch's AdamW, it can load only into a state that exists
        training.load(folder)
        if name == "rounded":
            master = training.gpt.decoder.layers[1].mlp.linear_fc2.weight.main_param
            master.copy_(master.bfloat16())
        with recording(directory, name):
            for step in range(SAVED_STEPS, STEPS):
                training.update(step)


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
    "data_parallel": Variant(train),
    "distributed": Variant(partial(train, distributed=True), ["step", "layer", SPARSE]),
    "overlapped": Variant(
        partial(train, dtype=BF16, distributed=True, overlap=True), ["layer", "kernel", SPARSE]
    ),
    "overflowing": Variant(partial(train, dtype=torch.float16, distributed=True), sides="ab"),
    "tensor_parallel": Variant(partial(train, tp=2), EVERY_LEVEL),
    "master_weights": Variant(partial(train, tp=2, dtype=BF16)),
    "swapped": Variant(partial(train, tp=2, change=swap_gate_and_up), **ONCE),
    "unmarked": Variant(partial(train, tp=2, change=forget_partition_marks), **ONCE),
    "pipeline": Variant(partial(train, pipeline_model_parallel_size=2), sides=["a", "b"]),
    "reshard": reshard,
}
