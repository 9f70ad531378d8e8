"""What the verdict makes of an empty first step, and of whatever follows the last update."""

import contextlib

import pytest
import torch

import recorder
from tests.training import (
    LEVELS,
    batches,
    evaluate,
    flip,
    mlp,
    summary_of,
    train,
)
from tracetui.comparison.result import Verdict

levels = pytest.mark.parametrize("level", LEVELS)


def test_the_proof_may_come_after_an_empty_first_step(compared):
    def script(is_b, run, marks):
        run.step()
        for value in marks:
            run.mark("x", value)
        run.step()

    assert compared(lambda *args: script(*args, [torch.ones(2)])).verdict == "identical"
    assert compared(lambda *args: script(*args, [])).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("both_evaluate", "afterwards", "verdict"),
    [
        (False, evaluate, "identical"),
        (False, lambda model: model(torch.ones(8)).sum().backward(), "inconclusive"),
        (False, lambda model: (evaluate(model), flip(model.fc1.bias)), "diverged"),
        (True, lambda model: flip(model.fc1.bias), "diverged"),
    ],
)
def test_what_follows_the_last_update(compared, both_evaluate, afterwards, verdict):
    models = []

    def script(is_b, _):
        models.append(train())
        if both_evaluate:
            evaluate(models[-1])
        if is_b:
            afterwards(models[-1])

    assert compared(script).verdict == verdict


@levels
def test_a_run_that_raises_before_its_update_has_not_diverged(tmp_path, level):
    def record(name, fails_at):
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with contextlib.suppress(KeyError), recorder.record(tmp_path / name, level=level):
            for step, (inputs, _) in enumerate(batches()):
                model(inputs).sum().backward()
                if step == fails_at:
                    raise KeyError(step)
                optimizer.step()
        return tmp_path / name

    assert summary_of(record("a", None), record("b", 3)).verdict is Verdict.INCONCLUSIVE
