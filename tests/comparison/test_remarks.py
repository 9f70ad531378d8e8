"""Problems, notes and waived differences carry codes, and every code has its words."""

import json
import re

import numpy as np
import pytest

from tests.ui.made_runs import step_of
from tracetui.comparison.engine import compare_traces
from tracetui.comparison.result import LaunchedCollective, Remark, RemarkCode, StepSpan
from tracetui.job.paths import claim
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.summary import Message
from tracetui.report.verdict.messages import message
from tracetui.store.writing.writer import StepEnd
from tracetui.trace.metadata import Caveat, CaveatKind, Ending, EndKind, Header
from tracetui.trace.records import Kind, Level, Phase, Record, Role, Slot

FINISHED = Ending(EndKind.FINISHED)


def made(path, *, steps=3, ranks=(0,), world_size=1, caveat=None, torn=False):
    for rank in ranks:
        writer = claim(path, Header("job", Level.KERNEL, rank, world_size), force=False)
        if caveat:
            writer.caveat(Caveat(caveat, "a tensor is odd; so is another"))
        for number in range(steps):
            writer.write(number, Level.KERNEL, *step_of(number, False), StepEnd.COMPLETE)
        writer.close(FINISHED)
    if torn:
        path.write_bytes(path.read_bytes()[:-400])
    return open_trace(path)


def codes(remarks):
    return [(each.code.value, each.side, each.blocks_identical) for each in remarks]


def test_codes_are_unique_kebab_case():
    assert len(RemarkCode.__members__) == len(RemarkCode)
    assert all(re.fullmatch(r"[a-z]+(-[a-z]+)*", code.value) for code in RemarkCode)


def test_every_code_has_a_sentence_of_its_own_and_plain_data(tmp_path):
    result = compare_traces(made(tmp_path / "a"), made(tmp_path / "b"))
    calls = (LaunchedCollective("all_reduce", (("float32", (2,)),), "train.py:3", (0,)),)
    values = {"step": 4, "steps": StepSpan(1, 3, 3), "count": 2, "names": ("x", "y"), "a": 1}
    values |= {"b": 2, "detail": "text", "about": FINISHED, "calls": calls}
    messages = [message(Remark(code, "B", (0,), **values), result) for code in RemarkCode]
    assert len({each.text for each in messages}) == len(RemarkCode)
    assert not any(re.search(r"None|[{}]", each.text) for each in messages)
    assert all(json.loads(json.dumps(each.data))["side"] == "B" for each in messages)


def test_a_missing_rank_is_told_from_a_trace_that_is_cut_short(tmp_path):
    whole = made(tmp_path / "a", ranks=(0, 1), world_size=2)
    missing = compare_traces(whole, made(tmp_path / "b", world_size=2))
    assert codes(missing.problems) == [("rank-missing", "B", True)]
    assert missing.reason.ranks == (1,)
    cut = compare_traces(made(tmp_path / "c"), made(tmp_path / "d", torn=True))
    assert ("cut-short", "B", True) in codes(cut.problems)
    assert missing.verdict == cut.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("caveat", "code", "verdict"),
    [
        (CaveatKind.UNREAD, "tensors-unread", "inconclusive"),
        (CaveatKind.PERTURBED, "perturbed", "identical"),
    ],
)
def test_a_problem_says_whether_it_rules_out_identical(tmp_path, caveat, code, verdict):
    result = compare_traces(made(tmp_path / "a", caveat=caveat), made(tmp_path / "b"))
    assert codes(result.problems) == [(code, "A", verdict != "identical")]
    assert result.verdict == verdict


@pytest.mark.parametrize(
    ("slot", "problems"),
    [
        ("unsaved buffer", []),
        ("unsaved buffer.values", [("changed-after-last-step", "B", True)]),
        ("parameter", [("changed-after-last-step", "B", True)]),
    ],
)
def test_a_write_to_state_after_the_last_step_rules_out_identical(tmp_path, slot, problems):
    outputs = Slot(slot, Role.TENSOR, "float32", (2,)), Slot("parameter", Role.TENSOR, "float32")
    records = tuple(
        Record(Kind.STATE, Phase.OPTIMIZER, Level.STEP, name, "Net", "", outputs=(output,))
        for name, output in zip(("written", "weight"), outputs, strict=True)
    )
    records += (records[1]._replace(kind=Kind.GRADIENT),)
    for side in "ab":
        writer = claim(tmp_path / side, Header("job", Level.STEP, 0, 1), force=False)
        writer.write(0, Level.STEP, records, np.array([1, 5, 7], np.uint64), StepEnd.COMPLETE)
        if side == "b":
            writer.write(1, Level.STEP, records, np.array([2, 5, 7], np.uint64), StepEnd.PARTIAL)
        writer.close(FINISHED)
    result = compare_traces(open_trace(tmp_path / "a"), open_trace(tmp_path / "b"))
    assert codes(result.problems) == problems
    assert result.verdict == ("inconclusive" if problems else "identical")


def test_the_sentences_are_those_of_the_coded_messages(tmp_path):
    a, b = made(tmp_path / "a", caveat=CaveatKind.UNSEEN), made(tmp_path / "b", steps=5)
    summary = Comparison(a, b, ignore=["ema*"]).summary.with_notes([Message("mine", "Mine.", {})])
    details = summary.problem_details, summary.note_details, summary.waived_details
    assert [[each.code for each in some] for some in details] == [
        ["last-steps-differ"],
        ["mine", "not-seen"],
        ["waived-nothing"],
    ]
    texts = tuple(tuple(each.text for each in some) for some in details)
    assert texts == (summary.problems, summary.notes, summary.waived)
    assert summary.problem_details[0].data == {
        "ranks": (0,),
        "steps": {"first": 0, "last": 2, "count": 3},
        "a": 2,
        "b": 4,
        "blocks_identical": True,
    }
    assert summary.headline.endswith("inconclusive: A ends at step 2 and B at step 4.")
    assert summary.problem_in_headline == ""


def test_the_summary_names_the_problem_that_its_headline_quotes_whole(tmp_path):
    whole = made(tmp_path / "a", ranks=(0, 1), world_size=2)
    summary = Comparison(whole, made(tmp_path / "b", world_size=2)).summary
    assert summary.problems == (summary.problem_in_headline,)
    assert summary.headline.endswith(summary.problem_in_headline)


def test_a_file_that_is_no_trace_is_named_in_the_headline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = made(tmp_path / "a", ranks=(0, 1), world_size=2)
    made(tmp_path / "b", world_size=2)
    (tmp_path / "b" / "rank-00001.trace").write_bytes(b"junk")
    summary = Comparison(whole, open_trace("b")).summary
    assert summary.problem_details[0].code == "unusable-file"
    assert summary.headline.endswith("B: b/rank-00001.trace: not a tracetui trace.")
