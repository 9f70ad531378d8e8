"""For each kind of fault, the fix that is printed makes the runs identical.

`test_checkpoints.py` and `test_sources.py` do this for lost state and for the data's sources.
"""

import copy
import itertools
import re

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, DistributedSampler

import recorder
from tests.diagnose.jobs import (
    Layer,
    fit,
    job,
    line,
    loader,
    looking_up,
    weights_and_optimizer,
    wins,
)
from tests.training import CLOSE_LEVELS, LEVELS, batches, mlp, summary_of, train, update

NAMES = {"torch": torch, "nn": nn, "itertools": itertools, "DataLoader": DataLoader}
NAMES["recorder"] = recorder


def run(snippet, /, **names):
    """The names that the printed lines leave. `...` in them stands for `body()`."""
    names = NAMES | names
    exec(re.sub(r"(?m)^( *)\.\.\.", r"\1result = body()", snippet), names)
    return names


def around(snippet, body):
    return run(snippet, body=body)["result"] if snippet else body()


@pytest.fixture
def fixed(cause_of, compared):
    """The cause of `script(is_b, "")`, whose snippet must make `script(is_b, snippet)` agree."""

    def check(script, level="kernel"):
        cause = cause_of(lambda is_b: script(is_b, ""), level)
        assert compared(lambda is_b, _: script(is_b, cause.snippet), level).verdict == "identical"
        return cause

    return check


@pytest.mark.slow
def test_the_thread_count(fixed):
    def script(is_b, snippet):
        torch.set_num_threads(1 + is_b)
        run(snippet)
        fit(mlp(norm=nn.LayerNorm(16)), [(torch.randn(64, 8), torch.randn(64, 4))])

    assert fixed(script).kind == "config"


@pytest.mark.slow
def test_the_attention_backend(fixed):
    def script(is_b, snippet):
        snippet = re.sub(r"(?m)^# ", "", snippet.partition("not intended:\n")[2])

        def attend(x):
            heads = x.view(1, 2, 5, 8)
            with sdpa_kernel(SDPBackend.MATH if is_b else SDPBackend.FLASH_ATTENTION):
                attention = nn.functional.scaled_dot_product_attention
                return around(snippet, lambda: attention(heads, heads, heads)).reshape(5, 16)

        train(mlp(attention=Layer(attend)), steps=1)

    assert fixed(script).kind == "config"


def test_a_hyperparameter_that_changes_on_the_way(fixed):
    def script(is_b, snippet):
        work = job()

        def after_step(step):
            work.optimizer.param_groups[0]["weight_decay"] = 0.1 * is_b
            run(snippet, optimizer=work.optimizer)

        fit(work.model, batches(2), work.optimizer, after_step)

    assert fixed(script, "step").kind == "config"


@pytest.mark.slow
def test_a_draw_for_logging(fixed):
    def script(is_b, snippet):
        def log(step):
            if is_b and step == 1:
                around(snippet, lambda: torch.randint(5, ()))

        train(mlp(drop=nn.Dropout()), 3, log)

    assert fixed(script).kind == "rng"


@pytest.mark.slow
def test_an_unused_layer_that_is_built_first(cause_of, compared):
    def script(is_b, snippet=""):
        if is_b:
            around(snippet, lambda: nn.Linear(3, 3))
        train(steps=1)

    cause = cause_of(script)
    assert cause.kind == "init"
    assert compared(lambda is_b, _: script(is_b, cause.snippet)).verdict == "identical"


@pytest.mark.slow
def test_labels_in_the_order_of_a_set(fixed, monkeypatch):
    def script(is_b, snippet):
        monkeypatch.setattr("recorder.fingerprint.process._hash_seed", lambda: str(1 + is_b))
        order = list("abcd"[:: -1 if is_b else 1])  # as a set gives them under that seed
        names = run(snippet, names=order)["names"]
        work, labels = job(), torch.tensor([names.index(each) for each in "abcda"])
        nn.functional.cross_entropy(work.model(batches()[0][0]), labels).backward()
        work.optimizer.step()

    assert "PYTHONHASHSEED" in fixed(script).evidence


