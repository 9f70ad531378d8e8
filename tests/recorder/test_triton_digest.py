"""The Triton kernels without a GPU: run by the interpreter, and compiled for real cards."""

import importlib.util
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from recorder.tensors.digest import deferred, launch, tiling
from tests.gpu import layouts

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


class Counted:
    def __init__(self, kernel, launched):
        self.kernel, self.launched = kernel, launched

    def __getitem__(self, grid):
        self.launched.append(self.kernel.fn.__name__)
        return self.kernel[grid]


def interpret():
    """Triton chooses the interpreter on import, so this has a process to itself."""
    from recorder.tensors.digest import kernels

    launched = []
    for name in "tracetui_digest", "tracetui_digest_many", "tracetui_digest_strided":
        setattr(kernels, name, Counted(getattr(kernels, name), launched))
    for check in layouts.CHECKS:
        launched.clear()
        check("cpu")
    assert launched == ["tracetui_digest_strided", "tracetui_digest_many"], "a batch"
    check_far_memory(kernels)
    assert launch.uses_triton(torch.device("cpu")), "it fell back on torch ops"


def check_far_memory(kernels):
    count = 2**32 + 2 * layouts.TILE_BYTES + 3
    huge = torch.frombuffer(mmap.mmap(-1, count), dtype=torch.uint8)  # untouched pages cost nothing
    tail = huge[2**32 :].copy_(layouts.random_bits((count - 2**32,), torch.uint8))
    sparse = huge[7 :: 2**31]
    layouts.assert_right([sparse], [deferred.defer(sparse)])

    # The interpreter has time for the last tiles only; a negative first tile skips the others.
    span, cells = tiling.contiguous(huge, 0), torch.zeros(1, dtype=torch.int64)
    kernels.tracetui_digest_many[(3,)](cells, torch.tensor([[3 - span.tiles(), 0, *span]]), 1)
    assert cells.item() % 2**64 == layouts.reference(tail, 2**32)


def test_the_interpreted_kernels_agree_with_the_cpu():
    done = subprocess.run(
        [sys.executable, "-c", "import tests.recorder.test_triton_digest as t; t.interpret()"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.fixture
def compile_for(tmp_path, monkeypatch):
    """Make real launches, to a driver that only names its card, and stop once each is compiled."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    from triton import JITFunction
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from recorder.tensors.digest import kernels

    built, run = [], JITFunction.run
    monkeypatch.setattr(
        JITFunction,
        "run",
        lambda *args, **more: built.append(run(*args, **more | {"warmup": True})),
    )

    def build(architecture, *tensors):
        card = SimpleNamespace(
            get_current_device=lambda: f"sm_{architecture}",
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
        monkeypatch.setattr(driver, "_active" if "_active" in vars(driver) else "active", card)
        jobs = [launch.DigestJob(tensor, 0, 0) for tensor in tensors]
        launch._run_kernels(kernels, torch.zeros(1, dtype=torch.int64), jobs)
        kernel = built.pop()
        assert kernel.asm["cubin"]
        assert kernel.name.startswith("tracetui_")
        assert re.search(rf"\.target sm_{architecture}", kernel.asm["ptx"])
        assert len(re.findall(r"\b(?:atom|red)\.global", kernel.asm["ptx"])) == 1
        return kernel

    return build


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.slow), 90])
@pytest.mark.parametrize("count", [1, 2])
def test_one_build_with_wide_loads_serves_all_contiguous_memory(compile_for, architecture, count):
    kernel = compile_for(architecture, *[torch.ones(16)] * count)
    assert "ld.global.v4.b32" in kernel.asm["ptx"]
    for other in torch.ones(2, dtype=torch.uint8)[1:], torch.ones(7, dtype=torch.int64):
        assert compile_for(architecture, *[other] * count**4) is kernel


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "rank"), [(torch.uint8, 4), (torch.bfloat16, 2), (torch.float32, 3), (torch.int64, 1)]
)
def test_strided_memory_compiles(compile_for, architecture, dtype, rank):
    tensor = torch.ones((5,) * rank, dtype=dtype)[(slice(0, 4, 2),) * rank]
    assert f"ld.global.b{8 * dtype.itemsize}" in compile_for(architecture, tensor).asm["ptx"]


def test_torch_ops_take_over_when_triton_fails(monkeypatch, capsys):
    def fail_half_way(_, cells, jobs):
        cells[jobs[0].cell] = 1
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(launch, "_failed", set())
    monkeypatch.setattr(launch, "uses_triton", lambda device: device not in launch._failed)
    monkeypatch.setattr(launch, "_run_kernels", fail_half_way)
    layouts.check_every_dtype("cpu")
    assert capsys.readouterr().err.count("no C compiler") == 1
