"""Run under torchrun on 3 ranks: records each scenario as NAME-a, NAME-b in the given folder."""

import contextlib
import copy
import gc
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import recorder
from tests.training import flip, mlp

STEPS, FAULT = 5, 2


def batch(step):
    return torch.randn(5, 8, generator=torch.Generator().manual_seed(10 * step + RANK))


def corrupt(parameter, when):
    parameter.register_hook(lambda gradient: flip(gradient, bit=20) if when() else None)


def ddp(*, before=lambda step, model: None, after=lambda step, model: None, faulty=(), at=FAULT):
    model = mlp()
    corrupt(model.fc1.weight, lambda: step == at and RANK in faulty)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = wrapped(batch(step)).square().mean()
        before(step, model)
        loss.backward()
        optimizer.step()
        after(step, model)


def by_hand(reduce, after=lambda step, model: None, idle_steps=0):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.1 * (step >= idle_steps)
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        for parameter in model.parameters():
            reduce(step, parameter.grad)
        optimizer.step()
        after(step, model)


def one_rank(is_b):
    ddp(faulty=[2] * is_b)


def two_ranks(is_b):
    ddp(faulty=[1, 2] * is_b)


def every_rank(is_b):
    ddp(faulty=[0, 1, 2] * is_b)


def share_the_time(step, model):
    dist.all_reduce(torch.tensor([time.time_ns() % 10**9]))
    dist.broadcast(torch.tensor([time.time_ns()]), src=0)
    dist.all_gather_object([None] * 3, time.time_ns())


def timers(is_b):
    ddp(before=share_the_time)


def timers_and_fault(is_b):
    ddp(before=share_the_time, faulty=[1] * is_b)


def timers_and_fault_at_once(is_b):
    ddp(before=share_the_time, faulty=[1] * is_b, at=0)


def hand_written(is_b):
    def reduce(step, gradient):
        if is_b and step == FAULT and RANK == 1:
            flip(gradient, bit=20)
        dist.all_reduce(gradient)

    by_hand(reduce)


def faulty_reduce(is_b, ranks=(0, 1, 2)):
    """The wire flips a bit: every rank gets it, and no rank sent it."""
    wrapped = DistributedDataParallel(mlp())

    def hook(state, bucket):
        summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()

        def spoil(future):
            if is_b and step == FAULT and RANK in ranks:
                flip(future.value()[0], bit=20)
            return future.value()[0]

        return summed.then(spoil)

    wrapped.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        wrapped(batch(step)).square().mean().backward()
        optimizer.step()


def faulty_link(is_b):
    faulty_reduce(is_b, ranks=[1])


def joined(is_b):
    """Rank 0 runs out of batches early, in each of two epochs."""
    model = mlp()
    corrupt(model.fc1.weight, lambda: is_b and (epoch, step, RANK) == (1, 2, 2))
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        with wrapped.join():
            for step in range(2 if RANK == 0 else 4):
                optimizer.zero_grad()
                wrapped(batch(4 * epoch + step)).square().mean().backward()
                optimizer.step()


CHECKPOINT = [None]


def resumed_statistics(is_b):
    """B starts from rank 0's checkpoint. Its buffers are not those that the others had."""
    model = nn.Sequential(mlp(), nn.BatchNorm1d(4))
    corrupt(model[0].fc1.weight, lambda: is_b and step == FAULT and RANK == 2)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if is_b:
        dist.broadcast_object_list(CHECKPOINT)
        model.load_state_dict(CHECKPOINT[0])
    for step in range(FAULT * is_b, STEPS):
        if step == FAULT:
            CHECKPOINT[0] = copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        (wrapped(batch(step)) - batch(step)[:, :4]).square().mean().backward()
        optimizer.step()


