"""The writer's thread: runs jobs in order from a bounded queue, and flushes what they leave."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tracetui.trace.errors import TraceWriteError, reason

from ..encoding.chunks import ChunkSink
from .encoder import Encoder

_LEAST_WEIGHT = 100  # bounds the number of small jobs
_FLUSH_SECONDS = 0.25
_QUEUE_WEIGHT = 200_000  # records and slots
_PATIENCE_SECONDS = 120  # for a disk that takes nothing; under the timeouts of collectives
_DRAIN_SECONDS = 1.0
_SLOW_WEIGHT = 20_000  # a job this heavy may outlast the flush interval


class _WriteJob(NamedTuple):
    run: Callable[[], None]
    weight: int
    is_final: bool = False


class _ClosedMeanwhile(Exception):
    """The trace ended while a job waited on a device."""


class Worker:
    def __init__(self, file: Path, sink: ChunkSink, encoder: Encoder) -> None:
        self.held_back = 0.0  # how many seconds callers have waited for the disk
        self._file = file
        self._sink = sink
        self._encoder = encoder
        self._changed = threading.Condition()
        self._encoding = threading.Lock()  # held to use the encoder
        self._jobs: deque[_WriteJob] = deque()
        self._submitted = self._done = 0
        self._on_device = False
        self._weight = 0
        self._due: float | None = None  # when what the encoder holds must be written
        self._closed = self._stopped = False
        self._failure: BaseException | None = None
        threading.Thread(target=self._work, name="tracetui-writer", daemon=True).start()

    def submit(self, run: Callable[[], None], weight: int) -> None:
        job = _WriteJob(run, max(weight, _LEAST_WEIGHT))
        with self._changed:
            self._wait(lambda: not self._jobs or self._weight + job.weight <= _QUEUE_WEIGHT)
            self._raise_failure()
            if self._closed:
                raise TraceWriteError(f"{self._file}: the trace is already closed")
            self._jobs.append(job)
            self._weight += job.weight
            self._submitted += 1
            self._changed.notify_all()

    def finish(self, last: Callable[[], None]) -> bool:
        """Returns whether this is the first call."""
        with self._changed:
            is_first = not self._closed
            if is_first:
                self._jobs.append(_WriteJob(last, 0, is_final=True))
                self._closed = True
                self._changed.notify_all()
            # Unlike a join, this lets go of the lock when a signal handler interrupted `submit`.
            self._wait(lambda: False)
        if is_first:
            self._raise_failure()
        return is_first

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        """Wait until then, or until the thread has stopped or the disk has timed out."""
        idle_seconds = 0
        while not (self._stopped or is_ready()):
            done, started = self._done, time.monotonic()
            self._changed.wait(1)
            if not self._on_device:
                self.held_back += min(time.monotonic() - started, 1)
            # Counted in waits, not by the clock, which runs on while a job is suspended.
            idle_seconds = idle_seconds + 1 if done == self._done and not self._on_device else 0
            if idle_seconds > _PATIENCE_SECONDS:
                self._stop(TimeoutError(f"the disk has taken nothing for {_PATIENCE_SECONDS} s"))

    def run_now(self, run: Callable[[], None]) -> None:
        """Use the encoder from the caller's thread, even while this one waits on a device."""
        with self._encoding:
            if not (self._stopped or self._closed):
                try:
                    run()
                except OSError as error:
                    self._stop(error)

    def interrupt(self, last: Callable[[bool], None]) -> None:
        """Finish for a dying process, whose other threads may have stopped anywhere.

        `last` is told whether all that was queued has been written.
        """
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._done < self._submitted and not self._stopped and time.monotonic() < deadline:
            time.sleep(0.002)

        def finish() -> None:
            last(self._done == self._submitted)
            self._stopped = True

        self.run_now(finish)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a job that waits on a device, which may hang: earlier steps still get written."""
        timer = None
        if self._due is not None:
            timer = threading.Timer(self._due - time.monotonic(), self._flush_meanwhile)
            try:
                timer.start()
            except RuntimeError:  # no thread can start while the interpreter exits
                self._encoder.flush()
        self._on_device = True
        self._encoding.release()
        try:
            yield
        finally:
            if timer:
                timer.cancel()
            self._encoding.acquire()
            self._on_device = False
        if self._stopped:
            raise _ClosedMeanwhile

    def _flush_meanwhile(self) -> None:
        with self._encoding:
            if self._on_device and not self._stopped:
                try:
                    self._encoder.flush()
                except Exception as error:
                    self._stop(error)

    def _raise_failure(self) -> None:
        if failure := self._failure:
            message = f"{self._file}: cannot be written: {reason(failure)}"
            raise TraceWriteError(message) from failure

    def _work(self) -> None:
        failure: BaseException | None = None
        try:
            while not self._stopped and self._run(self._next_job()):
                pass
        except _ClosedMeanwhile:
            pass
        except BaseException as error:
            failure = error
        with self._encoding:
            if failure and not (isinstance(failure, OSError) or self._stopped):
                with suppress(Exception):  # the file is intact, so keep the earlier steps
                    self._encoder.flush()
            try:
                self._sink.close()
            except OSError as error:  # a network file system may report a full disk only now
                failure = failure or error
            self._stop(failure)

    def _stop(self, failure: BaseException | None) -> None:
        with self._changed:
            self._failure = self._failure or failure
            self._stopped = True
            self._jobs.clear()
            self._changed.notify_all()

    def _run(self, job: _WriteJob | None) -> bool:
        """Returns whether more may follow."""
        with self._encoding:
            if self._stopped:
                return False
            try:
                self._encode(job)
            except OSError as error:
                self._stop(error)  # before anyone else can write after half a chunk
        return job is None or not job.is_final

    def _encode(self, job: _WriteJob | None) -> None:
        if self._due is not None and (
            job is None or job.weight >= _SLOW_WEIGHT or time.monotonic() >= self._due
        ):
            self._encoder.flush()
            self._due = None
        if job is None:
            return
        job.run()
        self._done += 1
        if not self._encoder.needs_flush():
            self._due = None
        elif self._due is None:
            self._due = time.monotonic() + _FLUSH_SECONDS

    def _next_job(self) -> _WriteJob | None:
        with self._changed:
            timeout = None if self._due is None else self._due - time.monotonic()
            self._changed.wait_for(lambda: self._jobs or self._stopped, timeout)
            if not self._jobs:
                return None
            job = self._jobs.popleft()
            self._weight -= job.weight
            if self._weight <= _QUEUE_WEIGHT // 2:  # or the two threads take turns job by job
                self._changed.notify_all()
            return job
