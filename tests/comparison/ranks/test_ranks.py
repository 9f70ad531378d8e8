import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.training import LEVELS, summary_of
from tracetui.comparison.ranks import replicas
from tracetui.comparison.result import RankRole, Status, Verdict
from tracetui.diagnose.result import CauseKind, Confidence
from tracetui.job.paths import claim
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.trace.metadata import Ending, EndKind
from tracetui.trace.records import Phase

pytestmark = pytest.mark.xdist_group("ranks")
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def pair(tmp_path_factory, python):
    folder = tmp_path_factory.mktemp("ranks")
    launcher = [python, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, *loopback, HERE / "scenarios.py", folder],
        env={**os.environ, "PYTHONPATH": str(HERE.parents[2])},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return lambda name, level="step": [folder / f"{name}-{level}-{side}" for side in "ab"]


def roles(summary):
    return [(row.role.value, row.ranks) for row in summary.ranks]


def copy_without(trace, rank, folder):
    copy = shutil.copytree(trace, folder / trace.name)
    (copy / f"rank-{rank:05}.trace").unlink()
    return copy


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("name", "rank"),
    [("one_rank", 2), ("timers_and_fault", 1), ("hand_written", 1), ("gathered_features", 1)],
)
def test_one_rank_is_the_origin_and_the_others_received_it(pair, name, rank, level):
    comparison = Comparison(*map(open_trace, pair(name, level)))
    summary, others = comparison.summary, tuple({0, 1, 2} - {rank})
    assert (summary.first.step, summary.first.rank) == (2, rank)
    assert roles(summary) == [("origin", (rank,)), ("received", others)]
    assert summary.spread.startswith(f"Only rank {rank}")
    assert comparison.tree(2, rank).status is Status.ORIGIN
    at_the_fault = [each.status for each in comparison.stretches(others[0]) if each.start == 2]
    assert at_the_fault == [Status.RECEIVED]


@pytest.mark.parametrize("name", ["one_rank", "two_ranks", "every_rank", "faulty_reduce", "timers"])
def test_the_short_cuts_for_many_ranks_change_no_finding(pair, name, monkeypatch):
    thorough = summary_of(*pair(name))
    monkeypatch.setattr("tracetui.comparison.verdict.two_runs.THOROUGH_RANKS", 0)
    assert replace(summary_of(*pair(name)), notes=thorough.notes) == thorough


def test_a_shared_clock_is_not_blamed_even_with_no_earlier_step_to_learn_from(pair):
    first = summary_of(*pair("timers_and_fault_at_once")).first
    assert (first.step, first.rank, first.phase) == (0, 1, Phase.BACKWARD)


def test_timers_that_pass_through_collectives_are_no_divergence(pair):
    summary = summary_of(*pair("timers"))
    assert (summary.verdict, roles(summary)) == (Verdict.IDENTICAL, [("equal", (0, 1, 2))])


def test_ranks_with_one_finding_share_a_row(pair):
    summary = summary_of(*pair("two_ranks"))
    assert roles(summary) == [("origin", (1, 2)), ("received", (0,))]
    assert summary.spread.startswith("Every rank but rank 0")
    summary = summary_of(*pair("every_rank"))
    assert roles(summary) == [("origin", (0, 1, 2))]
    assert summary.spread.startswith("Every rank shows")


@pytest.mark.parametrize("level", LEVELS)
def test_a_collective_that_got_equal_inputs_is_the_origin(pair, level):
    summary = summary_of(*pair("faulty_reduce", level))
    first = summary.first
    assert (first.step, first.rank, first.phase, first.inputs_match) == (
        2,
        None,
        Phase.REDUCE,
        True,
    )
    assert summary.cause.kind is CauseKind.COLLECTIVE
    assert "alone" not in summary.cause.evidence


def test_a_result_that_differs_on_one_rank_is_not_put_down_to_the_order_of_the_sum(pair):
    summary = summary_of(*pair("faulty_link"))
    assert (summary.first.rank, summary.cause.kind) == (None, CauseKind.COLLECTIVE)
    assert "differs on rank 1 alone" in summary.cause.evidence


def test_a_rank_that_has_joined_keeps_count_of_the_others_steps(pair):
    a, b = pair("joined")
    summary = summary_of(a, b)
    assert (summary.first.step, summary.first.rank, summary.problems) == (6, 2, ())
    assert roles(summary_of(a, a)) == [("equal", (0, 1, 2))]
    assert summary_of(a).verdict is Verdict.IDENTICAL


def test_starting_buffers_that_ddp_overwrites_are_not_blamed(pair):
    summary = summary_of(*pair("resumed_statistics"))
    assert (summary.first.step, summary.first.rank, summary.first.phase) == (2, 2, Phase.BACKWARD)
    assert roles(summary) == [("origin", (2,)), ("received", (0, 1))]


