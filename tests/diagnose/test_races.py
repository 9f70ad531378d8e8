"""An op is blamed for a race only where it can race."""

import contextlib
import shlex
import sys

import pytest
import torch

from tests.diagnose.jobs import Layer, job, looking_up, plain_step, weights_and_optimizer, wins
from tests.training import mlp, summary_of, train
from tracetui.cli import main


@contextlib.contextmanager
def index_put_off_by(error):
    """A real race may not show on a busy machine, so the kernel is given a sure difference."""

    def index_put(self, indices, values, accumulate=False, unsafe=False):
        return self.index_add_(0, indices[0], values + error)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_index_put_impl_", index_put, "CPU")
    try:
        yield
    finally:
        library._destroy()


@pytest.fixture
def cause_with(cause_of):
    def cause(deterministic=(False, False), threads=(2, 2), rows=2048):
        def script(is_b):
            torch.use_deterministic_algorithms(deterministic[is_b])
            with index_put_off_by(float(is_b)):
                looking_up(rows, threads[is_b], steps=1)

        return cause_of(script)

    return cause


pytestmark = pytest.mark.filterwarnings("ignore:Warning only once")


@wins("known-race")
def test_a_known_op_is_a_likely_race(cause_with):
    cause = cause_with()
    assert (cause.kind, cause.confidence) == ("nondeterministic-op", "likely")
    assert "2 threads, with deterministic mode off" in cause.evidence
    assert cause.snippet.startswith("torch.use_deterministic_algorithms(True)")


def test_it_is_not_blamed_under_deterministic_mode(cause_with):
    cause = cause_with(deterministic=(True, True))
    assert cause.kind == "unknown"
    assert "no race is assumed" in cause.evidence
    assert "--replay" in cause.snippet


@pytest.mark.parametrize("how", [{"rows": 100}, {"threads": (1, 1)}])
def test_it_is_not_blamed_where_it_runs_on_one_thread(cause_with, how):
    assert cause_with(**how).kind == "unknown"


@pytest.mark.parametrize("how", [{"deterministic": (True, False)}, {"threads": (1, 2)}])
def test_a_race_on_one_side_only_is_a_setting(cause_with, how):
    assert cause_with(**how).kind == "config"


def test_least_squares_with_the_default_driver(compared, explained):
    def solve(x):
        return x + torch.linalg.lstsq(torch.randn(40, 8), torch.randn(40, 16)).solution[:5]

    summary = compared(lambda *_: train(mlp(mid=Layer(solve)), steps=12), "kernel")
    if summary.verdict == "identical":
        pytest.skip("lstsq gave equal results this time")
    cause = explained(summary)
    assert cause.kind == "nondeterministic-op"
    assert 'driver="gelsd"' in cause.snippet


def test_a_closer_look_numbers_a_resumed_run_like_the_original(resumed_traces):
    def restore(job, saved):
        weights_and_optimizer(job, saved)
        job.model.mid.function = lambda x: x / 7

    def build():
        return job(mlp(mid=Layer(lambda x: x * (1 / 7))))

    whole, resumed = resumed_traces(build, plain_step, restore, level="layer")
    for paths, order in ((whole, resumed), 1), ((resumed, whole), -1):
        *records, compare = summary_of(*paths).cause.snippet.splitlines()
        first, second = records[::order]
        assert "--level kernel --steps 3:4 --max-steps 4 -- " in first
        assert "--level kernel --steps 3:4 --first-step 3 --max-steps 1 -- " in second
        assert compare == "tracetui a-step3.trace b-step3.trace"


SCRIPT = """
import os, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(9):
    out = model(torch.ones(4))
    late = step == 2 and os.environ["PYTHONHASHSEED"] == "2"
    (out.sin() if late else out).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_the_printed_commands_find_the_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my train.py").write_text(SCRIPT)
    for name, seed in ("a", "1"), ("b", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        command = "--", sys.executable, "my train.py"
        assert main(["record", "-o", name, "--level", "step", *command]) == 0
    *records, compare = map(shlex.split, summary_of("a", "b").cause.snippet.splitlines())
    for variable, program, *arguments in records:
        monkeypatch.setenv(*variable.split("="))
        assert (program, main(arguments)) == ("tracetui", 0)
    summary = summary_of(*compare[1:])
    assert (summary.first.op, summary.cause.kind) == ("aten.sin", "control-flow")


@wins("replayed-race")
def test_a_replay_proves_the_race(compared, explained):
    def script(*_):
        train(mlp(mid=Layer(torch.sinh)), steps=1)

    calls = iter(range(1000))
    library = torch.library.Library("aten", "IMPL")
    library.impl("sinh", lambda x: x + next(calls), "CPU")
    try:
        cause = explained(compared(script, "kernel", record={"replay": True}))
    finally:
        library._destroy()
    assert (cause.kind, cause.confidence) == ("nondeterministic-op", "shown")
