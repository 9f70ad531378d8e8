"""Writes one trace file, with the packing and the waiting for the disk on a thread of its own."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .chunks import ChunkKind, ChunkSink
from .encoder import Encoder
from .errors import TraceExists, TraceWriteError, Unsound, reason
from .metadata import Caveat, Ending, Fingerprint, Header
from .notes import decode_header, encode_header
from .payload import pack
from .records import Level, Record

_FLUSH_SECONDS = 0.25
_QUEUE_WEIGHT = 200_000  # records and slots
_LEAST_WEIGHT = 100  # bounds the number of small jobs
_SLOW_WEIGHT = 20_000  # a job this heavy may outlast the flush interval


class StepEnd(Enum):
    MORE = "more"  # further parts of this step follow
    COMPLETE = "complete"
    PARTIAL = "partial"  # the step is over, and no update ended it


class _Job(NamedTuple):
    run: Callable[[], None]
    weight: int = _LEAST_WEIGHT
    is_final: bool = False


class TraceWriter:
    """Creates `file`, which must not exist, and writes its header before returning.

    Calls wait while the disk is behind. A failure on the thread ends the trace, and is raised
    as `TraceWriteError` by the calls that follow, up to the first `close`.
    """

    def __init__(self, file: Path, header: Header) -> None:
        self.file = file
        self._sink = _create(file, header)
        self._encoder = Encoder(self._sink)
        self._process: int | None = os.getpid()
        self._changed = threading.Condition()
        self._jobs: deque[_Job] = deque()
        self._weight = 0
        self._closed = False
        self._stopped = False
        self._failure: BaseException | None = None
        threading.Thread(target=self._work, name="tracetui-writer", daemon=True).start()

    def write(
        self,
        step: int,
        level: Level,
        records: tuple[Record, ...],
        digests: NDArray[np.uint64],
        end: StepEnd,
    ) -> None:
        """Add a step, or a part of one. The caller may reuse `digests` afterwards."""
        add = partial(
            self._encoder.add_part,
            step,
            level,
            records,
            np.array(digests, "<u8"),
            last=end is not StepEnd.MORE,
            complete=end is StepEnd.COMPLETE,
        )
        self._submit(_Job(add, max(len(records) + len(digests), _LEAST_WEIGHT)))

    def fingerprint(self, fingerprint: Fingerprint) -> None:
        """Add settings. A key that was given before takes the new value."""
        self._submit(_Job(partial(self._encoder.add_fingerprint, dict(fingerprint))))

    def caveat(self, caveat: Caveat) -> None:
        self._submit(_Job(partial(self._encoder.add_caveat, caveat)))

    def close(self, ending: Ending) -> None:
        """Write all that is queued, then the index and the footer. Later calls do nothing."""
        if self._process != os.getpid():
            return
        with self._changed:
            is_first = not self._closed
            if is_first:
                self._jobs.append(_Job(partial(self._encoder.finish, ending), 0, is_final=True))
                self._closed = True
                self._changed.notify_all()
            # Unlike a join, this lets go of the lock when a signal handler interrupted `write`.
            self._changed.wait_for(lambda: self._stopped)
        if is_first:
            self._raise_failure()

    def abandon(self) -> None:
        """Make every later call do nothing. Safe in a forked child, whose locks may be held."""
        self._process = None

    def _submit(self, job: _Job) -> None:
        if self._process != os.getpid():
            return
        with self._changed:
            while self._jobs and self._weight + job.weight > _QUEUE_WEIGHT and not self._stopped:
                self._changed.wait()
            self._raise_failure()
            if self._closed:
                raise TraceWriteError(f"{self.file}: the trace is already closed")
            self._jobs.append(job)
            self._weight += job.weight
            self._changed.notify_all()

    def _raise_failure(self) -> None:
        if failure := self._failure:
            raise TraceWriteError(f"{self.file}: cannot be written: {reason(failure)}") from failure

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
        due: float | None = None
        while True:
            job = self._next_job(due)
            if due is not None and (
                job is None or job.weight >= _SLOW_WEIGHT or time.monotonic() >= due
            ):
                self._encoder.flush()
                due = None
            if job is None:
                continue
            job.run()
            if job.is_final:
                return
            if not self._encoder.holds_steps:
                due = None
            elif due is None:
                due = time.monotonic() + _FLUSH_SECONDS

    def _next_job(self, due: float | None) -> _Job | None:
        with self._changed:
            timeout = None if due is None else due - time.monotonic()
            if not self._changed.wait_for(lambda: self._jobs, timeout):
                return None
            job = self._jobs.popleft()
            self._weight -= job.weight
            self._changed.notify_all()
            return job


def _create(file: Path, header: Header) -> ChunkSink:
    try:
        payload = encode_header(header)
        decode_header(payload)  # a header that no reader takes would lose the whole run
        packed = pack(payload)
        sink = ChunkSink(file)
    except FileExistsError as error:
        raise TraceExists(f"{file}: already exists; use --force to replace it") from error
    except (OSError, OverflowError, ValueError, Unsound) as error:
        raise TraceWriteError(f"{file}: cannot be written: {reason(error)}") from error
    try:
        sink.append(ChunkKind.HEADER, packed)
    except OSError as error:
        with suppress(OSError):
            sink.close()
        with suppress(OSError):
            os.unlink(file)
        raise TraceWriteError(f"{file}: cannot be written: {reason(error)}") from error
    return sink
