"""What is recorded of saves, loads and modules' lifetimes, and that it changes nothing."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import load, nn, save

from recorder.probes import checkpoints
from recorder.state import final
from tests.training import evaluate, mlp, records_in, steps_in, train
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import CaveatCode
from tracetui.trace.records import Kind, Role
from tracetui.trace.vocabulary import SlotName


def calls_in(path, kind):
    """By whom, and which key."""
    records = [record for step in steps_in(path) for record in records_in(step, kind)]
    assert all("test_checkpoints.py" in record.source for record in records)
    return [(record.inputs[0].text, record.name) for record in records]


def finals_in(path):
    return records_in(open_trace(path).ranks[0].closing(), Kind.FINAL)


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_save_and_load_even_if_imported_by_name(recorded, is_zip):
    def script(_):
        train(steps=1)
        state = {"a": {"b": torch.ones(2)}, "epoch": 3}
        save(state, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
        load(io.BytesIO(file.getvalue()))
        pickle.loads(pickle.dumps(state))

    path = recorded(script)
    assert calls_in(path, Kind.SAVE) == [("torch.save", "a.b"), ("torch.save", "epoch")]
    assert calls_in(path, Kind.LOAD) == [("torch.load", "a.b"), ("torch.load", "epoch")]


def test_a_mapped_file_is_not_read(recorded, tmp_path):
    save({"w": torch.ones(2)}, tmp_path / "w.pt")
    path = recorded(lambda _: (load(tmp_path / "w.pt", mmap=True), train(steps=1)))
    (record,) = records_in(steps_in(path)[0], Kind.LOAD)
    assert (record.name, record.outputs[0].role) == ("w", Role.UNREAD)


def test_safetensors(recorded, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")

    def script(_):
        train(steps=1)
        safetensors.save_file({"file": torch.ones(2)}, tmp_path / "w")
        safetensors.load_file(tmp_path / "w")
        safetensors.load(safetensors.save({"bytes": torch.ones(2)}))
        with safetensors.safe_open(tmp_path / "w", "pt") as file:
            file.get_tensor("file")

    path = recorded(script)
    assert [key for _, key in calls_in(path, Kind.SAVE)] == ["file", "bytes"]
    assert [key for _, key in calls_in(path, Kind.LOAD)] == ["file", "bytes", "file"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoints_are_recorded_once_each(recorded, tmp_path):
    def script(_):
        model = train(nn.Linear(8, 4, bias=False), steps=1)
        dcp.save({"model": model}, checkpoint_id=tmp_path / "now", no_dist=True)
        later = {"later": torch.ones(2)}
        dcp.async_save(later, checkpoint_id=tmp_path / "later", no_dist=True).result()
        dcp.load(later, checkpoint_id=tmp_path / "later", no_dist=True)

    path = recorded(script)
    assert [key for _, key in calls_in(path, Kind.SAVE)] == ["model.weight", "later"]
    assert calls_in(path, Kind.LOAD) == [("torch.distributed.checkpoint", "later")]
    closing = open_trace(path).ranks[0].closing()
    assert [each.name for each in records_in(closing, Kind.SAVE)] == ["model.weight", "later"]


def test_load_state_dict_shows_a_cast_a_missing_key_and_an_unexpected_one(recorded):
    def script(_):
        model = nn.Linear(8, 4)
        given = {"weight": torch.ones(4, 8).double(), "other": torch.ones(1)}
        model.load_state_dict(given, strict=False)
        train(model, steps=1)

    records = records_in(steps_in(recorded(script))[0], Kind.LOAD)
    assert {each.name: [(s.name, s.dtype) for s in each.outputs] for each in records} == {
        "weight": [("value", "float64"), ("held", "float32")],
        "other": [("value", "float32")],
        "bias": [("held", "float32")],
    }


def test_nothing_lives_longer_and_the_hooks_come_off(recorded):
    def script(_):
        model = train(steps=1)
        evaluate(model)
        other = copy.deepcopy(model)
        other.fc1.weight.owner = other
        alive = [weakref.ref(each) for each in (model, model.fc1.weight, other, other.fc1.weight)]
        del model, other
        assert [each() is None for each in alive[:2]] == [True, True]
        gc.collect()
        assert [each() is None for each in alive[2:]] == [True, True]

    names = [(each.model, each.module) for each in finals_in(recorded(script))]
    assert {("Sequential", "fc2"), ("Sequential#2", "fc2")} <= set(names)
    assert not hasattr(nn.Module, "__del__")


def test_a_model_from_before_the_recording_is_read(compared):
    averages = [mlp()]
    averages.append(copy.deepcopy(averages[0]))

    def script(is_b, _):
        evaluate(train(steps=2))
        averages[is_b].fc1.bias.data.add_(1 + is_b)

    assert compared(script).first.tensor == "bias"


def test_extra_state_that_draws_or_raises_changes_nothing(recorded):
    class Drawing(nn.Linear):
        def get_extra_state(self):
            return torch.rand(1) / (self.out_features - 1 or None)

    def script(_, drawn):
        Drawing(8, 1), train(Drawing(8, 4), steps=1)
        drawn.append(torch.rand(1))

    torch.manual_seed(0)
    script(None, drawn := [])
    path = recorded(lambda run: script(run, drawn))
    assert drawn[0] == drawn[1]
    assert "_extra_state" in [each.name for each in finals_in(path)]
    assert any("extra state of Drawing" in each.text for each in open_trace(path).ranks[0].caveats)


def test_loads_past_the_cap_leave_a_caveat_with_its_code(recorded, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoints, "MOST_LOADED", 2)
    file = tmp_path / "sample.pt"
    torch.save(torch.ones(2), file)
    path = recorded(lambda _: ([torch.load(file) for _ in range(3)], train(steps=1)))
    assert [each.code for each in open_trace(path).ranks[0].caveats] == [CaveatCode.LOADS_CAPPED]


def test_many_freed_modules_take_bounded_memory(recorded, monkeypatch):
    monkeypatch.setattr(final, "MOST_FREED", 20)
    path = recorded(
        lambda _: train(steps=30, before_step=lambda _: [nn.PReLU() for _ in range(3)]), "step"
    )
    finals = [
        each for each in finals_in(path) if SlotName.BUILT_AT in {s.name for s in each.inputs}
    ]
    assert len(finals) < 40
    assert "fc1" in {each.module for each in finals}


def test_methods_of_a_module_may_be_hidden_by_attributes(compared):
    def script(is_b, _):
        teacher = torch.jit.freeze(torch.jit.script(nn.Linear(8, 8).eval()))
        model = nn.Linear(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + is_b)
        for name in "parameters", "named_parameters", "modules", "buffers", "state_dict":
            setattr(model, name, {"width": 8})
        model(teacher(torch.ones(8))).sum().backward()
        optimizer.step()

    assert compared(script).first.step == 0


@pytest.mark.slow
def test_a_module_may_be_built_inside_compiled_code(recorded):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.ReLU()

        def forward(self, x):
            return 2 * self.act(x)

    class Net(nn.Linear):
        def forward(self, x):
            return Twice()(super().forward(x))

    path = recorded(lambda _: train(torch.compile(Net(8, 4), backend="eager", fullgraph=True)))
    assert [each.name for each in finals_in(path) if each.model == "Net"] == ["weight", "bias"]


def test_against_a_trace_another_final_state_fails_the_run(recorded, capsys):
    def script(factor):
        model = train(steps=2)
        evaluate(model)
        model.fc1.bias.data.mul_(factor)

    golden = recorded(lambda _: script(1), "step")
    recorded(lambda _: script(1), "step", "same", against=golden, stop_on_divergence=True)
    with pytest.raises(SystemExit):
        recorded(lambda _: script(2), "step", "b", against=golden, stop_on_divergence=True)
    assert "the final state of fc1.bias" in capsys.readouterr().err
