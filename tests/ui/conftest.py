"""The app on real traces: the samples, or copies of them changed through the real writer."""

import asyncio
import html
import re
import time
from dataclasses import replace
from pathlib import Path

import pytest
from textual import events
from textual.keys import _character_to_key

from tests.ui.made_runs import make_pair
from tracetui.commands.opening import Request
from tracetui.job.paths import claim
from tracetui.job.traces import open_trace
from tracetui.store.writing.writer import StepEnd
from tracetui.ui.app import TraceApp
from tracetui.ui.jobs import Updates

SAMPLES = Path(__file__).parents[2] / "samples" / "traces"
PATIENCE = 60


def typed(character):
    return events.Key(_character_to_key(character), character)


class User:
    """Presses keys and reads the screen."""

    def __init__(self, pilot):
        self.pilot = pilot
        self.app = pilot.app

    @property
    def comparison(self):
        return self.app.shown.comparison

    @property
    def summary(self):
        return self.comparison.summary

    @property
    def tree(self):
        return self.app.navigator.query_one("#tree")

    async def press(self, *keys, wait=True):
        """All at once, as a slow link delivers them."""
        for key in keys:
            self.app.simulate_key(key) if len(key) > 1 else self.app.post_message(typed(key))
        await (self.settle() if wait else self.pilot.pause(0))

    async def click(self, widget, x, y):
        await self.pilot.click(widget, offset=(x, y))
        await self.settle()

    async def settle(self):
        """Until no background work is left."""
        for _ in range(2):
            await self.until(lambda: not self._is_busy())

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while True:
            await self.pilot.pause(0.005)
            if condition():
                return
            assert time.monotonic() < deadline, self.screen

    def _is_busy(self):
        navigator = self.app.navigator
        works = any(not worker.is_finished for worker in self.app.workers)
        return works or (navigator is not None and len(navigator.tasks) > 0)

    @property
    def lines(self):
        """The screen as it is drawn, read back from the app's own screenshot."""
        width, height = self.app.size
        rows = [[" "] * width for _ in range(height)]
        spans = r'<text[^>]* x="([0-9.]+)"[^>]*-line-([0-9]+)\)">([^<]+)</text>'
        for x, y, text in re.findall(spans, self.app.export_screenshot(simplify=True)):
            text, x = html.unescape(text).replace("\xa0", " ").rstrip("\n"), round(float(x) / 12.2)
            rows[int(y)][x : x + len(text)] = text
        return ["".join(row).rstrip() for row in rows]

    @property
    def screen(self):
        return "\n".join(self.lines)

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


@pytest.fixture
def pair():
    return lambda name: (SAMPLES / name / "a.trace", SAMPLES / name / "b.trace")


@pytest.fixture
def runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return make_pair


@pytest.fixture(params=[(80, 24), (200, 50)], ids=["80x24", "200x50"])
def size(request):
    return request.param


@pytest.fixture
def use(monkeypatch, tmp_path):
    """`@use(a, b)` runs the async function under it as a user of the app."""
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.chdir(tmp_path)

    def opened(*paths, size=(80, 24), feed=None, **options):
        async def drive(script):
            updates = Updates(feed or Request(list(map(str, paths))).once)
            updates.wait(0 if feed else PATIENCE)
            try:
                async with TraceApp(updates, **options).run_test(size=size) as pilot:
                    user = User(pilot)
                    await user.settle()
                    await script(user)
            finally:
                updates.job.is_cancelled = True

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
