"""A hunt's proof in the exports."""

from dataclasses import replace

import pytest
import torch

import recorder
from tracetui.job.traces import open_trace
from tracetui.report import export
from tracetui.report.changes import proof_of
from tracetui.report.comparison import Comparison
from tracetui.trace.changes import Change, ChangeKind


@pytest.mark.parametrize("format", ["text", "md", "html", "json"])
def test_every_export_has_the_proof_and_what_was_ruled_out(tmp_path, format):
    for seed in 0, 1:
        torch.manual_seed(seed)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with recorder.record(tmp_path / str(seed)):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    summary = Comparison(*(open_trace(tmp_path / name) for name in "01")).summary
    sorting, seeding = (
        Change(ChangeKind.SORT_LISTING, "a.py:3"),
        Change(ChangeKind.SEED_GENERATOR, "b.py:7"),
    )
    proof = proof_of([sorting], [seeding], pairs=3, steps=8, traces=("a", "b"))
    export.write(
        replace(summary, cause=replace(summary.cause, proof=proof)),
        tmp_path / "out",
        format,
        force=False,
    )
    words = " ".join((tmp_path / "out").read_text().split())
    assert "agree after sorting the directory listing at a.py:3" in words
    assert "not needed: seeding the generator made at b.py:7" in words
