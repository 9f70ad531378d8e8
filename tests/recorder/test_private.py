"""When a PyTorch release moves a private name, the test that fails here says which."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from recorder.torch_compat import eager as private
from recorder.torch_compat import loaders


def test_autograd_numbers_its_nodes_and_names_the_running_one():
    expected, running = private.next_sequence_number(), []
    doubled = torch.ones(1, requires_grad=True) * 2
    assert private.sequence_number(doubled.grad_fn) == expected
    doubled.register_hook(lambda _: running.append((private.current_node(), private.in_backward())))
    doubled.backward()
    assert running == [(doubled.grad_fn, True)]
    assert not private.in_backward()


def test_backward_and_grad_share_one_entry(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.autograd, private.ENGINE_ENTRY, lambda *a, **k: calls.append(a) or ())
    leaf = torch.ones((), requires_grad=True)
    (leaf * 2).backward()
    torch.autograd.grad(leaf * 2, leaf)
    assert len(calls) == 2


def test_a_mode_goes_under_the_users_modes():
    ours, theirs = private.DispatchMode(), private.DispatchMode()
    with theirs:
        private.place_mode(ours, present=True)
        assert private.mode_stack() == [ours, theirs]
    private.place_mode(ours, present=False)
    assert private.mode_stack() == []


def test_stand_ins_are_told_from_real_runs():
    seen = []
    torch.func.vmap(lambda x: seen.append(private.is_tracing()) or x)(torch.ones(2))
    torch.fx.symbolic_trace(lambda x: seen.append(private.is_tracing()) or x)
    with torch._subclasses.FakeTensorMode():
        seen.append(private.is_faking() and private.is_fake(torch.ones(1)))
    assert seen == [True] * 3
    assert not private.is_tracing()


def test_a_module_gives_its_own_tensors():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert list(private.own_parameters(norm)) == ["weight", "bias"]
    assert "running_mean" in private.own_buffers(norm)
    assert private.unsaved_buffers(norm) == {"cache"}
    assert private.children(nn.Sequential(norm)) == {"0": norm}


def test_a_loader_says_when_its_epoch_is_over():
    iterator = iter(DataLoader([1, 2]))
    assert isinstance(iterator, loaders.LoaderIterator)
    assert not loaders.has_workers(iterator)
    spent = [loaders.is_spent(iterator) for _ in iterator]
    assert spent == [False, True]


def test_a_scaler_has_the_same_state_before_and_after_its_first_use():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    before = private.scaler_state(scaler)
    scaler.scale(torch.ones(()))
    assert before == private.scaler_state(scaler) == (8, 0)
