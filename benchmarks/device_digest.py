"""What one digest of a GPU tensor costs the host, and how long Triton takes to build its kernels.

    python benchmarks/device_digest.py

It needs Triton and no GPU. Triton builds for sm_90 into an empty cache, and its driver and
PyTorch's CUDA bindings are stubs: the Python on both sides runs, and the call into CUDA does not.
"""

import os
import tempfile
import time
from types import SimpleNamespace

import torch

CALLS, ROUNDS = 2000, 9
GPU = torch.device("cuda", 0)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu, is_cuda, device = False, True, GPU


class Stream(torch.Stream):
    """Made, hashed and compared in Python, as `torch.cuda.Stream` is."""

    cuda_stream, device = 0, GPU

    def __new__(cls, *_, **ids):
        return super().__new__(cls, **ids) if ids else super().__new__(cls)

    def __eq__(self, other):
        return isinstance(other, Stream)

    def __hash__(self):
        return hash((self.cuda_stream, self.device))

    def record_event(self, *_):
        pass

    wait_event = record_event


def stub_cuda():
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    zeros = torch.zeros
    torch.zeros = lambda *size, device=None, **more: zeros(*size, **more)
    torch.Tensor.record_stream = lambda *_: None
    torch.cuda._initialized, torch.cuda.Stream = True, Stream
    torch.cuda._cuda_isCurrentStreamCapturing = bool
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = bool
    torch._C._cuda_getDevice = int
    torch._C._cuda_getCurrentStream = lambda _: (0, 0, 0)
    torch._utils._get_available_device_type = lambda: "cuda"
    utils = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        get_device_properties=lambda _: {"max_shared_mem": 1 << 16},
    )
    driver.set_active(
        SimpleNamespace(
            get_current_device=torch.cuda.current_device,
            get_current_stream=int,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            launcher_cls=lambda *_: lambda *_: None,
            utils=utils,
        )
    )


def microseconds(calls):
    """The least CPU time a call, with the rounds of all interleaved."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.process_time()
            for _ in range(CALLS):
                call()
            best[name] = min(best[name], (time.process_time() - start) / CALLS * 1e6)
    return best


def main():
    stub_cuda()
    from recorder.tensors.digest import deferred, kernels, launch
    from recorder.tensors.slots import read_dense
    from tracetui.trace.records import Role

    plain = torch.ones(64, 64).as_subclass(OnGpu)
    strided = torch.ones(64, 64).t().as_subclass(OnGpu)
    start = sum(os.times()[:4])  # ptxas is a child process
    deferred.defer(plain), deferred.defer(strided)
    with deferred.batched():
        deferred.defer(plain), deferred.defer(plain)
    print(f"all {len(launch._built)} builds: {sum(os.times()[:4]) - start:.1f} s")

    built, arguments = launch._built[GPU, "tracetui_digest"], [plain.data_ptr()] * 5
    found = microseconds(
        {
            "Triton's usual launch": lambda: kernels.tracetui_digest[(1,)](*arguments),
            "Triton's launch of a build": lambda: built[1, 1, 1](*arguments, stream=0),
            "one digest": lambda: deferred.defer(plain),
            "one digest, strided": lambda: deferred.defer(strided),
            "one digest, with its description": lambda: read_dense("x", plain, Role.TENSOR),
        }
    )
    assert not launch._failures
    usual = next(iter(found.values()))
    for name, each in found.items():
        print(f"{name:34}{each:5.1f} µs {each / usual:5.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        main()
