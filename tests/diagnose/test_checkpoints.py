"""What became of each piece of state in a checkpoint. A printed fix is applied as printed."""

import copy
import io
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.diagnose.jobs import fit, job, line, loading, plain_step, weights_and_optimizer, wins
from tests.training import LEVELS, batches, mlp, summary_of, update

STEPS, RESUME_AT = 4, 2


def saving(*names):
    return lambda job: {name: getattr(job, name).state_dict() for name in names}


both_saved = saving("model", "optimizer")


@pytest.fixture
def resume(recorded, explained):
    """A run that is not recorded writes the checkpoint. `.fixed()` runs the snippet too."""

    def record(
        build,
        step=plain_step,
        save=both_saved,
        load=weights_and_optimizer,
        level="step",
        kind="state",
    ):
        def run(numbers, restore=lambda job: None):
            torch.manual_seed(0)
            made = build()
            restore(made)
            for number in numbers:
                step(made, number)
            return made

        def apply(snippet, without, made, checkpoint):
            lines = (each for each in snippet.splitlines() if without not in each)
            names = {"checkpoint": checkpoint, "torch": torch}
            exec("\n".join(lines), vars(made) | names)

        def resumed(save=save, load=load, snippet=""):
            old, file = run(range(RESUME_AT)), io.BytesIO()
            checkpoint = save(old)
            apply(snippet, "# on resume", old, checkpoint)
            torch.save(checkpoint, file)
            file.seek(0)
            del old

            def restore(made):
                checkpoint = torch.load(file)
                load(made, checkpoint)
                apply(snippet, "# when saving", made, checkpoint)

            b = recorded(lambda _: run(range(RESUME_AT, STEPS), restore), level, "b")
            return summary_of(a, b)

        a = recorded(lambda _: run(range(STEPS)), level, "a")
        cause = explained(resumed())
        assert cause.kind == kind
        return SimpleNamespace(
            cause=cause,
            says=lambda *words: all(each in cause.evidence for each in words),
            fixed=lambda: resumed(snippet=cause.snippet).verdict == "identical",
            is_fixed_by=lambda **changed: resumed(**changed).verdict == "identical",
        )

    return record


def test_moments_that_were_never_saved(resume):
    found = resume(job, save=saving("model"), load=loading("model"))
    assert found.says("starts with no state", "never saved")
    assert found.cause.confidence == "shown"
    assert found.fixed()


def test_moments_that_were_saved_and_not_loaded(resume):
    found = resume(job, load=loading("model"))
    assert found.says("saved and not loaded", "`optimizer.state.0.exp_avg`")
    assert "when saving" not in found.cause.snippet
    assert found.fixed()


@pytest.mark.slow
def test_an_optimizer_that_was_built_again_after_its_load(resume):
    def load(job, checkpoint):
        weights_and_optimizer(job, checkpoint)
        job.optimizer = torch.optim.Adam(job.model.parameters())

    found = resume(job, load=load)
    assert found.says("the optimizer that steps is another")
    assert found.fixed()


def test_weights_that_were_saved_in_half_precision(resume):
    def save(job):
        checkpoint = both_saved(job)
        checkpoint["model"]["fc2.weight"] = checkpoint["model"]["fc2.weight"].half()
        return checkpoint

    found = resume(job, save=save)
    assert found.says("cast on the way", "`model.fc2.weight` as float16")
    assert found.cause.fix == "Save it as float32."
    assert found.is_fixed_by(save=both_saved)


@pytest.mark.slow
def test_weights_that_were_cast_after_they_were_read(resume):
    def load(job, checkpoint):
        job.optimizer.load_state_dict(checkpoint["optimizer"])
        state = checkpoint["model"]
        job.model.load_state_dict(state | {"fc1.bias": state["fc1.bias"].bfloat16()})

    where = line("job.model.load_state_dict")
    assert resume(job, load=load).says("cast on the way", f"{where} loads it as bfloat16")


class WideMomentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            state["momentum"] = 0.9 * state.get("momentum", 0) + each.grad.double()
            each -= self.param_groups[0]["lr"] * state["momentum"]


def test_state_that_the_optimizer_casts_as_it_loads(resume):
    def build():
        model = mlp()
        return SimpleNamespace(model=model, optimizer=WideMomentum(model.parameters()))

    found = resume(build)
    assert found.says("turns its float64 into float32")
    assert found.fixed()


def test_keys_that_a_lenient_load_passes_over(resume):
    def save(job):
        state = {k.replace("fc2.", "head."): v for k, v in job.model.state_dict().items()}
        return both_saved(job) | {"model": state}

    def load(job, checkpoint):
        job.model.load_state_dict(checkpoint["model"], strict=False)
        job.optimizer.load_state_dict(checkpoint["optimizer"])

    def load_as_printed(job, checkpoint):
        load(job, checkpoint)
        exec(found.cause.snippet, {"model": job.model, "state": checkpoint["model"]})

    found = resume(job, save=save, load=load)
    assert found.says("given it as `head.weight`, looks for `fc2.weight`")
    assert found.is_fixed_by(load=load_as_printed)


def with_average():
    made = job()
    made.ema = copy.deepcopy(made.model).requires_grad_(False)
    return made


def distil(job, number):
    inputs = batches()[number][0]
    update(job.model, job.optimizer, (inputs, job.ema(inputs) + 1))
    for slow, fast in zip(job.ema.parameters(), job.model.parameters(), strict=True):
        slow.lerp_(fast.detach(), 0.1)


def test_an_average_that_was_loaded_and_overwritten(resume):
    load_all = loading("model", "optimizer", "ema")

    def load(job, checkpoint):
        load_all(job, checkpoint)
        job.ema.load_state_dict(job.model.state_dict())

    found = resume(with_average, distil, saving("model", "optimizer", "ema"), load)
    assert found.says("overwritten afterwards, at ", line("job.ema.load_state_dict"))
    assert "state_dict()" not in found.cause.snippet
    assert found.is_fixed_by(load=load_all)


@pytest.mark.parametrize(("saved", "words"), [((), "never saved"), (("ema",), "and not loaded")])
@pytest.mark.slow
def test_an_average_that_was_rebuilt_from_the_model(resume, saved, words):
    def load(job, checkpoint):
        weights_and_optimizer(job, checkpoint)
        job.ema.load_state_dict(checkpoint["model"])

    found = resume(with_average, distil, saving("model", "optimizer", *saved), load)
    assert found.says(words)
    assert found.fixed()


@pytest.mark.parametrize("level", ["step", "kernel"])
def test_a_head_that_was_initialised_after_the_load(resume, level):
    def load(job, checkpoint):
        weights_and_optimizer(job, checkpoint)
        nn.init.normal_(job.model.fc2.weight)

    found = resume(job, load=load, level=level)
    assert found.says("overwritten afterwards")
    if level == "kernel":
        assert found.says(line("nn.init.normal_"))
        assert found.cause.confidence == "shown"
    else:
        assert found.cause.confidence == "likely"
        assert "--level kernel" in found.cause.snippet


@pytest.mark.slow
def test_each_piece_has_its_own_fate(resume):
    def load(job, checkpoint):
        job.model.load_state_dict(checkpoint["model"])
        job.model.fc2.load_state_dict(nn.Linear(16, 4).state_dict())

    found = resume(job, save=saving("model"), load=load)
    assert found.says("fc2.weight and fc2.bias. It was loaded at", "more. It was never saved")


@pytest.mark.slow
def test_a_checkpoint_that_was_not_seen_is_not_said_to_lack_anything(cause_of_resume):
    cause = cause_of_resume(job, plain_step, loading("model"), level="step")
    assert "saved" not in cause.evidence


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.slow
def test_a_library_that_reads_by_key_does_not_show_what_was_saved(cause_of_resume, tmp_path):
    from torch.distributed import checkpoint

    def restore(job, saved):
        state = {"model": job.model.state_dict()}
        checkpoint.load(state, checkpoint_id=tmp_path / "saved", no_dist=True)

    def step(job, number):
        plain_step(job, number)
        if number == 2 and not (tmp_path / "saved").exists():
            checkpoint.save(both_saved(job), checkpoint_id=tmp_path / "saved", no_dist=True)

    assert "It was not loaded" in cause_of_resume(job, step, restore, level="step").evidence


