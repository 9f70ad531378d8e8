"""Shards' digests add up to the whole tensor's, so a checkpoint compares across world sizes."""

import itertools
import random
from collections import defaultdict

import pytest
import torch

from recorder.tensors.digest import deferred, placed
from recorder.tensors.slots import read_tensor
from tests.distributed.launching import read
from tests.training import summary_of
from tracetui.comparison.result import Verdict
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import STATE_KINDS, Kind, Phase, Placement, Role

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex128]


def plain_digest(tensor):
    return read_tensor("", tensor, Role.TENSOR, pytest.fail)[0].digest


def placed_sums(path, kind):
    """By tensor: the sum of its distinct boxes' digests, at the start of the run."""
    boxes = defaultdict(dict)
    for rank in open_trace(path).ranks:
        for each in read(path, rank, 0, kind):
            for slot, digest, _ in each.slots.values() if each.record.phase is Phase.INIT else ():
                if slot.placement:
                    key = each.record.module, each.record.name
                    boxes[key][slot.placement.offsets, slot.shape] = digest
    return {key: sum(found.values()) % 2**64 for key, found in boxes.items()}


@pytest.mark.parametrize("as_on_a_device", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_boxes_add_up(dtype, as_on_a_device, monkeypatch):
    chance = random.Random(0)
    for shape in [(9,), (5, 7), (3, 1500), (4, 3, 5)]:
        slab = chance.choice([64, 4096, 1 << 20]) if shape[-1] < 100 else 8192
        size = dtype.itemsize * torch.Size(shape).numel()
        noise = torch.tensor(list(chance.randbytes(size)), dtype=torch.uint8)
        whole = noise.view(dtype).view(shape)
        expected = plain_digest(whole)
        for cut_dims in {(0,), (len(shape) - 1,), tuple(range(len(shape)))}:
            edges = [
                [0, *sorted(chance.choices(range(n + 1), k=2 * (at in cut_dims))), n]
                for at, n in enumerate(shape)
            ]
            with monkeypatch.context() as patch, deferred.batched():
                patch.setattr(deferred, "_on_host", as_on_a_device)
                patch.setattr(placed, "HOST_SLAB_BYTES", slab)
                patch.setattr(placed, "DEVICE_SLAB_BYTES", slab)
                digests = [
                    placed.digest_placed(
                        whole[tuple(slice(*span) for span in box)],
                        Placement(shape, tuple(start for start, _ in box), "0"),
                    )
                    for box in itertools.product(*map(itertools.pairwise, edges))
                ]
            assert sum(deferred.collect(digests)().tolist()) % 2**64 == expected


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [3, 4])
def test_dtensors_add_up_and_a_partial_one_is_not_placed(launched, ranks):
    path = launched("shards", ranks) / "shards.trace"
    values = 100 * torch.randn(7, 5, 2, generator=torch.Generator().manual_seed(0))
    sums = placed_sums(path, Kind.STATE)
    assert len(sums) == (16 if ranks == 3 else 12)
    for (_, name), total in sums.items():
        assert total == plain_digest(values.to(getattr(torch, name.split()[0]))), name
    assert any("Partial" in each.text for each in open_trace(path).ranks[0].caveats)


@pytest.mark.parametrize(
    "kind",
    [
        *("fsdp", "tensor_parallel"),
        *(pytest.param(k, marks=pytest.mark.slow) for k in ("hybrid", "fsdp_tensor_parallel")),
    ],
)
def test_a_sharded_model_starts_as_it_would_in_one_process(launched, kind):
    torch.manual_seed(0)
    layers = {"fc1": torch.nn.Linear(8, 12), "fc2": torch.nn.Linear(12, 8)}
    path = launched(kind) / f"{kind}-step" / "a.trace"
    assert placed_sums(path, Kind.STATE) == {
        (module, name): plain_digest(tensor)
        for module, layer in layers.items()
        for name, tensor in layer.named_parameters()
    }
    assert {each.record.model for each in read(path, 0, 0, Kind.STATE)} == {"Sequential"}
    assert "layout.mesh" in open_trace(path).ranks[0].fingerprint


def test_ddp_replicates_parameters_and_their_state_but_not_buffers(launched):
    path = launched("replicas") / "wrapped-before.trace"
    state = [each for each in read(path, 1, 0) if each.record.kind in STATE_KINDS]
    groups = {
        (name, slot.placement and slot.placement.group)
        for each in state
        for name, (slot, *_) in each.slots.items()
    }
    replicated = {(name, "0-1") for name in ("parameter", "step", "exp_avg", "exp_avg_sq")}
    assert groups == replicated | {("buffer", None)}
    assert summary_of(path).verdict is Verdict.IDENTICAL


def test_weights_that_were_never_reduced_disagree(launched):
    summary = summary_of(launched("replicas") / "never-reduced.trace")
    assert (summary.verdict, summary.cause.rule) == (Verdict.DIVERGED, "replica-unreduced")


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_a_checkpoint_from_two_ranks_loads_on_three(launched, layout):
    directory = launched("load", 3)

    def compared(name):
        paths = directory / "rows-2.trace", directory / f"{name}.trace"
        return summary_of(*paths, guarantee=Guarantee.RESHARD)

    assert compared(f"{layout}-3").verdict is Verdict.IDENTICAL
    changed = compared(f"{layout}-3-changed")
    assert changed.verdict is Verdict.DIVERGED
    assert changed.first.module == "2"
    assert "weight" in changed.first.tensor
