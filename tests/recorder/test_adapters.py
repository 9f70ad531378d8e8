"""One file in recorder/adapters is all that an optimizer of another library needs."""

import gc
import importlib
import inspect
import sys
import textwrap
import weakref

import pytest
import torch

import recorder
from recorder import adapters
from tests.training import LEVELS, batches, flip, mlp, place, records_in, steps_in, update
from tracetui.job.traces import open_trace
from tracetui.trace.records import Kind, Phase

LIBRARY = """
import dataclasses
import torch

@dataclasses.dataclass  # and so it has no hash
class ToySGD:
    weights: list
    lr: float = 0.1

    def __post_init__(self):
        self.velocities = [torch.zeros_like(each) for each in self.weights]

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None

    @torch.no_grad()
    def step(self):
        for weight, velocity in zip(self.weights, self.velocities):
            weight -= self.lr * velocity.mul_(0.9).add_(weight.grad)

class Engine:
    def __init__(self, weights):
        self.inner = [torch.optim.Adam([each]) for each in weights]

    def step(self):
        for optimizer in self.inner:
            optimizer.step()
"""
ENGINE_ADAPTER = """
from ..state.updater import Updater
from . import Adapter, OptimizerClass
from .torch_optim import TorchUpdater

class EngineUpdater(Updater):
    def groups(self):
        return [group for each in self.optimizer.inner for group in TorchUpdater(each).groups()]

ADAPTER = Adapter(optimizers=[OptimizerClass("toy", "Engine", "step", EngineUpdater)])
"""


@pytest.fixture(autouse=True)
def toy_files(tmp_path, monkeypatch):
    """The library, and as its adapter the very example that the package's docstring gives."""
    folder = tmp_path / "adapters"
    folder.mkdir()
    example = inspect.getdoc(adapters).partition("a whole adapter:")[2]
    (folder / "toy.py").write_text(textwrap.dedent(example))
    (folder / "toy_engine.py").write_text(ENGINE_ADAPTER)
    (tmp_path / "toy.py").write_text(LIBRARY)
    monkeypatch.setattr(adapters, "__path__", [*adapters.__path__, str(folder)])
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in "toy", "recorder.adapters.toy", "recorder.adapters.toy_engine":
        sys.modules.pop(name, None)


def train_toy(before_step=lambda step, optimizer: None):
    model = mlp()
    optimizer = importlib.import_module("toy").ToySGD(list(model.parameters()))
    for step, batch in enumerate(batches(4)):
        before_step(step, optimizer)
        update(model, optimizer, batch)
    return model, optimizer


@pytest.mark.parametrize("level", LEVELS)
def test_a_plain_class_gets_steps_gradients_updates_and_state(recorded, level):
    steps = steps_in(recorded(lambda _: train_toy(), level))
    assert [step.complete for step in steps] == [True] * 4
    for step in steps:
        assert len(records_in(step, Kind.GRADIENT)) == 4
        assert len(records_in(step, Kind.UPDATE)) == (0 if level == "step" else 4)
        assert "ToySGD group 0" in [record.name for record in records_in(step, Kind.CONTEXT)]
        state = [r for r in records_in(step, Kind.OPTIMIZER_STATE) if r.phase is not Phase.INIT]
        assert [record.outputs[0].name for record in state] == ["velocity"] * 4


def test_equal_runs_are_identical_and_keep_their_bits(compared):
    results = []
    summary = compared(lambda *_: results.append(train_toy()[0].fc1.weight))
    assert (summary.verdict, summary.compared.steps) == ("identical", 4)
    torch.manual_seed(0)
    assert torch.equal(results[0], train_toy()[0].fc1.weight)


def test_a_fault_in_its_state_is_found(compared):
    def script(is_b, _):
        train_toy(lambda step, optimizer: is_b and step == 2 and flip(optimizer.velocities[2]))

    assert place(compared(script).first) == (1, "optimizer", "fc2")


def test_it_can_be_named_and_is_not_kept_alive(tmp_path):
    model, optimizer = train_toy()
    reference = weakref.ref(optimizer)
    gc.disable()
    try:
        with recorder.record(tmp_path / "a", model, {"mine": optimizer}):
            update(model, optimizer, batches()[0])
            del optimizer
            assert reference() is None
    finally:
        gc.enable()
    (step,) = steps_in(tmp_path / "a")
    assert "mine group 0" in [record.name for record in step.records]
    assert len(records_in(step, Kind.OPTIMIZER_STATE)) == 8  # at the start and at the end
    assert open_trace(tmp_path / "a").ranks[0].fingerprint["optimizer.mine.class"] == "toy.ToySGD"


def test_a_library_that_the_script_does_not_use_is_not_imported(recorded):
    recorded(lambda _: None)
    assert "recorder.adapters.toy" in sys.modules and "toy" not in sys.modules


def test_recording_may_start_before_the_librarys_classes_exist(recorded):
    """As under `tracetui record`, when the library is the first to import torch."""
    toy = importlib.import_module("toy")
    kind = vars(toy).pop("ToySGD")
    original = kind.step

    def script(_):
        toy.ToySGD = kind
        train_toy()

    assert len(steps_in(recorded(script))) == 4
    assert kind.step is original


def test_an_update_that_steps_several_torch_optimizers_is_one_step(recorded):
    def script(_):
        model = mlp()
        engine = importlib.import_module("toy").Engine(model.parameters())
        for inputs, _ in batches(3):
            model(inputs).sum().backward()
            engine.step()

    steps = steps_in(recorded(script))
    assert [len(records_in(step, Kind.GRADIENT)) for step in steps] == [4] * 3
    assert sum(bool(each.outputs) for each in records_in(steps[-1], Kind.OPTIMIZER_STATE)) == 4
