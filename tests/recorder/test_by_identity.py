"""The weak table that says where flattened and hand-cut parameters lie."""

import gc
import sys

import torch

from recorder.state.by_identity import ByIdentity


def test_an_entry_goes_with_its_object():
    table, tensor = ByIdentity(), torch.ones(2)
    table[tensor] = "place"
    assert (table[tensor], table.get(torch.ones(2))) == ("place", None)
    del tensor
    assert not table


def test_a_finalizer_in_a_cycle_still_finds_its_entry():
    table, found = ByIdentity(), []

    class Layer(torch.nn.Linear):
        def __del__(self):
            found.append(table.get(self.weight))

    layer = Layer(1, 1)
    layer.cycle, table[layer.weight] = [layer], "place"
    del layer
    gc.collect()
    assert found == ["place"] and not table


def test_a_collection_runs_no_python_that_could_swallow_a_signal():
    table, tensor, calls = ByIdentity(), torch.ones(2), []
    table[tensor] = 1
    gc.collect()
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
    try:
        gc.collect()
    finally:
        sys.setprofile(None)
    assert not [each for each in calls if each.endswith("/by_identity.py")]
