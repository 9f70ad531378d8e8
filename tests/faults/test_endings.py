"""However a job dies, it dies as it would unrecorded, and its trace says how far it came."""

import random
import signal
import time
from importlib.util import find_spec

import pytest

from tests.faults.jobs import live_rank, wait_for
from tests.training import summary_of
from tracetui.trace.metadata import Ending, EndKind, LastPosition
from tracetui.trace.records import Phase

TERMINATED = Ending(EndKind.SIGNAL, "SIGTERM")
EXITED = Ending(EndKind.EXCEPTION, "SystemExit")
compiled = pytest.mark.skipif(not find_spec("recorder._sigterm"), reason="built without a compiler")

ENDLESS = """
model = mlp()
optimizer = torch.optim.Adam(model.parameters())
with recorder.record("a.trace", level="{level}"):
    for step, batch in enumerate(itertools.cycle(batches())):
        update(model, optimizer, batch)
        print(step, time.time())
"""
IN_STEP_3 = """
model, calls = mlp(), itertools.count()
def fault():
    {fault}
model.act.register_forward_hook(lambda *_: fault() if next(calls) == 3 else None)
{before}
with recorder.record("a.trace"):
    {inside}
    train(model)
print("trained")
"""
LEAVING = """
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
{begin}
    model = train(steps=3)
    {leave}
"""
RECORD = 'with recorder.record("a.trace"):'
ATTACH = """\
from recorder.attach import attach  # as `tracetui record` does
unset = dict.fromkeys(["level", "steps", "only", "first_step", "max_steps", "run_id"])
attach({"path": "a.trace", **unset})
if True:"""


def in_step_3(fault, before="", inside=""):
    return IN_STEP_3.format(fault=fault, before=before, inside=inside)


def complete_steps(rank):
    return rank.index["step"][rank.index["complete"]].tolist()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))]
)
def test_sigkill_at_a_random_moment_spares_the_steps_of_a_second_before(start, seed):
    job = start(ENDLESS.format(level=("step", "layer", "kernel")[seed % 3]))
    job.expect("\n2 ")
    time.sleep(random.Random(seed).uniform(1, 2))
    killed = time.time()
    assert job.end() == -signal.SIGKILL
    times = [float(line.split()[1]) for line in job.out.split("\n")[:-1]]
    due = sum(finished < killed - 1 for finished in times)
    rank = job.rank()
    assert due > 2
    assert complete_steps(rank)[:due] == list(range(due))
    assert all("cut off" in sentence for sentence in rank.damage)
    assert (rank.ending, summary_of(job.trace, job.trace).verdict) == (None, "inconclusive")


@compiled
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]
)
def test_sigterm_at_a_random_moment_closes_the_trace(start, seed):
    job = start(ENDLESS.format(level=("step", "layer", "kernel")[seed % 3]))
    job.expect("\n2 ")
    time.sleep(random.Random(seed).uniform(0, 0.3))
    assert (job.end(signal.SIGTERM), job.err) == (-signal.SIGTERM, "")
    rank = job.rank()
    assert (rank.ending, rank.damage) == (TERMINATED, [])
    steps = complete_steps(rank)
    assert steps == list(range(len(steps)))
    assert len(steps) >= job.out.count("\n") - 1


@compiled
def test_after_sigterm_the_script_runs_no_further_and_has_not_diverged(start):
    whole = start(in_step_3("pass"))
    assert whole.wait() == 0
    job = start(in_step_3("os.kill(os.getpid(), signal.SIGTERM); print('alive')"))
    assert (job.wait(), job.out, job.err) == (-signal.SIGTERM, "", "")
    rank = job.rank()
    assert (rank.ending, complete_steps(rank)) == (TERMINATED, [0, 1, 2])
    assert rank.last_position == LastPosition(3, Phase.FORWARD, "act")
    assert "fc1" in [record.module for record in rank.read(3).records]
    assert summary_of(whole.trace, job.trace).verdict == "inconclusive"


