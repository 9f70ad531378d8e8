"""Writes one trace file, with the packing and the waiting for the disk on a thread of its own."""

import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracetui.trace import limits
from tracetui.trace.errors import Malformed, TraceExists, TraceWriteError, reason
from tracetui.trace.metadata import (
    Caveat,
    Ending,
    EndKind,
    Fingerprint,
    Header,
    LastPosition,
    Replays,
    TensorKey,
)
from tracetui.trace.records import Level, Record, Step
from tracetui.trace.sketch import Sketches

from ..encoding.chunks import ChunkKind, ChunkSink
from ..encoding.kept import fits
from ..encoding.notes import decode_header, encode_header
from ..encoding.payload import pack
from .encoder import Encoder
from .worker import Worker

Digests = NDArray[np.uint64] | Callable[[], NDArray[np.uint64]]
Stats = NDArray[np.float64] | Callable[[], NDArray[np.float64] | None] | None

_SLOTS_PER_RECORD = 3  # a guess, for weighing a part whose digests have not arrived
_SKETCHED_WEIGHT = 3  # of a slot
_BYTES_PER_WEIGHT = 256  # so a full queue holds about 50 MB of kept tensors


class StepEnd(Enum):
    MORE = "more"  # further parts of this step follow
    COMPLETE = "complete"
    PARTIAL = "partial"  # the step is over, and no update ended it


class TraceWriter:
    """The writer of a new `file`, which must not exist. The header is written at once.

    Calls wait while the disk is behind, but not for ever. A failure on the thread ends the trace,
    and is raised as `TraceWriteError` by the calls that follow, up to the first `close`.
    """

    def __init__(self, file: Path, header: Header) -> None:
        self.file = file
        sink = _create(file, header)
        self._encoder = Encoder(sink)
        self._worker = Worker(file, sink, self._encoder)
        self._process: int | None = os.getpid()
        self._kept: set[TensorKey] = set()
        self._lost: str | None = (
            None  # why a step's results did not arrive; no later step is written
        )

    @property
    def held_back(self) -> float:
        """How many seconds calls have waited for the disk."""
        return self._worker.held_back

    def write(
        self,
        step: int,
        level: Level,
        records: tuple[Record, ...],
        digests: Digests,
        end: StepEnd,
        stats: Stats = None,
        sketches: Callable[[], Sketches] | None = None,
    ) -> None:
        """Add a step, or a part of one. The caller may reuse the arrays afterwards.

        A callable is called once on the writer's thread, `digests` before `stats`, and its
        result is copied at once. What `sketches` returns is not copied, and must not change.
        """
        self._raise_if_lost()
        slots = _SLOTS_PER_RECORD * len(records) if callable(digests) else len(digests)
        is_deferred = callable(digests) or callable(stats) or sketches is not None
        get_digests, get_stats = _getter(digests, "<u8"), _getter(stats, "<f8")

        def add() -> None:
            if self._lost:
                return
            with self._worker.waiting() if is_deferred else nullcontext():
                try:
                    arrays = get_digests(), get_stats(), sketches() if sketches else None
                except Exception as error:
                    self._lost = f"the results of step {step} did not arrive: {reason(error)}"
                    return
            last, complete = end is not StepEnd.MORE, end is StepEnd.COMPLETE
            self._encoder.add_part(step, level, records, *arrays, last=last, complete=complete)

        self._submit(add, weight=len(records) + slots * (_SKETCHED_WEIGHT if sketches else 1))

    def keep(self, key: TensorKey, data: bytes) -> bool:
        """Store a tensor's row-major bytes, once. False if that would pass the format's limits."""
        if key in self._kept:
            return True
        if len(data) > limits.TENSOR_BYTES or len(self._kept) >= limits.KEPT_TENSORS:
            return False
        if not fits(key, len(data)):
            tensor = f"{key.dtype}{list(key.shape)}"
            raise TraceWriteError(f"{self.file}: {len(data):,} bytes are not a {tensor} tensor")
        self._kept.add(key)
        pieces: list[int] = []
        for start in range(0, len(data), limits.TENSOR_PIECE_BYTES):
            piece = bytes(data[start : start + limits.TENSOR_PIECE_BYTES])
            weight = len(piece) // _BYTES_PER_WEIGHT
            self._submit(self._encoder.add_piece, pieces, piece, weight=weight)
        self._submit(self._encoder.add_kept, key, pieces)
        return True

    def replays(self, replays: Replays) -> None:
        """Store what --replay has found so far. The latest call counts."""
        self._submit(self._encoder.add_replays, replays)

    def fingerprint(self, fingerprint: Fingerprint) -> None:
        """Add settings. A key that was given before takes the new value."""
        self._submit(self._encoder.add_fingerprint, dict(fingerprint))

    def caveat(self, caveat: Caveat) -> None:
        self._submit(self._encoder.add_caveat, caveat)

    def last_position(self, position: LastPosition) -> None:
        """Write at once, on the caller's thread: the writer's may be waiting on a hung device."""
        if self._process == os.getpid():
            self._worker.run_now(partial(self._encoder.add_last_position, position))

    def draft(self, step: Step, is_current: Callable[[], bool]) -> None:
        """Add what the open step holds beyond its parts. It is read only if no part follows."""

        def add() -> None:
            if is_current() and not self._lost:
                self._encoder.add_draft(step.number, step.level, step.records, step.digests)

        self._submit(add, weight=len(step.records) + len(step.digests))

    def interrupt(self, ending: Ending, step: Step | None) -> None:
        """Close the trace of a dying process from any thread, with the rest of its open step."""

        def finish(is_drained: bool) -> None:
            if step and is_drained and not self._lost:
                part = step.number, step.level, step.records, step.digests
                self._encoder.add_part(*part, last=True, complete=False)
            self._encoder.finish(ending)

        if self._process == os.getpid():
            self._worker.interrupt(finish)

    def close(self, ending: Ending) -> None:
        """Write all that is queued, then the index and the footer. Later calls do nothing."""

        def finish() -> None:
            if self._lost and ending.kind not in (EndKind.EXCEPTION, EndKind.RECORDER_FAILED):
                self._encoder.finish(Ending(EndKind.RECORDER_FAILED, self._lost))
            else:
                self._encoder.finish(ending)

        if self._process == os.getpid() and self._worker.finish(finish):
            self._raise_if_lost()

    def _raise_if_lost(self) -> None:
        if self._lost:
            raise TraceWriteError(f"{self.file}: {self._lost}")

    def abandon(self) -> None:
        """Make every later call do nothing. Safe in a forked child, whose locks may be held."""
        self._process = None

    def _submit(self, run: Callable[..., None], *arguments: object, weight: int = 0) -> None:
        if self._process == os.getpid():
            self._worker.submit(partial(run, *arguments), weight)


def _getter(source: Digests | Stats, dtype: str) -> Callable[[], Any]:
    """Copies an array now, and a callable's array when it is asked for."""
    if callable(source):
        return lambda: _getter(source(), dtype)()
    copy = None if source is None else np.array(source, dtype)
    return lambda: copy


def _create(file: Path, header: Header) -> ChunkSink:
    try:
        payload = encode_header(header)
        decode_header(payload)  # a header that no reader takes would lose the whole run
        packed = pack(payload)
        sink = ChunkSink(file)
    except FileExistsError as error:
        raise TraceExists(f"{file}: already exists; use --force to replace it") from error
    except (OSError, OverflowError, ValueError, Malformed) as error:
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
