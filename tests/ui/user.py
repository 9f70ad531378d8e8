"""A stand-in for the user, who presses keys and reads the screen."""

import time

from textual import events
from textual.keys import _character_to_key

PATIENCE = 60


class User:
    def __init__(self, pilot):
        self.pilot = pilot
        self.app = pilot.app

    async def press(self, *keys, wait=True):
        """All at once, as a slow link delivers them."""
        for key in keys:
            is_typed = len(key) == 1
            name = _character_to_key(key) if is_typed else key
            self.app.post_message(events.Key(name, key if is_typed else None))
        await (self.settle() if wait else self.pilot.pause(0))

    async def click(self, widget, x, y):
        """Not the pilot's, which sleeps until the process looks idle after each event."""
        if widget:
            region = self.app.screen.query_one(widget).region
            x, y = region.x + x, region.y + y
        for event in (events.MouseDown, events.MouseUp):
            self.app.post_message(event(None, x, y, 0, 0, 1, False, False, False))
        await self.settle()

    async def resize(self, width, height):
        await self.pilot.resize_terminal(width, height)
        await self.settle()

    async def settle(self):
        """Until no background work is left, and what it drew has asked for no more."""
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
        """Whether a message waits, a callback waits for a refresh, or a widget's task runs.

        A covered screen is not refreshed, so its callbacks can wait until it shows again.
        """
        nodes = [
            node
            for screen in self.app.screen_stack
            for node in screen.walk_children(with_self=True)
        ]
        return bool(self.app.screen._callbacks) or any(
            node.message_queue_size or (hasattr(node, "tasks") and node.tasks.running)
            for node in (self.app, *nodes)
        )

    @property
    def lines(self):
        """The screen as it is drawn."""
        return [strip.text.rstrip() for strip in self.app.screen._compositor.render_strips()]

    @property
    def screen(self):
        return "\n".join(self.lines)
