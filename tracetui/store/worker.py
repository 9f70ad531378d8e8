"""The writer's thread: runs jobs in order from a bounded queue, and flushes what they leave."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .chunks import ChunkSink
from .encoder import Encoder
from .errors import TraceWriteError, reason

LEAST_WEIGHT = 100  # bounds the number of small jobs
_FLUSH_SECONDS = 0.25
_QUEUE_WEIGHT = 200_000  # records and slots
_SLOW_WEIGHT = 20_000  # a job this heavy may outlast the flush interval


class Job(NamedTuple):
    run: Callable[[], None]
    weight: int = LEAST_WEIGHT
    is_final: bool = False


class Worker:
    def __init__(self, file: Path, sink: ChunkSink, encoder: Encoder) -> None:
        self._file = file
        self._sink = sink
        self._encoder = encoder
        self._changed = threading.Condition()
        self._jobs: deque[Job] = deque()
        self._weight = 0
        self._due: float | None = None  # when what the encoder holds must be written
        self._closed = False
        self._stopped = False
        self._failure: BaseException | None = None
        threading.Thread(target=self._work, name="tracetui-writer", daemon=True).start()

    def submit(self, job: Job) -> None:
        with self._changed:
            while self._jobs and self._weight + job.weight > _QUEUE_WEIGHT and not self._stopped:
                self._changed.wait()
            self._raise_failure()
            if self._closed:
                raise TraceWriteError(f"{self._file}: the trace is already closed")
            self._jobs.append(job)
            self._weight += job.weight
            self._changed.notify_all()

    def finish(self, last: Callable[[], None]) -> None:
        with self._changed:
            is_first = not self._closed
            if is_first:
                self._jobs.append(Job(last, 0, is_final=True))
                self._closed = True
                self._changed.notify_all()
            # Unlike a join, this lets go of the lock when a signal handler interrupted `submit`.
            self._changed.wait_for(lambda: self._stopped)
        if is_first:
            self._raise_failure()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a job that waits on a device, which may hang: earlier steps still get written."""
        if self._due is None:
            yield
            return
        failures: list[Exception] = []

        def flush() -> None:
            try:
                self._encoder.flush()
            except Exception as error:
                failures.append(error)

        timer = threading.Timer(self._due - time.monotonic(), flush)
        try:
            timer.start()
        except RuntimeError:  # no thread can start while the interpreter exits
            flush()
        try:
            yield
        finally:
            timer.cancel()
            if timer.is_alive():
                timer.join()
            if failures:
                raise failures[0]

    def _raise_failure(self) -> None:
        if failure := self._failure:
            message = f"{self._file}: cannot be written: {reason(failure)}"
            raise TraceWriteError(message) from failure

    def _work(self) -> None:
        failure: BaseException | None = None
        try:
            self._run_jobs()
        except BaseException as error:
            failure = error
            if not isinstance(error, OSError):
                with suppress(Exception):  # the file is sound, so keep the steps before the bad one
                    self._encoder.flush()
        try:
            self._sink.close()
        except OSError as error:  # a network file system may report a full disk only now
            failure = failure or error
        with self._changed:
            self._failure = failure
            self._stopped = True
            self._jobs.clear()
            self._changed.notify_all()

    def _run_jobs(self) -> None:
        while True:
            job = self._next_job()
            if self._due is not None and (
                job is None or job.weight >= _SLOW_WEIGHT or time.monotonic() >= self._due
            ):
                self._encoder.flush()
                self._due = None
            if job is None:
                continue
            job.run()
            if job.is_final:
                return
            if not self._encoder.needs_flush:
                self._due = None
            elif self._due is None:
                self._due = time.monotonic() + _FLUSH_SECONDS

    def _next_job(self) -> Job | None:
        with self._changed:
            timeout = None if self._due is None else self._due - time.monotonic()
            if not self._changed.wait_for(lambda: self._jobs, timeout):
                return None
            job = self._jobs.popleft()
            self._weight -= job.weight
            self._changed.notify_all()
            return job
