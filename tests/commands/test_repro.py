"""`tracetui repro` on written traces: which files it makes, and what it refuses."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.commands.replayed import ONES, caught, tensor, write_replayed
from tracetui.commands.repro import TEMPLATE

SUM = caught("aten.sum.default", [tensor(ONES)])


def listing(folder="out"):
    return sorted(each.name for each in Path(folder).iterdir())


def test_each_op_gets_a_script_with_its_inputs_earliest_first(call):
    add = replace(caught("aten.add.Tensor", [tensor(ONES), tensor(ONES)]), first_step=5)
    outcome = call("repro", write_replayed([add, SUM]), "-o", "new/out")
    assert (outcome.code, outcome.err) == (0, "")
    assert outcome.out.splitlines() == [
        "new/out/repro.py: aten.sum in head (forward, train.py:9)",
        "new/out/repro_2.py: aten.add in head (forward, train.py:9)",
        "Run: python new/out/repro.py",
    ]
    ends = ("input0.bin", "json", "py")
    assert listing("new/out") == [f"{stem}.{end}" for stem in ("repro", "repro_2") for end in ends]
    assert Path("new/out/repro.input0.bin").read_bytes() == ONES.tobytes()


def test_text_from_the_trace_stays_data(call):
    text = '"""\'; print("code")'
    op = replace(caught("aten.gelu.default", [tensor(ONES)], approximate=text), module=text)
    assert call("repro", write_replayed([op]), "-o", "out").code == 0
    assert Path("out/repro.py").read_bytes() == TEMPLATE.read_bytes()
    assert json.loads(Path("out/repro.json").read_text())["kwargs"] == {"approximate": text}


def test_ranks_share_a_script_from_one_that_kept_the_inputs(call):
    for rank, op in enumerate([replace(SUM, call=None), SUM, SUM]):
        write_replayed([op], rank=rank, world_size=3)
    assert call("repro", "a", "-o", "out").err == ""
    assert len(listing()) == 3
    assert json.loads(Path("out/repro.json").read_text())["caught"]["rank"] == 1


def test_an_op_without_inputs_is_named_and_the_others_are_written(call):
    outcome = call("repro", write_replayed([replace(SUM, op="aten.mm", call=None), SUM]), "-o", "o")
    assert (outcome.code, outcome.out.startswith("o/repro.py: aten.sum")) == (0, True)
    assert "no script for aten.mm in head" in outcome.err


def test_a_trace_with_nothing_to_repeat_says_why(call, write_trace):
    for trace, expected in [
        (write_trace("plain"), "not recorded with --replay"),
        (write_trace("idle", replay=True), "no op was replayed"),
        (write_replayed([], "sound"), "all 40 replayed op calls agreed"),
        (write_replayed([replace(SUM, call=None)], "large"), "its inputs were not kept"),
        (write_replayed([SUM], "unkept", arrays=()), "one of its inputs is not kept"),
    ]:
        assert expected in call("repro", trace, "-o", "out").error
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("kind", "expected"), [(b"PIEC", "inputs is damaged"), (b"RPLY", "what can be read of it")]
)
def test_damage_is_stated(call, kind, expected):
    trace = write_replayed([SUM])
    data = bytearray(trace.read_bytes())
    data[data.index(b"CHNK" + kind) + 30] ^= 1
    trace.write_bytes(data)
    assert expected in call("repro", trace, "-o", "out").error


def with_tensor(**fields):
    return {"args": [{"tensor": {**tensor(ONES)["tensor"], **fields}}]}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"op": "aten.sum.default; x"}, "malformed op name"),
        ({"op": "aten.sum.__class__"}, "malformed op name"),
        ({"op": "mine.sum.default"}, "not an ATen op"),
        ({"op": "aten.save.default"}, "would open a file"),
        ({"op": "aten.from_file.default"}, "would open a file"),
        ({"args": None}, "malformed argument list"),
        ({"args": [{"pickle": "x"}]}, "malformed argument"),
        ({"args": [{}]}, "malformed argument"),
        ({"args": [[{"torch": "os.system"}]]}, "malformed dtype or layout"),
        ({"args": [{"complex": ["1"]}]}, "malformed argument"),
        ({"kwargs": {"a b": 1}}, "malformed keyword"),
        ({"threads": 0}, "malformed thread count"),
        ({"scratch": ["0"]}, "malformed list of scratch"),
        (with_tensor(digest="../x"), "malformed digest"),
        (with_tensor(shape=[-1]), "malformed shape"),
        (with_tensor(strides=[]), "malformed list of strides"),
        (with_tensor(device="cuda:x"), "malformed device"),
    ],
)
def test_a_call_that_is_not_sound_is_refused(call, change, expected):
    trace = write_replayed([replace(SUM, call={**SUM.call, **change})])
    assert expected in call("repro", trace, "-o", "out").error
    assert not Path("out").exists()


def test_a_trace_cannot_name_the_file_that_the_script_reads(call):
    spec = {**tensor(ONES)["tensor"], "file": "mine"}
    trace = write_replayed([caught("aten.add.Tensor", [{"empty": spec}, {"tensor": spec}])])
    assert call("repro", trace, "-o", "out").code == 0
    assert "mine" not in Path("out/repro.json").read_text()


def test_force_replaces_only_the_files_that_it_writes(call):
    trace = write_replayed([SUM])
    Path("out").mkdir()
    Path("out/notes").write_text("mine")
    Path("out/repro.py").symlink_to("notes")
    assert "--force" in call("repro", trace, "-o", "out").error
    assert call("repro", trace, "-o", "out", "--force").code == 0
    assert Path("out/notes").read_text() == "mine"
    assert Path("out/repro.py").read_bytes() == TEMPLATE.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a", "-o DIR"),
        ("a -o -", "need a folder"),
        ("a -o a --force", "a is not a folder"),
        ("a -o a/out", "cannot write a/out"),
        ("b -o out", "no such file"),
    ],
)
def test_a_mistake_gets_one_line(call, arguments, expected):
    write_replayed([SUM])
    assert expected in call("repro", *arguments.split()).error