def test_master_weights(resume):
    def build():
        model = mlp().bfloat16()
        masters = [each.detach().float().requires_grad_() for each in model.parameters()]
        return SimpleNamespace(model=model, masters=masters, optimizer=torch.optim.Adam(masters))

    def step(job, number):
        job.model.zero_grad()
        job.model(batches()[number][0].bfloat16()).float().square().mean().backward()
        for master, weight in zip(job.masters, job.model.parameters(), strict=True):
            master.grad = weight.grad.float()
        job.optimizer.step()
        for master, weight in zip(job.masters, job.model.parameters(), strict=True):
            weight.data.copy_(master)

    def load(job, checkpoint):
        weights_and_optimizer(job, checkpoint)
        for master, weight in zip(job.masters, job.model.parameters(), strict=True):
            master.data.copy_(weight)

    found = resume(build, step, load=load)
    assert found.says("master weights", "bfloat16", "never saved")
    assert "model.state_dict()" not in found.cause.snippet
    assert found.fixed()


@pytest.mark.slow
def test_a_scaler_that_was_saved_and_not_loaded(resume):
    def build():
        return job(scaler=torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=2))

    def step(job, number):
        job.optimizer.zero_grad()
        job.scaler.scale(job.model(batches()[number][0]).sum()).backward()
        job.scaler.step(job.optimizer)
        job.scaler.update()

    found = resume(build, step, saving("model", "optimizer", "scaler"))
    assert found.says("holds it as `scaler.scale`")
    assert found.fixed()


def scheduled(made=None):
    made = made or job()
    made.scheduler = torch.optim.lr_scheduler.LambdaLR(made.optimizer, lambda n: (n + 1) / 8)
    return made


def scheduled_step(job, number):
    plain_step(job, number)
    job.earlier = copy.deepcopy(all_saved(job))
    job.scheduler.step()


all_saved = saving("model", "optimizer", "scheduler")
all_loaded = loading("model", "optimizer", "scheduler")


@pytest.mark.slow
def test_a_scheduler_that_was_never_saved(resume):
    found = resume(scheduled, scheduled_step)
    assert found.says("holds no scheduler's state")
    assert found.fixed()


def test_a_checkpoint_from_before_the_schedulers_step(resume):
    found = resume(scheduled, scheduled_step, lambda job: job.earlier, all_loaded)
    assert found.says("as `optimizer.param_groups.0.lr`", "saved before the scheduler stepped")
    assert "load" not in found.cause.fix + found.cause.snippet
    assert found.is_fixed_by(save=all_saved)


@pytest.mark.parametrize("overwrite", [scheduled, lambda job: job.scheduler.step()])
@pytest.mark.slow
def test_a_rate_that_a_scheduler_overwrites_after_the_load(resume, overwrite):
    def load(job, checkpoint):
        all_loaded(job, checkpoint)
        overwrite(job)

    found = resume(scheduled, scheduled_step, all_saved, load)
    assert found.says("overwritten afterwards") and not found.says("not restored")
    assert found.fixed()


@pytest.mark.slow
def test_a_late_scheduler_whose_rate_changes_only_later(resume, monkeypatch):
    monkeypatch.setitem(globals(), "STEPS", 5)

    def build():
        made = job()
        made.scheduler = torch.optim.lr_scheduler.MultiStepLR(made.optimizer, [3])
        return made

    found = resume(build, scheduled_step, lambda job: job.earlier, all_loaded)
    assert found.says("missed a step", "before the scheduler stepped")
    assert found.cause.confidence == "likely"
    assert found.is_fixed_by(save=all_saved)


