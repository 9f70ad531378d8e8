"""What torchrun starts: `job.py DIRECTORY TASK...`. One launch does many tasks, to save imports."""

import hashlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import recorder
from tests.distributed import parallel

SIDES = {"a": None, "b": None, "fault": "forward", "backward-fault": "backward"}


def bits(tensors):
    local = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in local)).hexdigest()


def recording(path, level, *subjects):
    dist.barrier()
    torch.manual_seed(0)
    return recorder.record(path, *subjects, level=level, run_id="test")


def record_kind(directory, kind):
    training = {**parallel.KINDS, **parallel.VARIANTS}[kind]
    torch.manual_seed(0)
    results = {"unrecorded": bits(training(parallel.Fault()))}
    for level in "step", "layer", "kernel":
        for side, phase in SIDES.items():
            with recording(directory / f"{kind}-{level}" / f"{side}.trace", level):
                weights = training(parallel.Fault(phase))
            results[f"{level} {side}"] = bits(weights)
    (directory / f"{kind}-{dist.get_rank()}.json").write_text(json.dumps(results))


def main(directory, *tasks):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for task in tasks:
        record_kind(Path(directory), task)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
