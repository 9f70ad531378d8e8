"""What `--every` reads, and what it leaves."""

import pytest
import torch

import recorder
from recorder.tensors.reader import SlotReader
from tests.training import LEVELS, batches, mlp, records_in, steps_in, train, update
from tracetui.trace.records import Kind, Level
from tracetui.trace.vocabulary import RecordName


def read_whole(path):
    return [step.number for step in steps_in(path) if step.records[-1].name != RecordName.LOSS_ONLY]


def with_state(path):
    return [step.number for step in steps_in(path) if records_in(step, Kind.STATE)]


@pytest.mark.parametrize("level", LEVELS)
def test_it_reads_the_first_step_every_nth_and_the_last_state(recorded, level):
    models = []
    path = recorded(lambda run: models.append(train(steps=11)), level, every=4)
    assert (read_whole(path), with_state(path)) == ([0, 4, 8], [0, 4, 8, 10])
    for step in steps_in(path):
        assert records_in(step, Kind.LOSS) and records_in(step, Kind.INPUT)
        assert bool(records_in(step, Kind.GRADIENT)) == (step.number % 4 == 0)
        assert step.level is (Level.STEP if step.number % 4 else Level[level.upper()])
    torch.manual_seed(0)
    assert all(map(torch.equal, models[0].parameters(), train(steps=11).parameters()))


def test_an_unread_step_digests_its_batch_and_its_loss_alone(recorded, monkeypatch):
    names, original = {}, SlotReader.read

    def read(reader, name, *args, **kwargs):
        names.setdefault(current[-1], []).append(name)
        return original(reader, name, *args, **kwargs)

    current = [None]
    monkeypatch.setattr(SlotReader, "read", read)
    recorded(lambda run: train(steps=8, before_step=current.append), every=5)
    assert names[3] == ["input 0", "loss"]


def test_it_counts_by_the_steps_numbers_and_knows_the_last_of_max_steps(tmp_path):
    path = tmp_path / "a.trace"
    with pytest.raises(SystemExit), recorder.record(path, every=4, first_step=6, max_steps=9):
        train(steps=12)
    assert read_whole(path) == [6, 8, 12, 14]


def test_named_steps_are_all_read_with_the_state_that_they_start_from(recorded):
    path = recorded(lambda run: train(steps=12), every=10, steps="4:6")
    assert (read_whole(path), with_state(path)) == ([0, 4, 5, 10], [0, 3, 4, 5, 10, 11])


def test_a_step_that_saves_and_a_last_step_ended_by_hand_have_their_state(recorded, tmp_path):
    def script(run):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, batch in enumerate(batches(7)):
            update(model, optimizer, batch)
            if step == 2:
                torch.save(model.state_dict(), tmp_path / "checkpoint")
            run.step()

    assert with_state(recorded(script, every=10)) == [0, 2, 7]


def test_the_last_state_of_a_loop_with_no_optimizer_outlasts_its_model(recorded):
    def script(run):
        model = mlp()
        for inputs, _ in batches(3):
            model(inputs).sum().backward()
            model.fc2.bias.data -= model.fc2.bias.grad
            run.step()

    assert with_state(recorded(script, every=10)) == [0, 3]


@pytest.mark.parametrize("options", [{"every": 0}, {"every": "2"}, {"every": 2, "sketch": True}])
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match="every"):
        recorder.record(tmp_path / "a.trace", **options)
