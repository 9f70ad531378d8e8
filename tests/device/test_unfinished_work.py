"""The recorder on a device whose work is not done when a call returns. See `stand_in.py`."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.device import nccl
from tests.device.stand_in import DEVICE, gpu
from tests.training import LEVELS, batches, mlp, summary_of, update
from tracetui.trace.metadata import EndKind
from tracetui.trace.records import STATE_KINDS, Kind

cuda = torch.cuda
STEPS = 3
FAST = ["step", *(pytest.param(level, marks=pytest.mark.slow) for level in LEVELS[1:])]


def build(**extra):
    model = mlp(**extra).to(DEVICE)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)


def loader(steps=STEPS):
    return DataLoader(batches(steps), batch_size=None)


def moved(batch):
    return [each.pin_memory().to(DEVICE, non_blocking=True) for each in batch]


def plain(run, after_update=lambda model, step: None, steps=STEPS, **extra):
    model, optimizer = build(**extra)
    for step, batch in enumerate(loader(steps)):
        update(model, optimizer, moved(batch))
        after_update(model, step)
    return model


def prefetched(*, waits=True):
    copier, ready = cuda.Stream(), None
    source = iter(loader())
    while True:
        if waits:
            cuda.current_stream().wait_stream(copier)
        batch = ready
        with cuda.stream(copier):
            ready = (fetched := next(source, None)) and moved(fetched)
        if batch:
            yield batch
        if not ready:
            return


def with_prefetcher(run):
    model, optimizer = build()
    for batch in prefetched():
        update(model, optimizer, batch)


def unread(recording, *kinds):
    slots = recording.slots()
    return {step for step, record, _, digest in slots if record.kind in kinds and digest is None}


def test_the_stand_in_lags_poisons_and_notices_a_read_out_of_order(device):
    device.reset()
    ones, side = torch.ones(3, device=DEVICE, requires_grad=True), cuda.Stream()
    on_host = ones.detach().to("cpu", non_blocking=True)
    assert on_host.isnan().all()
    with cuda.stream(side):
        assert ones.detach().cpu().isnan().all()
    assert gpu.faults == ["copy_ is not ordered after fill_"]
    cuda.synchronize()
    assert on_host.tolist() == [1, 1, 1]
    threads = []
    ones.register_hook(lambda _: threads.append(threading.current_thread()))
    ones.sum().backward()
    assert threads[0] is not threading.main_thread()
    with pytest.raises(RuntimeError, match="during a capture"), cuda.graph(cuda.CUDAGraph()):
        ones.sum().item()


@pytest.mark.parametrize("level", FAST)
def test_state_is_read_after_the_update_under_a_prefetcher(device, level):
    recording = device.check(with_prefetcher, level)
    assert not unread(recording, *STATE_KINDS, Kind.FINAL)
    assert recording.host_waits <= (STEPS if level == "kernel" else 0)  # for the kernels' names
    assert summary_of(recording.path, device.folder / "eager").verdict.value == "identical"


def test_a_prefetcher_that_forgets_to_wait_still_races(device):
    def script(run):
        model, optimizer = build()
        for batch in prefetched(waits=False):
            del gpu.faults[:]
            update(model, optimizer, batch)
        return any(fault.startswith("addmm is not ordered after copy_") for fault in gpu.faults)

    assert device.record(script, "step").result


@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.slow
def test_training_moves_from_one_stream_to_another(device, has_optimizer):
    def script(run):
        (model, optimizer), source = build(), iter(loader())
        if not has_optimizer:
            step = lambda: [p.data.sub_(p.grad) for p in model.parameters()]  # noqa: E731
            optimizer = SimpleNamespace(zero_grad=model.zero_grad, step=step)
        before = cuda.current_stream()
        for stream in cuda.Stream(), cuda.Stream(), before:
            batch = next(source)
            stream.wait_stream(before)
            with cuda.stream(before := stream):
                update(model, optimizer, moved(batch))

    assert not unread(device.check(script, "step"), *STATE_KINDS)


def test_a_model_is_freed_on_another_thread(device):
    def script(run):
        with cuda.stream(cuda.Stream()), ThreadPoolExecutor(1) as other:
            held = [plain(run)]
            other.submit(lambda: (held.clear(), gc.collect())).result()

    assert not unread(device.check(script, "step"), *STATE_KINDS, Kind.FINAL)


@pytest.mark.slow
def test_what_is_saved_and_loaded_on_a_side_stream_is_read_there(device):
    def script(run):
        def reload(model, step):
            (side := cuda.Stream()).wait_stream(cuda.current_stream())
            with cuda.stream(side):
                halves = {key: each / 2 for key, each in model.state_dict().items()}
                torch.save({key: each.cpu() for key, each in halves.items()}, device.folder / "pt")
                model.load_state_dict(halves)
            cuda.current_stream().wait_stream(side)

        plain(run, reload, steps=2)

    recording = device.check(script, "step")
    assert {Kind.SAVE, Kind.LOAD} <= {record.kind for _, record, *_ in recording.slots()}
    assert not unread(recording, Kind.SAVE, Kind.LOAD)


@pytest.mark.slow
def test_offloaded_activations_are_not_read_before_they_arrive(device):
    def script(run):
        side = cuda.Stream()

        def offload(tensor):
            side.wait_stream(cuda.current_stream())
            with cuda.stream(side):
                return tensor.to("cpu", non_blocking=True)

        def fetch(tensor):
            cuda.current_stream().wait_stream(side)
            return tensor.to(DEVICE, non_blocking=True)

        with torch.autograd.graph.saved_tensors_hooks(offload, fetch):
            plain(run, steps=2)

    recording = device.check(script, "kernel")
    assert recording.host_waits <= 2  # once a step, for the kernels' names
    assert summary_of(recording.path, device.folder / "eager").verdict.value == "identical"


@pytest.mark.parametrize("level", FAST)
def test_state_and_marks_that_are_copied_to_the_host_are_waited_for(device, level):
    def script(run):
        holder, side = nn.Identity(), cuda.Stream()
        holder.register_buffer("copy", torch.zeros(16).pin_memory())

        def offload(model, step):
            bias = model.fc1.bias.detach()
            run.mark("bias", bias.to("cpu", non_blocking=True))
            side.wait_stream(cuda.current_stream())
            with cuda.stream(side):
                pinned.copy_(bias + 1, non_blocking=True)
            done.append(side.record_event())

        pinned, done = holder.copy, []
        model, optimizer = build()
        model.holder = holder
        for step, batch in enumerate(loader(2)):
            done and done.pop().synchronize()
            update(model, optimizer, moved(batch))
            offload(model, step)

    assert not unread(device.check(script, level), Kind.MARK, *STATE_KINDS)


@pytest.mark.slow
def test_pinned_batches_are_not_waited_for(device):
    def script(run):
        model, optimizer = build()
        model.register_forward_pre_hook(lambda _, args: args[0].to(DEVICE, non_blocking=True))
        pin = lambda batch: [each.pin_memory() for each in batch]  # noqa: E731
        for inputs, targets in DataLoader(batches(2), batch_size=None, collate_fn=pin):
            update(model, optimizer, (inputs, targets.to(DEVICE, non_blocking=True)))

    recording = device.check(script, "step")
    assert (recording.host_waits, unread(recording, Kind.BATCH, Kind.INPUT)) == (0, set())


def _future(work):
    return work.get_future().wait


def _chained_future(work):
    return work.get_future().then(id).wait


def _barrier(work):
    dist.barrier()
    return work.wait


def _side_stream(work):
    with cuda.stream(side := cuda.Stream()):
        work.wait()
    return lambda: cuda.current_stream().wait_stream(side)


@pytest.mark.parametrize("way", ["_future", "_chained_future", "_barrier", "_side_stream"])
def test_a_weight_that_a_collective_writes_across_the_end_of_a_step(device, way):
    def script(run):
        nccl.start()
        (model, optimizer), finish = build(), lambda: None
        for batch in loader():
            finish()
            run.mark("bias", model.fc1.bias)
            update(model, optimizer, moved(batch))
            finish = globals()[way](dist.all_reduce(model.fc1.bias.data, async_op=True))
        finish()

    assert not unread(device.check(script, "step"), Kind.MARK, Kind.GRADIENT, Kind.FINAL)


@pytest.mark.parametrize("level", FAST)
def test_a_low_contention_gather_is_read_only_after_its_wait(device, level):
    def script(run):
        def gather(model, step):
            both = torch.ops.symm_mem._low_contention_all_gather(model.fc1.bias.detach(), "0")
            run.mark("early", both)
            run.mark("late", torch.ops._c10d_functional.wait_tensor(both))

        nccl.start()
        plain(run, gather, steps=1)

    slots = device.check(script, level).slots()
    marks = {record.name: digest for _, record, _, digest in slots if record.kind is Kind.MARK}
    assert (marks["early"], bool(marks["late"])) == (None, True)


def graphed(run):
    """PyTorch's recipe: warm up on a side stream, capture a whole step, and replay it."""
    (model, optimizer), side = build(), cuda.Stream()
    static = moved(batches(1)[0])
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        for _ in range(2):
            update(model, optimizer, static)
    cuda.current_stream().wait_stream(side)
    with cuda.graph(graph := cuda.CUDAGraph()):
        update(model, optimizer, static)
    for batch in loader(2):
        for to, given in zip(static, batch, strict=True):
            to.copy_(given)
        graph.replay()
    return model.fc1.bias.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "option"), [("step", "stats"), ("step", "sketch"), ("kernel", "replay")]
)
def test_a_step_ends_inside_a_graph_capture(device, level, option):
    device.reset()
    unrecorded = graphed(None)
    assert device.check(graphed, level, **{option: True}).result == unrecorded


