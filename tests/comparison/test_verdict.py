"""What decides the verdict, what is only a note, and when `identical` is proven."""

import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import recorder
from tests.training import LEVELS, batches, flip, mlp, place, summary_of, train, update
from tracetui.comparison.result import Status
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.summary import NodeKind

levels = pytest.mark.parametrize("level", LEVELS)


def flipping_at(flipped):
    def script(_):
        model = mlp()
        model.act.register_forward_hook(lambda *args: flip(args[2]) if due.pop() else None)
        due = []
        train(model, before_step=lambda step: due.append(step == flipped))

    return script


def test_a_timer_is_a_note(compared):
    def script(is_b, _):
        seconds = torch.zeros((), dtype=torch.float64)
        train(before_step=lambda _: seconds.add_(torch.tensor(time.time(), dtype=torch.float64)))

    summary = compared(script, "kernel")
    assert summary.verdict == "identical"
    assert any("training did not depend on it" in note for note in summary.notes)


@levels
@pytest.mark.parametrize("no_grad", [True, False])
def test_an_extra_eval_pass_is_a_note_and_hides_nothing(compared, level, no_grad):
    def script(is_b, _, fault=False):
        model = mlp(drop=nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters())
        held_out = DataLoader(batches(9)[6:], batch_size=None, generator=torch.Generator())
        for step, batch in enumerate(DataLoader(batches(), batch_size=None)):
            update(model, optimizer, (batch[0] + (fault and is_b and step == 3), batch[1]))
            if is_b and step % 2 == 0:
                with torch.set_grad_enabled(not no_grad):
                    for inputs, _ in held_out:
                        model.eval()(inputs).mean().item()
                model.train()

    summary = compared(script, level)
    assert (summary.verdict, summary.compared.steps) == ("identical", 6)
    assert any(note.startswith("Only B called Sequential") for note in summary.notes)
    faulty = compared(lambda is_b, run: script(is_b, run, fault=True), level)
    assert (faulty.first.step, faulty.first.phase) == (3, "data")


@levels
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_on_one_side_is_identical(compared, level, reentrant):
    class Block(nn.Module):
        def __init__(self, recomputes):
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.GELU())
            self.recomputes = recomputes

        def forward(self, x):
            if self.recomputes:
                return checkpoint(self.inner, x, use_reentrant=reentrant)
            return self.inner(x)

    assert compared(lambda is_b, _: train(mlp(block=Block(is_b))), level).verdict == "identical"


@levels
def test_garbage_that_nothing_reads_is_not_a_divergence(compared, level):
    class Padded(nn.Module):
        def __init__(self, garbage):
            super().__init__()
            self.garbage = garbage
            self.register_buffer("scratch", self.uninitialised(16))
            self.register_buffer("unused", self.uninitialised(4), persistent=False)

        def uninitialised(self, *shape):
            memory = torch.empty(shape)
            memory.numpy().fill(self.garbage)
            return memory

        def forward(self, x):
            self.scratch.copy_(x[0].detach())
            padded = self.uninitialised(9, 16)
            padded[:5] = x
            padded[torch.tensor([5])] = self.scratch
            return padded[torch.arange(1, 6)]

    assert compared(lambda is_b, _: train(mlp(pad=Padded(is_b))), level).verdict == "identical"


