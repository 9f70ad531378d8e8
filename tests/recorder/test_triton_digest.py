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
    assert launch.uses_triton(torch.device("cpu"))
    assert not launch._failures, "it fell back on torch ops"


def check_far_memory(kernels):
    count = 2**32 + 2 * layouts.TILE_BYTES + 3
    huge = torch.frombuffer(mmap.mmap(-1, count), dtype=torch.uint8)  # untouched pages cost nothing
    tail = huge[2**32 :].copy_(layouts.random_bits((count - 2**32,), torch.uint8))
    sparse = huge[7 :: 2**31]
    layouts.assert_right([sparse], [deferred.defer(sparse)])

    # The interpreter has time for the last tiles only; a negative first tile skips the others.
    (tiles, memory), cells = tiling.contiguous(huge, 0), torch.zeros(1, dtype=torch.int64)
    table = torch.tensor([3 - tiles, cells.data_ptr(), *memory])
    kernels.tracetui_digest_many[(3,)](table.data_ptr(), 1)
    assert cells.item() % 2**64 == layouts.reference(tail, 2**32)


@pytest.mark.slow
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
def card(tmp_path_factory, monkeypatch):
    """Triton's real builds and launches, on a driver that lists each launch and runs none."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    card = SimpleNamespace(architecture=90, launched=[], errors=[])

    def launcher(source, _):
        def run(*arguments):
            if card.errors:
                raise card.errors.pop()
            card.launched.append(source.name)

        return run

    stub = SimpleNamespace(
        get_current_device=lambda: launcher,  # Triton keeps its builds by device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", card.architecture, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            get_device_properties=lambda _: {"max_shared_mem": 1 << 16},
        ),
    )
    monkeypatch.setattr(driver, "_active" if "_active" in vars(driver) else "active", stub)
    for name, empty in ("_built", {}), ("_failures", {}), ("_failed", set()):
        monkeypatch.setattr(launch, name, empty)
    monkeypatch.setattr(launch, "uses_triton", lambda device: device not in launch._failed)
    return card


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.slow), 90])
@pytest.mark.slow
def test_three_builds_serve_every_dtype_and_layout(card, architecture):
    card.architecture = architecture
    for dtype in layouts.ONE_OF_EACH_SIZE:
        block = torch.ones((5,) * 4, dtype=dtype)
        for tensor in block, block.view(-1)[1:], block[::2, ::2, ::2, ::2], block[0, 0].t():
            deferred.defer(tensor)
        with deferred.batched():
            deferred.defer(block), deferred.defer(block[0, 0, 0, 0])
    assert len(card.launched) == 5 * len(layouts.ONE_OF_EACH_SIZE)
    assert len(launch._built) == 3
    for kernel in launch._built.values():
        code = kernel.asm["ptx"]
        assert kernel.asm["cubin"] and kernel.name.startswith("tracetui_")
        assert set(kernel.src.signature.values()) == {"i64"} and not kernel.src.constants
        assert re.search(rf"\.target sm_{architecture}", code)
        assert len(re.findall(r"\b(?:atom|red)\.global", code)) == 1
        assert ("ld.global.v4.b32" in code) != kernel.name.endswith("strided")


def test_triton_is_used_again_after_a_launch_that_failed(card, capsys):
    tensor = torch.arange(7.0)
    for _ in range(2 * len(launch.PAUSES)):
        card.errors, card.launched = [RuntimeError("Triton Error [CUDA]: out of memory")], []
        layouts.assert_right([tensor], [deferred.defer(tensor)])
        deferred.defer(tensor)
        assert card.launched == ["tracetui_digest"]
    assert capsys.readouterr().err.count("out of memory") == 1


def test_a_batch_with_no_memory_for_its_table_is_launched_one_by_one(card, monkeypatch):
    def no_memory(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "from_numpy", no_memory)
    with deferred.batched():
        deferred.defer(torch.ones(2)), deferred.defer(torch.ones(3))
    assert card.launched == ["tracetui_digest"] * 2


def test_torch_ops_take_over_when_triton_keeps_failing(card, monkeypatch, capsys):
    def fail_half_way(page, _, jobs):
        tries.append(page.cells[jobs[0].cell].fill_(1))
        raise RuntimeError("no C compiler")

    tries = []
    monkeypatch.setattr(launch, "PAUSES", (0, 20))
    monkeypatch.setattr(launch, "_run_kernels", fail_half_way)
    layouts.check_every_dtype("cpu")
    assert len(tries) == 3 and launch._failed
    assert capsys.readouterr().err.count("no C compiler") == 1
