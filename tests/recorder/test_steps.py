"""Where steps begin and end, and what each level and option keeps."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import recorder
from recorder.core import steps as open_steps
from tests.training import LEVELS, batches, flip, mlp, place, records_in, steps_in, train, update
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import EndKind
from tracetui.trace.records import Kind, Level

levels = pytest.mark.parametrize("level", LEVELS)


def updated_models(path):
    return [
        sorted({record.model for record in records_in(step, Kind.GRADIENT)})
        for step in steps_in(path)
    ]


@levels
def test_accumulated_batches_make_one_step(recorded, level):
    def script(_):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for at, (inputs, _) in enumerate(DataLoader(batches(6), batch_size=None)):
            model(inputs).sum().backward()
            if at % 3 == 2:
                optimizer.step()

    steps = steps_in(recorded(script, level))
    assert [len(records_in(step, Kind.BATCH)) for step in steps] == [3, 3]
    assert [len(records_in(step, Kind.LOSS)) for step in steps] == [3, 3]


@pytest.mark.parametrize("critic_steps", [1, 3])
def test_a_gan_iteration_is_one_step(recorded, critic_steps):
    def script(_):
        generator, critic = nn.Linear(8, 8), mlp()
        forge, judge = (torch.optim.SGD(each.parameters()) for each in (generator, critic))
        for at, (noise, _) in enumerate(batches(6)):
            critic(generator(noise).detach()).sum().backward()
            judge.step()
            if at % critic_steps == 0:
                critic(generator(noise)).sum().backward()
                forge.step()

    both, critic = ["Linear", "Sequential"], ["Sequential"]
    expected = [both if at % critic_steps == 0 else critic for at in range(6)]
    assert updated_models(recorded(script)) == expected


@levels
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_counts(recorded, level, fused):
    def script(_):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
        for inputs, _ in batches(6):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(inputs).float().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert 0 < optimizer.state[model.fc1.weight]["step"] < 6

    assert [step.complete for step in steps_in(recorded(script, level))] == [True] * 6


@levels
def test_closures_and_subclasses_step_once(recorded, level):
    class Twice(torch.optim.LBFGS):
        def step(self, closure):
            return super().step(closure)

    def script(_):
        model = mlp()
        torch.optim.LBFGS(model.parameters())  # its step() is now hooked too
        optimizer = Twice(model.parameters(), max_iter=3)
        for inputs, _ in batches(3):

            def closure(inputs=inputs):
                optimizer.zero_grad()
                loss = model(inputs).square().mean()
                loss.backward()
                return loss

            optimizer.step(closure)

    steps = steps_in(recorded(script, level))
    assert [len(records_in(step, Kind.LOSS)) for step in steps] == [3, 3, 3]


def test_a_step_that_raised_does_not_swallow_later_ones(recorded):
    def script(_):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        for batch in batches(3):
            update(model, optimizer, batch)

    assert len(steps_in(recorded(script))) == 3


@levels
def test_tensors_that_no_module_holds_are_state(compared, level):
    def script(is_b, _):
        weight = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for step in range(4):
            (weight * (2.0 if is_b and step == 2 else 1.0)).sum().backward()
            optimizer.step()

    summary = compared(script, level)
    assert (summary.first.step, summary.first.phase, summary.compared.steps) == (2, "forward", 4)


@levels
def test_an_inference_loop_steps_by_hand(compared, level):
    def script(is_b, run):
        model = mlp()
        for step, (inputs, _) in enumerate(batches(4)):
            model.act = nn.ReLU() if is_b and step == 2 else nn.Tanh()
            with torch.inference_mode():
                model(inputs)
                run.step()

    summary = compared(script, level)
    assert (summary.first.step, summary.first.healed, summary.compared.steps) == (2, False, 4)


def test_stepping_by_hand_turns_detection_off(recorded):
    def script(run):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for batch in batches(3):
            update(model, optimizer, batch)
            model(batch[0])
            run.step()

    assert [step.complete for step in steps_in(recorded(script))] == [True] * 3


@levels
def test_an_average_that_never_runs_is_state_once_it_changes(compared, level):
    def script(is_b, _):
        model = mlp()
        average = copy.deepcopy(model).requires_grad_(False)

        def follow(step):
            weight = 0.2 if is_b and step == 3 else 0.1
            average.fc2.weight.lerp_(model.fc2.weight.detach(), weight)

        train(model, before_step=follow)

    first = compared(script, level).first
    assert (first.step, first.phase) == (2, "optimizer")


@levels
def test_the_last_state_is_read_though_the_model_is_freed_first(compared, level):
    def script(is_b, _):
        model = train(steps=2)
        if is_b:
            flip(model.fc1.bias)

    assert place(compared(script, level).first) == (1, "optimizer", "fc1")


def test_marks_after_the_update_stay_in_its_step(recorded):
    def script(run):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for batch in batches(2):
            update(model, optimizer, batch)
            run.mark("extras", {"model": model, "epoch": 1, "name": "private text"})

    path = recorded(script, "step")
    for step in steps_in(path):
        (mark,) = records_in(step, Kind.MARK)
        assert mark.phase == "optimizer"
        assert {"value.model.fc1.weight", "value.epoch"} < {slot.name for slot in mark.outputs}
        assert not any(slot.text for slot in mark.outputs)


def test_each_level_holds_the_ones_above_it(recorded):
    kinds = [
        {record.kind for record in steps_in(recorded(lambda _: train(), level))[0].records}
        for level in LEVELS
    ]
    assert kinds[0] < kinds[1] < kinds[2]
    assert kinds[2] - kinds[1] == {Kind.OP}


def test_steps_and_first_step_narrow_the_level(recorded):
    steps = steps_in(recorded(lambda _: train(), "kernel", steps="102:104", first_step=100))
    assert [step.number for step in steps] == list(range(100, 106))
    assert [max(record.level for record in step.records) for step in steps] == [0, 0, 2, 2, 0, 0]
    whole = steps_in(recorded(lambda _: train(), "kernel", "whole"))
    assert [record.name for record in steps[2].records] == [r.name for r in whole[2].records]


def test_only_narrows_to_modules_and_what_they_hold(recorded):
    def script(_):
        train(mlp(block=nn.Sequential(nn.Linear(16, 16), nn.ReLU())))

    step = steps_in(recorded(script, "kernel", only="bl*k"))[1]
    close = [record for record in step.records if record.level > Level.STEP]
    assert {record.module for record in close} == {"block", "block.0", "block.1"}
    assert {record.phase for record in close} == {"forward", "backward", "optimizer"}
    assert len(records_in(step, Kind.GRADIENT)) == 6


@pytest.mark.parametrize("limit", [1, 3])
def test_max_steps_ends_the_run_before_another_update(tmp_path, limit):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(SystemExit) as stop, recorder.record(tmp_path / "a", max_steps=limit):
        for batch in batches(6):
            update(model, optimizer, batch)
    assert stop.value.code == 0
    assert optimizer.state[model.fc1.weight]["step"] == len(steps_in(tmp_path / "a")) == limit
    assert open_trace(tmp_path / "a").ranks[0].ending.kind is EndKind.MAX_STEPS


def test_a_long_step_is_written_in_parts_and_still_compares(compared, monkeypatch):
    monkeypatch.setattr(open_steps, "PART_RECORDS", 100)
    monkeypatch.setattr(open_steps, "MOST_RECORDS", 200)
    held = []

    def script(is_b, run):
        model = train(steps=1)
        for at in range(60):
            with torch.no_grad():
                model(torch.full((8,), float(is_b and at == 50)))
            held.append(len(run._session.buffer))
        train(model, steps=1)

    first = compared(script, "kernel").first
    assert (first.step, first.phase) == (1, "data")
    assert max(held) < 200


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_the_updates_that_a_distributed_checkpoint_makes_are_no_steps(compared, kind):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    saved = []

    def script(is_b, _):
        model = mlp()
        optimizer = kind(model.parameters())
        if is_b:
            weights, moments = saved[1]
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        for batch in batches(4)[2 * is_b :]:
            update(model, optimizer, batch)
            optimizer.zero_grad()
            saved.append(copy.deepcopy(get_state_dict(model, optimizer)))

    summary = compared(script)
    assert (summary.verdict, summary.compared.steps, summary.compared.offset) == ("identical", 2, 2)


def test_an_empty_update_before_training_is_no_step_but_one_by_hand_is(recorded):
    def script(_):
        weight = torch.ones(3, requires_grad=True)
        torch.optim.SGD([weight]).step()
        optimizer = torch.optim.SGD([weight])
        for _ in range(3):
            weight.grad = torch.ones(3)
            optimizer.step()

    assert len(steps_in(recorded(script))) == 3


def test_a_block_with_no_step_holds_the_starting_state(tmp_path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    update(model, optimizer, batches()[0])
    with recorder.record(tmp_path / "a", model, optimizer):
        pass
    (step,) = steps_in(tmp_path / "a")
    assert not step.complete
    for kind in (Kind.STATE, Kind.OPTIMIZER_STATE):
        assert sum(record.phase == "init" for record in records_in(step, kind)) == 4


def test_force_keeps_the_old_trace_until_there_is_a_step(recorded):
    path = recorded(lambda _: train())
    before = path.read_bytes()
    with pytest.raises(ZeroDivisionError), recorder.record(path, force=True):
        mlp()(batches()[0][0]).sum().item() / 0
    assert path.read_bytes() == before


def test_a_job_that_takes_the_path_meanwhile_stops_this_one_before_its_update(tmp_path, capsys):
    model = mlp()
    before = model.fc1.weight.clone()
    with pytest.raises(SystemExit) as stop, recorder.record(tmp_path / "a"):
        (tmp_path / "a").write_text("theirs")
        train(model)
    assert (stop.value.code, (tmp_path / "a").read_text()) == (2, "theirs")
    assert "already exists" in capsys.readouterr().err
    assert torch.equal(model.fc1.weight, before)


@pytest.mark.parametrize("in_hooks", [False, True])
def test_an_optimizer_for_each_parameter_makes_one_step(compared, in_hooks):
    models = []

    def script(is_b, _):
        models.append(model := mlp())
        optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}
        for parameter in optimizers if in_hooks else ():
            parameter.register_post_accumulate_grad_hook(lambda each: optimizers[each].step())
        for inputs, _ in batches(3):
            model(inputs).sum().backward()
            for optimizer in () if in_hooks else optimizers.values():
                optimizer.step()
        if is_b:
            flip(optimizers[model.fc2.bias].state[model.fc2.bias]["exp_avg"])

    assert compared(lambda _, run: script(False, run)).verdict == "identical"
    assert place(compared(script).first) == (2, "optimizer", "fc2")
