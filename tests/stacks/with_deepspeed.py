"""Small runs under DeepSpeed, by its own engine and under Hugging Face's Trainer."""

import argparse
import contextlib
import functools
import gc
import json
import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import recorder
from tests.stacks.job import FAULTY_STEP, SIDES, SPARSE, STEPS, Fault, Outcome, Variant
from tests.stacks.odd_network import CLIPPING, adamw, loss_of, microbatch, network
from tests.trainers.data import rows

# Without LOCAL_SIZE, each of ZeRO 3's reduces would look for `numactl`.
os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=os.environ["WORLD_SIZE"])
import deepspeed
from deepspeed import utils as whole
from deepspeed.checkpoint import ds_to_universal

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
transformers.training_args.is_torch_bf16_gpu_available = lambda: True  # DeepSpeed does the casts
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch has it on any CPU
# With DeepSpeed on and no GPU, Accelerate would take each rank for a run of one process.
PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
BF16 = {"bf16": {"enabled": True}}
MOMENTS = "exp_avg", "exp_avg_sq"
FP32_SUMS = {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}


def settings(stage, zero=(), **more):
    """Small buckets, so that reduces overlap with backward. Only biases stay gathered."""
    sizes = {"reduce_bucket_size": 80, "stage3_param_persistence_threshold": 20}
    return {
        "zero_optimization": {"stage": stage, **sizes, **dict(zero)},
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": CLIPPING,
        **more,
    }


def start(config, built_in_parts=False, optimizer=adamw):
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=built_in_parts):
        model = network()
    return deepspeed.initialize(model=model, optimizer=optimizer(model), config=config)[0]


def held(parameter):
    return getattr(parameter, "ds_tensor", parameter)


def outcome(engine):
    parameters = list(engine.module.parameters())
    elements = sum(getattr(each, "ds_numel", each.numel()) for each in parameters)
    return Outcome([held(each) for each in parameters], engine.global_steps, elements)


def update(engine, step):
    dtype = engine.module.fc1.weight.dtype
    for part in range(engine.gradient_accumulation_steps()):
        engine.backward(loss_of(engine, microbatch(step, part, dist.get_rank()).to(dtype)))
        engine.step()


def by_engine(config, fault, **options):
    engine = start(config, **options)
    engine.module.fc2.weight.register_hook(fault.in_gradient)
    for fault.step in range(STEPS):
        update(engine, fault.step)
        fault.in_weight(held(engine.module.fc2.weight))
    return outcome(engine)


def overflowing(fault):
    """In float16, from a loss scale so high that the first updates are skipped."""
    scaling = {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}
    engine = start(settings(2, fp16=scaling))
    for step in range(2 * STEPS):
        update(engine, step)
    assert 0 < engine.skipped_steps < engine.global_steps
    return outcome(engine)


def recomputed(fault):
    engine = start(settings(3))
    fc1, norm, act, fc2, head = engine.module

    def forward(inputs):
        hidden = checkpoint(lambda each: act(norm(each)), fc1(inputs), use_reentrant=True)
        return head(checkpoint(fc2, hidden, use_reentrant=False))

    engine.module.forward = forward
    for step in range(STEPS):
        update(engine, step)
    return outcome(engine)


def as_if_fused(fault):
    """Without ZeRO, DeepSpeed keeps flat master weights for its fused Adam, which needs a GPU."""
    with mock.patch.object(deepspeed.runtime.engine, "FusedAdam", torch.optim.AdamW):
        return by_engine(settings(0, **BF16), fault)


def pipeline(fault):
    layers = network()
    elements = sum(each.numel() for each in layers.parameters())
    model = deepspeed.PipelineModule(list(layers), num_stages=2, loss_fn=nn.functional.mse_loss)
    engine = deepspeed.initialize(model=model, optimizer=adamw(model), config=settings(1))[0]
    batches = ((torch.full((4, 7), at / 9), torch.ones(4, 1)) for at in range(2 * STEPS))
    for _ in range(STEPS):
        engine.train_batch(batches)
    return outcome(engine)._replace(elements=elements)


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(first := [own])
        yield first[0]
        dist.barrier()


