"""The process that has the stand-in device. It runs the tests of this folder, one for each line."""

import contextlib
import gc
import importlib
import io
import json
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import recorder
from recorder.tensors.digest import launch
from recorder.torch_compat import profiler
from tests.device import nccl, stand_in
from tests.device.stand_in import gpu
from tracetui.job.traces import open_trace
from tracetui.trace.records import Role


class Recording(NamedTuple):
    path: Path
    result: object
    host_waits: int  # until the script ended

    @property
    def rank(self):
        return open_trace(self.path).ranks[0]

    def slots(self):
        """The step, record, slot and digest of each tensor, or None for an unread one's."""
        for step in map(self.rank.read, self.rank.index["step"].tolist()):
            digests = iter(step.digests.tolist())
            for record in step.records:
                for slot, digest in zip(record.inputs + record.outputs, digests, strict=False):
                    if slot.role is not Role.VALUE:
                        yield (
                            step.number,
                            record,
                            slot,
                            None if slot.role is Role.UNREAD else digest,
                        )


class Bench:
    """What a test is given as `device`."""

    def __init__(self, folder, errors):
        self.folder, self._errors = Path(folder), errors

    @property
    def warnings(self):
        return self._errors.getvalue()

    def rank(self):
        return open_trace(self.folder / "a").ranks[0]

    def reset(self, **how):
        gc.collect()
        gpu.reset(**how)
        torch.manual_seed(0)

    def record(self, script, level, name="a", *, is_eager=False, **options):
        self.reset(is_eager=is_eager)
        with recorder.record(path := self.folder / name, level=level, **options) as run:
            try:
                result, waits = script(run), gpu.host_waits
            finally:
                gpu.runs_freely = True
        return Recording(path, result, waits)

    def check(self, script, level, **options):
        """Record it, with no fault, and with the digests that a device that never lags gives."""
        right = self.record(script, level, "eager", is_eager=True, **options)
        late = self.record(script, level, **options)
        assert not gpu.faults, gpu.faults[:3]
        assert "recording stopped" not in self.warnings
        for ours, theirs in zip(late.slots(), right.slots(), strict=True):
            assert ours[3] in (None, theirs[3]), ours
        assert late.result == right.result
        return late


def serve():
    stand_in.install()
    nccl.install()
    launch.digest_on_device = stand_in.as_kernel("a digest", launch.digest_on_device)
    # It would find no kernel, and spend seconds on the stand-in's own ops.
    profiler.start = lambda **_: None
    profiler.stop = lambda: lambda path: Path(path).write_text('{"traceEvents": []}')
    torch.set_num_threads(1)
    for line in sys.stdin:
        module, name, folder, arguments = json.loads(line)
        failure = None
        with contextlib.redirect_stderr(errors := io.StringIO()):
            try:
                test = getattr(importlib.import_module(module), name)
                test(Bench(folder, errors), **arguments)
            except BaseException:
                failure = f"{traceback.format_exc()}{gpu.faults[:3]}\n{errors.getvalue()}"
        if dist.is_initialized():
            dist.destroy_process_group()
        print(json.dumps(failure), flush=True)


if __name__ == "__main__":
    serve()
