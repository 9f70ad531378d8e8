"""Each picture in an app of its own, under the real style sheet, on traces from the real writer."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path

import pytest
from textual.app import App

import tracetui.ui
from tests.scripted_runs import Script
from tests.ui.user import User
from tracetui.comparison.result import RankRole
from tracetui.report.summary import RankRow
from tracetui.ui.maps.canvas import MapScreen, StepGrid
from tracetui.ui.maps.timeline import TimelineChart
from tracetui.ui.widgets.lines import ASCII

SNAPSHOTS = Path(__file__).with_name("snapshots")


class Host(App):
    CSS_PATH = Path(tracetui.ui.__file__).with_name("app.tcss")

    def __init__(self, picture):
        super().__init__(ansi_color=True)
        self.picture = picture
        self.chosen = []

    async def on_mount(self):
        if isinstance(self.picture, TimelineChart):
            self.picture.styles.height = "1fr"
            await self.mount(self.picture)
            self.picture.focus()
        else:
            is_map = isinstance(self.picture, StepGrid)
            self.push_screen(
                MapScreen(self.picture) if is_map else self.picture, self.chosen.append
            )

    def on_step_chosen(self, message):
        self.chosen.append((message.step, message.rank))


class Viewer(User):
    def __init__(self, pilot):
        super().__init__(pilot)
        self.picture, self.chosen = pilot.app.picture, pilot.app.chosen

    async def press(self, *keys):
        """One at a time: each may start work that the next one needs."""
        for key in keys:
            await super().press(key)

    async def send(self, event, x, y, **fields):
        widget, _ = self.pilot.app.screen.get_widget_at(x, y)
        plain = {"button": 0, "shift": False, "meta": False, "ctrl": False}
        widget.post_message(event(widget, x, y, 0, 0, **plain | fields))
        await self.settle()

    async def click(self, x, y):
        await super().click(None, x, y)

    def find(self, text):
        return next((line.index(text), y) for y, line in enumerate(self.lines) if text in line)

    def check(self, name):
        """Compare with the kept picture. With EXPECTTEST_ACCEPT=1, keep this one instead."""
        assert self.screen.translate(ASCII).isascii(), "a glyph has no ASCII replacement"
        width, height = self.pilot.app.size
        file = SNAPSHOTS / f"{name}-{width}x{height}.txt"
        if os.environ.get("EXPECTTEST_ACCEPT"):
            file.write_text(self.screen + "\n", "utf-8")
        assert self.screen + "\n" == file.read_text("utf-8")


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