@pytest.mark.parametrize(("is_saved", "words"), [(False, "never saved"), (True, "as `state`")])
@pytest.mark.slow
def test_the_generator_of_a_dropout(resume, is_saved, words):
    def save(job):
        return both_saved(job) | ({"state": torch.get_rng_state()} if is_saved else {})

    found = resume(lambda: job(mlp(drop=nn.Dropout())), save=save, level="layer", kind="rng")
    assert found.says(words)
    assert ("when saving" in found.cause.snippet) != is_saved  # the checkpoint at hand will do
    assert found.fixed()


@pytest.mark.slow
def test_tied_weights_that_a_load_replaced(resume):
    def build():
        model = mlp(one=nn.Linear(16, 16), two=nn.Linear(16, 16))
        model.two.weight = model.one.weight
        return SimpleNamespace(model=model)

    def step(job, number):
        job.optimizer = vars(job).get("optimizer") or torch.optim.SGD(job.model.parameters(), 0.1)
        plain_step(job, number)

    def load(job, checkpoint):
        job.model.load_state_dict(checkpoint["model"], assign=True)

    found = resume(build, step, saving("model"), load)
    assert found.says("tied to one.weight in A only")
    assert found.fixed()


@pytest.mark.slow
def test_a_generator_that_the_update_draws_from(recorded, explained):
    def script(steps, snippet="", checkpoint=None):
        torch.manual_seed(0)
        model, generator = mlp(), torch.Generator().manual_seed(0)
        names = {"generator": generator, "checkpoint": checkpoint}
        if steps.start:
            model.load_state_dict(checkpoint["model"])
            exec(re.sub(".*# when saving", "", snippet), names)
        for number in steps:
            model.zero_grad()
            model(batches()[number][0]).square().mean().backward()
            with torch.no_grad():
                for each in model.parameters():
                    each -= each.grad * torch.rand(each.shape, generator=generator)
        if checkpoint is not None and not steps.start:
            checkpoint["model"] = model.state_dict()
            exec(re.sub(".*# on resume", "", snippet), names)

    def resumed(snippet=""):
        script(range(RESUME_AT), snippet, checkpoint := {})
        rest = range(RESUME_AT, STEPS)
        return summary_of(a, recorded(lambda _: script(rest, snippet, checkpoint), "kernel", "b"))

    a = recorded(lambda _: script(range(STEPS)), "kernel")
    cause = explained(resumed())
    assert cause.kind == "rng"
    assert resumed(cause.snippet).verdict == "identical"


