"""Each option does the same as a flag of `tracetui record` and as a keyword of `record()`."""

import inspect
import json
import re
import runpy
import sys
from pathlib import Path

import pytest

import recorder
from tracetui import TraceError

TRAIN = """
import json, sys, torch, recorder

def train():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()

if sys.argv[1:]:
    with recorder.record("a", **json.loads(sys.argv[1])):
        train()
else:
    train()
"""


def flags(keywords):
    for name, value in keywords.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield value


@pytest.fixture(params=["flags", "keywords"])
def record(request, spawn, program, python, in_empty_folder):
    """Train in a new process, and record that in `a`."""
    Path("train.py").write_text(TRAIN)

    def record(**keywords):
        if request.param == "flags":
            return spawn("record", "-o", "a", *flags(keywords), "--", python, "train.py")
        program[:] = [python, "train.py"]
        return spawn(json.dumps(keywords))

    return record


def dumped(call, path):
    outcome = call("dump", path)
    assert outcome.code == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_every_flag_is_a_keyword(call):
    listed = re.findall(r"^  --([a-z-]+)", call("record", "--help").out, re.MULTILINE)
    parameters = inspect.signature(recorder.record).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert {flag.replace("-", "_") for flag in listed} == keywords


def test_the_options_shape_the_trace(record, call, write_trace):
    write_trace("a")
    narrow = {"level": "kernel", "steps": "11:12", "only": "1", "ranks": "0"}
    closer = {"stats": True, "keep": "1", "replay": True}
    run = {"first_step": 10, "max_steps": 3, "run_id": "job-7", "force": True}
    outcome = record(**narrow, **closer, **run, guarantee="resume", deterministic=True)
    assert outcome.code == 0, outcome.err

    header, fingerprint, *lines, ending = dumped(call, "a")
    assert (header["run_id"], header["guarantee"]) == ("job-7", "resume")
    assert fingerprint["settings"]["torch.deterministic_algorithms"] is True
    assert ending["kind"] == "max-steps"
    records = [line for line in lines if line["type"] == "record"]
    assert {each["step"] for each in records if each["complete"]} == {10, 11, 12}
    ops = [each for each in records if each["kind"] == "op"]
    assert {(each["step"], each["module"]) for each in ops} == {(11, "1")}
    (result,) = next(each for each in ops if each["name"].startswith("aten.addmm"))["outputs"]
    assert result["kept"] and result["stats"]["norm"] == pytest.approx(abs(result["value"]))

    alone = call("a", "--format", "json")
    assert (alone.code, json.loads(alone.out)["verdict"]) == (0, "identical")


def test_stop_on_divergence_ends_the_run_with_exit_code_1(record, call, recorded, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    golden = recorded(lambda _: runpy.run_path("train.py"), name="golden")
    outcome = record(against=str(golden), stop_on_divergence=True)  # unseeded, unlike the golden
    assert outcome.code == 1, outcome.err
    assert dumped(call, "a")[-1]["kind"] == "diverged"


def mark_once(value, **options):
    with recorder.record("a", **options) as run:
        run.mark("value", value)
        run.step()


def test_one_run_id_adds_an_attempt_and_another_is_refused(call):
    mark_once(1, run_id="job-7")
    mark_once(2, run_id="job-7")
    with pytest.raises(TraceError, match="another job"):
        mark_once(3, run_id="job-8")
    assert (call("a", "a@2").code, call("a", "a@1").code) == (0, 1)


@pytest.mark.parametrize(("ranks", "level"), [(None, "layer"), ("0,8", "layer"), ([8], "step")])
def test_the_level_is_layer_on_the_chosen_ranks_and_step_on_the_rest(call, ranks, level):
    mark_once(1, ranks=ranks)
    assert dumped(call, "a")[0]["level"] == level
