"""What GPU jobs use: fused attention, autocast, checkpointing, loaders and offloading."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu import gpt
from tests.gpu.device import DEVICE, IS_REHEARSAL
from tests.training import LEVELS, records_in, steps_in
from tracetui.trace.records import Kind

pytestmark = pytest.mark.parametrize("level", LEVELS)
ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, on each backend that is off
@pytest.mark.parametrize("backend", ATTENTION)
def test_attention(assert_faithful, level, backend):
    only = partial(sdpa_kernel, ATTENTION[backend])
    # torch will not take cuDNN's in deterministic mode, so it gets too few keys to split.
    torch.use_deterministic_algorithms(backend != "cudnn")
    length = 64 if backend == "cudnn" else gpt.LENGTH

    def feed(batches):
        return (tokens[:, : length + 1] for tokens in gpt.copied(batches))

    try:
        with only(), torch.autocast(DEVICE, torch.bfloat16):
            gpt.Block().to(DEVICE)(torch.ones(1, length, gpt.WIDTH, device=DEVICE))
    except RuntimeError:
        pytest.skip(f"this device has no {backend} attention")
    path = assert_faithful(level, autocast=torch.bfloat16, around_forward=only, feed=feed)
    if level == "kernel" and backend != "math":
        ops = [op for op in records_in(steps_in(path)[2], Kind.OP) if backend in op.name]
        assert len(ops) == 4  # two blocks, forward and backward
        assert IS_REHEARSAL or all(op.kernels for op in ops)


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=["float32", "float16-with-a-scaler"])
def test_precision(assert_faithful, level, dtype):
    assert_faithful(level, autocast=dtype)


@pytest.mark.parametrize("use_reentrant", [False, True], ids=["plain", "reentrant"])
def test_checkpointing(assert_faithful, level, use_reentrant):
    call_block = gpt.checkpointed(use_reentrant=use_reentrant)
    assert_faithful(level, autocast=torch.bfloat16, call_block=call_block)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_loader_workers_and_pinned_memory(assert_faithful, level):
    assert_faithful(level, workers=2)


def test_a_prefetcher_on_its_own_stream(assert_faithful, level):
    streams = torch.get_device_module(DEVICE)

    def prefetched(batches):
        copying, batches = streams.Stream(), gpt.copied(batches)
        while True:
            with streams.stream(copying):
                tokens = next(batches, None)
            if tokens is None:
                return
            if not IS_REHEARSAL:
                streams.current_stream().wait_stream(copying)
                tokens.record_stream(streams.current_stream())
                torch.cuda._sleep(50_000_000)  # so that the host asks for the next batch early
            yield tokens

    assert_faithful(level, feed=prefetched)


def test_activations_offloaded_to_pinned_memory(assert_faithful, level):
    def offload(tensor):
        if not IS_REHEARSAL:
            torch.cuda._sleep(2_000_000)  # so that the copy is still to come
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=not IS_REHEARSAL)
        return tensor.device, host.copy_(tensor, non_blocking=True).view(tensor.shape)

    def reload(saved):
        return saved[1].to(saved[0], non_blocking=True)

    hooks = partial(torch.autograd.graph.saved_tensors_hooks, offload, reload)
    # Fused attention's backward pass needs the strides that its forward pass saved.
    with sdpa_kernel(SDPBackend.MATH):
        assert_faithful(level, around_forward=hooks)