@pytest.mark.slow
def test_statistics_and_sketches_never_wait(device):
    options = {"stats": True, "sketch": True}
    recording = device.check(lambda run: plain(run, steps=2) and None, "step", **options)
    assert recording.host_waits == 0
    with (
        mock.patch.object(nn.Module, "to", lambda self, _: self),
        mock.patch.dict(globals(), moved=list),
    ):
        on_host = device.record(lambda run: plain(run, steps=2), "step", "host", **options)
    ours, theirs = (each.rank.read(1).stats for each in (recording, on_host))
    assert ours == pytest.approx(theirs, nan_ok=True)


def test_the_writer_leaves_a_second_capture_alone(device):
    def script(run):
        (model, optimizer), static = build(), moved(batches(1)[0])
        update(model, optimizer, static)
        cuda.synchronize()
        with cuda.stream(cuda.Stream()):
            for _ in range(2):
                (graph := cuda.CUDAGraph()).capture_begin()
                update(model, optimizer, static)
                graph.capture_end()

    threads, check = set(), gpu.check
    with mock.patch.object(
        gpu, "check", lambda: (threads.add(threading.current_thread()), check())
    ):
        device.check(script, "step")
    assert "tracetui-writer" not in {thread.name for thread in threads}


@pytest.mark.slow
def test_a_model_is_freed_on_another_thread_during_a_capture(device):
    def script(run):
        held = [plain(run, steps=1)]
        with ThreadPoolExecutor(1) as other, cuda.graph(cuda.CUDAGraph()):
            other.submit(lambda: (held.clear(), gc.collect())).result()

    device.check(script, "step")


