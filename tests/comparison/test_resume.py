"""A run restored from a checkpoint at step 4, against the uninterrupted one."""

import copy

import pytest
import torch
from torch import nn

from tests.training import LEVELS, batches, mlp, place, summary_of, update

RESUME_AT = 4


class Job:
    """A run with everything that a checkpoint can lose."""

    def __init__(self):
        student = mlp(tied=nn.Linear(16, 16), twin=nn.Linear(16, 16), drop=nn.Dropout(0.2))
        student.twin.weight = student.tied.weight
        self.model = nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student).eval()})
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=3)
        self.data = batches(8)
        self.make_optimizer()

    def make_optimizer(self):
        self.optimizer = torch.optim.Adam(self.model.student.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 5)

    def run(self, steps):
        student, teacher = self.model.student, self.model.teacher
        for step in steps:
            inputs, targets = self.data[step]
            self.optimizer.zero_grad()
            output = student(inputs)
            with torch.no_grad():
                targets = targets + teacher(inputs)
            self.scaler.scale(nn.functional.mse_loss(output, targets)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.schedule.step()
            with torch.no_grad():
                for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                    slow.lerp_(fast, 0.1)

    def checkpoint(self):
        parts = ("model", "optimizer", "schedule", "scaler")
        saved = {part: copy.deepcopy(getattr(self, part).state_dict()) for part in parts}
        return {**saved, "rng": torch.get_rng_state()}

    def restore(self, saved):
        for part in saved.keys() - {"rng"}:
            getattr(self, part).load_state_dict(saved[part])
        if "rng" in saved:
            torch.set_rng_state(saved["rng"])


def losing(part):
    return lambda job, saved: job.restore({k: v for k, v in saved.items() if k != part})


def rounding_moments(job, saved):
    for state in saved["optimizer"]["state"].values():
        state["exp_avg"] = state["exp_avg"].bfloat16()
    job.restore(saved)


def rounding_weights(job, saved):
    saved["model"] = {name: value.bfloat16() for name, value in saved["model"].items()}
    job.restore(saved)


def rebuilding_teacher(job, saved):
    job.restore(saved)
    job.model.teacher.load_state_dict(job.model.student.state_dict())


def untying(job, saved):
    job.restore(saved)
    twin = job.model.student.twin
    twin.weight = nn.Parameter(twin.weight.detach().clone())
    job.model.teacher.twin.weight = nn.Parameter(job.model.teacher.twin.weight.detach().clone())


def reordering_data(job, saved):
    job.restore(saved)
    job.data[6], job.data[7] = job.data[7], job.data[6]


def trying_a_forward_first(job, saved):
    job.model.student(job.data[0][0])
    job.restore(saved)


@pytest.fixture
def resumed(recorded):
    def record(restore, level, **options):
        torch.manual_seed(0)
        before = Job()
        before.run(range(RESUME_AT))
        saved = before.checkpoint()
        del before

        def second_half(_):
            job = Job()
            restore(job, saved)
            job.run(range(RESUME_AT, 8))

        a = recorded(lambda _: Job().run(range(8)), level, "a")
        return a, recorded(second_half, level, "b", **options)

    return record


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("restore", [Job.restore, trying_a_forward_first])
def test_a_whole_restore_is_identical(resumed, level, restore):
    summary = summary_of(*resumed(restore, level))
    assert summary.verdict == "identical"
    assert (summary.compared.steps, summary.compared.first_step) == (4, RESUME_AT)


@pytest.mark.parametrize("level", ["layer", "kernel"])
@pytest.mark.parametrize(
    ("restore", "expected", "cause"),
    [
        (losing("rng"), (4, "forward", "student.drop"), "rng"),
        (losing("scaler"), (4, "init", None), "state"),
        (losing("optimizer"), (4, "init", "student.fc1"), "state"),
        (losing("schedule"), (5, "optimizer", "student.fc1"), "state"),
        (rounding_moments, (4, "init", "student.fc1"), "state"),
        (rounding_weights, (4, "init", "student.fc1"), "state"),
        (rebuilding_teacher, (4, "init", "teacher.fc1"), "state"),
        (untying, (4, "init", "student.twin"), "state"),
        (reordering_data, (6, "data", "student"), "data"),
    ],
)
def test_what_the_checkpoint_lost_is_the_finding(resumed, level, restore, expected, cause):
    summary = summary_of(*resumed(restore, level))
    found = place(summary.first)
    assert found[:2] == expected[:2]
    assert found[2] == expected[2] or expected[1] == "data"
    assert summary.cause.kind == cause


def test_steps_are_in_the_numbering_of_a_whichever_side_resumed(resumed):
    original, restored = resumed(losing("rng"), "layer")
    assert place(summary_of(restored, original).first) == (0, "forward", "student.drop")


def test_first_step_aligns_without_a_search(resumed):
    summary = summary_of(*resumed(losing("model"), "step", first_step=RESUME_AT))
    assert (summary.first.step, summary.first.phase, summary.compared.offset) == (4, "init", 0)


def test_with_no_state_in_common_the_batches_give_a_guess(resumed):
    def losing_every_bit(job, saved):
        job.restore({"model": {name: value * 1.5 for name, value in saved["model"].items()}})

    summary = summary_of(*resumed(losing_every_bit, "step"))
    assert (summary.first.step, summary.first.phase) == (4, "init")
    assert "a guess" in summary.compared.description


def test_another_seed_is_not_taken_for_a_resume(compared):
    def script(is_b, _):
        torch.manual_seed(int(is_b))
        Job().run(range(8))

    summary = compared(script)
    assert (summary.first.step, summary.compared.offset, summary.cause.kind) == (0, 0, "init")


def test_weights_that_never_loaded_are_found_at_the_step_of_the_resume(resumed):
    summary = summary_of(*resumed(lambda job, saved: None, "layer"))
    assert (*place(summary.first), summary.cause.kind) == (4, "init", "student.fc1", "state")


@pytest.fixture
def resumed_loop(recorded):
    """Compare `loop(parts, steps)` run whole, and resumed through each part's state_dict."""

    def compare(build, loop, level, lose=()):
        torch.manual_seed(0)
        parts = build()
        loop(parts, range(RESUME_AT))
        saved = {name: part.state_dict() for name, part in parts.items() if name not in lose}
        saved = copy.deepcopy(saved)
        del parts

        def second_half(_):
            parts = build()
            for name, state in saved.items():
                parts[name].load_state_dict(state)
            loop(parts, range(RESUME_AT, 8))

        a = recorded(lambda _: loop(build(), range(8)), level, "a")
        return summary_of(a, recorded(second_half, level, "b"))

    return compare


def with_optimizer(model, **others):
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), **others}


