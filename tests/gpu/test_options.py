"""The options of a recording, and a real race that recording must not hide."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.gpu import gpt
from tests.gpu.device import DEVICE, IS_REHEARSAL
from tests.training import LEVELS, mlp, steps_in, summary_of, train
from tracetui.job.traces import open_trace

# The CPU's index_add is serial, and CUDA's index_put sorts.
RACING_OP = "aten.index_put" if IS_REHEARSAL else "aten.index_add"
TRIES = 20 if IS_REHEARSAL else 3  # two CPU threads do not always meet


@pytest.mark.parametrize(
    ("level", "option"), [("layer", "stats"), ("kernel", "stats"), ("layer", "sketch")]
)
def test_measuring_options(assert_faithful, level, option):
    step = steps_in(assert_faithful(level, {option: True}, autocast=torch.bfloat16))[2]
    if option == "stats":
        assert (step.stats[:, 0] > 0).sum() > 20
    else:
        assert sum(step.sketch(at) is not None for at in range(len(step.digests))) > 20


def test_every_second_step_is_enough_for_a_fault_that_lasts(recorded, deterministic):
    def run(name, **fault):
        return recorded(lambda _: gpt.train(**fault), "step", name, every=2)

    a = run("a")
    assert summary_of(a, run("b")).verdict.value == "identical"
    assert summary_of(a, run("faulty", fault_at=1)).first.step == 2


def test_replay_finds_deterministic_kernels_steady(assert_faithful):
    alone = summary_of(assert_faithful("kernel", {"replay": True}, autocast=torch.bfloat16))
    assert alone.verdict.value == "identical", alone.headline


def test_against_stops_a_script_that_goes_wrong(tmp_path):
    def record(name, *options, fault=()):
        command = [sys.executable, "-m", "tracetui", "record", "-o", tmp_path / name, *options]
        command += ["--", sys.executable, "-m", gpt.__name__, *fault]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    against = "--against", tmp_path / "golden", "--stop-on-divergence"
    for done in record("golden"), record("same", *against):
        assert (done.returncode, done.stdout) == (0, "trained to the end\n"), done.stderr
    faulty = record("faulty", *against, fault=["1"])
    assert faulty.returncode == 1 and "step 1" in faulty.stderr, faulty.stderr
    assert summary_of(tmp_path / "golden", tmp_path / "same").verdict.value == "identical"


OUT_OF_RANGE = """
from tests.gpu import gpt

def feed(batches):
    for step, tokens in enumerate(gpt.copied(batches)):
        yield tokens + gpt.VOCABULARY * (step == 2)

gpt.train(feed=feed)
"""


def test_a_device_side_assert_stays_the_scripts_own_error(tmp_path):
    command = [sys.executable, "-m", "tracetui", "record", "-o", tmp_path / "a", "--"]
    command += [sys.executable, "-c", OUT_OF_RANGE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    errors = [line for line in done.stderr.splitlines() if "Assertion `" not in line]
    assert done.returncode and "Traceback" in done.stderr, errors
    assert not [line for line in errors if "a bug in tracetui" in line]
    assert len(open_trace(tmp_path / "a").ranks[0].index) >= 1


class Pool(nn.Module):
    """Adds many numbers into few places, with atomics."""

    def forward(self, hidden):
        places = torch.arange(1 << 20, device=DEVICE) % 16
        terms = torch.linspace(-1, 1.1, 1 << 20, device=DEVICE).mul(1000).sin()
        sums = torch.zeros(16, device=DEVICE)
        if IS_REHEARSAL:
            return hidden * sums.index_put((places,), terms, accumulate=True)
        return hidden * sums.index_add(0, places, terms)


def race(_=None):
    torch.manual_seed(0)
    torch.set_num_threads(2)
    model = mlp(pool=Pool()).to(DEVICE)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(DEVICE))
    model.register_forward_hook(lambda _, inputs, output: output.cpu())
    return gpt.bits_of(train(model).parameters())


@pytest.fixture
def races_unrecorded(one_thread):
    first = race()
    if all(torch.equal(first, race()) for _ in range(TRIES)):
        pytest.skip(f"{RACING_OP} did not race unrecorded")


@pytest.mark.parametrize(
    ("level", "options"),
    [*((level, {}) for level in LEVELS), ("kernel", {"stats": True})],
    ids=[*LEVELS, "stats"],
)
def test_a_race_still_shows_while_it_is_recorded(recorded, races_unrecorded, level, options):
    def run(name):
        return recorded(lambda _: weights.append(race()), level, name, **options)

    weights = []
    a = run("a")
    for _ in range(TRIES):
        b = run("b")
        if not torch.equal(weights[0], weights[-1]):
            break
    else:
        pytest.fail("recording made the race vanish")
    found = summary_of(a, b)
    assert found.verdict.value == "diverged", found.headline
    if level != "step":
        assert found.first.module == "pool", found.headline
    if level == "kernel":
        assert (found.first.op, found.cause.kind.value) == (RACING_OP, "nondeterministic-op")
        assert IS_REHEARSAL or found.first.kernels


def test_replay_catches_the_race_in_one_run(recorded, races_unrecorded):
    runs = (summary_of(recorded(race, "kernel", replay=True)) for _ in range(TRIES))
    caught = next((each.unstable for each in runs if each.unstable), ())
    assert [each.finding.op for each in caught] == [RACING_OP]


@pytest.mark.parametrize("level", LEVELS)
def test_deterministic_mode_ends_the_race(recorded, deterministic, level):
    a, b = (recorded(race, level, name) for name in "ab")
    assert summary_of(a, b).verdict.value == "identical"
    assert not open_trace(a).ranks[0].caveats
