"""A trace written by any release opens whole, and means the same."""

import json
from pathlib import Path

import pytest

from tests.golden.contents import contents, job_contents
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison

versions = pytest.mark.parametrize("folder", [Path(__file__).parent / "v1"], ids=lambda p: p.name)


@versions
def test_every_field_reads_back(folder):
    expected = json.loads((folder / "contents.json").read_text())
    assert {side: contents(folder / f"{side}.trace") for side in "ab"} == expected


@versions
@pytest.mark.parametrize("job", ["ddp", "fsdp", "killed", "terminated"])
def test_ranks_shards_and_broken_runs_read_back(folder, job):
    expected = json.loads((folder / "jobs.json").read_text())
    assert job_contents(folder / f"{job}.trace") == expected[job]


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


@versions
def test_the_pair_gives_the_same_origin(folder):
    a, b = (open_trace(folder / f"{side}.trace") for side in "ab")
    first = Comparison(a, b).summary.first
    assert (first.step, first.module, first.op) == (2, "act", "aten.tanh")
    assert (first.difference.differing, first.difference.most_ulps) == (1, 1 << 12)
    assert Comparison(a, a).summary.verdict == Comparison(a).summary.verdict == "identical"
