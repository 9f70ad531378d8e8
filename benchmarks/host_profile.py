"""Where a recorded step's time goes, by the recorder's innermost file at each tick of a timer.

Run: .venv/bin/python benchmarks/host_profile.py llama kernel
"""

import argparse
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import FrameType

import host
import torch

import recorder

ROOT = str(Path(recorder.__file__).parent) + "/"
TICK_SECONDS = 0.002
TRAINING = "training, and PyTorch's calls of the hooks"
# What these call is the script's own work.
WRAPPERS = {"call_module", "run_backward", "call_as_without_mode", "original"}


def place(frame: FrameType | None) -> str:
    # Python sees a signal as a function starts, so that time was its caller's.
    if frame is not None and frame.f_lasti <= 4:
        frame = frame.f_back
    while frame is not None and not frame.f_code.co_filename.startswith(ROOT):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name in WRAPPERS:
        return TRAINING
    return frame.f_code.co_filename.removeprefix(ROOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=host.MODELS)
    parser.add_argument("row", choices=host.ROWS)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    host.keep_freed_memory()
    step, shares, last = host.MODELS[options.model][0](), Counter[str](), 0.0

    def tick(_: int, frame: FrameType | None) -> None:
        nonlocal last
        spent, last = time.process_time() - last, time.process_time()
        shares[place(frame)] += spent

    with tempfile.TemporaryDirectory() as folder, host.watching(options.row, Path(folder, "trace")):
        for _ in range(host.WARM_STEPS):
            step()
        last = time.process_time()
        signal.signal(signal.SIGALRM, tick)
        signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS, TICK_SECONDS)
        while shares.total() < options.seconds:
            step()
        signal.setitimer(signal.ITIMER_REAL, 0)
    for name, seconds in shares.most_common():
        if seconds >= shares.total() / 500:
            print(f"{seconds / shares.total():6.1%}  {name}")


if __name__ == "__main__":
    main()
