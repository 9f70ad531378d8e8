"""Each picture in an app of its own, under the real style sheet, on traces from the real writer."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path

import pytest
from textual.app import App

import tracetui.ui
from tests.scripted_runs import Script
from tracetui.comparison.result import RankRole
from tracetui.report.summary import RankRow
from tracetui.ui.glyphs import ASCII
from tracetui.ui.maps import Timeline

SNAPSHOTS = Path(__file__).with_name("snapshots")


class Host(App):
    CSS_PATH = Path(tracetui.ui.__file__).with_name("app.tcss")

    def __init__(self, picture):
        super().__init__(ansi_color=True)
        self.picture = picture
        self.chosen = []

    async def on_mount(self):
        if isinstance(self.picture, Timeline):
            self.picture.styles.height = "1fr"
            await self.mount(self.picture)
            self.picture.focus()
        else:
            self.push_screen(self.picture, self.chosen.append)

    def on_step_chosen(self, message):
        self.chosen.append((message.step, message.rank))


class Viewer:
    def __init__(self, pilot):
        self.pilot, self.picture, self.chosen = pilot, pilot.app.picture, pilot.app.chosen

    async def settle(self):
        """Until nothing is being decoded, and drawing has asked for no more."""
        await self.pilot.pause()
        while True:
            await self.pilot.pause()
            if not self.pilot.app.workers:
                return
            await asyncio.sleep(0.01)

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.settle()

    async def send(self, event, x, y, **fields):
        widget, _ = self.pilot.app.screen.get_widget_at(x, y)
        plain = {"button": 0, "shift": False, "meta": False, "ctrl": False}
        widget.post_message(event(widget, x, y, 0, 0, **plain | fields))
        await self.settle()

    async def click(self, x, y):
        await self.pilot.click(offset=(x, y))
        await self.settle()

    @property
    def lines(self):
        widgets = self.pilot.app.screen.children
        strips = (strip for each in widgets for strip in each.render_lines(each.outer_size.region))
        return [strip.text.rstrip() for strip in strips]

    @property
    def text(self):
        return "\n".join(self.lines)

    def find(self, text):
        return next((line.index(text), y) for y, line in enumerate(self.lines) if text in line)

    def check(self, name):
        """Compare with the kept picture. With EXPECTTEST_ACCEPT=1, keep this one instead."""
        assert self.text.translate(ASCII).isascii(), "a glyph has no ASCII twin"
        width, height = self.pilot.app.size
        file = SNAPSHOTS / f"{name}-{width}x{height}.txt"
        if os.environ.get("EXPECTTEST_ACCEPT"):
            file.write_text(self.text + "\n", "utf-8")
        assert self.text + "\n" == file.read_text("utf-8")


@pytest.fixture(params=[(80, 24), (200, 50)], ids=["80x24", "200x50"])
def size(request):
    return request.param


@pytest.fixture
def view():
    """`@view(make)` runs the async function under it, looking at what `make()` returns."""

    def opened(make, size=(80, 24)):
        async def drive(script):
            async with Host(make()).run_test(size=size) as pilot:
                viewer = Viewer(pilot)
                await viewer.settle()
                await script(viewer)

        return lambda script: asyncio.run(drive(script))

    return opened


@pytest.fixture(scope="session")
def long_pair(tmp_path_factory):
    script = Script(
        steps=range(600), parts=250, loss_differs=range(287, 600), b_steps=range(560), stats=True
    )
    return script.compare(tmp_path_factory.mktemp("long"))


@pytest.fixture(scope="session")
def many_ranks(tmp_path_factory):
    script = Script(ranks=6, faulty_ranks=(2,), loss_differs=[5])
    comparison = script.compare(tmp_path_factory.mktemp("ranks"))
    rows = (
        RankRow((2,), RankRole.ORIGIN, ("[bold]node[/]",), "Born at step 4."),
        RankRow((0, 1, 3, 4, 5), RankRole.EQUAL, ("node0", "node1"), "Equal throughout."),
        RankRow((6,), RankRole.MISSING, (), "No trace was found."),
    )
    comparison.summary = replace(
        comparison.summary, ranks=rows, spread="One rank shows the origin."
    )
    return comparison
