"""The ranks' sketches of a DTensor add up to the whole's, and --jitter keeps replicas equal."""

import numpy as np
import pytest
import torch

from tests.distributed.launching import launch
from tests.training import summary_of, train
from tracetui.job.traces import open_trace
from tracetui.trace.records import Kind
from tracetui.trace.sketch import phases

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs torch 2.7 on the CPU"),
]


@pytest.fixture(scope="module")
def folder(python, tmp_path_factory):
    return launch(python, 2, tmp_path_factory.mktemp("sketches"), module="sketched")


def margins(path, kind, step=0):
    """Of each tensor in the records of this kind, summed over the ranks by their shares."""
    ranks = []
    for rank in open_trace(path).ranks.values():
        read = rank.read(step)
        kinds = [record.kind for record in read.records for _ in record.inputs + record.outputs]
        found = filter(None, (read.sketch(at) for at, each in enumerate(kinds) if each is kind))
        ranks.append([np.append(each.columns, each.rows) * (each.share or 1) for each in found])
    return np.sum(ranks, axis=0)


def test_shards_replicas_and_partial_sums_add_up(folder):
    from tests.distributed.sketched import WHOLE

    matrix = WHOLE.double().flatten(0, 1).numpy()
    expected = [sums @ phases(np.arange(len(sums))) for sums in (matrix.sum(0), matrix.sum(1))]
    found = margins(folder / "placed", Kind.MARK)
    np.testing.assert_allclose(found, np.tile(np.concatenate(expected), (7, 1)), atol=1e-12)


@pytest.mark.parametrize("layout", ["fsdp", "tensor"])
@pytest.mark.parametrize("kind", [Kind.STATE, Kind.GRADIENT])
def test_a_sharded_run_has_the_sketches_of_one_process(folder, recorded, layout, kind):
    alone = recorded(lambda run: train(steps=2), sketch=True)
    sharded, noisy = (margins(folder / f"{layout}-{each}", kind) for each in ("sketch", "jitter"))
    np.testing.assert_allclose(sharded, margins(alone, kind), atol=1e-5)
    assert 0 < np.abs(noisy - sharded).max() < 1e-4


def test_the_fix_for_another_world_size_is_the_hunt(folder, recorded):
    cause = summary_of(recorded(lambda run: train(steps=2)), folder / "fsdp-sketch").cause
    assert cause.intended_change == "world-size"
    assert cause.snippet.startswith("tracetui hunt --guarantee equivalent --versus 'COMMAND B' -- ")


def test_jitter_keeps_the_replicas_of_a_weight_equal(folder):
    biases = set()
    for rank in open_trace(folder / "tensor-jitter").ranks.values():
        step = rank.read(1)
        owners = [(r.kind, r.module, r.name) for r in step.records for _ in r.inputs + r.outputs]
        biases.add(step.digests[owners.index((Kind.GRADIENT, "fc2", "bias"))])
    assert len(biases) == 1