def test_the_printed_fix_keeps_the_buckets_across_a_resume(pair):
    cause = summary_of(*pair("resumed_buckets")).cause
    assert cause.snippet.endswith("(model, find_unused_parameters=True)")
    assert summary_of(*pair("resumed_with_fixed_buckets")).verdict is Verdict.IDENTICAL


def test_a_collective_is_not_blamed_while_one_of_its_ranks_is_missing(pair, tmp_path):
    a, b = pair("one_rank")
    summary = summary_of(a, copy_without(b, 2, tmp_path))
    assert (summary.verdict, summary.first.rank) == (Verdict.DIVERGED, None)
    assert (summary.first.inputs_match, summary.cause.kind) == (None, CauseKind.UNKNOWN)
    assert "rank 2" in summary.first.explanation
    assert roles(summary) == [("received", (0, 1)), ("missing", (2,))]


def test_a_missing_rank_is_named_and_rules_out_identical(pair, tmp_path):
    a, b = pair("timers")
    summary = summary_of(a, copy_without(b, 1, tmp_path))
    assert summary.verdict is Verdict.INCONCLUSIVE
    assert "B has no trace of rank 1" in summary.headline


def test_a_rank_that_is_cut_short_is_named_as_lagging(pair, tmp_path):
    a, b = pair("timers")
    file = shutil.copytree(b, tmp_path / "b") / "rank-00001.trace"
    os.truncate(file, file.stat().st_size // 2)
    summary = summary_of(a, file.parent)
    assert summary.verdict is Verdict.INCONCLUSIVE
    assert "B (rank 1)" in summary.headline
    assert (RankRole.LAGGING.value, (1,)) in roles(summary)


def test_the_first_collective_that_does_not_match_up_is_named(pair):
    a, b = pair("mismatch")
    for summary in summary_of(b), summary_of(a, b):
        assert "do not match up" in summary.problems[0]
        assert "first at step 2" in summary.problems[0]
        assert "ranks 0-1 launched all_reduce" in summary.problems[0]
        assert "rank 2 launched broadcast" in summary.problems[0]
    assert not summary_of(a).problems


@pytest.mark.parametrize("most_reads", [replicas.MOST_READS, 1])
@pytest.mark.parametrize("name", ["replicas", "undeclared_replicas", "warming_up"])
def test_one_trace_shows_the_rank_whose_copy_of_a_weight_changed(
    pair, name, most_reads, monkeypatch
):
    monkeypatch.setattr(replicas, "MOST_READS", most_reads)
    sound, spoiled = pair(name)
    assert summary_of(sound).verdict is Verdict.IDENTICAL
    comparison = Comparison(open_trace(spoiled))
    summary, first = comparison.summary, comparison.summary.first
    assert (first.step, first.rank, first.module, first.tensor) == (2, 1, "fc2", "weight")
    assert (summary.cause.kind, summary.cause.confidence) == (
        CauseKind.CORRUPTION,
        Confidence.LIKELY,
    )
    assert summary.headline.startswith("Likely") == (name != "replicas")
    assert comparison.tree(2, 1).status is Status.ORIGIN


def test_weights_that_one_rank_swaps_in_for_an_eval_pass_count_only_if_they_stay(pair):
    put_back, kept = map(summary_of, pair("swapped_for_eval"))
    assert put_back.verdict is Verdict.IDENTICAL
    assert (kept.first.step, kept.first.rank) == (2, 0)
    assert "eval pass" in kept.cause.evidence


def test_gradients_that_ddp_did_not_reduce_part_the_replicas_at_that_step(pair):
    for summary, step in zip(map(summary_of, pair("past_the_wrapper")), (0, 2), strict=True):
        assert (summary.verdict, summary.first.step) == (Verdict.DIVERGED, step)
        assert (summary.cause.kind, summary.cause.rule) == ("collective", "replica-unreduced")
        assert "`ddp.module`" in summary.cause.fix


def test_weights_that_the_script_keeps_alike_or_lets_part_are_no_divergence(pair):
    each_step, now_and_then = map(summary_of, pair("reduced_by_hand"))
    assert (each_step.verdict, each_step.compared.tensors.elements) == (Verdict.IDENTICAL, 212)
    assert now_and_then.verdict is Verdict.INCONCLUSIVE
    assert summary_of(pair("local_hook")[0]).verdict is Verdict.INCONCLUSIVE


def test_ranks_that_train_models_of_their_own_have_no_replicas_to_check(pair):
    assert summary_of(pair("separate_models")[0]).verdict is Verdict.INCONCLUSIVE


def test_a_rank_that_wrote_no_step_is_among_the_possible_senders(pair, tmp_path):
    a, b = pair("one_rank")
    copy = copy_without(b, 2, tmp_path)
    header = open_trace(copy).first_rank.header
    claim(copy, replace(header, rank=2), force=False).close(Ending(EndKind.FINISHED))
    first = summary_of(a, copy).first
    assert first.rank is None
    assert first.explanation.endswith("It may have come from rank 2.")
