"""`tracetui level`, on jobs that are running."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import pytest
import torch

from tests.distributed.launching import LOOPBACK
from tests.training import batches, mlp, records_in, steps_in, summary_of, update
from tracetui.cli import main
from tracetui.job.level_requests import Answer, LevelRequest, Proposal, folder_of
from tracetui.job.paths import claim
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import Header
from tracetui.trace.records import Kind, Level

JOB = """\
import hashlib, os, sys, time, torch, torch.distributed as dist, recorder

def train(is_over, faulty_step=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 5))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, steps = torch.optim.AdamW(model.parameters()), 0
    torch.manual_seed(dist.get_rank())
    while not is_over(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8)).prod(1).sum()  # a bare dispatch mode changes its gradient
        loss.backward(torch.tensor(2.0 if (steps, dist.get_rank()) == (faulty_step, 1) else 1.0))
        optimizer.step()
        steps += 1
    bits = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    return f"{steps} {hashlib.sha1(bits).hexdigest()}"

def is_told_to_stop(steps):
    time.sleep(0.04)
    told = torch.tensor(os.path.exists("stop"), dtype=torch.int32)
    dist.all_reduce(told)
    return told.item()

dist.init_process_group("gloo")
if sys.argv[1:]:
    result = train(lambda steps: steps == int(sys.argv[1]))
    with recorder.record("b.trace", level="kernel"):
        train(lambda steps: steps == int(sys.argv[1]))
    for name, faulty_step in ("c.trace", None), ("d.trace", 7):
        with recorder.record(name, every=5):
            train(lambda steps: steps == 12, faulty_step)
else:
    result = train(is_told_to_stop)
if dist.get_rank() == 0:
    print(result)