@pytest.mark.parametrize("level", LEVELS)
def test_a_module_that_runs_while_the_model_is_built_is_not_the_start(resumed_loop, level):
    def build():
        return with_optimizer(
            mlp(normed=nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)))
        )

    def loop(parts, steps):
        for step in steps:
            update(parts["model"], parts["optimizer"], batches(8)[step])

    assert resumed_loop(build, loop, level).verdict == "identical"


@pytest.mark.parametrize("level", LEVELS)
def test_an_average_that_never_runs_is_part_of_the_starting_state(resumed_loop, level):
    def build():
        model = mlp()
        return with_optimizer(model, average=torch.optim.swa_utils.AveragedModel(model))

    def loop(parts, steps):
        for step in steps:
            update(parts["model"], parts["optimizer"], batches(8)[step])
            parts["average"].update_parameters(parts["model"])

    assert resumed_loop(build, loop, level).verdict == "identical"
    assert place(resumed_loop(build, loop, level, lose=["average"]).first) == (4, "init", "fc1")


def test_a_generator_that_steps_now_and_then_keeps_its_place(resumed_loop):
    def build():
        generator = nn.Linear(8, 8)
        return with_optimizer(
            mlp(), generator=generator, forge=torch.optim.Adam(generator.parameters())
        )

    def loop(parts, steps):
        for step in steps:
            noise, targets = batches(8)[step]
            update(
                parts["model"], parts["optimizer"], (parts["generator"](noise).detach(), targets)
            )
            if step % 3 == 0:
                update(parts["model"], parts["forge"], (parts["generator"](noise), targets))

    assert resumed_loop(build, loop, "layer").verdict == "identical"
