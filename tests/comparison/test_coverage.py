"""`identical` is earned by what was read on both sides, and every summary says what that was."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import tracetui
from tests.training import LEVELS, batches, evaluate, mlp, summary_of, train, update
from tracetui.job.paths import claim
from tracetui.report import export
from tracetui.store.reading.reader import RankTrace
from tracetui.store.writing.writer import StepEnd
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.trace.records import Kind, Level, Phase, Placement, Record, Role, Slot

WEIGHT = Slot("parameter", Role.TENSOR, "float32", (2, 3), "cpu")
FREED, EMPTY = WEIGHT._replace(role=Role.UNREAD), WEIGHT._replace(shape=(0,))


def codes(summary):
    return [each["code"] for each in summary["problem_details"]]


def omitted(summary):
    keys = "reason", "side", "blocks_identical", "names"
    return [tuple(each[key] for key in keys) for each in summary["coverage"]["not_compared"]]


def written(path, slot_of, ranks=1, steps=3):
    """A run that trains `body`, and holds `head` as `slot_of(rank, step)` says."""

    def record(kind, module, slot):
        return Record(kind, Phase.OPTIMIZER, Level.STEP, "weight", "Net", module, outputs=(slot,))

    for rank in range(ranks):
        writer = claim(path, Header("job", Level.STEP, rank, ranks), force=False)
        for step in range(steps):
            records = (
                record(Kind.GRADIENT, "body", WEIGHT._replace(name="gradient")),
                record(Kind.STATE, "body", WEIGHT),
                record(Kind.STATE, "head", slot_of(rank, step)),
            )
            digests = np.array([7, step + 1, rank + 1], np.uint64)
            writer.write(step, Level.STEP, records, digests, StepEnd.COMPLETE)
        writer.close(Ending(EndKind.FINISHED))
    return path


def pair_of(tmp_path, slot_of, **sizes):
    return [written(tmp_path / side, slot_of, **sizes) for side in "ab"]


@pytest.mark.parametrize("level", LEVELS)
def test_weights_and_elements_are_counted_once(recorded, level):
    def script(_):
        model = mlp(norm=nn.BatchNorm1d(16), same=nn.Linear(16, 16), again=nn.Linear(16, 16))
        model.again.weight = model.same.weight
        model.fc1.requires_grad_(False)
        model.device_probe = nn.Parameter(torch.empty(0))
        sizes[:] = [each.numel() for each in train(model, steps=2).parameters() if each.numel()]

    sizes = []
    summary = tracetui.compare(recorded(script, level, "a"), recorded(script, "layer", "b"))
    found = summary["coverage"]
    assert (summary["verdict"], found["complete"], found["not_compared"]) == ("identical", True, [])
    assert (found["weights"], found["elements"]) == (len(sizes), sum(sizes))
    assert found["trained_weights"] == len(sizes) - 2


@pytest.mark.parametrize("form", ["text", "md", "html"])
@pytest.mark.parametrize("slot", [WEIGHT, FREED])
def test_every_export_states_the_coverage(tmp_path, form, slot):
    text = " ".join(export.render(summary_of(*pair_of(tmp_path, lambda *_: slot)), form).split())
    text = text.replace("\\", "")
    whole, part = "2 weights (12 elements).", "Not compared: 1 weight not read (head.weight)."
    assert (whole if slot is WEIGHT else part) in text


@pytest.mark.parametrize("slot", [FREED, EMPTY])
def test_a_weight_that_was_not_read_rules_out_identical_by_name(tmp_path, slot):
    pair = pair_of(tmp_path, lambda *_: slot)
    summary = tracetui.compare(*pair)
    assert (summary["verdict"], codes(summary)) == ("inconclusive", ["weights-unread"])
    assert omitted(summary) == [("unread", None, True, ["head.weight"])]
    assert "head.weight" in summary["headline"]
    waived = tracetui.compare(*pair, ignore="head")
    assert (waived["verdict"], omitted(waived)[0][2]) == ("identical", False)


def test_the_side_that_did_not_read_it_is_named(tmp_path):
    a, b = written(tmp_path / "a", lambda *_: WEIGHT), written(tmp_path / "b", lambda *_: FREED)
    assert omitted(tracetui.compare(a, b)) == [("unread", "B", True, ["head.weight"])]


def test_a_weight_that_only_the_last_rank_lost_at_the_last_step_is_found(tmp_path):
    pair = pair_of(tmp_path, lambda *at: FREED if at == (5, 2) else WEIGHT, ranks=6)
    assert codes(tracetui.compare(*pair)) == ["weights-unread"]


@pytest.mark.parametrize(
    ("slot_of", "elements"),
    [
        (lambda rank, _: WEIGHT._replace(placement=Placement((12, 3), (2 * rank, 0), "0-5")), 36),
        (lambda rank, _: WEIGHT, 36),
        (lambda rank, _: WEIGHT if rank == 5 else EMPTY, 6),
    ],
)
def test_shards_add_up_and_copies_count_once(tmp_path, slot_of, elements):
    found = tracetui.compare(*pair_of(tmp_path, slot_of, ranks=6))["coverage"]
    assert (found["complete"], found["weights"], found["elements"]) == (True, 2, 6 + elements)


def test_equal_ranks_cost_one_step_of_one_side_each(tmp_path, monkeypatch):
    pair, read, reads = pair_of(tmp_path, lambda *_: WEIGHT, ranks=6, steps=200), RankTrace.read, []
    monkeypatch.setattr(RankTrace, "read", lambda *it: reads.append(it[0].header.rank) or read(*it))
    monkeypatch.setattr("tracetui.comparison.ranks.replicas.MOST_RANKS_READ_IF_FINISHED", 0)
    assert tracetui.compare(*pair)["verdict"] == "identical"
    assert reads.count(5) == 1


@pytest.mark.parametrize("level", LEVELS)
def test_empty_stand_ins_of_sharded_weights_prove_nothing(recorded, level):
    def script(run):
        model = nn.Linear(8, 4, bias=False)
        shard = model.weight.data
        for inputs, _ in batches(2):
            model.weight.data = shard
            shard -= torch.autograd.grad(model(inputs).sum(), model.weight)[0]
            model.weight.data = torch.empty(0)
            run.step()

    summary = tracetui.compare(*(recorded(script, level, side) for side in "ab"))
    assert (summary["verdict"], codes(summary)) == ("inconclusive", ["weights-unread"])


@pytest.mark.parametrize(("learns", "verdict"), [(True, "inconclusive"), (False, "identical")])
def test_a_model_of_one_run_alone_is_needed_if_it_is_trained(recorded, learns, verdict):
    def script(is_b):
        model = mlp()
        probe = nn.Linear(8, 4, bias=False).requires_grad_(learns) if is_b else None
        weights = [*model.parameters(), *(probe.parameters() if is_b else ())]
        optimizer = torch.optim.SGD(weights, lr=0.1)
        for batch in batches(2):
            if is_b and learns:
                probe.weight.grad = torch.ones(4, 8)
            elif is_b:
                evaluate(probe)
                probe.weight.mul_(0.5)
            (model(batch[0]) - batch[1]).square().mean().backward()
            optimizer.step()

    a, b = (recorded(lambda _, side=side: script(side == "b"), name=side) for side in "ab")
    summary = tracetui.compare(a, b)
    assert summary["verdict"] == verdict
    assert omitted(summary) == [("unpaired", "B", learns, ["Linear.weight"])]


def test_what_is_saved_is_a_result_too(recorded):
    def script(run):
        total = 0
        for inputs, _ in DataLoader(batches(2), batch_size=None):
            total = total + inputs.sum(0)
            run.step()
        torch.save({"total": total}, io.BytesIO())

    summary = tracetui.compare(*(recorded(script, name=side) for side in "ab"))
    assert (summary["verdict"], summary["coverage"]["output_elements"]) == ("identical", 8)


def test_outputs_that_pair_with_nothing_on_either_side_are_a_gap(recorded):
    def script(run, last):
        model = mlp()
        last(model(torch.ones(8)))
        run.step()

    a = recorded(lambda run: script(run, nn.Tanh()), name="a")
    summary = tracetui.compare(a, recorded(lambda run: script(run, nn.ReLU()), name="b"))
    assert omitted(summary) == [("no-output", None, True, ["ReLU", "Tanh"])]


def test_equal_batches_alone_prove_nothing(recorded):
    def script(run):
        for _ in DataLoader(batches(2), batch_size=None):
            run.step()

    summary = tracetui.compare(*(recorded(script, name=side) for side in "ab"))
    assert (summary["verdict"], codes(summary)) == ("inconclusive", ["nothing-compared"])


@pytest.mark.parametrize("level", LEVELS)
def test_with_no_training_the_outputs_are_the_proof(recorded, level):
    def script(run):
        model = mlp()
        for _ in range(2):
            evaluate(model)
            run.step()

    summary = tracetui.compare(*(recorded(script, level, side) for side in "ab"))
    found = summary["coverage"]
    assert summary["verdict"] == "identical"
    assert (found["trained_weights"], found["outputs"], found["output_elements"]) == (0, 1, 4)


@pytest.mark.parametrize(
    ("kind", "code"), [(Kind.INPUT, "outputs-not-compared"), (Kind.LOSS, "no-trained-weights")]
)
def test_weights_that_never_change_prove_nothing(tmp_path, kind, code):
    flags = (Slot(name, Role.VALUE, "bool") for name in ("training", "grad enabled"))
    records = (
        Record(kind, Phase.FORWARD, Level.STEP, "Net", "Net", "", inputs=(*flags,)),
        Record(Kind.STATE, Phase.OPTIMIZER, Level.STEP, "weight", "Net", "", outputs=(WEIGHT,)),
    )
    for side in "ab":
        writer = claim(tmp_path / side, Header("job", Level.STEP), force=False)
        for step in range(3):
            writer.write(step, Level.STEP, records, np.ones(3, np.uint64), StepEnd.COMPLETE)
        writer.close(Ending(EndKind.FINISHED))
    summary = tracetui.compare(tmp_path / "a", tmp_path / "b")
    assert (summary["verdict"], codes(summary)) == ("inconclusive", [code])


def test_a_model_that_is_trained_and_freed_in_mid_run_is_counted(recorded):
    def script(_):
        for model in map(copy.deepcopy, [mlp(), nn.Linear(8, 4), mlp()]):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for batch in batches(3):
                update(model, optimizer, batch)

    summary = tracetui.compare(*(recorded(script, "step", side) for side in "ab"))
    assert summary["coverage"]["trained_weights"] >= 6