def by_trainer(stage, fault, bf16=False):
    class Faults(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            fault.step = state.global_step

        def on_step_end(self, args, state, control, **_):
            fault.in_weight(held(layer.weight))

    config = settings(stage, {"reduce_bucket_size": 500}, bf16={"enabled": bf16})
    with shared_folder() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            max_grad_norm=CLIPPING,
            max_steps=STEPS,
            learning_rate=0.01,
            optim="adamw_torch",
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            bf16=bf16,
            report_to=[],
            disable_tqdm=True,
            deepspeed=config,
        )
        sizes = {"vocab_size": 33, "n_positions": 7, "n_embd": 6, "n_layer": 1, "n_head": 2}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        layer = model.transformer.h[0].mlp.c_fc
        layer.weight.register_hook(fault.in_gradient)
        data = {"train_dataset": rows(), "eval_dataset": rows(4)}
        trainer = Trainer(model, arguments, **data, callbacks=[Faults()])
        trainer.train()
    assert trainer.deepspeed.zero_optimization_stage() == stage
    assert trainer.accelerator.num_processes == dist.get_world_size()
    assert trainer.deepspeed.global_steps == trainer.state.global_step
    return outcome(trainer.deepspeed)


def recording(directory, name, level="step", **options):
    gc.collect()
    dist.barrier()
    torch.manual_seed(0)
    return recorder.record(directory / f"{name}.trace", level=level, run_id="test", **options)


def gather(name, config, directory):
    """Two steps, and the digests of the whole tensors that DeepSpeed itself then puts together."""
    # Here, because golden.py imports this file with an earlier release.
    from recorder.tensors.slots import read_dense
    from tracetui.trace.records import Role

    with recording(directory, f"gather-{name}"):
        # One group: DeepSpeed's accessors miss the moments of the others under ZeRO 1 and 2.
        engine = start(config, optimizer=lambda model: torch.optim.AdamW(model.parameters()))
        for step in range(2):
            update(engine, step)
    digests = {}
    for path, parameter in engine.module.named_parameters():
        found = {k: whole.safe_get_full_optimizer_state(parameter, k) for k in MOMENTS}
        found["master weight"] = whole.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters([parameter]):
            found["parameter"] = parameter.detach().clone()
        for key, tensor in found.items():
            digests[f"{path} {key}"] = read_dense("", tensor, Role.TENSOR).digest
    if not dist.get_rank():
        (directory / f"gather-{name}.json").write_text(json.dumps(digests))


def edit_gathered(engine):
    with deepspeed.zero.GatheredParameters([engine.module.head.weight], modifier_rank=0):
        engine.module.head.weight.data[0, -1] += 1


# Each is made under ZeRO 3 after the last update, so that no later pass shows it.
HIDDEN_CHANGES = {
    "none": lambda engine, flip: None,
    "frozen": lambda engine, flip: flip(engine.module.fc1.weight.ds_tensor),
    "kept-gathered": lambda engine, flip: flip(engine.module.fc2.bias),
    "master": lambda engine, flip: flip(whole.safe_get_local_fp32_param(engine.module.fc2.weight)),
    "edited": lambda engine, flip: edit_gathered(engine),
}


def hidden_changes(directory):
    def freezing(model):
        model.fc1.weight.requires_grad_(False)
        return adamw(model)

    for name, change in HIDDEN_CHANGES.items():
        with recording(directory, f"hidden-{name}"):
            fault, engine = Fault("weight"), start(settings(3, **BF16), optimizer=freezing)
            for fault.step in range(FAULTY_STEP + 1):
                update(engine, fault.step)
            change(engine, fault.in_weight)


def save(directory):
    """Four steps under ZeRO 1 and 3, with a checkpoint after two, also in universal form."""
    for stage in 1, 3:
        with recording(directory, f"saved{stage}"):
            engine = start(settings(stage, **BF16))
            for step in range(STEPS):
                update(engine, step)
                if step == 1:
                    state = {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}}
                    engine.save_checkpoint(directory / f"checkpoint{stage}", "own", state)
        dist.barrier()
        if not dist.get_rank():
            folder = directory / f"checkpoint{stage}"
            folders = {"input_folder": f"{folder}/own", "output_folder": f"{folder}/universal"}
            workers = {"num_extract_workers": 1, "num_merge_workers": 1}
            flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
            ds_to_universal.main(argparse.Namespace(**folders, **workers, **flags))
    dist.barrier()


def go_on(directory, name, engine):
    with recording(directory, f"{name}-{dist.get_world_size()}"):
        for step in range(2, STEPS):
            update(engine, step)


