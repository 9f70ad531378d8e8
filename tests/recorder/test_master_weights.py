"""An optimizer that steps a torch one over a flat buffer of master weights, as ZeRO's does."""

import pytest
import torch

import tracetui
from recorder import adapters
from recorder.state.updater import OptimizerGroup, Updater
from recorder.tensors.pieces import flat_piece
from tests.training import batches, flip, mlp, place, records_in, steps_in
from tracetui.trace.records import Kind
from tracetui.trace.vocabulary import SlotName


class FlatOptimizer:
    """It halves the gradients, and steps its inner optimizer once for each layer."""

    def __init__(self, model):
        self.layers = [list(each.parameters()) for each in (model.fc1, model.fc2)]
        self.masters = [flat(each).float().requires_grad_() for each in self.layers]
        self.inner = [torch.optim.SGD([each], lr=0.1) for each in self.masters]

    @torch.no_grad()
    def step(self):
        for layer, master, inner in zip(self.layers, self.masters, self.inner, strict=True):
            master.grad = flat(each.grad for each in layer).float() / 2
            inner.step()
            for parameter, part in zip(
                layer, master.split([p.numel() for p in layer]), strict=True
            ):
                parameter.copy_(part.view_as(parameter)).grad = None


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


class FlatUpdater(Updater):
    has_inner_optimizer = True

    def pieces(self, of):
        pairs = zip(self.optimizer.layers, self.optimizer.masters, strict=True)
        return {
            parameter: flat_piece(of(master), at, parameter.shape, "0")
            for (weight, bias), master in pairs
            for parameter, at in ((weight, 0), (bias, weight.numel()))
            if of(master) is not None
        }

    def groups(self):
        return [OptimizerGroup(each, {}) for each in self.optimizer.layers]

    def state(self):
        pieces = self.pieces(lambda master: master)
        return {parameter: {SlotName.MASTER_WEIGHT: each} for parameter, each in pieces.items()}

    def gradient(self, parameter):
        return self.pieces(lambda master: master.grad).get(parameter)

    def stepped_by(self, inner):
        return set(map(id, self.optimizer.layers[self.optimizer.inner.index(inner.optimizer)]))


@pytest.fixture(autouse=True)
def adapter(monkeypatch):
    own = adapters.Adapter(
        [adapters.OptimizerClass(__name__, "FlatOptimizer", "step", FlatUpdater)]
    )
    monkeypatch.setattr("recorder.wiring.find_adapters", lambda: [*adapters.find_adapters(), own])


def train(dtype=torch.float32, plain=False, after_step=lambda step, optimizer: None):
    model = mlp().to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1) if plain else FlatOptimizer(model)
    for step, (inputs, _) in enumerate(batches(3)):
        model.zero_grad()
        (model(inputs.to(dtype)).sum() / (2 if plain else 1)).backward()
        optimizer.step()
        after_step(step, optimizer)


def gradients(step):
    slots = [(record, slot) for record in step.records for slot in record.inputs + record.outputs]
    pairs = zip(slots, step.digests.tolist(), strict=True)
    return [(r.module, r.name, digest) for (r, _), digest in pairs if r.kind is Kind.GRADIENT]


def test_gradients_are_those_that_the_inner_optimizer_gets(recorded):
    ours = steps_in(recorded(lambda _: train()))
    plain = steps_in(recorded(lambda _: train(plain=True), name="plain"))
    assert len(ours) == 3
    assert list(map(gradients, ours)) == list(map(gradients, plain))
    assert {record.module for record in records_in(ours[1], Kind.STATE)} == {"fc1", "fc2"}


def test_a_change_in_a_master_weight_has_its_parameters_name(compared):
    def script(is_b, _):
        train(torch.bfloat16, after_step=lambda step, o: is_b and step == 2 and flip(o.masters[1]))

    assert place(compared(script).first) == (2, "optimizer", "fc2")


@pytest.mark.parametrize(
    "dtype, verdict", [(torch.float32, "identical"), (torch.bfloat16, "inconclusive")]
)
def test_reshard_against_a_run_with_no_master_weights(recorded, dtype, verdict):
    a = recorded(lambda _: train(dtype))
    b = recorded(lambda _: train(dtype, plain=True), name="b")
    assert tracetui.compare(a, b, guarantee="reshard")["verdict"] == verdict
    assert tracetui.compare(b, a, guarantee="reshard")["verdict"] == verdict