@pytest.mark.slow
def test_the_last_wanted_step_ends_inside_a_capture(device):
    def script(run):
        gpu.runs_freely = True  # the close comes inside the script
        graphed(run)

    with pytest.raises(SystemExit):
        device.record(script, "step", max_steps=2)
    rank = device.rank()
    assert (gpu.faults, rank.ending.kind, len(rank.index)) == ([], EndKind.MAX_STEPS, 2)


@pytest.mark.slow
def test_a_step_ends_inside_a_capture_that_another_library_began(device):
    def script(run):
        (model, optimizer), static = build(), moved(batches(1)[0])
        update(model, optimizer, static)
        cuda.synchronize()
        with cuda.stream(cuda.Stream()):
            begin(graph := cuda.CUDAGraph())
            update(model, optimizer, static)
            end(graph)

    begin, end = cuda.CUDAGraph.capture_begin, cuda.CUDAGraph.capture_end
    assert 0 not in unread(device.check(script, "step"), Kind.GRADIENT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "options"),
    [("layer", {"every": 2}), ("layer", {"keep": "fc1"}), ("kernel", {"replay": True})],
)
def test_other_options_under_a_prefetcher(device, level, options):
    assert not unread(device.check(with_prefetcher, level, **options), *STATE_KINDS)


@pytest.mark.slow
def test_a_run_is_checked_against_a_golden_trace_under_a_prefetcher(device):
    golden = device.record(with_prefetcher, "step", "golden", is_eager=True)
    device.record(with_prefetcher, "step", against=golden.path, stop_on_divergence=True)
    assert (gpu.faults, device.warnings) == ([], "")


