"""The one way to run background work: a Textual worker that awaits a `WorkThread`.

Not `run_worker(thread=True)`: Python joins those threads at exit, so quitting would wait for a
step to be decoded, and they start only after the key's frame has been drawn.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

from textual.dom import DOMNode
from textual.worker import Worker

from tracetui.trace.errors import TraceError

from .threads import PROGRESS_SECONDS, Result, Work, WorkThread

Then = Callable[[Result], object] | None  # takes the result, on the UI's thread


class UiTask(Enum):
    FEED = auto()
    DECODE = auto()
    READ_AHEAD = auto()
    SEARCH = auto()
    EXPORT = auto()
    MEASURE = auto()  # the kept tensors of the row under the cursor
    LOAD = auto()  # what a picture needs before it can draw anything
    COLUMNS = auto()  # the steps that a picture has in view
    LOSS_LAG = auto()


# Such work that ends this soon is shown in the same frame as its key, with no progress in between.
_FOR_A_KEY = (UiTask.DECODE, UiTask.SEARCH, UiTask.EXPORT, UiTask.MEASURE)
_SAME_FRAME_SECONDS = 0.012


class BackgroundTasks:
    """One widget's tasks, at most one of each kind. They are cancelled with the widget.

    The callbacks run on the UI's thread. `on_change` follows progress and a task's end, and
    `on_error` takes the error of a trace that was removed or replaced.
    """

    def __init__(
        self,
        node: DOMNode,
        on_change: Callable[[], object],
        on_error: Callable[[TraceError], None] | None = None,
        interval: float = PROGRESS_SECONDS,
    ) -> None:
        self._node, self._on_change, self._on_error = node, on_change, on_error
        self._interval = interval
        self._post_change = partial(node.call_later, on_change)
        self.running: dict[UiTask, WorkThread[Any]] = {}

    def start(self, task: UiTask, work: Work[Result], then: Then[Result] = None) -> None:
        """Run `work` in place of any earlier task of its kind, and give its result to `then`."""
        self._stop(task)
        thread = self.running[task] = WorkThread(
            work, self._post_change, interval=self._interval, must_finish=task is UiTask.EXPORT
        )
        if task in _FOR_A_KEY and wait([thread.future], _SAME_FRAME_SECONDS).done:
            self._finish(task, thread, then)
        else:
            self.attach(task, thread, then)

    def attach(self, task: UiTask, thread: WorkThread[Result], then: Then[Result] = None) -> None:
        """Give a running thread its worker."""

        async def await_thread() -> None:
            with suppress(Exception):  # _finish raises it
                await asyncio.wrap_future(thread.future)
            self._node.call_later(self._finish, task, thread, then)

        self.running[task], thread.on_progress = thread, self._post_change
        worker: Worker[None] = self._node.run_worker(await_thread, group=task.name)
        if not thread.must_finish:
            thread.cancelled = worker.cancelled_event

    def cancel(self, task: UiTask) -> None:
        self._stop(task)
        self._on_change()

    def _stop(self, task: UiTask) -> None:
        if thread := self.running.pop(task, None):
            thread.cancelled.set()
            self._node.workers.cancel_group(self._node, task.name)

    def _finish(self, task: UiTask, thread: WorkThread[Result], then: Then[Result]) -> None:
        if self.running.get(task) is not thread:
            return
        del self.running[task]
        if isinstance(error := thread.future.exception(), TraceError) and self._on_error:
            self._on_error(error)
        elif error:
            raise error
        elif then:
            then(thread.future.result())
        self._on_change()
