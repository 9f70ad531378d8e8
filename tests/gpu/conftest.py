import contextlib

import pytest

from tests.gpu.device import IS_REHEARSAL


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group: a GPU node may lack pytest-xdist")


@pytest.fixture(autouse=True)
def has_device():
    """In a rehearsal, CPU tensors take the path that a device's tensors take."""
    import torch

    from recorder.tensors.digest import launch
    from recorder.tensors.digest.deferred import defer_on_host

    if not IS_REHEARSAL and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    defer_on_host(IS_REHEARSAL)
    yield
    defer_on_host(False)
    failed = [device for device in launch._failures if device.type == "cuda"]
    assert not [launch._failures.pop(each) for each in failed], "Triton failed, as stderr shows"


@pytest.fixture
def cuda_only():
    if IS_REHEARSAL:
        pytest.skip("cannot be rehearsed on the CPU")


@pytest.fixture
def no_synchronising():
    """Inside it, an op that makes the host wait for the device raises."""
    import torch

    @contextlib.contextmanager
    def forbid():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return contextlib.nullcontext if IS_REHEARSAL else forbid


@pytest.fixture
def deterministic():
    from tests.gpu.gpt import deterministic_kernels

    with deterministic_kernels():
        yield


@pytest.fixture
def assert_faithful(recorded, deterministic):
    """Checks `gpt.train(**setup)`: no bit changes, a rerun is identical, and a fault is found."""
    import torch

    from tests.gpu import gpt
    from tests.training import place, summary_of

    def check(level, record=None, **setup):
        def run(name, **fault):
            def script(_):
                weights[name] = gpt.train(**setup, **fault)

            gpt.spoil_free_memory()
            return recorded(script, level, name, **(record or {}))

        weights = {}
        a = run("a")  # first, so that it is the one to compile and autotune
        plain = gpt.train(**setup)
        if not all(torch.equal(plain, gpt.train(**setup)) for _ in range(1 if IS_REHEARSAL else 5)):
            pytest.skip("two unrecorded runs differ already")
        assert torch.equal(plain, weights["a"]), "recording changed the weights"
        rerun = summary_of(a, run("b"))
        assert rerun.verdict.value == "identical", rerun.headline
        faulty = summary_of(a, run("faulty", fault_at=2))
        assert faulty.first, faulty.headline
        phase = None if level == "step" else "backward"  # `step` level cannot tell it from clipping
        assert place(faulty.first)[:2] == (2, phase), faulty.headline
        return a

    return check
