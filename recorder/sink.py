"""Where a recording goes: claims the trace file and hands it what the session made."""

import os
import socket
import time
from collections.abc import Callable

import torch

from tracetui.store.metadata import Caveat, CaveatKind, Ending, Fingerprint, Header
from tracetui.store.paths import claim
from tracetui.store.records import Level
from tracetui.store.replays import Replays, TensorKey
from tracetui.store.version import VERSION
from tracetui.store.writer import StepEnd, TraceWriter

from .journal import Frozen
from .messages import warn
from .options import Options

MOST_CAVEATS = 100


class Sink:
    def __init__(self, options: Options, *, lazy: bool) -> None:
        self.lazy = lazy
        self.fingerprint: Fingerprint = {}
        self.replays: Replays | None = None
        self.watchers: list[Callable[[int, Level, Frozen, StepEnd], None]] = []
        self._options = options
        self._kept: list[tuple[TensorKey, bytes]] = []
        self._unstable_written = 0
        self._writer: TraceWriter | None = None
        self._caveats: dict[Caveat, bool] = {}  # whether each is written yet
        self._started = time.time()
        self._wrote = False
        self._place: tuple[int, int] | None = None

    def note_place(self) -> tuple[int, int]:
        """The rank and world size, remembered: the process group may be gone by the end."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._place = torch.distributed.get_rank(), torch.distributed.get_world_size()
        if self._place is not None:
            return self._place
        rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
            return int(rank), int(world_size)
        return 0, 1

    @property
    def is_alone(self) -> bool:
        return self._place is None or self._place[1] == 1

    def open(self) -> TraceWriter:
        if self._writer is None:
            options = self._options
            rank, world_size = self.note_place()
            header = Header(
                run_id=options.run_id,
                level=options.level,
                rank=rank,
                world_size=world_size,
                first_step=options.first_step,
                steps=options.steps,
                only=options.only,
                stats=options.stats,
                keep=options.keep,
                replay=options.replay,
                guarantee=options.guarantee,
                host=socket.gethostname(),
                started=self._started,
                version=VERSION,
            )
            self._writer = claim(options.path, header, force=options.force)
        return self._writer

    def caveat(self, kind: CaveatKind, text: str) -> None:
        caveat = Caveat(kind, text)
        if caveat in self._caveats:
            return
        if sum(each.kind is kind for each in self._caveats) < MOST_CAVEATS:
            self._caveats[caveat] = False
            if kind is not CaveatKind.UNSEEN:
                warn(text)

    def describe(self, settings: Fingerprint) -> None:
        """Add to the fingerprint, at any time."""
        self.fingerprint.update(settings)
        if self._wrote and self._writer is not None:
            self._writer.fingerprint(settings)

    def keep(self, key: TensorKey, data: bytes) -> None:
        self._kept.append((key, data))

    def write(self, step: int, level: Level, frozen: Frozen, end: StepEnd) -> None:
        # A stepless helper process must not hide the trace of the one that trains.
        stepless = end is not StepEnd.COMPLETE and not self._wrote
        if stepless and self.lazy and self._is_taken():
            return
        writer = self.open()
        if not self._wrote:
            self._wrote = True
            writer.fingerprint(self.fingerprint)
        for caveat, written in self._caveats.items():
            if not written:
                self._caveats[caveat] = True
                writer.caveat(caveat)
        while self._kept:
            writer.keep(*self._kept.pop())
        writer.write(step, level, frozen.records, frozen.digests, end, frozen.stats)
        for watcher in self.watchers:
            watcher(step, level, frozen, end)
        # New findings go out at once, in case the job is killed; the counts can wait.
        if self.replays is not None and len(self.replays.unstable) > self._unstable_written:
            self._unstable_written = len(self.replays.unstable)
            writer.replays(self.replays)

    def _is_taken(self) -> bool:
        return self._options.path.is_file()

    def close(self, ending: Ending) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            if self.replays is not None:
                writer.replays(self.replays)
            writer.close(ending)

    def abandon(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.abandon()