def test_the_recorder_takes_no_stream_from_the_pool(device):
    device.check(lambda run: plain(run, steps=1) and None, "step")
    assert gpu.streams == [gpu.default]


@pytest.mark.slow
def test_a_long_step_does_not_wait_for_a_receive_that_was_posted_early(device):
    def script(run):
        nccl.start()
        model, optimizer = build()
        for batch in map(moved, loader(2)):
            gpu.has_sent = False
            receiving = dist.irecv(torch.empty(3, device=DEVICE), 1)
            for _ in range(2):
                model(batch[0]).sum().backward()
            dist.isend(batch[1], 1).wait()
            receiving.wait()
            optimizer.step()

    with mock.patch("recorder.core.steps.PART_RECORDS", 10):
        recording = device.record(script, "kernel")
    assert (gpu.faults, recording.rank.ending.kind) == ([], EndKind.FINISHED)


@pytest.mark.parametrize("error", [True, False])
def test_the_close_gives_up_on_a_stuck_device(device, error):
    def script(run):
        def stall(model, step):
            if step == 1:
                cuda.synchronize()
                gpu.default.block_until(lambda: False)
            if step == 2 and error:
                raise KeyError

        plain(run, stall)

    patience = {"SECONDS_AFTER_AN_ERROR": 0.05, "SECONDS_AT_THE_END": 0.05}
    raising = pytest.raises(KeyError) if error else nullcontext()
    with mock.patch.multiple("recorder.core.session", **patience, create=True), raising:
        device.record(script, "step")
    assert "the device has not finished its work in 0.05 s" in device.warnings
    rank = device.rank()
    assert rank.index["step"].tolist() == [0]
    assert rank.ending.kind is (EndKind.EXCEPTION if error else EndKind.RECORDER_FAILED)


@pytest.mark.parametrize("met_by", ["script", "recorder"])
def test_a_device_side_assert_is_no_bug_of_ours(device, met_by):
    def script(run):
        def fail(model, step):
            if step == 1:
                cuda.synchronize()
            if step == 2:
                gpu.error = "device-side assert triggered"
                if met_by == "recorder":
                    run.mark("bias", model.fc1.bias)
                cuda.synchronize()

        plain(run, fail)

    with pytest.raises(torch.AcceleratorError):
        device.record(script, "step")
    assert "the device has failed (CUDA error: device-side assert triggered)" in device.warnings
    assert "bug" not in device.warnings
    rank = device.rank()
    assert rank.index["step"].tolist() == [0]
    assert rank.ending.kind is (
        EndKind.EXCEPTION if met_by == "script" else EndKind.RECORDER_FAILED
    )


@pytest.mark.slow
def test_a_failed_kernel_frees_a_script_that_waits_for_the_writer(device):
    def script(run):
        def fail(model, step):
            if step == 0:
                threading.Timer(0.2, setattr, (gpu, "error", "an illegal memory access")).start()

        plain(run, fail, steps=1000)

    with (
        mock.patch("tracetui.store.writing.worker._QUEUE_WEIGHT", 1),
        mock.patch("recorder.tensors.cuda.waits.SECONDS_BETWEEN_CHECKS", 0.01),
        pytest.raises(torch.AcceleratorError),
    ):
        device.record(script, "step")
    assert "the device has failed" in device.warnings
