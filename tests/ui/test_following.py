"""--follow, on traces that the real writer is still writing."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.ui.made_runs import Run, step_of
from tracetui.commands import opening
from tracetui.commands.opening import Request
from tracetui.job.traces import open_trace
from tracetui.store.encoding.chunks import ChunkKind
from tracetui.store.writing.writer import StepEnd, TraceWriter
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.trace.records import Level

FOLLOW = [sys.executable, "-m", "tracetui", "a.trace", "b.trace", "--follow"]


@pytest.fixture(autouse=True)
def eager(monkeypatch, runs):
    monkeypatch.setattr(opening, "POLL_SECONDS", 0.01)


def test_the_ui_waits_keeps_its_place_and_announces_the_divergence(use, any_size):
    @use(feed=Request(["a.trace", "b.trace"]).follow, size=any_size)
    async def _(user):
        await user.until(lambda: "Waiting for a.trace" in user.screen)
        a, b = Run("a.trace").train(5), Run("b.trace", is_faulty=True).train(1)
        await user.until(
            lambda: user.app.shown and "step 4, B has finished step 0" in user.app.shown.headline
        )
        await user.settle()
        assert user.lines[0].startswith(" FOLLOWING  No divergence so far, in 1 step.")
        await user.press("g", "l", "l", "j")
        assert user.path == ["step 0", "forward"]
        b.train(1)
        await user.until(lambda: "so far, in 2 steps" in user.lines[0])
        await user.settle()
        assert user.path[-2:] == ["step 0", "forward"]
        assert "forward" in user.cursor_line
        b.train(2)
        await user.until(lambda: user.lines[0].startswith(" DIVERGED"))
        await user.settle()
        assert "← origin" in user.cursor_line
        assert "just diverged" in user.lines[-1]
        a.finish(), b.train(1).finish()
        await user.until(lambda: not user.app.shown.training)
        await user.settle()
        assert "aten.mm  ← origin" in user.cursor_line


def test_with_no_terminal_it_waits_and_exits_at_the_first_divergence():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*FOLLOW, "--format", "json"], **pipes) as process:
        try:
            assert process.stderr.readline() == "tracetui: waiting for a.trace\n"
            both = Run("a.trace").train(4), Run("b.trace", is_faulty=True).train(4)
            out, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, json.loads(out)["first"]["step"]) == (1, 2)
    for run in both:
        run.finish()


def updates(**options):
    return Request(["a.trace", "b.trace"], **options).follow(lambda *_: None)


def verdict(feed):
    return next(each for each in feed if not each.is_open).comparison.summary


def test_equal_runs_are_identical_only_once_both_have_ended():
    a, b = Run("a.trace").train(3), Run("b.trace").train(3)
    a.finish()
    feed = updates()
    assert next(each for each in feed if each.comparison.summary.compared.steps == 3).is_open
    b.finish()
    assert verdict(feed).verdict == "identical"


@pytest.mark.parametrize(("steps", "expected"), [(None, "inconclusive"), ((0, 2), "identical")])
def test_it_stops_when_no_further_step_can_be_compared(steps, expected):
    a, b = Run("a.trace").train(4), Run("b.trace").train(2)
    if steps is None:
        b.finish()
    assert verdict(updates(steps=steps)).verdict == expected
    a.finish(), steps and b.finish()


def test_a_divergence_waits_for_the_slowest_rank_but_not_for_ever(monkeypatch):
    def ranks(name, **options):
        return [Run(name, rank=rank, world_size=2, **options) for rank in range(2)]

    a, b = ranks("a.trace"), ranks("b.trace", is_faulty=True)
    for run in (*a, b[0]):
        run.train(5)
    b[1].train(1)
    waits = []

    def report(work, done, total):
        waits.append(work)
        if waits.count("A has finished step 4, B has finished step 0.") == 80:
            monkeypatch.setattr(opening, "SETTLING_SECONDS", 0)

    assert verdict(Request(["a.trace", "b.trace"]).follow(report)).first.step == 2
    assert opening.SETTLING_SECONDS == 0
    for run in (*a, *b):
        run.finish()


def test_what_can_never_be_a_trace_or_be_exported_is_refused_at_once():
    Path("a.trace").write_text("import torch\n" * 20)
    for more, said in ([], "a.trace"), (["--export", "a.trace", "--format", "md"], "--force"):
        done = subprocess.run([*FOLLOW, *more], capture_output=True, text=True, timeout=60)
        assert done.returncode == 2
        assert said in done.stderr


def killed(name, steps, *, minutes_ago=0, **options):
    """Its steps without the index and the footer, as SIGKILL leaves them."""
    path = Run(name, **options).train(steps).finish()
    data = path.read_bytes()
    path.write_bytes(data[: data.index(b"CHNK" + ChunkKind.PAGE.value) - 8])
    os.utime(path, (time.time() - 60 * minutes_ago,) * 2)


def stalled(how_long):
    return f"Waiting for B: no new step for over {how_long}. It may be slow, hung or killed."


@pytest.mark.parametrize(
    ("minutes", "words"), [(1, "1 minute"), (17, "10 minutes"), (200, "3 hours")]
)
def test_a_killed_run_is_not_identical_and_is_said_to_have_stopped_growing(minutes, words):
    Run("a.trace").train(3).finish()
    killed("b.trace", 3, minutes_ago=minutes)
    update = next(updates())
    assert (update.is_open, update.comparison.summary.verdict) == (True, "inconclusive")
    assert update.headline.endswith(stalled(words))


def test_with_no_terminal_a_stall_is_logged():
    Run("a.trace").train(3).finish()
    killed("b.trace", 3, minutes_ago=6)
    with subprocess.Popen(FOLLOW, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline() == f"tracetui: w{stalled('5 minutes')[1:]}\n"
        finally:
            process.kill()


def test_the_ui_shows_a_stall_until_the_run_goes_on(use):
    Run("a.trace").train(5).finish()
    killed("b.trace", 2, minutes_ago=6)

    @use(feed=Request(["a.trace", "b.trace"]).follow)
    async def _(user):
        await user.until(lambda: "hung or killed" in " ".join(" ".join(user.lines[:4]).split()))
        assert user.lines[0].startswith(" FOLLOWING")
        Path("b.trace").unlink()
        b = Run("b.trace").train(3)
        await user.until(lambda: "so far, in 3 steps" in user.lines[0])
        assert "Waiting" not in user.screen
        b.finish()


def giving_up(each_time=lambda: None, polls=500):
    """A report that ends the test, where the feed would wait for ever."""
    left = iter(range(polls))

    def report(work, done, total):
        if "has finished" in work:
            assert next(left, None) is not None, work
            each_time()

    return report


def test_a_run_that_diverged_and_was_killed_is_announced_while_the_other_trains_on(monkeypatch):
    monkeypatch.setattr(opening, "SETTLING_SECONDS", 0.5)
    monkeypatch.setattr(opening, "IDLE_TO_BUSY_RATIO", 0)
    killed("b.trace", 3, is_faulty=True)
    a = Run("a.trace")

    def train():
        size = a.path.stat().st_size
        a.train(1)
        while a.path.stat().st_size == size:
            time.sleep(0.01)

    feed = Request(["a.trace", "b.trace"]).follow(giving_up(train, polls=40))
    assert verdict(feed).first.step == 2
    a.finish()


def test_a_step_that_was_seen_half_written_is_compared_once_it_is_whole():
    Run("a.trace").train(2).finish()
    b = TraceWriter(Path("b.trace"), Header("b", Level.KERNEL))
    b.write(0, Level.KERNEL, *step_of(0, False), StepEnd.COMPLETE)
    records, digests = step_of(1, False)
    b.write(1, Level.KERNEL, records[:1], digests[:1], StepEnd.MORE)
    while len(open_trace("b.trace", live=True).first_rank.index) < 2:
        time.sleep(0.01)
    feed = Request(["a.trace", "b.trace"], steps=(0, 2)).follow(giving_up())
    assert next(feed).is_open
    b.write(1, Level.KERNEL, records[1:], digests[1:], StepEnd.COMPLETE)
    assert verdict(feed).verdict == "identical"
    b.close(Ending(EndKind.FINISHED))


def test_a_trace_is_waited_for_under_a_folder_with_an_at_sign():
    Path("me").mkdir()

    def report(work, done, total):
        if work == "Waiting for me@lab/a.trace":
            Run("me@lab/a.trace").train(2).finish()

    assert verdict(Request(["me@lab/a.trace"]).follow(report)).compared.steps == 2
