"""Work on another thread, with progress, that can be cancelled. It imports no Textual."""

import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from tracetui.report.views.following import Feed, OnProgress, Update

Result = TypeVar("Result")
_NEWS_SECONDS = 0.2


class Progress(NamedTuple):
    work: str = ""
    done: int = 0
    total: int = 0  # 0 when it is not known


class Cancelled(BaseException):
    """Unwinds a job at its next report. No `except Exception` on the way may stop it."""


class Job(Generic[Result]):
    """`on_news` is called on the job's thread, when it ends and now and then before."""

    def __init__(self, work: Callable[[OnProgress], Result], *, must_finish: bool = False) -> None:
        self.progress = Progress()
        self.error: Exception | None = None
        self.on_news: Callable[[], object] = lambda: None
        self.is_cancelled = False
        self._result: list[Result] = []
        self._ended = threading.Event()
        self._news_due = 0.0
        threading.Thread(target=self._run, args=[work], daemon=not must_finish).start()

    def wait(self, seconds: float = 0) -> bool:
        """Whether it has ended."""
        return self._ended.wait(seconds)

    def result(self) -> Result:
        if self.error:
            raise self.error
        return self._result[0]

    def _run(self, work: Callable[[OnProgress], Result]) -> None:
        try:
            self._result.append(work(self._report))
        except Cancelled:
            return
        except Exception as error:
            self.error = error
        self._ended.set()
        self.on_news()

    def _report(self, work: str, done: int, total: int) -> None:
        if self.is_cancelled:
            raise Cancelled
        if work != self.progress.work or (total and time.monotonic() >= self._news_due):
            self._news_due = time.monotonic() + _NEWS_SECONDS
            self.progress = Progress(work, done, total)
            self.on_news()


class Updates:
    """Draws on a feed from the moment that it is made, and keeps the latest update."""

    def __init__(self, feed: Feed) -> None:
        self.latest: Update | None = None
        self._feed = feed
        self._has_news = threading.Event()
        self._listener: Callable[[], object] = lambda: None
        self.job = Job(self._drain)
        self.job.on_news = self._tell
        self._tell()

    def listen(self, listener: Callable[[], object]) -> None:
        self._listener = listener
        listener()

    def wait(self, seconds: float) -> bool:
        """For the first update, or for the error that comes in its place."""
        return self._has_news.wait(seconds)

    def _tell(self) -> None:
        if self.job.wait():
            self._has_news.set()
        self._listener()

    def _drain(self, report: OnProgress) -> None:
        for update in self._feed(report):
            comparison, first = update.comparison, update.comparison.summary.first
            rank = first.rank if first and first.rank is not None else comparison.ranks[0]
            comparison.stretches(rank)  # so that the UI's thread finds them ready
            self.latest = update
            self._has_news.set()
            self._listener()