def test_sigterm_kills_a_process_that_is_stuck_in_c_with_the_gil(start):
    job = start(in_step_3("print('stuck'); sum(itertools.repeat(0))"))
    job.expect("stuck")
    time.sleep(0.2)
    assert job.end(signal.SIGTERM) == -signal.SIGTERM


def test_the_script_sees_default_handlers_and_an_empty_mask(start):
    look = "print([*map(signal.getsignal, range(1, 32))], signal.pthread_sigmask(0, []))"
    job = start(in_step_3(look, before=look) + look)
    assert job.wait() == 0
    before, during, _, after = job.out.splitlines()
    assert before == during == after


@pytest.mark.parametrize("when", ["before", "in mid-run"])
def test_the_scripts_own_sigterm_handler_runs_and_outlives_the_recording(start, when):
    install = "signal.signal(signal.SIGTERM, lambda *_: print('handled'))"
    send = "os.kill(os.getpid(), signal.SIGTERM)"
    script = in_step_3(send, install) if when == "before" else in_step_3(f"{install}; {send}")
    job = start(script + send)
    assert (job.wait(), job.out) == (0, "handled\ntrained\nhandled\n")
    assert job.rank().ending.kind is EndKind.FINISHED


def test_a_handler_that_exits_keeps_its_exit_code(start):
    handler = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))"
    job = start(in_step_3("os.kill(os.getpid(), signal.SIGTERM)", handler))
    assert (job.wait(), job.rank().ending) == (75, EXITED)


@pytest.mark.parametrize(
    ("leave", "code", "ending", "verdict"),
    [
        ("sys.exit(3)", 3, Ending(EndKind.FINISHED, "sys.exit(3)"), "identical"),
        ("signal.raise_signal(signal.SIGTERM)", 0, EXITED, "inconclusive"),
        ("try: 1 / 0\n    except ArithmeticError: sys.exit(1)", 1, EXITED, "inconclusive"),
        ("1 / 0", 1, Ending(EndKind.EXCEPTION, "ZeroDivisionError"), "inconclusive"),
        (
            "try: sys.exit(3)\n    except SystemExit: train(steps=1)",
            0,
            Ending(EndKind.FINISHED),
            "identical",
        ),
    ],
    ids=["its own exit", "a handler's exit", "an exit after an error", "an error", "a caught exit"],
)
@pytest.mark.parametrize("attached", [False, True])
def test_only_a_chosen_end_is_identical_to_itself(start, attached, leave, code, ending, verdict):
    job = start(LEAVING.format(begin=ATTACH if attached else RECORD, leave=leave))
    assert (job.wait(), job.rank().ending) == (code, ending)
    assert summary_of(job.trace, job.trace).verdict == verdict
    assert summary_of(job.trace, job.trace, steps=(0, 2)).verdict == "identical"


def test_an_ignored_sigterm_stays_ignored(start):
    ignore = "signal.signal(signal.SIGTERM, signal.SIG_IGN)"
    job = start(in_step_3("os.kill(os.getpid(), signal.SIGTERM)", ignore))
    assert (job.wait(), job.out) == (0, "trained\n")


def test_an_exception_is_recorded_and_goes_on_its_way(start):
    job = start(in_step_3("raise MemoryError('no room')"))
    assert (job.wait(), job.err.splitlines()[-1]) == (1, "MemoryError: no room")
    rank = job.rank()
    assert rank.ending == Ending(EndKind.EXCEPTION, "MemoryError")
    assert (complete_steps(rank), rank.last_position.step) == ([0, 1, 2], 3)


def test_ctrl_c_in_a_hung_run_is_recorded_with_where_it_hung(start):
    job = start(in_step_3("hang()"))
    wait_for(lambda: live_rank(job.trace).last_position == LastPosition(3, Phase.FORWARD, "act"))
    assert job.end(signal.SIGINT) == -signal.SIGINT
    rank = job.rank()
    assert rank.ending == Ending(EndKind.EXCEPTION, "KeyboardInterrupt")
    assert rank.last_position == LastPosition(3, Phase.FORWARD, "act")