class Ramp(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.mean = function, 0, torch.zeros(16)

    def forward(self, x):
        self.calls += 1
        return self.function(self, x)


def ramped(function, **more):
    return lambda: job(mlp(ramp=Ramp(function), **more))


@pytest.mark.parametrize("level", LEVELS)
@wins("attribute")
def test_a_counter_in_a_module(resume, level):
    found = resume(ramped(lambda self, x: x * (self.calls / 8)), level=level)
    assert found.says("`ramp.calls` is 2 in A and 0 in B", "never saved")
    assert found.cause.confidence == "likely"
    assert found.fixed()


@pytest.mark.slow
def test_a_counter_that_matters_only_later(resume):
    found = resume(ramped(lambda self, x: x * 2 if self.calls > 3 else x), level="layer")
    assert found.says("`ramp.calls` is 3 in A and 1 in B")


@pytest.mark.parametrize("level", ["step", "layer"])
@pytest.mark.slow
def test_a_counter_that_only_the_backward_pass_reads(resume, level):
    def reverse(self, x):
        x = x.clone()
        x.register_hook(lambda gradient, calls=self.calls: gradient * (calls / 8))
        return x

    assert resume(ramped(reverse), level=level).says("`ramp.calls` is 2 in A and 0 in B")


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.slow
def test_a_counter_in_a_loss_with_no_weights(resume, level):
    def step(job, number):
        job.optimizer.zero_grad()
        job.loss(job.model(batches()[number][0])).backward()
        job.optimizer.step()

    def build():
        return job(loss=Ramp(lambda self, x: (x - self.calls / 8).square().mean()))

    assert resume(build, step, level=level).says("Ramp's attribute `calls` is 2 in A")


@wins("attribute-read")
def test_a_counter_that_an_op_is_given(resume):
    found = resume(ramped(lambda self, x: x * (self.calls - 1)), level="kernel")
    assert found.says("aten.mul", "is given that value")
    assert found.cause.confidence == "shown"


def test_a_plain_tensor_at_the_default_level(resume):
    def centre(self, x):
        self.calls, self.mean = 0, 0.5 * (self.mean + x.detach().mean(0))
        return x - self.mean

    found = resume(ramped(centre), level="layer")
    assert found.says("attribute `ramp.mean` differs")
    assert found.fixed()


@pytest.mark.parametrize("level", ["step", "layer"])
@pytest.mark.slow
def test_a_counter_that_nothing_reads_is_not_blamed(cause_of_resume, resumed_traces, level):
    build = ramped(lambda self, x: x, drop=nn.Dropout())
    cause = cause_of_resume(build, plain_step, weights_and_optimizer, level=level)
    assert cause.kind == "rng"
    whole = resumed_traces(build, plain_step, loading("model", "optimizer", "rng"), level)
    assert summary_of(*whole).verdict == "identical"


def test_a_number_that_the_loop_sets_before_each_pass_is_not_lost(cause_of_resume):
    def step(job, number):
        job.model.ramp.calls = 10 * number
        job.scale.append(1.5)
        plain_step(job, number)

    def build():
        scale = []
        return job(mlp(ramp=Ramp(lambda self, x: x * sum(scale))), scale=scale)

    assert (
        "calls" not in cause_of_resume(build, step, weights_and_optimizer, level="layer").evidence
    )


def test_a_fresh_run_is_not_told_to_load_anything(compared, explained):
    def script(is_b, snippet=""):
        made = job()
        for each in made.model.parameters() if is_b else ():
            zeros = {name: torch.zeros_like(each) for name in ("exp_avg", "exp_avg_sq")}
            made.optimizer.state[each] = {"step": torch.tensor(9.0), **zeros}
        exec(snippet, dict(vars(made)))
        fit(made.model, batches(2), made.optimizer)

    cause = explained(compared(lambda is_b, _: script(is_b), "step"))
    assert cause.evidence.startswith("Only B's optimizer starts with state")
    assert "load" not in cause.fix + cause.snippet
    assert compared(lambda is_b, _: script(is_b, cause.snippet), "step").verdict == "identical"


@pytest.mark.slow
def test_fresh_optimizers_that_are_built_apart(cause_of):
    def script(is_b):
        model = mlp()
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=is_b / 2)
        fit(model, batches(2), optimizer)

    cause = cause_of(script, "step")
    assert cause.kind == "config"
    assert "load" not in cause.fix + cause.snippet


def test_starting_weights_from_a_file(cause_of, tmp_path):
    torch.manual_seed(5)
    torch.save(mlp().state_dict(), tmp_path / "weights.pt")

    def script(is_b):
        model = mlp()
        if is_b:
            model.load_state_dict(torch.load(tmp_path / "weights.pt"))
        fit(model, batches(1))

    evidence = cause_of(script, "step").evidence
    assert evidence.startswith("B reads fc1.weight from a file at")
    assert evidence.endswith(f"{line('torch.load(')}.")


@pytest.mark.parametrize("level", LEVELS)
def test_a_key_that_the_optimizer_does_not_read_is_not_blamed(cause_of, level):
    def script(is_b):
        model = mlp()
        optimizer = torch.optim.SGD([{"params": model.parameters(), "seen": is_b + 1}], lr=0.1)
        fit(model, batches(2), optimizer, lambda _: model.fc1.bias.data.mul_(1 - is_b / 2))

    assert "seen" not in cause_of(script, level).evidence