dist.destroy_process_group()
"""


def await_step(step, ranks=1):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        try:
            trace = open_trace("a.trace", live=True)
        except TraceError:
            trace = None
        if trace and sum((r.last_step or 0) >= step for r in trace.ranks.values()) == ranks:
            return
        time.sleep(0.02)
    raise TimeoutError


def first_step(outcome):
    assert outcome.code == 0, outcome.err
    return int(outcome.out.partition("from step ")[2].split()[0])


def stretches(rank):
    rows = rank.index[rank.index["complete"]]
    runs = groupby(zip(rows["level"].tolist(), rows["step"].tolist(), strict=True), lambda r: r[0])
    return [(Level(level).label, next(steps)[1]) for level, steps in runs]


@pytest.mark.slow
def test_two_ranks_change_at_one_step_and_keep_their_bits(call, program, python):
    Path("job.py").write_text(JOB)
    torchrun = [python, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "job.py"]
    options = {"env": {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}}
    record = [*program, "record", "-o", "a.trace", "--level", "step", "--", *torchrun]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(record, text=True, **pipes, **options) as job:
        try:
            await_step(2, ranks=2)
            assert "too late for step 1," in call("level", "a.trace", "layer", "--steps", 1).error
            raised = first_step(call("level", "a.trace", "kernel"))
            await_step(raised, ranks=2)
            lowered = first_step(call("level", "a.trace", "step"))
            await_step(lowered + 2, ranks=2)
        finally:
            Path("stop").touch()
        result, said = job.communicate(timeout=120)
    assert "raised to kernel level while it ran" in said
    for rank in open_trace("a.trace").ranks.values():
        assert stretches(rank) == [("step", 0), ("kernel", raised), ("step", lowered)]
        assert any(op.name == "aten.prod" for op in records_in(rank.read(raised), Kind.OP))
    assert subprocess.check_output([*torchrun, result.split()[0]], text=True, **options) == result
    summary = summary_of("a.trace", "b.trace")
    assert (summary.verdict, summary.compared.level) == ("identical", Level.KERNEL)
    assert summary_of("c.trace", "b.trace", steps=(0, 11)).verdict == "identical"
    summary = summary_of("c.trace", "d.trace")
    assert (summary.first.earliest_step, summary.first.step, summary.first.rank) == (6, 8, None)
    both = Comparison(open_trace("c.trace"), open_trace("d.trace"))
    assert {both.tree(8, rank).status for rank in both.ranks} == {"first-seen"}
    assert not folder_of(Path("a.trace")).exists()
    assert "finished after step" in call("level", "a.trace", "layer").err


@pytest.fixture
def quick_looks(monkeypatch):
    for module in "recorder.probes.level_requests", "tracetui.commands.level":
        monkeypatch.setattr(f"{module}.look_seconds", lambda world_size: 0.01)


def training(between_steps):
    def script(run):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, batch in enumerate(batches(12)):
            update(model, optimizer, batch)
            between_steps(step)

    return script


def in_step_2(action):
    return training(lambda step: step == 2 and action())


def test_named_steps_are_recorded_as_if_the_job_had_begun_so(recorded, quick_looks, capfd):
    script = in_step_2(lambda: main(["level", "a.trace", "kernel", "--steps", "6:8"]))
    a = steps_in(recorded(script, "step", every=10))
    assert capfd.readouterr().out == "a.trace is recorded at kernel level in steps 6 to 7.\n"
    b = steps_in(recorded(in_step_2(lambda: None), "kernel", "b", every=10, steps="6:8"))
    assert [step.level for step in a[5:9]] == [Level.STEP, Level.KERNEL, Level.KERNEL, Level.STEP]
    assert [step.records for step in a[1:]] == [step.records for step in b[1:]]


def test_it_says_which_named_steps_a_later_change_replaces(recorded, quick_looks, call):
    changes, said = ("kernel 6:9", "step 8:9", "kernel 20:", "step 7:"), []

    def change():
        for level, steps in map(str.split, changes):
            said.append(call("level", "a.trace", level, "--steps", steps).out.splitlines()[1:])

    steps = steps_in(recorded(in_step_2(change), "layer", steps="10:12"))
    assert [step.number for step in steps if step.level > Level.STEP] == [6]
    line = "This replaces {0} level {1}. To have that again: tracetui level a.trace {0} --steps {2}"
    assert said == [
        [],
        [line.format("kernel", "in step 8", "8:9")],
        [],
        [
            line.format("kernel", "in step 7", "7:8"),
            line.format("layer", "in steps 10 to 11", "10:12"),
            line.format("kernel", "from step 20 on", "20:"),
        ],
    ]


def test_a_change_with_no_steps_says_that_every_skips_named_ones(recorded, quick_looks, call):
    said = []
    script = in_step_2(lambda: said.append(call("level", "a.trace", "layer").out))
    recorded(script, "step", every=10, steps="1000000:1000002")
    assert "This replaces step level in steps 1000000 to 1000001." in said[0]


def test_a_step_that_may_have_begun_is_refused(recorded, quick_looks, call):
    errors = []
    script = in_step_2(lambda: errors.append(call("level", "a.trace", "layer", "--steps", "3:")))
    assert {step.level for step in steps_in(recorded(script, "step"))} == {Level.STEP}
    assert "too late for step 3" in errors[0].error


def test_a_rank_that_reaches_the_step_undecided_withdraws_the_change(recorded, quick_looks):
    requests = []

    def propose():
        proposal = Proposal(1, Level.LAYER, (5, None), 0)
        requests.append(LevelRequest.propose(folder_of(Path("a.trace")), proposal))
        while not requests[0].answers():
            time.sleep(0.01)

    assert {step.level for step in steps_in(recorded(in_step_2(propose), "step"))} == {Level.STEP}
    assert not requests[0].accept(5)


def test_one_silent_rank_leaves_the_level_unchanged(call):
    claim(Path("a.trace"), Header("job", Level.STEP, 0, 2), force=False).abandon()
    folder = folder_of(Path("a.trace"))
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(call, "level", "a.trace", "layer", "--wait", 1)
        while not (outcome.done() or (requests := LevelRequest.all_in(folder))):
            time.sleep(0.01)
        requests[0].answer(Answer(0, 3, 9))
        assert "rank 1 did not answer" in outcome.result().error
    assert not folder.exists()


def test_a_finished_or_missing_job_and_a_wrong_level_are_refused(call, write_trace):
    assert "no such file" in call("level", "a.trace", "layer").error
    assert "finished after step 2" in call("level", write_trace("a.trace"), "layer").error
    assert "did you mean kernel?" in call("level", "a.trace", "kernal").error
    assert os.listdir() == ["a.trace"]
