"""The thread under a background task. It imports no Textual, so the feed can start before that."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

from tracetui.report.views.following import Feed, OnProgress, Update

Result = TypeVar("Result")
Work = Callable[[OnProgress], Result]

PROGRESS_SECONDS = 0.2


class WorkProgress(NamedTuple):
    work: str = ""
    done: int = 0
    total: int = 0  # 0 when it is not known


class _WorkCancelled(BaseException):
    """Unwinds work at its next progress report. No `except Exception` on the way may stop it."""


class WorkThread(Generic[Result]):
    """A function running on a thread that the process does not wait for, unless it `must_finish`.

    `on_progress` is called on that thread: for each kind of work, and then every `interval`.
    """

    def __init__(
        self,
        work: Work[Result],
        on_progress: Callable[[], object] = lambda: None,
        *,
        interval: float = PROGRESS_SECONDS,
        must_finish: bool = False,
    ) -> None:
        self.progress = WorkProgress()
        self.on_progress = on_progress
        self.must_finish = must_finish
        self.cancelled = threading.Event()
        self.future: Future[Result] = Future()
        self.future.set_running_or_notify_cancel()
        self._interval, self._reported_at = interval, time.monotonic()
        threading.Thread(target=self._run, args=[work], daemon=not must_finish).start()

    def _run(self, work: Work[Result]) -> None:
        try:
            self.future.set_result(work(self._report))
        except _WorkCancelled:
            pass
        except Exception as error:
            self.future.set_exception(error)

    def _report(self, work: str, done: int, total: int) -> None:
        if self.cancelled.is_set():
            raise _WorkCancelled
        now = time.monotonic()
        if work != self.progress.work or (total and now - self._reported_at >= self._interval):
            self._reported_at, self.progress = now, WorkProgress(work, done, total)
            self.on_progress()


class FeedThread(WorkThread[None]):
    """Reads a feed, and keeps its latest update and the error that ended it."""

    def __init__(self, feed: Feed) -> None:
        self.latest: Update | None = None
        self.error: Exception | None = None
        self._feed = feed
        self.answered = threading.Event()  # with the first update, or an error in its place
        super().__init__(self._read)

    def _read(self, report: OnProgress) -> None:
        try:
            for update in self._feed(report):
                comparison, first = update.comparison, update.comparison.summary.first
                rank = first.rank if first and first.rank is not None else comparison.ranks[0]
                comparison.stretches(rank)  # so that the UI's thread finds them cached
                self.latest = update
                self.answered.set()
                self.on_progress()
        except Exception as error:
            self.error = error
        self.answered.set()
