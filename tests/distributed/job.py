"""What torchrun starts: `job.py DIRECTORY TASK...`. One launch does many tasks, to save imports."""

import gc
import hashlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.distributed import parallel, situations
from tests.distributed.situations import recording

SIDES = {"a": None, "b": None, "fault": "forward", "backward-fault": "backward"}


def bits(tensors):
    local = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in local)).hexdigest()


def record_kind(directory, kind):
    training = parallel.TRAININGS[kind]
    torch.manual_seed(0)
    results = {"unrecorded": bits(training(parallel.Fault()))}
    for level in "step", "layer", "kernel":
        for side, phase in list(SIDES.items())[: 2 if kind in parallel.COMPILED else None]:
            with recording(directory / f"{kind}-{level}" / f"{side}.trace", level):
                weights = training(parallel.Fault(phase))
            results[f"{level} {side}"] = bits(weights)
    (directory / f"{kind}-{dist.get_rank()}.json").write_text(json.dumps(results))


def main(directory, *tasks):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    gc.freeze()  # each recording looks through the process's objects
    for task in tasks:
        if task in parallel.TRAININGS:
            record_kind(Path(directory), task)
        else:
            getattr(situations, task)(Path(directory))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
