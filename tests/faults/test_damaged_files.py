"""No cut and no flipped byte gives a traceback or a false verdict, and --verify finds each."""

import numpy as np
import pytest

from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.store.writing import encoder
from tracetui.store.writing.writer import StepEnd, TraceWriter
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import Ending, EndKind, Header, LastPosition
from tracetui.trace.records import Kind, Level, Phase, Record, Role, Slot

TENSOR = Slot("parameter", Role.TENSOR, "float32", (4, 2), "cpu")
RECORDS = tuple(
    Record(kind, Phase.OPTIMIZER, Level.STEP, "weight", "Net", "head", outputs=(TENSOR,))
    for kind in (Kind.GRADIENT, Kind.STATE)
)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """A run, one equal to it, and one that parts from it at step 1."""
    monkeypatch.setattr(encoder, "_BATCH_PARTS", 1)
    for name, last in ("a", 0), ("equal", 0), ("other", 7):
        writer = TraceWriter(tmp_path / name, Header("job", Level.STEP))
        writer.fingerprint({"threads": 1})
        writer.last_position(LastPosition(0, Phase.DATA))
        for step in range(3):
            digests = np.array([1, 2], np.uint64) + np.uint64(10 * step + last * (step > 0))
            writer.write(step, Level.STEP, RECORDS, digests, StepEnd.COMPLETE)
        writer.close(Ending(EndKind.FINISHED))
    return [tmp_path / name for name in ("a", "equal", "other")]


def cut(data, at):
    return data[:at]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ (1 << at % 8 if at % 3 else 0xFF)]) + data[at + 1 :]


def verdict(a, b, **options):
    try:
        return Comparison(open_trace(a), open_trace(b), **options).summary.verdict
    except TraceError:
        return "error"


@pytest.mark.parametrize("harm", [cut, flip])
@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_harm_at_every_byte(runs, harm, stride):
    a, equal, other = runs
    assert (verdict(a, equal, verify=True), verdict(a, other)) == ("identical", "diverged")
    data = a.read_bytes()
    for at in range(0, len(data), stride):
        a.write_bytes(harm(data, at))
        assert verdict(a, equal) != "diverged", at
        assert verdict(other, a) != "identical", at
        assert verdict(equal, a, verify=True) in ("error", "inconclusive"), at
