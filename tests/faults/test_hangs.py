"""A hung job's trace shows where it stands, and holds its open step."""

import os
import signal
import subprocess
import sys

import pytest

from tests.faults.jobs import PATIENCE, ROOT, live_rank, wait_for, write_script
from tests.training import summary_of
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import LastPosition
from tracetui.trace.records import Kind, Phase

SCRIPT = """
model, calls = mlp(), itertools.count()
def once(*_):
    if next(calls) == {step}:
        {stall}
class Data(torch.utils.data.Dataset):
    def __len__(self): return 6
    def __getitem__(self, at):
        in_loader()
        return batches()[at]
in_loader = after_update = lambda: None
{hook}
optimizer = torch.optim.Adam(model.parameters())
with recorder.record("a.trace", level="kernel"):
    for batch in torch.utils.data.DataLoader(Data(), batch_size=None):
        update(model, optimizer, batch)
        after_update()
"""
# How to stall there, where that is, and a kind of record that the open step must hold by then.
PLACES = {
    "loader": ("in_loader = once", Phase.DATA, None, Kind.CONTEXT),
    "forward": ("model.fc2.register_forward_hook(once)", Phase.FORWARD, "fc2", Kind.OUTPUT),
    "backward": ("model.fc1.bias.register_hook(once)", Phase.BACKWARD, None, Kind.GRAD_OUTPUT),
    "after the update": ("after_update = once", Phase.OPTIMIZER, None, Kind.UPDATE),
}


def script(place, stall, step=2, also=""):
    return SCRIPT.format(hook=PLACES[place][0] + also, stall=stall, step=step)


def holds(trace, step, kind):
    rank = live_rank(trace)
    return step in rank.index["step"] and any(r.kind is kind for r in rank.read(step).records)


@pytest.mark.parametrize("place", PLACES)
def test_a_hung_and_then_killed_run_shows_where_and_has_not_diverged(start, place):
    whole = start(script(place, "pass"))
    assert whole.wait() == 0
    _, phase, module, kind = PLACES[place]
    job = start(script(place, "hang()"))
    job.expect("hanging")
    wait_for(lambda: live_rank(job.trace).last_position == LastPosition(2, phase, module))
    wait_for(lambda: holds(job.trace, 2, kind))
    job.end()
    rank = job.rank()
    assert (rank.index["complete"].tolist(), rank.damage) == ([True, True, False], [])
    assert summary_of(whole.trace, job.trace).verdict == "inconclusive"


def test_a_difference_in_the_step_that_hangs_is_found(start):
    whole = start(script("after the update", "pass"))
    assert whole.wait() == 0
    upset = """
steps = itertools.count()
model.act.register_forward_hook(lambda *call: call[2] * 2 if next(steps) == 2 else None)
"""
    job = start(script("after the update", "hang()", also=upset))
    wait_for(lambda: holds(job.trace, 2, Kind.UPDATE))
    job.end()
    first = summary_of(whole.trace, job.trace).first
    assert (first.step, first.module) == (2, "act")


def test_a_stall_that_passes_leaves_the_same_steps_and_no_last_position(start):
    smooth = start(script("forward", "pass"))
    assert smooth.wait() == 0
    job = start(script("forward", "while not os.path.exists('go'): time.sleep(0.01)"))
    wait_for(lambda: live_rank(job.trace).last_position and holds(job.trace, 2, Kind.OUTPUT))
    (job.trace.parent / "go").touch()
    assert (job.wait(), job.err) == (0, "")
    rank = job.rank()
    assert (rank.last_position, rank.damage) == (None, [])
    assert rank.index["rollups"].tolist() == smooth.rank().index["rollups"].tolist()


def test_a_loop_that_never_ends_its_step_is_noted_too(start):
    job = start(script("after the update", "while True: model.fc1(torch.ones(8))", step=1))
    wait_for(lambda: (place := live_rank(job.trace).last_position) and place.step == 2)


def record(folder, body, *launcher, python=sys.executable):
    command = [sys.executable, "-m", "tracetui", "record", "-o", "a.trace", "--", python]
    return subprocess.Popen(
        [*command, *launcher, write_script(folder, body)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stderr=subprocess.PIPE,
        text=True,
    )


def stop(process):
    process.terminate()
    return process.communicate(timeout=PATIENCE)[1]


def test_a_hang_in_the_first_step_under_tracetui_record(tmp_path, python):
    body = "model = mlp(); model.act.register_forward_hook(hang); train(model)"
    process = record(tmp_path, body, python=python)
    try:
        place = LastPosition(0, Phase.FORWARD, "act")
        wait_for(lambda: live_rank(tmp_path / "a.trace").last_position == place)
    finally:
        stop(process)
    assert process.returncode == 128 + signal.SIGTERM
    rank = live_rank(tmp_path / "a.trace")
    assert (rank.last_position, "version.torch" in rank.fingerprint) == (place, True)


@pytest.mark.slow
def test_a_rank_that_waits_for_another_names_the_collective(tmp_path):
    body = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    def meet(step):
        if step == 2 and dist.get_rank() == 1:
            hang()
        dist.all_reduce(torch.ones(1))
    train(before_step=meet)
    """
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    process = record(tmp_path, body, *torchrun, "--nproc-per-node=2")

    def places():
        return [
            each.last_position
            for each in open_trace(tmp_path / "a.trace", live=True).ranks.values()
        ]

    try:
        wait_for(lambda: len(now := places()) == 2 and all(now) and now[0].number == 2)
    finally:
        stop(process)
    waiting, absent = places()
    assert (waiting.collective, waiting.group, waiting.number) == ("all_reduce", "0-1", 2)
    assert absent.number != 2


@pytest.mark.slow
def test_a_file_opened_during_a_stall_gives_way_when_a_process_group_starts(tmp_path):
    body = """
    import torch.distributed as dist, torch.multiprocessing as mp
    def work(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
        train()
        dist.destroy_process_group()
    if __name__ == "__main__":
        mlp()(torch.ones(8))
        while not os.path.exists("a.trace"):
            time.sleep(0.05)
        mp.spawn(work, nprocs=2)
    """
    process = record(tmp_path, body)
    messages = process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode, "stopped" in messages) == (0, False), messages
    assert summary_of(*[tmp_path / "a.trace"] * 2).compared.ranks == 2
