import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# These start first, or one worker would still be running them when the other has finished.
# Those that mostly wait stand between those that use several cores.
LONGEST = (
    *("test_deepspeed", "test_opinfo_sweep", "test_megatron", "test_torchtitan", "test_compiled"),
    *("test_distilgpt2", "test_install", "distributed", "test_terminal", "test_hangs"),
    *("test_ranks", "test_signals", "test_releases", "test_following", "test_trainers"),
    "test_tutorial",
)
FORKING_PYTHON = """\
#!{python} -IS
import sys
sys.path.append({tests!r})
import fork_client
fork_client.main({address!r})
"""


def pytest_configure():
    # numpy's threads spin as they start. OpenMP's must go on spinning, or races stop showing.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # `nohup` and `&` leave these ignored, which the processes that tests signal would inherit.
    for name, handler in ("SIGINT", signal.default_int_handler), ("SIGHUP", lambda *_: None):
        if hasattr(signal, name) and signal.getsignal(signal.Signals[name]) is signal.SIG_IGN:
            signal.signal(signal.Signals[name], handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs all of a file, so what its tests share is recorded once."""

    def group(item):
        path = item.path.relative_to(HERE)
        return "distributed" if path.parts[0] == "distributed" else path.stem

    def place(item):
        return LONGEST.index(group(item)) if group(item) in LONGEST else len(LONGEST)

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    items.sort(key=place)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked


@pytest.fixture(autouse=True)
def small_heap():
    """Each recording looks through the process's objects for models: hide the older ones."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def backend_flags_can_be_set():
    """Importing PyTorch's OpInfo samples freezes them for the rest of the process."""
    if "torch.backends" in sys.modules:
        frozen = sys.modules["torch.backends"].flags_frozen
        frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True


@pytest.fixture(scope="session")
def fork_server():
    """The address of this worker's `fork_server.py`."""
    # Not under tmp_path, which may be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        command = [sys.executable, "-u", HERE / "fork_server.py", str(listener.fileno())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, pass_fds=[listener.fileno()], **pipes):
            listener.close()  # so that a server that has died refuses its clients
            yield address


@pytest.fixture(scope="session")
def python(fork_server, tmp_path_factory):
    """The path of a `python` that starts with torch imported, for scripts and `-m` modules."""
    path = tmp_path_factory.mktemp("bin") / "python"
    path.write_text(
        FORKING_PYTHON.format(python=sys.executable, tests=str(HERE), address=fork_server)
    )
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def programs_on_path(python, monkeypatch):
    """Commands find this `tracetui`, and the fork server's `python`."""
    for program in sys.executable, python:
        monkeypatch.setenv("PATH", os.path.dirname(program), prepend=os.pathsep)


@pytest.fixture(scope="session")
def distilgpt2():
    """The folder of the downloaded model."""
    if find_spec("transformers") is None:
        pytest.skip("transformers is not installed")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError

    files = ["config.json", "model.safetensors", "*token*.json", "vocab.json", "merges.txt"]
    try:
        return snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except (OSError, HfHubHTTPError) as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be downloaded: {error}")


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
