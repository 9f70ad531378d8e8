"""Traces as --replay leaves them, written without torch."""

from pathlib import Path

import numpy as np

from tracetui.job.paths import claim
from tracetui.trace.digest import digest_bytes
from tracetui.trace.metadata import Ending, EndKind, Header, Replays, TensorKey, UnstableOp
from tracetui.trace.records import Level, Phase

ONES = np.ones(64, np.float32)


def key_of(array):
    digest = digest_bytes(np.frombuffer(array.tobytes(), np.uint8), wide=array.itemsize == 8)
    return TensorKey(digest, array.dtype.name, array.shape)


def tensor(array):
    digest, dtype, shape = key_of(array)
    strides = [stride // array.itemsize for stride in array.strides]
    layout = {"dtype": dtype, "shape": list(shape), "strides": strides, "device": "cpu"}
    return {"tensor": {"digest": f"{digest:016x}", **layout}}


def caught(op, args, *, seeded=False, scratch=(), **kwargs):
    call = {"op": op, "args": args, "kwargs": kwargs, "threads": 1, "torch": "2.0.0"}
    call.update(seeded=seeded, scratch=list(scratch))
    place = op.rpartition(".")[0], Phase.FORWARD, "Net", "head", "train.py:9"
    return UnstableOp(*place, 12, 3, 0, "output", None, call)


def write_replayed(unstable, name="a", arrays=(ONES,), **header):
    writer = claim(Path(name), Header("job", Level.KERNEL, replay=True, **header), force=False)
    for array in arrays:
        writer.keep(key_of(array), array.tobytes())
    writer.replays(Replays(40, tuple(unstable), ()))
    writer.close(Ending(EndKind.FINISHED))
    return Path(name)
