"""Small training runs under each kind of parallelism. Each returns this rank's final weights."""

import contextlib
import functools
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import lookup_backend
from torch.distributed import all_reduce  # bound before any recording starts
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleavedZeroBubble
from torch.distributed.tensor import parallel
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

STEPS, FAULTY_STEP, FAULTY_RANK = 4, 2, 1


class Fault:
    """Changes a bit beside one module on one rank, as failing memory would: with no torch op."""

    def __init__(self, phase=None):
        self.phase, self.step = phase, None

    def steps(self):
        for self.step in range(STEPS):
            yield self.step

    def plant(self, module):
        if self.phase and dist.get_rank() == FAULTY_RANK:
            module.register_forward_hook(self._after_forward)

    def _after_forward(self, module, args, output):
        if self.phase == "forward":
            self._flip(output)
        elif output.requires_grad:
            output.register_hook(self._flip)

    def _flip(self, tensor):
        if self.step == FAULTY_STEP:
            memory = tensor.detach().numpy()
            memory.view("uint32").flat[abs(memory).argmax()] ^= 1 << 20


def mlp(fault, **extra):
    layers = OrderedDict(fc1=nn.Linear(8, 12), act=nn.Tanh(), **extra, fc2=nn.Linear(12, 8))
    model = nn.Sequential(layers)
    fault.plant(model.act)
    return model


def batch(step, part=0, *, shared=False):
    seed = 1000 * step + 10 * part + (0 if shared else dist.get_rank())
    return torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(seed))


@functools.cache
def mesh(*shape, names=None):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def train(model, fault, *, parts=1, unsynced=None, shared=False, reduce=None, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)
    for step in fault.steps():
        optimizer.zero_grad()
        for part in range(parts):
            inputs, targets = batch(step, part, shared=shared)
            with unsynced() if part < parts - 1 else contextlib.nullcontext():
                mse_loss(model(inputs), targets).backward()
        if reduce:
            reduce()
        optimizer.step()
    return list(model.state_dict().values())


def ddp(fault, **options):
    return train(DistributedDataParallel(mlp(fault), **options), fault)


def ddp_no_sync(fault):
    model = DistributedDataParallel(mlp(fault, norm=nn.BatchNorm1d(12)))
    return train(model, fault, parts=2, unsynced=model.no_sync)


def ddp_comm_hook(fault):
    model = DistributedDataParallel(mlp(fault), bucket_cap_mb=1e-4)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model, fault)


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(12, 12), nn.Linear(12, 12)

    def forward(self, hidden):
        return checkpoint(self.used, hidden, use_reentrant=True)


def ddp_static_graph(fault):
    model = mlp(fault, middle=Recomputed())
    return train(DistributedDataParallel(model, static_graph=True), fault)


def ddp_unused(fault):
    model = mlp(fault)
    model.fc2.spare = nn.Parameter(torch.ones(3))
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    return train(DistributedDataParallel(model, **options), fault)


def by_hand(fault):
    model = mlp(fault)

    def reduce():
        for parameter in model.parameters():
            all_reduce(parameter.grad.data)

    return train(model, fault, reduce=reduce)


def by_hand_overlapped(fault):
    model, works = mlp(fault), []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda each: works.append(all_reduce(each.grad, async_op=True))
        )

    def reduce():
        while works:
            works.pop().wait()

    return train(model, fault, reduce=reduce)


def sharded(model, on, **options):
    fully_shard(model.fc1, mesh=on, **options)
    return fully_shard(model, mesh=on, **options)


def fsdp(fault):
    return train(sharded(mlp(fault), mesh()), fault)


def fsdp_accumulating(fault):
    model = sharded(mlp(fault), mesh(), reshard_after_forward=False)

    @contextlib.contextmanager
    def unsynced():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    return train(model, fault, parts=2, unsynced=unsynced)


