"""Autograd numbers its nodes by thread, and a device's backward pass has a thread of its own."""

import pytest
import torch

from tests.device.stand_in import DEVICE
from tests.training import batches, mlp
from tracetui.trace.records import Kind

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("way", ["grad", "backward"])
def test_a_gradient_penalty_has_the_modules_that_it_has_on_the_cpu(device, way):
    def script(place):
        model = mlp().to(place)
        inputs = batches(1)[0][0].to(place).requires_grad_()
        level_the_numbers()
        if way == "grad":
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        else:
            model(inputs).sum().backward(create_graph=True)
            slope = inputs.grad
        slope.square().sum().backward()

    def edges(place):
        rank = device.record(lambda run: (script(place), run.step()), "layer", str(place)[:3]).rank
        records = rank.read(0).records
        return sorted((r.kind.value, r.module) for r in records if r.kind in kinds)

    kinds = Kind.GRAD_INPUT, Kind.GRAD_OUTPUT
    assert edges(DEVICE) == edges("cpu")


def level_the_numbers():
    """Bring both threads to one number, as in a new process."""

    def number(*_):
        return torch.autograd._get_sequence_nr()

    def catch_up(_):
        with torch.enable_grad():
            while number() < ours:
                leaf.view(1)
        theirs.append(number())

    leaf, theirs = torch.ones(1, requires_grad=True), []
    root = torch.ones(1, device=DEVICE, requires_grad=True).view(())
    root.register_hook(catch_up)
    ours = number()
    torch.autograd.Variable._execution_engine.run_backward(
        (root,), (torch.ones((), device=DEVICE),), False, False, (), True, True
    )
    while number() < theirs[0]:
        leaf.view(1)
