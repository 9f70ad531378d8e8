"""Where a recording goes: the trace file, and when this process creates it."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tracetui.job import launchers
from tracetui.job.files import peek_header
from tracetui.store.writing.writer import StepEnd, TraceWriter
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import (
    Caveat,
    CaveatCode,
    CaveatKind,
    Ending,
    EndKind,
    Fingerprint,
    Replays,
    TensorKey,
)
from tracetui.trace.records import Kind, Level
from tracetui.trace.vocabulary import FOLDS_KEY

from ..fingerprint.process import mode
from ..messages import warn
from ..options import Options
from .folds import Folds
from .freezing import Frozen
from .process import Process, is_loader_worker

MOST_CAVEATS = 100
MOST_HELD_PARTS = 8
SLOW_DISK_SECONDS = 5
_TRAINING_KINDS = (Kind.LOSS, Kind.GRADIENT, Kind.UPDATE, Kind.MARK)


class Sink:
    """The trace file of this process. If `lazy`, it is created only once there is a step."""

    def __init__(self, options: Options, *, lazy: bool, process: Process | None = None) -> None:
        self.lazy = lazy
        self.process = process or Process()
        self.fingerprint: Fingerprint = {}
        self.replays: Replays | None = None
        self.watchers: list[Callable[[int, Level, Frozen, StepEnd], None]] = []
        self.parts_given = 0
        self.ended_step: int | None = None
        self._options = options
        self._opening = threading.RLock()  # the watchdog's thread opens the file too
        self._early: tuple[int, int] | None = None  # the place, while only the watchdog has written
        self._closed = False
        self._folds = Folds()
        self._warned_of_delay = False
        self._kept: list[tuple[TensorKey, bytes]] = []
        self._held: list[tuple[int, Level, Frozen, StepEnd]] = []
        self._unstable_written = 0
        self._writer: TraceWriter | None = None
        self._caveats: dict[Caveat, bool] = {}  # whether each is written yet
        self._started = time.time()
        self._has_fingerprint = False
        self._place: tuple[int, int] | None = None

    def note_place(self) -> tuple[int, int]:
        """The rank and world size, remembered: the process group may be gone by the end."""
        self._place = self.process.place_in_group() or self._place
        if self._place is None and self.lazy:
            return self.process.place_by_launcher()
        return self._place or launchers.place(os.environ)

    @property
    def is_alone(self) -> bool:
        return self._place is None or self._place[1] == 1

    @property
    def has_file(self) -> bool:
        with self._opening:
            self._withdraw_if_outdated()
            return self._writer is not None

    def open(self) -> TraceWriter:
        with self._opening:
            self._withdraw_if_outdated()
            self._early = None
            if self._writer is None:
                self._writer = self._claim(self.note_place())
            return self._writer

    def open_early(self) -> TraceWriter | None:
        """Open before the first step ends. None if that could displace another process's trace."""
        if self._has_fingerprint and self._writer is not None:
            return self._writer  # with no lock, which a thread stopped by SIGTERM may hold
        with self._opening:
            if self._writer is None:
                place = self.note_place()
                if self._closed or self._may_be_a_helper() or self._options.would_replace(place):
                    return None
                self._writer, self._early = self._claim(place), place
            self._write_fingerprint_once(self._writer)
            return self._writer

    def _withdraw_if_outdated(self) -> None:
        """Remove an early file once a process group starts, or the job's ranks take its path."""
        writer = self._writer
        if writer is None or self._early is None:
            return
        header = peek_header(writer.file)
        is_there = header is not None and header.started == self._started
        if is_there and self._early == self.note_place():
            return
        self._writer, self._early, self._has_fingerprint = None, None, False
        with suppress(TraceError):
            writer.close(Ending(EndKind.RECORDER_FAILED))
        with suppress(OSError):
            if is_there:
                writer.file.unlink()

    def _may_be_a_helper(self) -> bool:
        """Whether this may be a side process, whose file must not hide the trainer's trace."""
        # Its environment may name a rank, but only the one that trains joins the process group.
        if not self.lazy or (self.note_place()[1] > 1 and self._place is not None):
            return False
        if self.note_place()[1] > 1 or self.process.is_child:
            return True
        options = self._options
        return bool(options.launch.files()) or (options.path.exists() and not options.force)

    def _claim(self, place: tuple[int, int]) -> TraceWriter:
        options = replace(self._options, guarantee=self._options.guarantee or mode.guarantee)
        header = options.header(*place, started=self._started, host=socket.gethostname())
        launch = self.process.launch(options.launch, header.world_size)
        return self._options.claim(replace(header, launch=launch))

    def caveat(
        self, kind: CaveatKind, text: str, code: CaveatCode | None = None, *, quietly: bool = False
    ) -> None:
        """Note, once, something that limits what the trace can show."""
        caveat = Caveat(kind, text, code)
        if caveat in self._caveats:
            return
        if sum(each.kind is kind for each in self._caveats) < MOST_CAVEATS:
            self._caveats[caveat] = False
            if not (quietly or kind is CaveatKind.UNSEEN):
                warn(text)

    def describe(self, settings: Fingerprint) -> None:
        """Add to the fingerprint, at any time."""
        with self._opening:
            self.fingerprint.update(settings)
            if self._has_fingerprint and self.has_file and self._writer is not None:
                self._writer.fingerprint(settings)

    def _write_fingerprint_once(self, writer: TraceWriter) -> None:
        if not self._has_fingerprint:
            self._has_fingerprint = True
            writer.fingerprint(self.fingerprint)

    def keep(self, key: TensorKey, data: bytes) -> None:
        self._kept.append((key, data))

    def write(self, step: int, level: Level, frozen: Frozen, end: StepEnd) -> None:
        """Write a step, or a part of one.

        The parts of a long first step are held until it is clear that this process trains.
        """
        if self.has_file or not self._may_be_a_helper() or self._shows_training(frozen, end):
            while self._held:
                self._write_part(*self._held.pop(0))
            self._write_part(step, level, frozen, end)
        elif len(self._held) < MOST_HELD_PARTS:
            self._held.append((step, level, frozen, end))
        else:
            self._held = [part for part in self._held if part[0] == step]
            self._caveats[Caveat(CaveatKind.UNREAD, "a part of the first step was dropped")] = False
            self.parts_given += 1

    def _shows_training(self, frozen: Frozen, end: StepEnd) -> bool:
        # A child that only runs modules prepares data, in an order that no two runs share.
        if is_loader_worker() or end is StepEnd.MORE:
            return False
        if not self.process.is_child or self.note_place()[1] > 1:
            return True
        parts = (frozen, *(part[2] for part in self._held))
        return any(record.kind in _TRAINING_KINDS for part in parts for record in part.records)

    def _write_part(self, step: int, level: Level, frozen: Frozen, end: StepEnd) -> None:
        with self._opening:
            writer = self.open()
            self._write_fingerprint_once(writer)
        if self._folds.begins(step, frozen.records):
            self.describe({FOLDS_KEY: self._folds.describe()})
        self._write_caveats(writer)
        while self._kept:
            writer.keep(*self._kept.pop())
        digests = frozen.digests if frozen.on_device else frozen.digests()
        writer.write(step, level, frozen.records, digests, end, frozen.stats, frozen.sketches)
        self.ended_step = None if end is StepEnd.MORE else step
        self.parts_given += 1
        if writer.held_back > SLOW_DISK_SECONDS and not self._warned_of_delay:
            self._warned_of_delay = True
            warn(
                f"training has waited {writer.held_back:.0f} s for {writer.file} to be written; "
                "nothing is dropped, but a faster disk or a lower level would cost less"
            )
        for watcher in self.watchers:
            watcher(step, level, frozen, end)
        # New findings go out at once, in case the job is killed; the counts can wait.
        if self.replays is not None and len(self.replays.unstable) > self._unstable_written:
            self._unstable_written = len(self.replays.unstable)
            writer.replays(self.replays)

    def _write_caveats(self, writer: TraceWriter) -> None:
        for caveat, written in list(self._caveats.items()):
            if not written:
                self._caveats[caveat] = True
                writer.caveat(caveat)

    def close(self, ending: Ending) -> None:
        with self._opening:
            self._withdraw_if_outdated()
            writer, self._writer, self._closed = self._writer, None, True
        if writer is not None:
            self._write_caveats(writer)
            if self.replays is not None:
                writer.replays(self.replays)
            writer.close(ending)

    def abandon(self) -> None:
        """Let go of the file without writing to it."""
        writer, self._writer, self._closed = self._writer, None, True
        if writer is not None:
            writer.abandon()