@pytest.mark.slow
def test_an_op_that_races(recorded, explained, compared):
    def script(snippet=""):
        run(snippet)
        looking_up(steps=3)

    # One trace convicts the op, if any of its replays meets the race.
    summaries = (summary_of(recorded(lambda _: script(), "kernel", replay=True)) for _ in range(20))
    if (caught := next((x for x in summaries if x.verdict == "diverged"), None)) is None:
        pytest.skip("the threads never ran at the same time")
    cause = explained(caught)
    assert compared(lambda *_: script(cause.snippet)).verdict == "identical"


@pytest.mark.slow
def test_a_write_through_numpy(fixed):
    def script(is_b, snippet):
        def inspect(tensor):
            array = tensor.detach().numpy()
            array = run(snippet, tensor=tensor, array=array)["array"]
            array[0] += is_b
            return tensor

        train(nn.Sequential(nn.Linear(8, 4), Layer(inspect), nn.Tanh()), steps=1)

    cause = fixed(script)
    assert cause.kind == "corruption" and "stream" not in cause.fix + cause.snippet


@pytest.mark.slow
def test_another_formula(cause_of, compared):
    """The fix has no code of its own: it names the lines to make alike."""

    def divided(x):
        return x / 7

    def scaled(x):
        return x * (1 / 7)

    cause = cause_of(lambda is_b: train(mlp(mid=Layer(scaled if is_b else divided)), steps=1))
    assert line("x / 7") in cause.evidence and line("x * (1 / 7)") in cause.evidence
    assert compared(lambda *_: train(mlp(mid=Layer(divided)), steps=1)).verdict == "identical"


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.slow
def test_a_validation_loader_before_the_next_shuffle(fixed, level):
    def script(is_b, snippet):
        work, data, validation = job(), loader(shuffle=True, batch_size=12), loader(batch_size=24)
        validation = run(snippet, loader=validation, dataset=validation.dataset)["loader"]
        for _ in range(2):
            fit(work.model, data, work.optimizer)
            with torch.no_grad():
                for inputs, _ in validation if is_b else ():
                    work.model(inputs)

    assert line("in validation if") in fixed(script, level).evidence


def test_a_weight_that_nothing_filled_although_the_first_update_hides_it(fixed):
    def script(is_b, snippet):
        model = mlp()
        model.fc2.bias.detach().numpy()[:] = 1e-30 * (1 + is_b)  # as left in memory
        if snippet:
            printed = next(each for each in snippet.splitlines() if "Parameter" in each)
            model.fc2.bias = eval(printed, NAMES | {"shape": 4})
        train(model, steps=2)

    cause = fixed(script, "layer")
    assert "nothing filled" in cause.evidence and "NumPy" not in cause.evidence


