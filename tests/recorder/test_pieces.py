"""The pieces of a flat partition, whose digests add up to the whole tensor's."""

import itertools
import random

import pytest
import torch

from recorder.tensors.digest import deferred
from recorder.tensors.pieces import as_boxes, flat_piece, flat_piece_of_shard
from recorder.tensors.slots import read_dense
from tracetui.store.encoding.layout import decode_layout, encode_layout
from tracetui.trace.records import Kind, Level, Phase, Placement, Record, Role


def digest(piece):
    return read_dense("", piece.tensor, Role.TENSOR, piece.placement).digest


def partitions(tensor, chance):
    """A flat buffer that holds the tensor after 3 other elements, cut in four."""
    flat = torch.cat([tensor.new_ones(3), tensor.reshape(-1), tensor.new_ones(2)])
    edges = [0, *sorted(chance.choices(range(len(flat) + 1), k=3)), len(flat)]
    return [(flat[start:stop], 3 - start) for start, stop in itertools.pairwise(edges)]


@pytest.mark.parametrize("as_on_a_device", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_pieces_add_up(dtype, as_on_a_device, monkeypatch):
    chance = random.Random(0)
    for shape in [(), (9,), (5, 7), (4, 3, 5)] * 2:
        whole = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        cuts = [[flat_piece(*each, shape, "0-3") for each in partitions(whole, chance)]]
        if shape:  # first into two shards along the last dimension
            zeros = (0,) * (len(shape) - 1)
            shards = {0: whole[..., :2], 2: whole[..., 2:]}
            cuts.append(
                [
                    flat_piece_of_shard(*each, shard.shape, Placement(shape, (*zeros, at), "0-7"))
                    for at, shard in shards.items()
                    for each in partitions(shard, chance)
                ]
            )
        expected = read_dense("", whole, Role.TENSOR).digest
        for pieces in cuts:
            with monkeypatch.context() as patch:
                patch.setattr(deferred, "_on_host", as_on_a_device)
                digests = deferred.collect(list(map(digest, pieces)))().tolist()
            assert sum(digests) % 2**64 == expected
            rebuilt = torch.zeros_like(whole)
            for piece in pieces:
                for box, offsets in as_boxes(piece.tensor, piece.placement):
                    window = zip(offsets, box.shape, strict=True)
                    rebuilt[tuple(slice(at, at + size) for at, size in window)] += box
            assert torch.equal(rebuilt, whole)


def test_a_piece_keeps_its_place_in_the_trace():
    piece = flat_piece(torch.ones(6), -3, (2, 4), "0-1")
    assert piece.placement == Placement((2, 4), (0, 0), "0-1", (2, 4), 3)
    slots = [
        read_dense("", piece.tensor, Role.TENSOR, placement).site
        for placement in (piece.placement, Placement((9,), (4,), "0-1"), None)
    ]
    records = (Record(Kind.STATE, Phase.INIT, Level.STEP, "weight", outputs=tuple(slots)),)
    assert decode_layout(encode_layout(records)).records == records