def split(model, on):
    plan = {"fc1": parallel.ColwiseParallel(), "fc2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, on, plan)


def tensor_parallel(fault):
    return train(split(mlp(fault), mesh()), fault, shared=True)


def pipeline(fault):
    rank, stages = dist.get_rank(), dist.get_world_size()
    model = [mlp(fault) for _ in range(stages)][rank]
    schedule = Schedule1F1B(PipelineStage(model, rank, stages, torch.device("cpu")), 2, mse_loss)
    return run_schedule(schedule, model, fault)


def zero_bubble(fault):
    """Two stages on each rank, whose weights get their gradients in a pass of their own."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    models = [mlp(fault, norm=nn.LayerNorm(12)) for _ in range(2 * ranks)]
    own = range(rank, 2 * ranks, ranks)
    stages = [PipelineStage(models[at], at, 2 * ranks, torch.device("cpu")) for at in own]
    schedule = ScheduleInterleavedZeroBubble(stages, 2, mse_loss)
    return run_schedule(schedule, nn.ModuleList(models[rank::ranks]), fault)


def run_schedule(schedule, model, fault):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in fault.steps():
        optimizer.zero_grad()
        inputs, targets = batch(step, shared=True)
        if dist.get_rank() == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=targets)
        optimizer.step()
    return list(model.parameters())


def megatron(fault, *, overlap=False):
    """Gradients gather in `main_grad`, and the optimizer steps a master copy of one shard."""
    model, rank, ranks = mlp(fault), dist.get_rank(), dist.get_world_size()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    gradients, start, works, waiting = torch.zeros_like(weights), 0, [], []
    master = weights.chunk(ranks)[rank].clone()

    def accumulate(parameter):
        parameter.main_grad.add_(parameter.grad)
        parameter.grad = None
        if waiting and not waiting.pop():
            works.append(all_reduce(gradients, async_op=True))

    for parameter in model.parameters():
        span = slice(start, start := start + parameter.numel())
        parameter.data = weights[span].view_as(parameter)
        parameter.main_grad = gradients[span].view_as(parameter)
        parameter.register_post_accumulate_grad_hook(accumulate)
    optimizer = torch.optim.Adam([master], lr=0.01)
    for step in fault.steps():
        for part in range(2):
            waiting[:] = range(4) if overlap and part else ()
            inputs, targets = batch(step, part)
            mse_loss(model(inputs), targets).backward()
        (works.pop() if overlap else all_reduce(gradients, async_op=True)).wait()
        master.grad = gradients.chunk(ranks)[rank].clone()
        optimizer.step()
        dist.all_gather(list(weights.chunk(ranks)), master)
        gradients.zero_()
    return [weights]


def zero(fault):
    model = DistributedDataParallel(mlp(fault))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    return train(model, fault, optimizer=optimizer)


def hybrid(fault):
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float64)
    return train(sharded(mlp(fault), mesh(2, 2, names=("dp", "fsdp")), mp_policy=policy), fault)


def fsdp_tensor_parallel(fault):
    on = mesh(2, 2, names=("dp", "tp"))
    return train(sharded(split(mlp(fault), on["tp"]), on["dp"]), fault, shared=True)


def compiled(training):
    def run(fault):
        torch.compiler.reset()
        sizes = []  # a graph that breaks elsewhere would fuse, and round, otherwise

        def backend(graph, inputs):
            sizes.append(len(graph.graph.nodes))
            return lookup_backend("aot_eager")(graph, inputs)

        model = torch.compile(training(mlp(Fault())), backend=backend)
        return [*train(model, fault, shared=True), torch.tensor(sizes)]

    return run


KINDS = {each.__name__: each for each in (ddp_no_sync, fsdp, tensor_parallel, pipeline, megatron)}
VARIANTS = {
    **{each.__name__: each for each in (ddp, ddp_comm_hook, ddp_static_graph, ddp_unused)},
    **{each.__name__: each for each in (by_hand, by_hand_overlapped, fsdp_accumulating)},
    "ddp_bucket_view": functools.partial(ddp, gradient_as_bucket_view=True),
    "megatron_overlapped": functools.partial(megatron, overlap=True),
    "zero": zero,
    "zero_bubble": zero_bubble,
}
ON_FOUR_RANKS = {each.__name__: each for each in (hybrid, fsdp_tensor_parallel)}
COMPILED = {
    "compiled_ddp": compiled(DistributedDataParallel),
    "compiled_tensor_parallel": compiled(lambda model: split(model, mesh())),
}
TRAININGS = KINDS | VARIANTS | ON_FOUR_RANKS | COMPILED
