import json
from dataclasses import replace

import numpy as np
import pytest

from tracetui.comparison.result import Verdict
from tracetui.report.export import render
from tracetui.report.summary import Message, SettingRow
from tracetui.trace.records import Level, Phase


def test_the_fields_that_scripts_rely_on(diverged):
    assert json.loads(render(diverged, "json")) == {
        "schema": 1,
        "verdict": "diverged",
        "headline": diverged.headline,
        "guarantee": "rerun",
        "checkpoints": [
            {"name": "guarantee", "outcome": "failed", "detail": "rerun is broken"},
            {"name": "fingerprint", "outcome": "failed", "detail": "torch.num_threads differs"},
            {"name": "step", "outcome": "failed", "detail": "step 3"},
            {"name": "layer", "outcome": "failed", "detail": "blocks.1.attn, backward"},
            {"name": "kernel", "outcome": "failed", "detail": "aten.index_put"},
        ],
        "first": {
            "step": 3,
            "rank": 0,
            "phase": "backward",
            "model": "GPT",
            "module": "blocks.1.attn",
            "tensor": "output 0",
            "op": "aten.index_put",
            "kernels": [],
            "source": "train.py:41",
            "inputs_match": True,
            "healed": False,
            "earliest_step": None,
            "distance": None,
            "floor": None,
            "scale": None,
            "explanation": diverged.first.explanation,
            "difference": None,
            "size": None,
            "stats": [],
        },
        "lasting": None,
        "cause": {
            "kind": "nondeterministic-op",
            "confidence": "likely",
            "evidence": diverged.cause.evidence,
            "fix": diverged.cause.fix,
            "snippet": None,
            "rule": "",
            "evidence_details": [],
            "other_rules": [],
            "intended_change": None,
            "proof": None,
        },
        "unstable": [],
        "fingerprint": [
            {"key": "torch.num_threads", "a": 1, "b": 2, "relevance": "may-change-bits"}
        ],
        "ranks": [],
        "spread": None,
        "compared": {
            "steps": 12,
            "ranks": 1,
            "level": "kernel",
            "first_step": 0,
            "last_step": 11,
            "offset": 0,
            "loss_only_steps": 0,
        },
        "runs": [
            {"path": path}
            | dict.fromkeys(["torch", "python", "processor", "commit", "has_changes"])
            for path in ("a.trace", "b.trace")
        ],
        "losses": [],
        "generation": None,
        "training": None,
        "trainings": [],
        "equivalence": None,
        "coverage": {
            **dict.fromkeys(["weights", "elements", "trained_weights"], 0),
            "outputs": 0,
            "output_elements": 0,
            "complete": False,
            "not_compared": [],
        },
        "problems": [],
        "notes": [],
        "waived": [],
        "problem_details": [],
        "note_details": [],
        "waived_details": [],
    }


@pytest.mark.parametrize("verdict", [Verdict.IDENTICAL, Verdict.INCONCLUSIVE])
def test_first_and_cause_are_null_unless_diverged(diverged, verdict):
    document = json.loads(render(replace(diverged, verdict=verdict), "json"))
    assert (document["first"], document["lasting"], document["cause"]) == (None, None, None)


def test_the_root_module_is_empty_and_what_is_not_known_is_null(diverged):
    first = replace(diverged.first, module="", phase=None, op=None, healed=True)
    document = json.loads(render(replace(diverged, first=first, lasting=diverged.first), "json"))
    assert [document["first"][key] for key in ("module", "phase", "op")] == ["", None, None]
    assert document["lasting"].keys() == document["first"].keys()


def test_settings_that_json_has_no_number_for_become_strings(diverged):
    clip = SettingRow("clip", float("nan"), float("-inf"))
    document = json.loads(render(replace(diverged, fingerprint=(clip,)), "json"))
    assert [(each["a"], each["b"]) for each in document["fingerprint"]] == [("nan", "-inf")]


def test_details_carry_their_code_and_values_as_strict_json(diverged):
    data = {
        "ranks": (np.int64(1), 2),
        "level": Level.KERNEL,
        "place": {"phase": Phase.DATA, "norms": [float("inf"), np.float32("nan"), 0.5]},
    }
    message = Message("some-code", "A sentence.", data)
    cause = replace(diverged.cause, rule="a", evidence_details=(message,), other_rules=("b",))
    lists = ("problem_details", "note_details", "waived_details")
    summary = replace(diverged, cause=cause, **dict.fromkeys(lists, (message,)))
    document = json.loads(render(summary, "json"), parse_constant=pytest.fail)
    expected = {
        "code": "some-code",
        "text": "A sentence.",
        "data": {
            "ranks": [1, 2],
            "level": "kernel",
            "place": {"phase": "data", "norms": ["inf", "nan", 0.5]},
        },
    }
    assert [document[name] for name in lists] == [[expected]] * 3
    assert document["cause"]["evidence_details"] == [expected]
    assert (document["cause"]["rule"], document["cause"]["other_rules"]) == ("a", ["b"])
