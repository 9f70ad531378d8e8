"""The digest in plain torch ops, for memory that the host cannot read."""

import torch

BLOCK = 1024
CHUNK_WORDS = BLOCK * 4096


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _fold(z: torch.Tensor, bits: int) -> torch.Tensor:
    # torch shifts int64 arithmetically; the mask makes the shift logical.
    return z ^ ((z >> bits) & ((1 << (64 - bits)) - 1))


def _mix(z: torch.Tensor) -> torch.Tensor:
    z = _fold(z, 30) * _signed(0xBF58476D1CE4E5B9)
    return _fold(_fold(z, 27) * _signed(0x94D049BB133111EB), 31)


def _keys(start: int, count: int, device: torch.device) -> torch.Tensor:
    ordinals = torch.arange(start + 1, start + count + 1, dtype=torch.int64, device=device)
    return _mix(ordinals * _signed(0x9E3779B97F4A7C15)) | 1


def digest_on_device(tensor: torch.Tensor, offset: int = 0) -> torch.Tensor:
    """The digest's bits as an int64 scalar that stays on the device, so nothing waits for it.

    `offset` is the row-major index of a shard's first element in the whole tensor.
    """
    device = tensor.device
    total = torch.zeros((), dtype=torch.int64, device=device)
    if tensor.numel() == 0:
        return total
    wide = tensor.element_size() == 8
    word_size = 8 if wide else 4
    block_size, chunk_size = BLOCK * word_size, CHUNK_WORDS * word_size
    first_block, lead = divmod(offset * tensor.element_size(), block_size)
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    data = flat.view(torch.uint8)
    keys = _keys(0, BLOCK, device)
    for start in range(-lead, data.numel(), chunk_size):
        chunk, gap = data[max(start, 0) : start + chunk_size], max(-start, 0)
        blocks = -(-(gap + chunk.numel()) // block_size)
        # The copy pads to whole blocks and aligns the words.
        padded = torch.zeros(blocks * block_size, dtype=torch.uint8, device=device)
        padded[gap : gap + chunk.numel()] = chunk
        if wide:
            words = _mix(padded.view(torch.int64))
        else:
            words = padded.view(torch.int32).to(torch.int64) & 0xFFFFFFFF
        sums = (words.view(blocks, BLOCK) * keys).sum(dim=1)
        block = first_block + (start + lead) // block_size
        total += (sums * _keys(BLOCK + block, blocks, device)).sum()
    return total
