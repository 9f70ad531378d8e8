"""--sketch: the sums are those that the format specifies, and pieces add up to the whole."""

import functools
import json
import operator

import numpy as np
import pytest
import torch
from torch import nn

from recorder.tensors.digest.deferred import defer_on_host
from recorder.tensors.pieces import Piece, flat_piece
from recorder.tensors.sketch import sums
from tests.training import LEVELS, mlp, steps_in, summary_of, train
from tracetui import compare
from tracetui.cli import main
from tracetui.store.encoding.rows import PART_ROW, decode_batch, encode_batch
from tracetui.trace import limits
from tracetui.trace.errors import Malformed
from tracetui.trace.records import Kind, Placement, Role
from tracetui.trace.sketch import SKETCH_LENGTH, VALUE_BINS, Sketches, margin_norm, phases


def slots_in(step):
    slots = [(record, slot) for record in step.records for slot in record.inputs + record.outputs]
    return [(record, slot, step.sketch(at)) for at, (record, slot) in enumerate(slots)]


@pytest.fixture
def sketched(recorded):
    def sketch(*tensors):
        def script(run):
            for tensor in tensors:
                run.mark("tensor", tensor)
            run.step()

        (step,) = steps_in(recorded(script, sketch=True))
        return [found for record, _, found in slots_in(step) if record.kind is Kind.MARK]

    return sketch


def assert_describes(sketch, tensor):
    matrix = np.atleast_2d(tensor.double().nan_to_num(0, 0, 0).numpy())
    matrix = matrix.reshape(int(np.prod(matrix.shape[:-1])), matrix.shape[-1])
    close = functools.partial(np.testing.assert_allclose, rtol=1e-10, atol=1e-9)
    if tensor.is_floating_point():
        close(sketch.columns, matrix.sum(0) @ phases(np.arange(matrix.shape[1])))
    else:
        close(sketch.columns, phases(matrix.astype(np.int64).ravel() % VALUE_BINS).sum(0))
    close(sketch.rows, matrix.sum(1) @ phases(np.arange(len(matrix))))
    expected = matrix.sum(), np.square(matrix).sum(), np.abs(matrix).max(initial=0)
    close((sketch.total, sketch.squares, sketch.largest), expected)
    assert (sketch.height, sketch.width) == matrix.shape
    assert sketch.nonfinite == (~tensor.double().isfinite()).sum()


@pytest.mark.parametrize("path", ["host", "small blocks", "device"])
def test_a_sketch_holds_the_specified_sums(sketched, monkeypatch, path):
    torch.manual_seed(0)
    tensors = [
        torch.tensor(2.5),
        torch.randn(7),
        torch.randn(9000),
        torch.randn(5000, 2),
        torch.randn(3, 4, 5, 6).permute(2, 0, 3, 1),
        torch.randn(1, 6).expand(50, 6),
        torch.empty(0, 4),
        torch.tensor([[1.0, -torch.inf], [torch.nan, -3.0]]),
        torch.randint(-100, 50_000, (4, 9)),
        torch.rand(5, 5) > 0.5,
        *(torch.randn(6, 5).to(each) for each in (torch.bfloat16, torch.float8_e4m3fn)),
    ]
    if path == "small blocks":
        monkeypatch.setattr(sums, "BLOCK", 100)
        monkeypatch.setattr(sums, "HOST_SLAB", 24)
        monkeypatch.setattr(sums, "_spare", [])
    defer_on_host(path == "device")
    try:
        found = sketched(*tensors, numbers := torch.randn(3, 4, dtype=torch.complex64))
    finally:
        defer_on_host(False)
    tensors.append(torch.view_as_real(numbers).flatten(1))
    for sketch, tensor in zip(found, tensors, strict=True):
        assert_describes(sketch, tensor)
        assert sketch.share is None


def test_pieces_cut_by_hand_add_up_once_they_are_moved(sketched):
    whole = torch.randn(12, 10)
    top, left, right, turned = sketched(whole[:5], whole[5:, :3], whole[5:, 3:], whole.T)
    assert_describes(top + left.shifted(rows=5) + right.shifted(rows=5, columns=3), whole)
    assert_describes(turned.transposed().scaled(-2), -2 * whole)


def test_placed_pieces_are_sketched_where_they_lie(recorded):
    from recorder import lifecycle

    whole = torch.randn(5, 4, 3, 2)
    flat = [flat_piece(part, -at, whole.shape, "0-3") for at, part in _cuts(whole.flatten(), 37)]
    boxes = [
        Piece(part, Placement(tuple(whole.shape), (0, at, 0, 0), "0-1"))
        for at, part in _cuts(whole, 3, dim=1)
    ]

    def script(run):
        for piece in *flat, *boxes:
            lifecycle._current.mark("piece", piece)
        run.step()

    (step,) = steps_in(recorded(script, sketch=True))
    found = [each for record, _, each in slots_in(step) if record.kind is Kind.MARK]
    assert {each.share for each in found} == {1}
    for pieces in found[: len(flat)], found[len(flat) :]:
        assert_describes(functools.reduce(operator.add, pieces), whole)


