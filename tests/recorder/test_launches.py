"""Device kernels find their ops, and the profiler is shared politely."""

import contextlib
import gzip
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import profile, schedule

from recorder.buffer.records import OpenRecord, OpenSlot
from recorder.buffer.step_buffer import StepBuffer
from recorder.core.patches import Patches
from recorder.probes import kernel_names
from recorder.probes.compiled.kernels import CustomKernels
from recorder.probes.kernel_names import kernels_by_range
from recorder.tensors.digest import launch
from recorder.tensors.digest.deferred import defer
from recorder.torch_compat import profiler as private
from tracetui.trace.records import Kind, Launch, Level, Phase, Role, Slot

KINETO = Path(__file__).resolve().parents[3] / "shared" / "kineto"


def event(category, name, start, length=1, thread=1, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread, "ts": start} | {
        "dur": length,
        "args": args,
    }


def launched(name, start, correlation, thread=1, call="cuda_runtime", **args):
    return [
        event(call, "launch", start, 0, thread, correlation=correlation),
        event("kernel", name, start + 1000, thread=7, correlation=correlation, **args),
    ]


def is_op(each):
    return each.get("cat") == "cpu_op"


def test_a_kernel_belongs_to_the_innermost_range_on_its_thread():
    events = [
        *launched("first", 0, 1, grid=[2, 1, 1], block=[128, 1, 1], stream=7),
        *launched("nested", 12, 2, call="cuda_driver"),
        *launched("last", 30, 3),
        *launched("tracetui_digest", 31, 4),
        *launched("backward", 13, 5, thread=2),
        *launched("stray", 90, 6),
        event("kernel", "launched before the profiler began", 5, correlation=7),
        event("cpu_op", "inner", 10, 5),
        event("cpu_op", "outer", 0, 50),
        event("cpu_op", "other thread", 0, 50, thread=2),
        {"ph": "M", "name": "process_name"},
    ]
    assert {owner["name"]: kernels for owner, kernels in kernels_by_range(events, is_op)} == {
        "outer": (Launch("first", (2, 1, 1), (128, 1, 1), 7), Launch("last")),
        "inner": (Launch("nested"),),
        "other thread": (Launch("backward"),),
    }


@pytest.mark.skipif(not KINETO.is_dir(), reason="needs the real GPU traces in ../shared/kineto")
def test_every_kernel_of_real_gpu_traces_finds_its_op():
    found = {}
    for name in "alexnet_a100", "triton_a100", "train_mi250":
        events = json.loads(gzip.decompress((KINETO / f"{name}.json.gz").read_bytes()))
        events = events["traceEvents"]
        pairs = [
            (op["name"], each)
            for op, kernels in kernels_by_range(events, is_op)
            for each in kernels
        ]
        expected = [each["name"] for each in events if each.get("cat") == "kernel"]
        assert sorted(kernel.name for _, kernel in pairs) == sorted(expected)
        found[name] = pairs
    assert sum(map(len, found.values())) == 94
    for op, kernel in found["alexnet_a100"]:
        assert len(kernel.grid) == len(kernel.block) == 3
        assert kernel.stream is not None
        assert ("max_pool" in op) == ("max_pool" in kernel.name)
        assert ("dropout" in op) == ("dropout" in kernel.name)
    assert all(op.startswith("triton") for op, _ in found["triton_a100"])


@pytest.fixture
def unseen():
    return []


def installed(unseen):
    sink = SimpleNamespace(caveat=lambda kind, text: unseen.append(text))
    patches = Patches(on_failure=pytest.fail)
    session = SimpleNamespace(sink=sink, buffer=StepBuffer(), patches=patches, listen=id)
    follower = kernel_names.LaunchRecorder(session)
    follower.install()
    return follower


def settle(follower):
    follower.before_write(0, StepBuffer())


def close(follower):
    follower._session.patches.undo(closing=True)


@pytest.fixture
def follower(monkeypatch, unseen):
    """On the real profiler. With no device, each `neg` that it saw is given a made-up kernel."""
    start, stop = kernel_names.Profiler.start, kernel_names.Profiler.stop

    def start_on_host(self):
        with monkeypatch.context() as inner:
            inner.setattr(kernel_names, "cuda_is_up", lambda: False)
            start(self)

    def stop_with_kernels(self):
        events = stop(self)
        for at, op in enumerate([each for each in events if each.get("name") == "aten::neg"]):
            call, kernel = launched("neg_kernel", op["ts"], at, op["tid"])
            events += [call | {"pid": op["pid"]}, kernel]
        return events

    monkeypatch.setattr(kernel_names.Profiler, "start", start_on_host)
    monkeypatch.setattr(kernel_names.Profiler, "stop", stop_with_kernels)
    monkeypatch.setattr(kernel_names, "cuda_is_up", lambda: True)
    follower = installed(unseen)
    yield follower
    close(follower)
    assert not private.any_profiler_runs()


def run_op(follower, times=1, device="cpu"):
    record = OpenRecord(Kind.OP, Phase.FORWARD, Level.KERNEL, "aten.neg")
    record.inputs.append(OpenSlot(Slot("self", Role.TENSOR, "float32", (2,), device)))
    with follower.around(record):
        for _ in range(times):
            torch.ones(2).neg()
    follower._session.buffer.add(record)
    return follower._session.buffer, record


