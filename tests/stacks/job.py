"""What torchrun starts: `job.py STACK DIRECTORY [VARIANT...]`, for all of a stack's variants.

STACK is a module of this folder. Its `VARIANTS` maps a name to a `Variant`, or to a function that
records into DIRECTORY by itself. With `--once` for DIRECTORY, a variant trains once and nothing
here records it: that is for `tracetui record`.
"""

import contextlib
import gc
import hashlib
import importlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import recorder

STEPS, FAULTY_STEP, FAULTY_RANK = 4, 2, 1
SIDES = {"a": None, "b": None, "gradient": "gradient", "weight": "weight"}
# Given in place of a level. The faulty step is among those that it leaves unread.
SPARSE, SPARSE_OPTIONS = "every-3", {"level": "layer", "every": 3}


class Fault:
    """Changes one bit on one rank, as failing memory would: with no torch op.

    The training says which update it is working on by setting `step`.
    """

    def __init__(self, kind=None):
        self.kind, self.step = kind, None

    def in_gradient(self, gradient):
        """A tensor hook for a parameter. It strikes once, however many passes a step has."""
        self._flip("gradient", gradient)

    def in_weight(self, weight):
        """To call after each update, with the memory in which this rank keeps a weight."""
        self._flip("weight", weight)

    def _flip(self, kind, tensor):
        if (self.kind, self.step, dist.get_rank()) != (kind, FAULTY_STEP, FAULTY_RANK):
            return
        self.kind = None
        with torch._C._DisableTorchDispatch():
            where = int(tensor.detach().abs().argmax())
            integers = {2: torch.int16, 4: torch.int32}[tensor.element_size()]
            memory = tensor.detach().view(integers).numpy()
        memory.flat[where] ^= 1 << (5 if tensor.element_size() == 2 else 20)


class Outcome(NamedTuple):
    weights: Sequence[torch.Tensor]  # as this rank holds them at the end
    steps: int  # by the library's own count
    elements: int  # in the whole model's parameters


class Variant(NamedTuple):
    train: Callable[[Fault], Outcome]
    levels: Sequence[str] = ("layer",)
    sides: Sequence[str] = tuple(SIDES)


def collectives():
    """How many this rank has started, by the backend's own count."""
    backends = dist.distributed_c10d._world.pg_map
    groups = [group for group, (backend, _) in backends.items() if backend != "fake"]
    return sum(each._get_sequence_number_for_group() for each in groups)


def run(variant, fault, recording):
    dist.barrier()
    torch.manual_seed(0)
    before = collectives()
    with recording:
        outcome = variant.train(Fault(fault))
    memory = (each.detach().reshape(-1).view(torch.uint8).numpy() for each in outcome.weights)
    bits = hashlib.sha256(b"".join(each.tobytes() for each in memory)).hexdigest()
    counts = {"steps": outcome.steps, "elements": outcome.elements}
    return {"bits": bits, **counts, "collectives": collectives() - before}


def record_variant(directory, variant):
    results = {"unrecorded": run(variant, None, contextlib.nullcontext())}
    for level in variant.levels:
        for side in variant.sides:
            gc.collect()  # an earlier run's models are no part of this one
            path = directory / level / f"{side}.trace"
            options = SPARSE_OPTIONS if level == SPARSE else {"level": level}
            recording = recorder.record(path, run_id="test", **options)
            results[f"{level} {side}"] = run(variant, SIDES[side], recording)
    (directory / f"{dist.get_rank()}.json").write_text(json.dumps(results))


def main(stack, directory, *names):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    variants = importlib.import_module(f"tests.stacks.{stack}").VARIANTS
    gc.freeze()
    for name in names or variants:
        if directory == "--once":
            run(variants[name], None, contextlib.nullcontext())
        elif callable(variants[name]):
            variants[name](Path(directory))
        else:
            record_variant(Path(directory, name), variants[name])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
