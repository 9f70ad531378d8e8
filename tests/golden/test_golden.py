"""A trace written by any release opens whole, and means the same."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.golden.contents import contents, job_contents
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.trace.errors import TraceError
from tracetui.trace.sketch import phases

versions = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("v*")), ids=lambda p: p.name
)


@versions
def test_every_field_reads_back(folder):
    expected = json.loads((folder / "contents.json").read_text())
    assert {side: contents(folder / f"{side}.trace") for side in "ab"} == expected


@versions
def test_ranks_shards_and_broken_runs_read_back(folder):
    expected = json.loads((folder / "jobs.json").read_text())
    assert {job: job_contents(folder / f"{job}.trace") for job in expected} == expected


@versions
@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ("ddp", "ddp", "identical"),
        ("fsdp", "fsdp", "identical"),
        ("killed", "terminated", "inconclusive"),
    ],
)
def test_those_runs_give_the_same_verdicts(folder, a, b, verdict):
    traces = (open_trace(folder / f"{job}.trace") for job in (a, b))
    assert Comparison(*traces).summary.verdict == verdict


def test_sketches_and_the_mark_of_jitter_mean_the_same():
    folder = Path(__file__).parent / "v2"
    a, jittered = (open_trace(folder / f"{name}.trace") for name in ("a", "jittered"))
    with pytest.raises(TraceError, match="--jitter"):
        Comparison(a, jittered)
    step = a.ranks[0].read(3)
    slots = [slot for record in step.records for slot in (*record.inputs, *record.outputs)]
    piece = step.sketch(next(at for at, slot in enumerate(slots) if slot.placement))
    # It holds 0 to 4, from the third element of a 3 x 4 matrix on.
    assert piece.columns == pytest.approx([2, 3, 4, 1] @ phases(np.arange(4)))
    assert piece.rows == pytest.approx([1, 9, 0] @ phases(np.arange(3)))


@versions
def test_the_pair_gives_the_same_origin(folder):
    a, b = (open_trace(folder / f"{side}.trace") for side in "ab")
    first = Comparison(a, b).summary.first
    assert (first.step, first.module, first.op) == (2, "act", "aten.tanh")
    assert (first.difference.differing, first.difference.most_ulps) == (1, 1 << 12)
    assert Comparison(a, a).summary.verdict == Comparison(a).summary.verdict == "identical"
