"""Imports torch once, then runs each script named on stdin as the main program of a fork."""

import gc
import os
import runpy
import signal
import sys

import torch

from tests.training import train


def serve():
    """Returns in a child only, so that it ends as any Python process does."""
    for line in sys.stdin:
        script = line.rstrip("\n")
        if not (child := os.fork()):
            return script
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    sys.modules["triton"] = None  # once frozen below, it would list its objects as leaks on stderr
    torch.set_num_threads(1)
    train(steps=1)  # the first optimizer imports Dynamo
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.freeze()  # or each child's exit would walk, and so copy, all of torch
    script = serve()
    os.setsid()
    os.chdir(os.path.dirname(script))
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    runpy.run_path(script, run_name="__main__")