def _cuts(tensor, size, dim=0):
    return zip(range(0, tensor.shape[dim], size), tensor.split(size, dim), strict=True)


def test_the_distance_of_sketches_estimates_that_of_tensors(sketched):
    torch.manual_seed(0)
    base = [torch.randn(shape) for shape in [(3,), (32,), (64, 32), (4, 16, 96), (300, 5000)] * 4]
    moved = [each + 1e-3 * torch.randn_like(each) for each in base]
    found = sketched(*base, *moved)
    for a, b, of_a, of_b in zip(base, moved, found, found[len(base) :], strict=False):
        assert 0.5 < margin_norm((of_b - of_a).columns) / (b - a).norm() < 1.6


def test_an_update_of_one_ulp_is_exact_in_the_difference_of_sketches(sketched):
    weight = torch.randn(300, 200)
    updated = torch.nextafter(weight, torch.randn_like(weight))
    before, after, update = sketched(weight, updated, updated.double() - weight.double())
    assert margin_norm((after - before).rows - update.rows) < 1e-6 * margin_norm(update.rows)


@pytest.mark.parametrize("level", LEVELS)
def test_every_tensor_has_one_and_no_bit_changes(recorded, level):
    def script(run):
        train(mlp(norm=nn.BatchNorm1d(16), drop=nn.Dropout()), steps=2)

    plain, with_sketches = recorded(script, level), recorded(script, level, "b", sketch=True)
    assert summary_of(plain, with_sketches).verdict.value == "identical"
    assert all(step.sketches is None for step in steps_in(plain))
    for step in steps_in(with_sketches):
        for _, slot, sketch in slots_in(step):
            assert (sketch is not None) == (slot.role in (Role.TENSOR, Role.HELD))


def test_a_step_with_more_sketches_than_a_part_holds_is_split(sketched, monkeypatch):
    monkeypatch.setattr(limits, "PART_SKETCHES", 3)
    tensors = [*torch.randn(10, 4)] * 2
    for sketch, tensor in zip(sketched(*tensors), tensors, strict=True):
        assert_describes(sketch, tensor)


@pytest.mark.parametrize(
    "damage", [{"numbers": bytes([2, 0, 0, 0])}, {"rows": bytes(8)}, {"counts": bytes(8)}]
)
def test_sketches_that_do_not_fit_their_slots_are_damage(damage):
    parts = np.zeros(1, PART_ROW)
    parts["slots"] = 1
    one = Sketches(np.ones(1, np.uint32), np.full((1, SKETCH_LENGTH), np.nan))
    payload = encode_batch(parts, bytes(8), b"", b"", {0: one})
    assert decode_batch(payload).sketches[0].of(0).share is None
    with pytest.raises(Malformed):
        decode_batch(payload | {"sketches": payload["sketches"] | damage})


def test_a_sparse_gradient_is_compared_as_the_dense_one(recorded):
    def record(name, *, sparse, factor=1, **options):
        def script(run):
            model = nn.Sequential(nn.Embedding(50, 8, sparse=sparse), nn.Linear(8, 2))
            model[0].weight.register_hook(lambda gradient: gradient * factor)
            model(torch.tensor([7, 3, 7, 49])).square().sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()

        return recorded(script, name=name, sketch=True, **options)

    dense, noise = record("dense", sparse=False), record("noise", sparse=False, jitter=True)
    for factor, verdict in (1, "equivalent"), (1.01, "diverged"):
        other = record("sparse", sparse=True, factor=factor)
        assert compare(dense, other, guarantee="equivalent", noise=[noise])["verdict"] == verdict


def test_dump_shows_sketches_beside_statistics(recorded, capfd):
    def script(run):
        run.mark("tensor", torch.tensor([3.0, -4.0]))
        run.step()

    assert main(["dump", str(recorded(script, sketch=True, stats=True))]) == 0
    header, *lines = map(json.loads, capfd.readouterr().out.splitlines())
    (slot,) = next(line for line in lines if line.get("kind") == "mark")["outputs"]
    assert (header["sketch"], header["jitter"], slot["stats"]["norm"]) == (True, None, 5)
    sketch = slot["sketch"]
    assert (sketch["squares"], sketch["largest"], sketch["rows"]) == (25, 4, [-1, 0] * 16)
