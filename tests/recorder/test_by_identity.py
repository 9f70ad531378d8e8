"""The weak table that says where flattened and hand-cut parameters lie."""

import gc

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
