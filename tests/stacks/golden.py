"""Leaves a release's traces of a stack's variants: `golden.py STACK FOLDER VARIANT...`.

Run it on two ranks, as job.py is, with that release installed.
"""

import gc
import importlib
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import recorder
from tests.stacks.job import run


def main(stack, folder, *names):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    variants = importlib.import_module(f"tests.stacks.{stack}").VARIANTS
    for name in names:
        gc.collect()
        path = Path(folder, f"{stack}-{name}.trace")
        with mock.patch("socket.gethostname", return_value="node"):
            ended = run(variants[name], None, recorder.record(path, level="step", run_id=name))
        if not dist.get_rank():
            path.with_suffix(".txt").write_text(ended["bits"] + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
