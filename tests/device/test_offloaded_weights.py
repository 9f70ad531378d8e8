"""Weights that are copied in on a side stream, and waited for just before their layer runs."""

import pytest
import torch

from tests.device.stand_in import DEVICE
from tests.training import batches, mlp, update

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("way", ["pre-hook", "forward"])
def test_a_weight_is_not_read_before_the_library_has_waited_for_it(device, way):
    def script(run):
        model, side = mlp().to(DEVICE), torch.cuda.Stream()
        layer = model.fc2.requires_grad_(False)
        on_host, forward = torch.ones(4, 16).pin_memory(), layer.forward

        def prefetch(*_):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                layer.weight.data.copy_(on_host, non_blocking=True)

        def wait(*_):
            torch.cuda.current_stream().wait_stream(side)

        model.act.register_forward_pre_hook(prefetch)
        if way == "pre-hook":
            layer.register_forward_pre_hook(wait)
        else:
            layer.forward = lambda x: wait() or forward(x)
        optimizer = torch.optim.SGD(model.fc1.parameters(), lr=0.1, foreach=False)
        update(model, optimizer, [each.to(DEVICE) for each in batches(1)[0]])

    weights = {
        record.module: digest
        for _, record, slot, digest in device.check(script, "layer").slots()
        if record.kind.value == "input" and slot.name == "weight"
    }
    assert weights["fc1"] is not None and weights["fc2"] is None