@levels
def test_an_unsaved_buffer_is_the_origin_once_something_reads_it(compared, level):
    class Scale(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.register_buffer("factor", torch.full((16,), factor), persistent=False)

        def forward(self, x):
            return x * self.factor

    first = compared(lambda is_b, _: train(mlp(scale=Scale(1.0 + is_b))), level).first
    assert place(first) == (0, "init", "scale")


@levels
def test_ignore_waives_and_says_so(compared, level):
    def script(is_b, run):
        train(before_step=lambda step: run.mark("throughput", float(is_b and step > 1)))

    assert compared(script, level).first.tensor == "throughput"
    summary = compared(script, level, ignore=["through*", "typo"])
    assert summary.verdict == "identical"
    assert "--ignore" in summary.headline
    assert summary.waived[0].startswith("through*: throughput")
    assert summary.waived[1] == "typo: matched no difference."


def test_ignoring_a_module_does_not_hide_what_it_feeds(recorded):
    a, b = recorded(flipping_at(None)), recorded(flipping_at(2), name="b")
    assert summary_of(a, b, ignore=["act"]).first.step == 2


@pytest.mark.parametrize(("ours", "theirs"), [("step", "kernel"), ("kernel", "layer")])
def test_levels_compare_at_the_one_they_share(recorded, ours, theirs):
    a = recorded(flipping_at(None), ours)
    equal = summary_of(a, recorded(flipping_at(None), theirs, "b"))
    assert equal.verdict == "identical"
    assert equal.compared.level.label == min(ours, theirs, key=LEVELS.index)
    first = summary_of(a, recorded(flipping_at(2), theirs, "b")).first
    assert (first.step, first.op) == (2, None)


def test_narrowed_traces_compare_where_both_looked(recorded):
    a = recorded(flipping_at(None), "kernel", only="fc*")
    assert summary_of(a, recorded(flipping_at(None), "kernel", "b")).verdict == "identical"
    summary = summary_of(a, recorded(flipping_at(2), "kernel", "b"))
    assert (summary.first.step, summary.first.module) == (2, None)
    assert "for fc*" in summary.compared.description


def test_a_matching_prefix_is_inconclusive_unless_steps_names_it(recorded):
    data = batches(6)

    def script(steps):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for batch in data[:steps]:
            update(model, optimizer, batch)

    a, b = recorded(lambda _: script(6)), recorded(lambda _: script(4), name="b")
    assert summary_of(a, b).verdict == "inconclusive"
    assert "--steps 0:4" in summary_of(a, b).problems[0]
    assert summary_of(a, b, steps=(0, 4)).verdict == "identical"
    assert summary_of(a, b, steps=(0, 5)).verdict == "inconclusive"
    assert summary_of(a, b, steps=(10, 12)).verdict == "inconclusive"


def test_steps_looks_only_inside_its_range(recorded):
    a, b = recorded(flipping_at(None)), recorded(flipping_at(2), name="b")
    assert summary_of(a, b, steps=(0, 2)).verdict == "identical"
    later = summary_of(a, b, steps=(4, 6))
    assert (later.first.step, later.first.phase) == (4, "init")
    assert "before step 4" in later.cause.evidence


@pytest.mark.parametrize(
    "script", [lambda _: None, lambda _: mlp()(torch.ones(8)).sum().backward()]
)
def test_traces_without_steps_are_never_identical(recorded, script, capsys):
    assert summary_of(recorded(script), recorded(script, name="b")).verdict == "inconclusive"
    assert "holds no step" in capsys.readouterr().err


def test_a_difference_before_a_crash_stands(recorded, tmp_path):
    def crash(module, inputs):
        if len(calls) == 3:
            raise ValueError("NaN")

    a, calls = recorded(lambda _: train()), []
    torch.manual_seed(0)
    with pytest.raises(ValueError, match="NaN"), recorder.record(tmp_path / "b.trace"):
        model = mlp()
        model.act.register_forward_hook(lambda *args: flip(args[2]) if len(calls) == 3 else None)
        model.fc2.register_forward_pre_hook(crash)
        train(model, before_step=calls.append)
    summary = summary_of(a, tmp_path / "b.trace")
    assert place(summary.first) == (2, "forward", "act")
    assert summary.runs[1].ending == "raised ValueError"


def test_damage_is_never_a_divergence_and_never_a_proof(recorded, tmp_path):
    a = recorded(lambda _: train())
    whole, damaged = a.read_bytes(), tmp_path / "damaged.trace"
    for at in range(500, len(whole), 97):
        for data in whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]:
            damaged.write_bytes(data)
            summary = summary_of(a, damaged, verify=True)
            assert summary.verdict == "inconclusive"
            assert summary.problems


def test_a_divergence_before_the_cut_stands(recorded):
    a, b = recorded(flipping_at(None)), recorded(flipping_at(2), name="b")
    b.write_bytes(b.read_bytes()[:-60])
    summary = summary_of(a, b)
    assert place(summary.first) == (2, "forward", "act")
    assert summary.problems


def test_the_tree_leads_to_the_origin_and_shows_the_rest_as_downstream(recorded):
    a, b = recorded(flipping_at(None), "kernel"), recorded(flipping_at(2), "kernel", "b")
    comparison = Comparison(open_trace(a), open_trace(b))
    assert [(each.start, each.stop, each.status) for each in comparison.stretches(0)] == [
        (0, 2, Status.EQUAL),
        (2, 3, Status.ORIGIN),
        (3, 6, Status.DOWNSTREAM),
    ]
    path = [comparison.tree(2, 0)]
    while path[-1].children:
        (child,) = [each for each in path[-1].children if each.status is Status.ORIGIN]
        path.append(child)
    assert [node.label for node in path] == ["step 2", "forward", "act", "aten.tanh"]
    assert [node.kind for node in path] == list(NodeKind)[:4]
    assert path[0].children[-1].status is Status.DOWNSTREAM
    assert comparison.tree(1, 0).status is Status.EQUAL
    assert comparison.tree(3, 0).status is Status.DOWNSTREAM
