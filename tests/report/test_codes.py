"""A script tells one problem from another by its code, with no sentence to match."""

import json

import pytest

import tracetui
from tests.scripted_runs import Script


@pytest.fixture
def pair(tmp_path):
    return Script(parts=None, ranks=2).write(tmp_path)


def last_rank(trace):
    return max(trace.glob("*.trace"))


def problems(summary):
    assert summary["verdict"] == "inconclusive"
    assert [each["text"] for each in summary["problem_details"]] == summary["problems"]
    json.dumps(summary, allow_nan=False)
    return {each["code"]: each["data"] for each in summary["problem_details"]}


def test_a_missing_rank_has_its_code(pair):
    last_rank(pair[1]).unlink()
    found = problems(tracetui.compare(*pair))
    assert "cut-short" not in found
    assert (found["rank-missing"]["side"], found["rank-missing"]["ranks"]) == ("B", [1])


def test_a_trace_cut_short_has_another(pair):
    file = last_rank(pair[1])
    content = file.read_bytes()
    file.write_bytes(content[: content.rindex(b"CHNKSTEP")])
    found = problems(tracetui.compare(*pair))
    assert "rank-missing" not in found
    assert (found["cut-short"]["side"], found["cut-short"]["ranks"]) == ("B", [1])


def test_what_is_waived_has_a_code_beside_its_sentence(pair):
    summary = tracetui.compare(*pair, ignore="no-such-layer")
    assert [each["code"] for each in summary["waived_details"]] == ["waived-nothing"]
    assert [each["text"] for each in summary["waived_details"]] == summary["waived"]