@pytest.fixture
def resumed(recorded, tmp_path):
    """Two epochs of three batches. `epoch_of(work, epoch, done)` gives those that are left."""

    def record(build, epoch_of, at, level="layer", restores_rng=True):
        def script(start):
            work = build()
            if start:
                work.checkpoint = torch.load(tmp_path / "saved.pt")
                work.model.load_state_dict(work.checkpoint["model"])
                work.optimizer.load_state_dict(work.checkpoint["optimizer"])
                if restores_rng:
                    torch.set_rng_state(work.checkpoint["rng"])
                run(lines_for("resume", work), **vars(work))
            for epoch in range(start // 3, 2):
                done = max(start - 3 * epoch, 0)
                for step, batch in enumerate(epoch_of(work, epoch, done), 3 * epoch + done):
                    update(work.model, work.optimizer, batch)
                    if step + 1 == at:
                        state = {x: vars(work)[x].state_dict() for x in ("model", "optimizer")}
                        work.checkpoint = state | {"rng": torch.get_rng_state()}
                        run(lines_for("saving", work), **vars(work))
                        torch.save(work.checkpoint, tmp_path / "saved.pt")

        a = recorded(lambda _: script(0), level, "a")
        return summary_of(a, recorded(lambda _: script(at), level, "b"))

    return record


def lines_for(moment, work):
    return "\n".join(x for x in getattr(work, "snippet", "").splitlines() if moment in x)


@pytest.mark.parametrize("skips", [True, pytest.param(False, marks=pytest.mark.slow)])
@wins("epoch-order")
def test_a_resume_in_the_middle_of_a_shuffled_epoch(resumed, explained, skips):
    def faulty(work, epoch, done):
        return itertools.islice(loader(shuffle=True, batch_size=8), done * skips, None)

    def as_printed(work, epoch, done):
        generator = run(cause.snippet, epoch=epoch, done=0, loader=())["generator"]
        data = loader(shuffle=True, batch_size=8, generator=generator)
        rest = itertools.islice(data, done * skips, None)
        return run(cause.snippet, epoch=epoch, done=done, loader=data, batches=rest)["batches"]

    cause = explained(resumed(job, faulty, at=4))
    assert "1 batch into an epoch" in cause.evidence
    assert ("islice" in cause.snippet) != skips
    assert resumed(job, as_printed, at=4).verdict == "identical"


@pytest.mark.parametrize("at", [2, 3, 4])
@pytest.mark.slow
def test_a_samplers_epoch_that_a_resume_counts_anew(resumed, explained, at):
    def epochs(snippet):
        def epoch_of(work, epoch, done):
            work.sampler.set_epoch(next(work.counter) - bool(done and not epoch))
            data = loader(sampler=work.sampler, batch_size=8)
            rest = itertools.islice(data, done, None)
            names = {"sampler": work.sampler, "epoch": epoch, "done": done, "loader": data}
            return run(snippet, batches=rest, **names)["batches"]

        def build():
            return job(sampler=DistributedSampler(range(24), 1, 0), counter=itertools.count())

        return resumed(build, epoch_of, at)

    assert epochs(explained(epochs("")).snippet).verdict == "identical"


@pytest.mark.parametrize("level", CLOSE_LEVELS)
@pytest.mark.slow
def test_a_shuffle_that_repeats_after_a_resume_between_epochs(resumed, explained, level):
    def resume(snippet=""):
        def epoch_of(work, epoch, done):
            return loader(shuffle=True, batch_size=8)

        return resumed(lambda: job(snippet=snippet), epoch_of, 3, level, restores_rng=False)

    cause = explained(resume())
    assert "torch's generator" in cause.evidence and "place" not in cause.fix
    assert resume(cause.snippet).verdict == "identical"


@pytest.mark.slow
def test_a_shuffles_seed_from_a_counter_that_a_resume_starts_again(recorded, explained):
    def resumed(snippet=""):
        checkpoint = {}

        def script(start):
            work, names = job(snippet=snippet), {"epoch": 0, "checkpoint": checkpoint}
            if start:
                weights_and_optimizer(work, checkpoint)
                names = run(lines_for("resume", work), **names)
            for _ in range(start, 2):
                generator = torch.Generator().manual_seed(names["epoch"])
                inputs = batches()[0][0][torch.randperm(5, generator=generator)]
                update(work.model, work.optimizer, (inputs, torch.eye(5, 4)))
                names["epoch"] += 1
                if not checkpoint:
                    for part in "model", "optimizer":
                        checkpoint[part] = copy.deepcopy(vars(work)[part].state_dict())
                    run(lines_for("saving", work), **names)

        a = recorded(lambda _: script(0), "kernel", "a")
        return summary_of(a, recorded(lambda _: script(1), "kernel", "b"))

    assert resumed(explained(resumed()).snippet).verdict == "identical"


def test_a_loaders_own_generator_at_the_default_level(resumed, explained):
    def resume(snippet=""):
        def build():
            generator = torch.Generator().manual_seed(0)
            data = loader(shuffle=True, batch_size=8, generator=generator)
            return job(generator=generator, data=data, snippet=snippet)

        # A sampler draws once more as it ends, so the checkpoint must follow that.
        return resumed(build, lambda work, *_: [*work.data], at=3)

    cause = explained(resume())
    assert f"{line('manual_seed(0)')}. A had drawn from it" in cause.evidence
    assert resume(cause.snippet).verdict == "identical"
