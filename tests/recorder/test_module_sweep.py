"""PyTorch's own samples of every layer: recorded against unrecorded.

A layer gives its ops what the samples of single ops lack: views of weights that require a gradient
where none is computed, and fused kernels that are chosen by the grad mode and the strides.
"""

import copy
import functools

import pytest
import torch
from torch.utils._pytree import tree_map_only

import recorder
from tests.recorder.test_opinfo_sweep import bits, tensors_in
from tests.training import records_in, steps_in
from tracetui.trace.records import Kind

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_thread")]

SAMPLES_PER_LAYER = 4
GRAD_MODES = {
    "training": torch.enable_grad,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}


def reversed_strides(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "reversed": reversed_strides,
    "with gaps": lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
}


@functools.cache
def samples(training):
    from torch.testing._internal.common_modules import module_db

    found = []
    for info in module_db:
        if torch.float32 not in info.dtypes:
            continue
        torch.manual_seed(0)
        made = info.module_inputs_func(info, "cpu", torch.float32, training, training)
        usable = [each for each in made if each.forward_input is not None]
        for each in usable[:: -max(1, len(usable) // SAMPLES_PER_LAYER)][:SAMPLES_PER_LAYER]:
            built, given = each.constructor_input, each.forward_input
            layer = info.module_cls(*built.args, **built.kwargs).train(training)
            found.append((layer, (given.args, given.kwargs)))
    return found


def outcome(layer, sample, mode, layout, autocast):
    def laid_out(tensor):
        return LAYOUTS[layout](tensor.detach().clone()).requires_grad_(tensor.requires_grad)

    layer, (args, kwargs) = copy.deepcopy(layer), tree_map_only(torch.Tensor, laid_out, sample)
    torch.manual_seed(0)
    try:
        with GRAD_MODES[mode](), torch.autocast("cpu", enabled=autocast):
            results = tensors_in(layer(*args, **kwargs))
        if roots := [each for each in results if each.grad_fn]:
            torch.autograd.backward(roots, [torch.randn_like(each) for each in roots])
    except (RuntimeError, ValueError) as error:  # not every sample suits every setting
        return type(error)
    leaves = [*layer.parameters(), *tensors_in((args, kwargs))]
    return [*results, *layer.buffers(), *(each.grad for each in leaves if each.grad is not None)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", GRAD_MODES)
def test_recording_changes_no_result_of_a_layer(mode, layout, autocast, tmp_path):
    cases, recorded = samples(mode == "training"), []
    expected = [outcome(*case, mode, layout, autocast) for case in cases]
    with recorder.record(tmp_path / "a", level="kernel") as run:
        for case in cases:
            recorded.append(outcome(*case, mode, layout, autocast))
            run.step()

    def read(found):
        return list(map(bits, found)) if isinstance(found, list) else found

    changed = [
        repr(layer)
        for (layer, _), plain, seen in zip(cases, expected, recorded, strict=True)
        if read(plain) != read(seen)
    ]
    assert changed == []
    assert sum(isinstance(each, list) for each in expected) > 0.9 * len(cases)
    steps = steps_in(tmp_path / "a")
    assert sum(bool(records_in(step, Kind.OP)) for step in steps) > 0.9 * len(cases)
