"""What a reader who has only the export needs: versions, losses, sizes, and plain words."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tracetui.diagnose.result import Confidence, Evidence
from tracetui.job.traces import open_trace
from tracetui.report.causes.templates import Wording, fill
from tracetui.report.comparison import Comparison
from tracetui.report.export import FORMATS, json_summary, render
from tracetui.report.export.wording import differing_words
from tracetui.report.prefixes import shared_prefix
from tracetui.report.summary import Setup

COMMIT = "0123456789abcdef" * 2 + "01234567"


def flowing(summary, format="text", **options):
    return " ".join(render(summary, format, **options).split())


def with_setups(summary, *setups):
    runs = (replace(run, setup=each) for run, each in zip(summary.runs, setups, strict=True))
    return replace(summary, runs=tuple(runs))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_has_the_version_and_the_losses_that_the_script_saw(recorded, format):
    losses = {}

    def train(side):
        layer = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1 if side == "a" else 0.2)
        for step in range(4):
            optimizer.zero_grad()
            (loss := layer(torch.randn(3, 4)).square().mean()).backward()
            losses[side, step] = loss.item()
            optimizer.step()

    found = Comparison(*(open_trace(recorded(lambda _, s=s: train(s), name=s)) for s in "ab"))
    exported = render(found.summary, format, comparison=found)
    assert torch.__version__ in exported
    if format == "json":
        assert json.loads(exported)["losses"] == [
            {"step": step, "rank": 0, "a": losses["a", step], "b": losses["b", step]}
            for step in (1, 3)
        ]
    else:
        assert all(f"{losses[side, step]:.9g}" in exported for side in "ab" for step in (1, 3))
        assert "--sketch" in exported
        assert "failed" not in exported


def test_a_measured_difference_is_not_called_unmeasured(compared):
    def script(is_b, run):
        nn.Linear(4, 2)(torch.ones(3, 4) + is_b).sum().backward()

    text = flowing(compared(script, record={"sketch": True}))
    assert "relative error 1," in text
    assert "Not measured" not in text


def test_the_set_up_is_given_once_unless_the_runs_differ_in_it(diverged):
    setup = Setup("2.13.0", "3.11.7", "H100", COMMIT, has_changes=False)
    said = "torch 2.13.0, Python 3.11.7, H100, commit 0123456789ab"
    assert flowing(with_setups(diverged, setup, setup)).endswith(f"finished) Made with {said}")
    other = with_setups(diverged, setup, replace(setup, has_changes=True))
    assert f"{said} Run B" in flowing(other)
    assert flowing(other).endswith(f"{said} with uncommitted changes")
    assert [run["commit"] for run in json_summary(other)["runs"]] == [COMMIT] * 2


def test_advice_for_an_unknown_cause_is_not_called_a_fix(diverged):
    cause = replace(diverged.cause, confidence=Confidence.NONE)
    text = render(replace(diverged, cause=cause), "text")
    assert "\nNext step " in text
    assert "Fix" not in text


@pytest.mark.parametrize(
    ("a", "b", "shown"),
    [
        ("python t.py --lr 1 --x", "python t.py --lr 2 --x", ("... --lr 1 ...", "... --lr 2 ...")),
        ("python t.py", "python t.py --resume", ("... t.py", "... t.py --resume")),
        ("python t.py", "torchrun -n 2 t.py", ("python ...", "torchrun -n 2 ...")),
        ("(not set)", "python t.py", ("(not set)", "python t.py")),
    ],
)
def test_text_gives_the_words_in_which_two_commands_differ(a, b, shown):
    assert differing_words(a, b) == shown


@pytest.mark.parametrize(
    ("names", "prefix"),
    [
        (["base_model.model.layers.5.mlp"], "base_model.model."),
        (["base_model.model.text.norm", "base_model.model.vision.norm"], "base_model.model."),
        (["base_model.model.norm", "lm_head"], ""),
        (["transformer.h.11.attn.c_attn"], ""),
        ([], ""),
    ],
)
def test_a_prefix_is_long_and_shared_and_holds_no_index(names, prefix):
    assert shared_prefix(names) == prefix


def test_text_gives_a_long_name_whole_once_and_keeps_code_whole(diverged):
    name = "base_model.model.layers.5"
    first = replace(diverged.first, module=name, explanation=f"{name} differs.")
    cause = replace(diverged.cause, evidence=f"In {name}.mlp.", fix=f"Call `{name}.eval()`.")
    summary = replace(diverged, first=first, cause=cause)
    for said in f"module {name},", " ...layers.5 differs", "In ...layers.5.mlp", f"`{name}.eval()`":
        assert said in flowing(summary)
    assert not any("...layers" in render(summary, each) for each in ("md", "html", "json"))


@pytest.mark.parametrize(
    ("level", "drops", "said"),
    [
        ("layer", True, "from equal input tensors, but the random generator's state differs."),
        ("layer", False, "gave a different result from equal input tensors."),
        ("kernel", True, "state differs. Not read, and so not compared: input 'self'."),
    ],
)
def test_only_inputs_that_were_read_are_called_equal(compared, level, drops, said):
    class Layer(nn.Linear):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x), 0.5 * drops) + self.shift

    def script(is_b, run):
        layer, x = Layer(4, 16), torch.ones(2, 4)
        layer.shift = float(is_b and not drops)
        torch.manual_seed(is_b)
        layer(x).sum().backward()
        torch.optim.SGD(layer.parameters()).step()

    explanation = compared(script, level).first.explanation
    assert explanation.endswith(said)
    assert ("equal" in explanation) == (level == "layer")


def test_notes_of_one_kind_are_one_note(compared):
    def script(is_b, run):
        layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(12)))
        model = nn.ModuleDict({"a_long_shared_name": nn.ModuleDict({"layers": layers})})
        model.forward = partial(
            checkpoint if is_b else lambda f, x, **_: f(x), layers, use_reentrant=False
        )
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        if is_b:
            run.mark("extra", 1)

    summary = compared(script)
    assert summary.verdict == "identical"
    folded, other = summary.note_details
    assert (folded.code, other.code) == ("extra-recomputation", "extra-mark")
    assert folded.data["alike"] + 1 == len(folded.data["names"]) == 13
    assert folded.text.endswith("; likewise ...layers.0, ...layers.1 and 10 more.")


def test_a_sentence_says_that_self_is_an_input_of_its_op():
    evidence = Evidence("some-code", tensor="self")
    worded = fill({"some-code": Wording("{tensor} of aten.mm")}, evidence)
    assert (worded.text, evidence.data["tensor"]) == ("input 'self' of aten.mm", "self")