def loaded(directory, saved, stage, tag="universal"):
    engine = start(settings(stage, **BF16, checkpoint={"load_universal": tag == "universal"}))
    engine.load_checkpoint(str(directory / f"checkpoint{saved}"), tag)
    return engine


def own_part(tensor):
    padded = nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % dist.get_world_size()))
    return padded.chunk(dist.get_world_size())[dist.get_rank()]


def loaded_by_hand(directory, rounded=None):
    """Stage 1's checkpoint in stage 3, which DeepSpeed's own loader does not take."""
    engine = start(settings(3, **BF16))
    for step in range(2):  # for the optimizer's state to exist, with its count of steps
        update(engine, 9 + step)
    for name, parameter in engine.module.named_parameters():
        folder = directory / "checkpoint1" / "universal" / "zero" / name
        files = {key: torch.load(folder / f"{key}.pt") for key in ("fp32", *MOMENTS)}
        saved = {key: each["param"].view(parameter.ds_shape) for key, each in files.items()}
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.data.copy_(saved["fp32"])
        master = saved["fp32"].bfloat16().float() if name == rounded else saved["fp32"]
        whole.safe_set_local_fp32_param(parameter, own_part(master))
        for key in MOMENTS:
            whole.safe_set_local_optimizer_state(parameter, own_part(saved[key]), key)
    return engine


def load_elsewhere(directory):
    go_on(directory, "1-as-2", loaded(directory, 1, 2))
    go_on(directory, "3-as-3", loaded(directory, 3, 3))
    go_on(directory, "1-as-3", loaded_by_hand(directory))
    go_on(directory, "rounded", loaded_by_hand(directory, rounded="fc2.weight"))


def resume(directory):
    for stage in 1, 3:
        go_on(directory, f"resumed{stage}", loaded(directory, stage, stage, "own"))


def sketched(directory):
    for name, stage, eps in ("zero2", 2, 1e-5), ("zero3", 3, 1e-5), ("bug", 3, 1e-3):
        with recording(directory, f"sketched-{name}", "layer", sketch=True):
            engine = start(settings(stage))
            engine.module.norm.eps = eps
            for step in range(3):
                update(engine, step)


def alone(directory):
    """The same starting weights with no DeepSpeed."""
    for name, dtype in ("alone", torch.float32), ("alone-bf16", torch.bfloat16):
        with recording(directory, name):
            model = network().to(dtype)
            model(torch.ones(7, dtype=dtype)).backward()
            adamw(model).step()


def variant(train, *arguments, levels=("layer",), sides=tuple(SIDES), **options):
    return Variant(functools.partial(train, *arguments, **options), levels, sides)


EVERY_LEVEL, NO_FAULT = ("step", "layer", "kernel", SPARSE), ("a", "b")
SHUFFLED = {"round_robin_gradients": True, "overlap_comm": True, "parameter_alignment": True}
SUB_GROUPS = {"sub_group_size": 9}
GATHERED = {
    "zero1": settings(1, **FP32_SUMS),
    "zero2": settings(2, SHUFFLED, **BF16),
    "zero3": settings(3, SUB_GROUPS, **BF16),
}
VARIANTS = {
    "zero1": variant(by_engine, settings(1)),
    **{f"zero{n}": variant(by_engine, settings(n), levels=EVERY_LEVEL) for n in (2, 3)},
    **{f"zero{n}-bf16": variant(by_engine, settings(n, **BF16)) for n in (1, 2, 3)},
    **{f"trainer{n}": variant(by_trainer, n) for n in (1, 2)},
    "trainer3": variant(by_trainer, 3, bf16=True),
    "zero0-bf16": variant(by_engine, settings(0, **BF16), sides=NO_FAULT),
    "zero1-fp32-sums": variant(by_engine, settings(1, **FP32_SUMS), sides=NO_FAULT),
    "zero0-fused": variant(as_if_fused, sides=NO_FAULT),
    "zero3-recomputed": variant(recomputed, sides=NO_FAULT),
    "zero2-fp16": variant(overflowing, sides=NO_FAULT),
    "zero3-init": variant(by_engine, settings(3, SUB_GROUPS), built_in_parts=True, sides=NO_FAULT),
    **{f"gather-{name}": functools.partial(gather, name, each) for name, each in GATHERED.items()},
    **{task.__name__: task for task in (hidden_changes, save, resume, load_elsewhere, alone)},
    "sketched": sketched,
    "pipeline": variant(pipeline, sides=NO_FAULT),  # last: its groups outlive its engine
}
