"""Names are spelled as format version 1 has them, read back, and specified."""

import re
from pathlib import Path

import pytest

from tracetui.job.traces import open_trace
from tracetui.trace import vocabulary as words
from tracetui.trace.records import Kind, Level, Phase, Record, Role, Slot
from tracetui.trace.vocabulary import SlotName, StateType

ROOT = Path(__file__).parents[2]
PAGE = next((ROOT / "docs").rglob("format.md")).read_text("utf-8")
SPECIFIED = set(re.findall(r"`([^`]+)`", PAGE.partition("## Vocabulary")[2].split("\n## ")[0]))

TENSOR = Slot("input 0", Role.TENSOR, "float32", (2,))
TRAINING = Slot("training", Role.VALUE, "bool")
GRAD_ENABLED = Slot("grad enabled", Role.VALUE, "bool")
RNG = Slot("rng", Role.VALUE, "hash")


def record(kind, *inputs, outputs=(), name="Net"):
    return Record(kind, Phase.FORWARD, Level.LAYER, name, inputs=inputs, outputs=outputs)


def test_the_format_page_has_every_name():
    spaces = words, words.RecordName, words.CollectiveName, SlotName, words.ValueType
    names = {
        value
        for space in spaces
        for key, value in vars(space).items()
        if key.isupper() and not key.startswith("_") and isinstance(value, str)
    }
    names |= {
        words.tie_text("NAME"),
        words.with_ordinal("NAME", 2),
        words.group_name("OPTIMIZER", "G"),
        words.unowned_parameter_name("G", "P"),
    }
    assert {each for each in names if not {each, words.numbered(each, "N")} & SPECIFIED} == set()


@pytest.mark.parametrize(
    ("spelled", "on_disk", "parts"),
    [
        (words.numbered(SlotName.OUTPUT, 1), "output 1", ("output", 1, "")),
        (words.numbered(SlotName.INPUT, 0) + ".a 1[2]", "input 0.a 1[2]", ("input", 0, ".a 1[2]")),
        (words.loss_name(0), "loss", ("loss", None, "")),
        (words.loss_name(2), "loss 2", ("loss", 2, "")),
        (words.share_name("input gradient", 1, 1), "input gradient", ("input gradient", None, "")),
        (words.share_name("x", 2, 3), "x 2 of 3", ("x", 2, "")),
        ("betas[1]", "betas[1]", ("betas", None, "[1]")),
        ("", "", ("", None, "")),
    ],
)
def test_a_slots_name_splits_into_what_spelled_it(spelled, on_disk, parts):
    assert spelled == on_disk
    assert words.split_name(spelled) == parts


def test_ties_groups_and_draws_are_read_back():
    tie = Slot("parameter", Role.VALUE, "text", text=words.tie_text("embed.weight"))
    assert (tie.text, words.tied_to(tie)) == ("tied to embed.weight", "embed.weight")
    assert words.tied_to(tie._replace(name="value")) is None

    label = words.with_ordinal("my group 7", 2)
    group = record(Kind.CONTEXT, name=words.group_name(label, 1))
    assert (group.name, words.parameter_group(group)) == ("my group 7#2 group 1", (label, 1))
    assert words.without_ordinal(label) == words.with_ordinal("my group 7", 1)
    assert words.parameter_group(group._replace(kind=Kind.MARK)) is None

    draw = Slot("a.py:3", Role.VALUE, "hash", text=words.draw_text("aten.normal_", (2, 3)))
    assert (draw.text, words.drawing_op(draw)) == ("aten.normal_ [2, 3]", "aten.normal_")


def test_only_state_has_a_state_type():
    part = Slot("unsaved buffer.indices", Role.TENSOR, "int64")
    assert words.state_type(record(Kind.STATE), part) is StateType.UNSAVED_BUFFER
    assert words.state_type(record(Kind.OPTIMIZER_STATE), part._replace(name="buffer")) is None


def test_an_argument_does_not_shadow_what_the_recorder_adds():
    held = Slot("rng", Role.HELD, "uint8", (8,))
    call = record(Kind.INPUT, TENSOR, TRAINING, RNG, GRAD_ENABLED, TRAINING, held, RNG)
    assert words.find_added(call, SlotName.TRAINING) == 4
    assert words.find_added(call, SlotName.RNG) == 6
    assert words.find_added(call, SlotName.GRAD_ENABLED) is None
    assert [at for at in range(7) if words.is_added(call, at)] == [4, 6]

    op = record(Kind.OP, TENSOR, TRAINING, RNG._replace(dtype="int"))
    assert not any(words.is_added(op, at) for at in range(3))
    assert words.find_added(record(Kind.OUTPUT, outputs=(held, RNG)), SlotName.RNG) == 1


def test_every_call_in_a_released_trace_has_its_flags():
    paths = sorted((ROOT / "tests" / "golden").rglob("*.trace"))
    ranks = [rank for path in paths if path.is_file() for rank in open_trace(path).ranks.values()]
    steps = [rank.read(int(rank.index["step"][0])) for rank in ranks]
    calls = [each for step in steps for each in step.records if each.kind is Kind.INPUT]
    assert calls
    for call in calls:
        assert words.find_added(call, SlotName.TRAINING) is not None
        assert (words.find_added(call, SlotName.GRAD_ENABLED) is None) == call.nested


def test_a_recorded_training_argument_does_not_shadow_the_modules_mode(recorded):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def forward(self, x, training, rng):
            return x

    def script(run):
        Net().eval()(torch.ones(2), training=True, rng=7)
        run.step()

    step = open_trace(recorded(script)).first_rank.read(0)
    at = next(at for at, each in enumerate(step.records) if each.kind is Kind.INPUT)
    call, start = step.records[at], sum(len(r.inputs) + len(r.outputs) for r in step.records[:at])
    flags = [at for at, slot in enumerate(call.inputs) if slot.name == SlotName.TRAINING]
    assert [step.digests[start + at] for at in flags] == [1, 0]
    assert words.find_added(call, SlotName.TRAINING) == flags[1]
    assert call.inputs[words.find_added(call, SlotName.RNG)].dtype == "hash"
