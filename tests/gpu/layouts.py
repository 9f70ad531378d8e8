"""Checks of the deferred digest against the CPU's, shared by the GPU and Triton's interpreter."""

import itertools

import torch

from recorder.tensors.digest.deferred import batched, collect, defer
from tracetui.trace.digest import digest_bytes

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.complex128),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.bool),
]
ONE_OF_EACH_SIZE = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
TILE_BYTES = 1 << 16


def random_bits(shape, dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    top = 2 if dtype is torch.bool else 256
    bits = torch.randint(top, size, dtype=torch.uint8, generator=generator)
    return bits.to(device).view(dtype)


def reference(tensor, offset=0):
    copy = torch.empty(tensor.numel(), dtype=tensor.dtype)
    copy.view(tensor.shape).copy_(tensor)
    wide = tensor.element_size() == 8
    words, lead = divmod(offset * tensor.element_size(), 8 if wide else 4)
    data = torch.cat([torch.zeros(lead, dtype=torch.uint8), copy.view(torch.uint8)])
    return digest_bytes(data.numpy(), wide=wide, offset=words)


def assert_right(tensors, digests, offset=0):
    for tensor, found in zip(tensors, collect(digests)().tolist(), strict=True):
        layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), offset
        assert found == reference(tensor, offset), layout


def check_every_dtype(device):
    tensors = [random_bits((count,), dtype, device) for dtype in DTYPES for count in (1, 1027)]
    assert_right(tensors, [defer(tensor) for tensor in tensors])
    assert collect([defer(torch.arange(5000.0, device=device))])()[0] == 0x95FEE1747A568000


def check_unaligned_starts_and_odd_lengths(device):
    tensors = [
        random_bits((2 * TILE_BYTES // dtype.itemsize + 3,), dtype, device)[start:]
        for dtype in ONE_OF_EACH_SIZE
        for start in (0, 1, 3)
    ]
    assert_right(tensors, [defer(tensor) for tensor in tensors])


def check_strides(device):
    tensors = []
    for dtype in ONE_OF_EACH_SIZE:
        block = random_bits((3, 2, 5, 7, 11), dtype, device)
        tensors += [block.view(-1)[1::3], block[1, 1, 1].t(), block[..., 1:], block[0, 0, 0, 0, 3]]
        tensors += [block[0].permute(3, 1, 0, 2), block.permute(4, 3, 2, 1, 0)]
        tensors += [block[0, 0, :, :1].expand(2, 5, 4, 11), block[1, 1, 1, 1, 1].expand(9)]
    tensors.append(random_bits((131, 259), torch.float32, device).t())
    assert_right(tensors, [defer(tensor) for tensor in tensors])


def check_shards_add_up(device):
    for dtype in ONE_OF_EACH_SIZE:
        count = 2 * TILE_BYTES // dtype.itemsize
        whole = random_bits((count + 2001,), dtype, device)
        cuts = itertools.pairwise([0, 1, 1027, 1040, count + 1500, len(whole)])
        shards = [defer(whole[start:stop], start) for start, stop in cuts]
        assert sum(collect(shards)().tolist()) % 2**64 == reference(whole), dtype
        tensors = [whole[:99], whole[:297:3]]
        for offset in 2**31 + 1, 2**45 + 4095:
            assert_right(tensors, [defer(tensor, offset) for tensor in tensors], offset)


def check_a_batch(device):
    counts = (0, 1, 6, 1025, 17_000)
    tensors = [random_bits((n,), dtype, device) for dtype in ONE_OF_EACH_SIZE for n in counts]
    tensors += [tensors[3][1:], tensors[8][3:], tensors[13][::2]]
    with batched():
        digests = [defer(tensor) for tensor in tensors]
    assert_right(tensors, digests)


CHECKS = [
    check_every_dtype,
    check_unaligned_starts_and_odd_lengths,
    check_strides,
    check_shards_add_up,
    check_a_batch,
]
