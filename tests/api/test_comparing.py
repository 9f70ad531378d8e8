import json
import re
import subprocess
import sys
import types
import typing
from pathlib import Path

import pytest

import recorder
import tracetui
from tracetui import api
from tracetui.cli import main
from tracetui.comparison import result
from tracetui.diagnose.result import CauseKind, Confidence, Relevance
from tracetui.report.views import checkpoints
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Level, Phase

ROOT = Path(__file__).parents[2]
TRACES = ROOT / "samples" / "traces"
PAIRS = [*sorted(TRACES.iterdir()), ROOT / "tests" / "golden" / "v1"]


def sides(folder):
    return folder / "a.trace", folder / "b.trace"


def fits(value, annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if typing.is_typeddict(annotation):
        fields = typing.get_type_hints(annotation)
        return (
            isinstance(value, dict)
            and value.keys() == fields.keys()
            and all(fits(value[name], fields[name]) for name in fields)
        )
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is list:
        return type(value) is list and all(fits(each, arguments[0]) for each in value)
    if origin is dict:
        return type(value) is dict and json.loads(json.dumps(value, allow_nan=False)) == value
    if origin is typing.Literal:
        return type(value) is str and value in arguments
    return type(value) is annotation


@pytest.mark.parametrize("folder", PAIRS, ids=lambda folder: folder.name)
def test_the_result_is_the_json_summary_and_has_the_declared_types(folder, capfd):
    summary = tracetui.compare(*sides(folder))
    main([*map(str, sides(folder)), "--format", "json"])
    assert summary == json.loads(capfd.readouterr().out)
    fields = typing.get_type_hints(tracetui.Summary)
    assert summary.keys() == fields.keys()
    assert [name for name in fields if not fits(summary[name], fields[name])] == []


@pytest.mark.parametrize(
    ("owner", "field", "names"),
    [
        ("Summary", "verdict", [each.value for each in result.Verdict]),
        ("Summary", "guarantee", [each.value for each in Guarantee]),
        ("CheckpointJson", "outcome", [each.value for each in checkpoints.CheckpointOutcome]),
        ("FindingJson", "phase", [each.value for each in Phase]),
        ("CauseJson", "kind", [each.value for each in CauseKind]),
        ("CauseJson", "confidence", [each.value for each in Confidence]),
        ("SettingDifferenceJson", "relevance", [each.value for each in Relevance]),
        ("RanksJson", "role", [each.value for each in result.RankRole]),
        ("ComparedJson", "level", [each.label for each in Level]),
    ],
)
def test_every_value_that_a_field_can_take_is_declared(owner, field, names):
    annotation = typing.get_type_hints(getattr(api, owner))[field]
    assert [name for name in names if not fits(name, annotation)] == []


@pytest.mark.parametrize("steps", ["0:3", ":3", (0, 3), range(3)])
def test_steps_narrow_the_comparison(steps):
    summary = tracetui.compare(*sides(TRACES / "lr"), steps=steps)
    assert (summary["verdict"], summary["compared"]["steps"]) == ("identical", 3)


def test_ignore_and_guarantee_are_passed_on():
    summary = tracetui.compare(*sides(TRACES / "healed"), ignore="blocks.0", guarantee="cluster")
    assert (summary["verdict"], summary["guarantee"]) == ("identical", "cluster")


def test_the_assertions_message_is_the_text_summary(capfd):
    tracetui.assert_identical(*sides(TRACES / "identical"))
    with pytest.raises(AssertionError) as failure:
        tracetui.assert_identical(*sides(TRACES / "rng"))
    main([*map(str, sides(TRACES / "rng")), "--format", "text"])
    assert str(failure.value) == capfd.readouterr().out


def test_an_inconclusive_comparison_fails_the_assertion(tmp_path):
    a, b = sides(TRACES / "identical")
    (tmp_path / "cut").write_bytes(b.read_bytes()[:-20])
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        tracetui.assert_identical(a, tmp_path / "cut")


@pytest.mark.parametrize("name", ["missing.trace", "README.md", "docs"])
def test_an_unreadable_trace_raises_trace_error(name):
    with pytest.raises(tracetui.TraceError, match=name):
        tracetui.compare(TRACES / "lr" / "a.trace", ROOT / name)


@pytest.mark.parametrize("bad", [{"steps": "5:2"}, {"guarantee": "always"}, {"ignore": [3]}])
def test_a_bad_argument_raises_value_error(bad):
    with pytest.raises(ValueError):
        tracetui.compare(*sides(TRACES / "lr"), **bad)


def test_importing_the_package_loads_nothing_else():
    code = "import sys, tracetui; print(*(m for m in sys.modules if m.startswith(sys.argv[1])))"
    loaded = subprocess.check_output([sys.executable, "-c", code, "tracetui"], text=True)
    assert loaded.split() == ["tracetui"]


@pytest.mark.parametrize("package", [tracetui, recorder], ids=lambda package: package.__name__)
def test_the_docs_list_the_whole_public_surface(package):
    page = (ROOT / "docs" / "reference" / "interface.md").read_text()
    listed = re.findall(rf"^\| `{package.__name__}\.(\w+)", page, re.MULTILINE)
    assert sorted(listed) == sorted(package.__all__)
    assert all(getattr(package, name) for name in listed)