def kernels_of(op):
    buffer, record = op
    return buffer.sites[buffer.position(record.id)].kernels


def kernel_counts(*ops):
    return [len(kernels_of(op)) for op in ops]


def names(users):
    return [each.name for each in users.events()]


def test_entries_get_their_own_kernels_step_after_step(follower, unseen):
    before = run_op(follower)
    follower.follow(True)
    once, twice = run_op(follower), run_op(follower, 2)
    torch.ones(2).neg()
    settle(follower)
    next_step = run_op(follower)
    follower.follow(False)
    after = run_op(follower)
    settle(follower)
    assert kernel_counts(before, once, twice, next_step, after) == [0, 1, 2, 1, 0]
    assert kernels_of(once) == (Launch("neg_kernel"),)
    assert not unseen


def test_torch_ops_that_take_a_digest_are_left_out(follower, monkeypatch):
    monkeypatch.setattr(launch, "digest_on_device", lambda tensor, _: tensor.neg())
    follower.follow(True)
    record = run_op(follower)
    with follower.around(record[1]):
        defer(torch.tensor(1))
    settle(follower)
    assert kernel_counts(record) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["autotune_to_one_config", "coordinate_descent_tuning"])
def test_inductors_autotuning_trials_are_left_out(follower, monkeypatch, tuning):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    monkeypatch.setattr(CachingAutotuner, tuning, lambda _: torch.ones(2).neg())
    session = follower._session
    CustomKernels(SimpleNamespace(session=session, muted=contextlib.nullcontext)).install()
    follower.follow(True)
    record = run_op(follower)
    with follower.around(record[1]):
        getattr(CachingAutotuner, tuning)(None)
    settle(follower)
    close(follower)  # before the stand-in goes
    assert kernel_counts(record) == [1]


@pytest.mark.parametrize(
    ("device", "kernels", "is_noted"),
    [("cuda:0", 0, True), ("cuda:0", 1, False), ("cpu", 0, False)],
)
def test_a_profiler_that_sees_no_kernel_is_noted(follower, unseen, device, kernels, is_noted):
    follower.follow(True)
    run_op(follower, kernels, device)
    settle(follower)
    assert ["CUPTI" in each for each in unseen] == [True] * is_noted


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA may be in use")
def test_nothing_starts_without_cuda(follower, monkeypatch):
    monkeypatch.undo()
    follower.follow(True)
    assert not private.any_profiler_runs()


def test_it_stays_out_of_a_running_profiler(follower, unseen):
    with profile() as users:
        follower.follow(True)
        record = run_op(follower)
        settle(follower)
    assert names(users).count("aten::neg") == 1
    assert not kernels_of(record)
    assert set(unseen) == {kernel_names.PROFILER_IN_USE}


def test_it_gives_way_to_a_later_profiler_and_then_resumes(follower, unseen):
    follower.follow(True)
    before = run_op(follower)
    with profile() as users:
        during = run_op(follower)
        settle(follower)
    settle(follower)
    after = run_op(follower)
    settle(follower)
    assert kernel_counts(before, during, after) == [1, 0, 1]
    assert names(users).count("aten::neg") == 1
    assert set(unseen) == {kernel_names.PROFILER_IN_USE}


@pytest.mark.parametrize("seen_warming_up", [True, False])
def test_a_scheduled_profiler_keeps_its_steps(follower, seen_warming_up):
    with profile(schedule=schedule(wait=0, warmup=2, active=2, repeat=1)) as users:
        if not seen_warming_up:
            close(follower)
            follower = installed([])
        for _ in range(5):
            follower.follow(True)
            run_op(follower)
            settle(follower)
            users.step()
        close(follower)
    assert names(users).count("aten::neg") == 2


def test_a_step_that_ends_in_backward_leaves_the_profiler_alone(follower, unseen):
    follower.follow(True)
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: settle(follower))
    (leaf * 2).backward()
    record = run_op(follower)
    settle(follower)
    assert kernels_of(record)
    assert set(unseen) == {kernel_names.STEPS_MISSED}


@pytest.mark.slow
def test_compiled_code_is_recognised():
    inside = torch.compiler.disable(private.in_compiled_call)
    assert torch.compile(lambda x: (x + 1, inside()), backend="eager")(torch.ones(1))[1]
    assert not private.in_compiled_call()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_does_not_profile(follower):
    follower.follow(True)
    child = os.fork()
    if not child:
        os._exit(follower._profiler.running)
    assert os.waitpid(child, 0)[1] == 0


def test_a_failing_profiler_is_reported_once(follower, unseen, monkeypatch):
    def refuse(**_):
        raise RuntimeError("CUPTI is in use")

    monkeypatch.setattr(private, "start", refuse)
    follower.follow(True)
    settle(follower)
    assert unseen == ["device kernels were not named: the profiler failed (CUPTI is in use)"]


def test_closing_restores_torch():
    targets = private.PREPARE, private.ENABLE, private.DISABLE, private.ENABLE_LEGACY
    before = [getattr(*target) for target in targets]
    unseen = []
    close(installed(unseen))
    assert not unseen
    assert [getattr(*target) for target in targets] == before