def resumed_buckets(is_b, **options):
    """B's first step has the layout of buckets that A had only in its own first step."""
    model = mlp()
    wrapped = DistributedDataParallel(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if is_b:
        model.load_state_dict(CHECKPOINT[0])
    for step in range(FAULT * is_b, FAULT + 1):
        if step == FAULT:
            CHECKPOINT[0] = copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        wrapped(batch(step)).square().mean().backward()
        optimizer.step()


def resumed_with_fixed_buckets(is_b):
    resumed_buckets(is_b, find_unused_parameters=True)


def gathered_features(is_b):
    """As a contrastive loss does: the collective stands between the model and the loss."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        features = model(batch(step))
        if is_b and step == FAULT and RANK == 1:
            flip(features, bit=20)
        others = [torch.empty(5, 4) for _ in range(3)]
        dist.all_gather(others, features.detach())
        (features @ torch.cat(others).T).square().mean().backward()
        optimizer.step()


def spoil_a_weight(is_b):
    def after(step, model):
        if is_b and step == FAULT and RANK == 1:
            flip(model.fc2.weight, bit=20)

    return after


def replicas(is_b):
    ddp(after=spoil_a_weight(is_b))


def undeclared_replicas(is_b):
    by_hand(lambda step, gradient: dist.all_reduce(gradient), spoil_a_weight(is_b))


def warming_up(is_b):
    by_hand(lambda step, gradient: dist.all_reduce(gradient), spoil_a_weight(is_b), idle_steps=1)


def swapped_for_eval(is_b):
    """Rank 0 evaluates other weights. In A it puts its own back."""

    @torch.no_grad()
    def after(step, model):
        if step == FAULT and RANK == 0:
            own = copy.deepcopy(model.state_dict())
            for parameter in model.parameters():
                parameter.mul_(0.5)
            model(batch(step))
            if not is_b:
                model.load_state_dict(own)

    ddp(after=after)


def unreduced(forward, after=lambda step, model: None, hook=None):
    model = mlp()
    wrapped = DistributedDataParallel(model)
    if hook:
        wrapped.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        forward(step, wrapped).square().mean().backward()
        for parameter in model.parameters():
            after(step, parameter)
        optimizer.step()


def past_the_wrapper(is_b):
    """A never calls the wrapper. B leaves it out once."""
    unreduced(lambda step, ddp: (ddp if is_b and step != FAULT else ddp.module)(batch(step)))


def reduced_by_hand(is_b):
    """A reduces every gradient itself. B averages the weights, in one step."""

    def after(step, parameter):
        if is_b and step == FAULT:
            dist.all_reduce(parameter.data)
        if not is_b or step == FAULT:
            dist.all_reduce(parameter.grad)

    unreduced(lambda step, ddp: ddp.module(batch(step)), after)


def local_hook(is_b):
    unreduced(lambda step, ddp: ddp(batch(step)), hook=noop_hook)


def separate_models(is_b):
    model = nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        model(batch(step)).square().mean().backward()
        optimizer.step()


def mismatch(is_b):
    """Rank 2 takes another branch. The wait is given up, so the job does not hang."""
    group = dist.new_group(timeout=timedelta(seconds=3 if is_b else 60))

    def reduce(step, gradient):
        if is_b and step == FAULT and RANK == 2:
            dist.broadcast(gradient, src=0, group=group)
        else:
            dist.all_reduce(gradient, group=group)

    by_hand(reduce)


AT_EVERY_LEVEL = [one_rank, timers_and_fault, hand_written, gathered_features, faulty_reduce]
AT_STEP_LEVEL = [
    *(two_ranks, every_rank, timers, timers_and_fault_at_once),
    *(faulty_link, joined, resumed_statistics, swapped_for_eval),
    *(past_the_wrapper, reduced_by_hand, local_hook, resumed_buckets, resumed_with_fixed_buckets),
    *(replicas, undeclared_replicas, warming_up, separate_models, mismatch),
]

if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    RANK = dist.get_rank()
    gc.freeze()  # each recording scans the heap for models
    runs = [(each, level) for each in AT_EVERY_LEVEL for level in ("step", "layer", "kernel")]
    for scenario, level in runs + [(each, "step") for each in AT_STEP_LEVEL]:
        for side in "ab":
            torch.manual_seed(0)
            path = Path(sys.argv[1], f"{scenario.__name__}-{level}-{side}")
            expected = (RuntimeError,) if scenario is mismatch else ()
            with contextlib.suppress(*expected), recorder.record(path, level=level, run_id="job"):
                scenario(side == "b")
    dist.barrier()
    os._exit(0)  # the group that timed out cannot be closed cleanly
