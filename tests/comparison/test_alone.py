"""What the recorder's caveats mean for one trace that is checked against itself."""

import pytest

from tests.training import summary_of
from tests.ui.made_runs import step_of
from tracetui.job.paths import claim
from tracetui.store.writing.writer import StepEnd
from tracetui.trace.metadata import Caveat, CaveatKind, Ending, EndKind, Header, Replays
from tracetui.trace.records import Level


def summary_with(path, kind, *, ranks, replays=None):
    for rank in range(ranks):
        writer = claim(path, Header("job", Level.KERNEL, rank, ranks), force=False)
        writer.caveat(Caveat(kind, "head.weight is of an odd kind"))
        for number in range(3):
            writer.write(number, Level.KERNEL, *step_of(number, False), StepEnd.COMPLETE)
        if replays:
            writer.replays(replays)
        writer.close(Ending(EndKind.FINISHED))
    return summary_of(path)


@pytest.mark.parametrize(
    ("kind", "verdict"), [(CaveatKind.UNREAD, "inconclusive"), (CaveatKind.PERTURBED, "identical")]
)
def test_replicas_are_not_identical_while_a_tensor_was_not_read(tmp_path, kind, verdict):
    summary = summary_with(tmp_path / "a.trace", kind, ranks=2)
    assert summary.verdict == verdict
    assert ["head.weight" in problem for problem in summary.problems] == [True]


def test_replayed_ops_speak_for_themselves_and_the_caveat_is_listed(tmp_path):
    replays = Replays(5, (), ())
    summary = summary_with(tmp_path / "a.trace", CaveatKind.UNREAD, ranks=1, replays=replays)
    assert summary.verdict == "identical"
    assert summary.problems == ("In A, head.weight is of an odd kind.",)
