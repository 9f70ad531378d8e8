import gc
import signal
import sys

import pytest


def pytest_configure():
    """`nohup` and `&` leave these ignored, which the processes that tests signal would inherit."""
    for name, handler in ("SIGINT", signal.default_int_handler), ("SIGHUP", lambda *_: None):
        if hasattr(signal, name) and signal.getsignal(signal.Signals[name]) is signal.SIG_IGN:
            signal.signal(signal.Signals[name], handler)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Each recording looks through the process's objects for models: hide the imported ones."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def backend_flags_can_be_set():
    """Importing PyTorch's OpInfo samples freezes them for the rest of the process."""
    if "torch.backends" in sys.modules:
        frozen = sys.modules["torch.backends"].flags_frozen
        frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True


@pytest.fixture
def one_thread():
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def recorded(tmp_path, one_thread):
    """Record `script(run)` from a fixed seed, and return the trace's path."""
    import torch

    import recorder
    from tracetui.job.traces import open_trace
    from tracetui.trace.metadata import EndKind

    def record(script, level="layer", name="a", **options):
        path = tmp_path / f"{name}.trace"
        torch.manual_seed(0)
        with recorder.record(path, level=level, force=True, **options) as run:
            script(run)
        ending = open_trace(path).ranks[0].ending
        assert ending.kind is EndKind.FINISHED, ending.detail
        return path

    return record


@pytest.fixture
def compared(recorded):
    """Record `script(is_b, run)` as A and as B, and return the summary."""
    from tests.training import summary_of

    def compare(script, level="layer", *, record=None, **options):
        a = recorded(lambda run: script(False, run), level, "a", **(record or {}))
        b = recorded(lambda run: script(True, run), level, "b", **(record or {}))
        return summary_of(a, b, **options)

    return compare
