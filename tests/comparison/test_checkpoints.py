from dataclasses import replace
from pathlib import Path

import pytest

from tracetui.comparison.result import Verdict
from tracetui.diagnose.result import Relevance
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.summary import SettingRow
from tracetui.report.views.checkpoints import CheckpointOutcome, checkpoints
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Level, Phase

SAMPLES = Path(__file__).parents[2] / "samples" / "traces"
MARKS = {
    CheckpointOutcome.PASSED: "+",
    CheckpointOutcome.FAILED: "x",
    CheckpointOutcome.NOT_EXAMINED: ".",
}


def summary_of(name, sides="ab"):
    return Comparison(*(open_trace(SAMPLES / name / f"{side}.trace") for side in sides)).summary


def marks(summary):
    return "".join(MARKS[each.outcome] for each in checkpoints(summary))


@pytest.mark.parametrize(
    ("name", "expected", "last_details"),
    [
        ("identical", "++++.", ["recorded layers equal", "needs --level kernel"]),
        ("bit-flip", "xxxxx", ["blocks.1.attn.proj, forward", "aten.addmm"]),
        ("batch", "xxx..", ["the origin is in the data", "the origin is in the data"]),
    ],
)
def test_each_checkpoint_goes_as_far_as_the_level_allows(name, expected, last_details):
    summary = summary_of(name)
    assert marks(summary) == expected
    # A faulty side is started with --fault, which the fingerprint shows.
    assert any(each.key == "command" for each in summary.fingerprint) == (name != "identical")
    assert [each.detail for each in checkpoints(summary)[3:]] == last_details


def test_one_trace_alone_passes_nothing():
    assert marks(summary_of("bit-flip", "a")) == "....."


def test_an_inconclusive_pair_passes_only_its_fingerprint():
    assert marks(replace(summary_of("identical"), verdict=Verdict.INCONCLUSIVE)) == ".+..."


def test_a_module_known_from_its_weight_is_not_an_examined_layer():
    summary = summary_of("lr")
    at_step_level = replace(summary, compared=replace(summary.compared, level=Level.STEP))
    assert (marks(summary)[3], marks(at_step_level)[3]) == ("x", ".")


def test_reshard_says_nothing_of_layers():
    assert marks(replace(summary_of("identical"), guarantee=Guarantee.RESHARD)) == "+++.."


@pytest.mark.parametrize(
    ("name", "relevance", "mark", "detail"),
    [
        ("lr", Relevance.CHANGES_BITS, "x", "threads differs"),
        ("lr", Relevance.HARMLESS, "+", "1 harmless difference"),
        ("identical", Relevance.CHANGES_BITS, "+", "threads differs, to no effect"),
    ],
)
def test_the_fingerprint_fails_on_settings_that_may_matter(name, relevance, mark, detail):
    setting = SettingRow("threads", 1, 2, relevance)
    found = checkpoints(replace(summary_of(name), fingerprint=(setting,)))[1]
    assert (MARKS[found.outcome], found.detail) == (mark, detail)


def test_other_starting_weights_fail_the_fingerprint():
    summary = summary_of("lr")
    assert marks(replace(summary, first=replace(summary.first, phase=Phase.INIT)))[1] == "x"
