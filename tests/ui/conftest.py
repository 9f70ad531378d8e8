"""The app on real traces: the samples, or copies of them changed through the real writer."""

import asyncio
import gc
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from tests.ui.made_runs import make_pair
from tests.ui.user import PATIENCE, User
from tracetui.commands.opening import Request
from tracetui.job.paths import claim
from tracetui.job.traces import open_trace
from tracetui.store.writing.writer import StepEnd
from tracetui.ui.app import TraceApp
from tracetui.ui.background.threads import FeedThread

SAMPLES = Path(__file__).parents[2] / "samples" / "traces"


class AppUser(User):
    @property
    def comparison(self):
        return self.app.shown.comparison

    @property
    def summary(self):
        return self.comparison.summary

    @property
    def tree(self):
        return self.app.main_screen.query_one("#tree")

    def reads(self, sentence, within):
        """Whether a widget shows the whole sentence, however it is wrapped."""
        x, y, width, height = self.app.screen.query_one(within).region
        shown = " ".join(line[x : x + width] for line in self.lines[y : y + height])
        return " ".join(sentence.split()) in " ".join(shown.split())

    @property
    def cursor(self):
        return self.tree.outline.cursor

    @property
    def path(self):
        return [entry.label for entry in self.cursor.lineage()]

    @property
    def cursor_line(self):
        y = self.tree.outline.index - self.tree.top
        assert 0 <= y < self.tree.size.height, "the cursor is out of view"
        return self.lines[self.tree.region.y + y][: self.tree.region.right]


@cache
def sample_updates(paths):
    return list(Request(list(map(str, paths))).once(lambda *_: None))


def feed_of(paths):
    """A sample pair is compared once, for all the tests that open it."""
    if all(SAMPLES in Path(path).parents for path in paths):
        return lambda report: iter(sample_updates(paths))
    return Request(list(map(str, paths))).once


@pytest.fixture(autouse=True, scope="module")
def rare_collections():
    """An app makes so many objects that collecting at the usual rate takes a sixth of the time."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*usual)


@pytest.fixture(scope="module")
def once():
    """`once(name, make)` makes traces in the first test that asks, for the whole module."""
    made = {}
    return lambda name, make: made.get(name) or made.setdefault(name, make())


@pytest.fixture(scope="session")
def pair():
    return lambda name: (SAMPLES / name / "a.trace", SAMPLES / name / "b.trace")


@pytest.fixture
def runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return make_pair


@pytest.fixture(params=[(80, 24), (200, 50)], ids=["80x24", "200x50"])
def size(request):
    return request.param


@pytest.fixture(params=[(80, 24), pytest.param((200, 50), marks=pytest.mark.slow)], ids=str)
def any_size(request):
    """For a test of keys, not of layout."""
    return request.param


@pytest.fixture
def use(monkeypatch, tmp_path):
    """`@use(a, b)` runs the async function under it as a user of the app."""
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.chdir(tmp_path)

    def opened(*paths, size=(80, 24), feed=None, **options):
        async def drive(script):
            updates = FeedThread(feed or feed_of(paths))
            updates.answered.wait(0 if feed else PATIENCE)
            try:
                async with TraceApp(updates, **options).run_test(size=size) as pilot:
                    user = AppUser(pilot)
                    await user.settle()
                    await script(user)
            finally:
                updates.cancelled.set()

        return lambda script: asyncio.run(drive(script))

    return opened


@pytest.fixture
def rewrite(tmp_path):
    """Copy a sample's steps into a new trace. `steps` maps each new step to a sample's step."""

    def copy(source, name, *, steps=None, change=lambda record: record, **header):
        trace = open_trace(source).ranks[0]
        writer = claim(tmp_path / name, replace(trace.header, run_id=name, **header), force=False)
        writer.fingerprint(trace.fingerprint)
        steps = steps or {number: number for number in range(8)}
        read = {old: trace.read(old) for old in set(steps.values())}
        records = {old: tuple(map(change, step.records)) for old, step in read.items()}
        for new, old in steps.items():
            writer.write(new, read[old].level, records[old], read[old].digests, StepEnd.COMPLETE)
        writer.close(trace.ending)
        return tmp_path / name

    return copy
