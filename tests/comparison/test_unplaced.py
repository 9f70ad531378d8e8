"""A trace of the first release, which read pieces without places, against a later one."""

import numpy as np
import pytest

import tracetui
from tracetui.job.paths import claim
from tracetui.store.writing.writer import StepEnd
from tracetui.trace.metadata import Ending, EndKind, Header, ProcessLaunch
from tracetui.trace.records import Kind, Level, Phase, Placement, Record, Role, Slot


def write(path, *, is_later, loss=1):
    placement = Placement((2, 3), (0, 0), "0", (2, 3), 0) if is_later else None
    weight = Slot("parameter", Role.TENSOR, "float32", (6,), "cpu", placement=placement)
    number = Slot("loss", Role.TENSOR, "float32", (), "cpu")
    name = "weight" if is_later else "_flat_param"
    records = (
        Record(Kind.LOSS, Phase.FORWARD, Level.STEP, "loss", outputs=(number,)),
        Record(Kind.STATE, Phase.OPTIMIZER, Level.STEP, name, "Net", "fc", outputs=(weight,)),
    )
    header = Header(str(path), Level.STEP, launch=ProcessLaunch("1") if is_later else None)
    writer = claim(path, header, force=False)
    for step in range(3):
        digests = np.array([loss + step, 10 * step + 5 + is_later], np.uint64)
        writer.write(step, Level.STEP, records, digests, StepEnd.COMPLETE)
    writer.close(Ending(EndKind.FINISHED))
    return path


@pytest.mark.parametrize("order", [1, -1])
def test_its_weights_are_no_difference_and_no_proof(tmp_path, order):
    pair = write(tmp_path / "old", is_later=False), write(tmp_path / "new", is_later=True)
    summary = tracetui.compare(*pair[::order])
    assert summary["verdict"] == "inconclusive"
    assert summary["problem_details"][0]["code"] == "weights-not-recorded"
    assert f"record {'AB'[::order][0]} again" in summary["problems"][0]
    assert summary["coverage"]["not_compared"][0]["names"] == ["fc.weight"]


def test_a_loss_that_differs_is_still_found(tmp_path):
    pair = write(tmp_path / "old", is_later=False), write(tmp_path / "new", is_later=True, loss=2)
    assert tracetui.compare(*pair)["first"]["phase"] == "forward"
