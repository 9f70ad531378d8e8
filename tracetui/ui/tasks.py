"""The navigator's background jobs: one of each kind, whose results come back on the UI's thread."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any

from tracetui.report.views.following import OnProgress
from tracetui.trace.errors import TraceError

from .jobs import Job, Progress, Result

# Work that ends this soon is shown in the same frame as its key, with no progress in between.
_PATIENCE_SECONDS = 0.012


class Task(Enum):
    DECODE = auto()
    SEARCH = auto()
    EXPORT = auto()
    MEASURE = auto()  # the kept tensors of the row under the cursor
    READ_AHEAD = auto()


AWAITED = (Task.DECODE, Task.SEARCH, Task.EXPORT)


class Tasks:
    def __init__(
        self,
        on_ui_thread: Callable[[Callable[[], None]], object],
        on_progress: Callable[[Progress | None], None],
        on_error: Callable[[TraceError], None],
    ) -> None:
        self._on_ui_thread, self._on_progress, self._on_error = on_ui_thread, on_progress, on_error
        self._jobs: dict[Task, Job[Any]] = {}

    def __contains__(self, task: Task) -> bool:
        return task in self._jobs

    def __len__(self) -> int:
        return len(self._jobs)

    def start(
        self, task: Task, work: Callable[[OnProgress], Result], then: Callable[[Result], object]
    ) -> None:
        if earlier := self._jobs.get(task):
            earlier.is_cancelled = True
        job = self._jobs[task] = Job(work, must_finish=task is Task.EXPORT)
        check = partial(self._check, task, job, then)
        job.on_news = partial(self._on_ui_thread, check)
        job.wait(0 if task is Task.READ_AHEAD else _PATIENCE_SECONDS)
        check()

    def cancel(self, task: Task) -> None:
        if job := self._jobs.pop(task, None):
            job.is_cancelled = True
        self._show_progress()

    def _check(self, task: Task, job: Job[Result], then: Callable[[Result], object]) -> None:
        if self._jobs.get(task) is not job:
            return
        if has_ended := job.wait():
            del self._jobs[task]
        self._show_progress()
        if has_ended and isinstance(job.error, TraceError):  # the file went, or was replaced
            if task is not Task.READ_AHEAD:
                self._on_error(job.error)
        elif has_ended:
            then(job.result())

    def _show_progress(self) -> None:
        awaited = (self._jobs[task].progress for task in AWAITED if task in self._jobs)
        self._on_progress(next(awaited, None))
