"""The app on real traces: the samples, or copies of them changed through the real writer."""

import asyncio
import html
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tracetui.diff.comparison import Comparison
from tracetui.store.paths import claim
from tracetui.store.trace import open_trace
from tracetui.store.writer import StepEnd
from tracetui.ui.app import TraceApp
from tracetui.ui.tree import StepTree

SAMPLES = Path(__file__).parents[2] / "samples" / "traces"


class User:
    """Presses keys and reads the screen."""

    def __init__(self, pilot, comparison):
        self.pilot = pilot
        self.app = pilot.app
        self.summary = comparison.summary
        self.tree = self.app.screen.query_one(StepTree)

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.pilot.pause()

    @property
    def lines(self):
        """The screen as it is drawn, read back from the app's own screenshot."""
        rows = [""] * self.app.size.height
        spans = r'<text[^>]* x="([0-9.]+)"[^>]*-line-([0-9]+)\)">([^<]+)</text>'
        for x, y, text in re.findall(spans, self.app.export_screenshot()):
            text = html.unescape(text).replace("\xa0", " ").rstrip("\n")
            rows[int(y)] = rows[int(y)].ljust(round(float(x) / 12.2)) + text
        return [row.rstrip() for row in rows]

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
        y = self.tree.outline.index - self.tree.scroll_offset.y
        assert 0 <= y < self.tree.size.height, "the cursor is out of view"
        return self.lines[self.tree.region.y + y][: self.tree.region.right]


@pytest.fixture
def pair():
    return lambda name: (SAMPLES / name / "a.trace", SAMPLES / name / "b.trace")


@pytest.fixture(params=[(80, 24), (200, 50)], ids=["80x24", "200x50"])
def size(request):
    return request.param


@pytest.fixture
def use(monkeypatch, tmp_path):
    """`@use(a, b)` runs the async function under it as a user of the app."""
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.chdir(tmp_path)

    def opened(*paths, size=(80, 24), **options):
        async def drive(script):
            comparison = Comparison(*map(open_trace, paths))
            async with TraceApp(comparison, **options).run_test(size=size) as pilot:
                await pilot.pause()
                await script(User(pilot, comparison))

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
