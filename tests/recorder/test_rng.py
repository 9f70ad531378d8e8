import io
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import recorder


def own_generators():
    return {
        "torch": torch.Generator().manual_seed(1),
        "python": random.Random(2),
        "pcg": np.random.default_rng(3),
        "philox": np.random.Generator(np.random.Philox(4)),
        "legacy": np.random.RandomState(5),
    }


def draw(own):
    # Normals come in pairs, so an odd number of them leaves a spare one in the state.
    return [
        *(torch.randn(1).item(), random.gauss(0, 1), np.random.randn()),
        torch.randn(1, generator=own["torch"]).item(),
        own["python"].gauss(0, 1),
        *(own[name].normal() for name in ("pcg", "philox", "legacy")),
    ]


def through_a_checkpoint(state):
    file = io.BytesIO()
    torch.save({"rng": state}, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="meta")["rng"]


@pytest.mark.parametrize("carry", [through_a_checkpoint, lambda s: json.loads(json.dumps(s))])
def test_every_generator_goes_on_where_it_was_saved(carry):
    own = own_generators()
    draw(own)
    state = carry(recorder.rng_state(own))
    expected = [draw(own), draw(own)]
    fresh = own_generators()
    recorder.set_rng_state(state, fresh)
    assert [draw(fresh), draw(fresh)] == expected


def test_saving_draws_nothing():
    assert recorder.rng_state() == recorder.rng_state()


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        ({"x": random.Random()}, {}, "pass it in `generators`"),
        ({}, {"x": random.Random()}, "holds no generator 'x'"),
        ({"x": random.Random()}, {"x": torch.Generator()}, "'x' does not fit"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(saved, given, message):
    state = recorder.rng_state(saved)
    draw(own_generators())
    before = recorder.rng_state()
    with pytest.raises(ValueError, match=message):
        recorder.set_rng_state(state, given)
    assert recorder.rng_state() == before


def test_other_things_are_refused_by_name():
    with pytest.raises(ValueError, match=r"not a result of recorder\.rng_state"):
        recorder.set_rng_state(torch.get_rng_state())
    with pytest.raises(TypeError, match="'x' is a int"):
        recorder.rng_state({"x": 3})
    with pytest.raises(TypeError, match="dict of names"):
        recorder.rng_state([torch.Generator()])


def test_accelerators_are_saved_once_in_use_and_started_to_be_restored(monkeypatch, capsys):
    devices, started = [torch.Generator().manual_seed(n) for n in (1, 2)], []
    backend = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: bool(started),
        init=lambda: started.append(True),
        device_count=lambda: len(devices),
        get_rng_state=lambda device: devices[device].get_state(),
        set_rng_state=lambda state, device: devices[device].set_state(state),
    )
    monkeypatch.setattr(torch, "npu", backend, raising=False)
    assert "npu:0" not in recorder.rng_state()["states"] and not started

    backend.init()
    state = recorder.rng_state()
    expected = torch.rand(3, generator=devices[0])
    started.clear()
    devices.pop()
    recorder.set_rng_state(state)
    assert torch.equal(torch.rand(3, generator=devices[0]), expected)
    assert "npu:1 are not restored" in capsys.readouterr().err
