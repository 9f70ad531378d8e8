"""Decide where one step ends and the next begins, and write each step out."""

import weakref
from collections.abc import Callable
from typing import Any

from tracetui.store.writing.writer import StepEnd
from tracetui.trace.metadata import Ending, EndKind
from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.window import name_matches

from ..buffer.freezing import Freezer
from ..buffer.records import OpenRecord
from ..buffer.step_buffer import StepBuffer
from ..fingerprint import context
from ..options import Options
from ..output.keeping import Keeper
from ..output.sink import Sink
from ..state.state import State, parameter_ids

# A longer step is written in parts, at the next outermost call or, failing that, at once.
PART_ENTRIES = 20_000
MOST_ENTRIES = 60_000


class StopRun(BaseException):
    """The user asked for the run to end here."""

    def __init__(self, ending: Ending, exit_code: int) -> None:
        self.ending, self.exit_code = ending, exit_code


class Steps:
    """A step ends at the first batch or forward after its update.

    With several optimizers that may be too early: a GAN runs a forward between its two updates.
    The end is then only pencilled in. It is rubbed out when another optimizer steps, and inked
    when the same one steps again.
    """

    def __init__(self, options: Options, sink: Sink, state: State, buffer: StepBuffer) -> None:
        self.buffer = buffer
        self.number = options.first_step or 0
        self.written = 0
        self.untouched = True  # no batch, forward or update yet
        self.by_hand = False
        self.before_step: list[Callable[[], None]] = []  # before its settings are read
        self.before_update: list[Callable[[], None]] = []
        self.before_write: list[Callable[[int, StepBuffer], None]] = []
        # Told of each complete step, and of whether raising StopRun can still end the run.
        self.after_step: list[Callable[[int, bool], None]] = []
        self._freezer = Freezer()
        self._keeper = Keeper(sink, "--keep")
        self._options = self._given = options
        self._sink = sink
        self._state = state
        self._stepped: list[weakref.ref[Any]] = []
        self._updated: set[int] = set()  # the ids of their parameters
        self._tail: int | None = None  # where the entries after the last update start
        self._pencilled: int | None = None
        self._has_parts = False
        self._needs_context = True
        self._choose_levels()

    def _choose_levels(self) -> None:
        self._level = self._options.level_at(self.number)
        self._level_near_end = max(self._level, self._options.level_at(self.number + 1))

    @property
    def level(self) -> Level:
        """What to capture now. Near a step's end that may turn out to belong to the next."""
        if self._tail is None and self._pencilled is None:
            return self._level
        return self._level_near_end

    @property
    def own_entries(self) -> int:
        """How many of the journal's leading entries surely belong to step `number`."""
        ends = self._pencilled, self._tail
        return next((end for end in ends if end is not None), len(self.buffer.sites))

    @property
    def running(self) -> int:
        return self.number + (self._pencilled is not None)

    @property
    def holds_a_step(self) -> bool:
        """Whether any of a step is written, or an update has ended one."""
        return bool(self.written or self._has_parts or self._stepped)

    def open_step(self) -> tuple[int, int]:
        return self.number, self.own_entries

    def take_rank(self, rank: int) -> None:
        self._options = self._given.on_rank(rank)
        self._choose_levels()

    def add(self, entry: OpenRecord) -> None:
        entry.before_start = self.untouched and entry.kind is Kind.OP
        self._append(entry)
        if len(self.buffer.sites) < MOST_ENTRIES:
            return
        if self.untouched:
            self._forget_oldest_ops()
        else:
            self._write_part()

    def _append(self, entry: OpenRecord) -> None:
        if self._options.keep:
            is_named = entry.module is not None and name_matches(entry.module, self._options.keep)
            if is_named and self.level > Level.STEP:
                self._keeper.keep_all(entry)
            for reading in entry.slots():
                reading.tensor = None
        self.buffer.add(entry)

    def _forget_oldest_ops(self) -> None:
        self.buffer.forget_setup_ops(MOST_ENTRIES // 2)

    def work_begins(self, *, new_batch: bool = False) -> None:
        """A batch is about to be fetched, or an outermost forward or backward to run."""
        if self._tail is not None:
            # The first step also waits: optimizers and run.step() are met only as they are used.
            others_may_step = not self.written or bool(self._state.trainable() - self._updated)
            self._pencil()
            if new_batch or not others_may_step:
                self._ink()
        elif self._pencilled is not None and new_batch:
            self._ink()
        elif len(self.buffer.sites) >= PART_ENTRIES and not self.untouched:
            self._write_part()
        self._open()

    def update_begins(self, optimizer: Any) -> None:
        for hook in self.before_update:
            hook()
        if self._repeats(optimizer):
            if self._tail is not None:
                self._pencil()
            self._ink()
        self._pencilled = self._tail = None
        self._open()

    def _repeats(self, optimizer: Any) -> bool:
        stepped = [reference() for reference in self._stepped]
        if any(each is optimizer for each in stepped):
            return True
        # After a forward, a new optimizer may have taken an earlier one's place.
        replaces = None in stepped or not self._updated.isdisjoint(parameter_ids(optimizer))
        return self._pencilled is not None and replaces

    def update_ended(self, optimizer: Any) -> None:
        if not self.by_hand:
            self._stepped.append(weakref.ref(optimizer))
            self._updated |= parameter_ids(optimizer)
            self._tail = len(self.buffer.sites)

    def end_by_hand(self) -> None:
        self.by_hand = True
        for hook in self.before_update:
            hook()
        self._open()
        self._tail = None
        self._add_snapshot()
        self._pencilled = len(self.buffer.sites)
        self._needs_context = True
        self._ink()

    def finish(self) -> None:
        only_state = not self.holds_a_step and self.untouched
        only_state &= any(entry.phase is Phase.INIT for entry in self.buffer.sites)
        if only_state:
            self._open()
        if self._tail is not None:
            self._pencil()
        self._ink(may_stop=False)
        entries = self.buffer.sites
        ran = any(
            e.kind not in (Kind.OP, Kind.CONTEXT) and e.phase is not Phase.INIT for e in entries
        )
        if ran or only_state or self._has_parts:
            self._add_snapshot()
            self._write(len(entries), StepEnd.PARTIAL)

    def break_off(self, *, is_sudden: bool) -> None:
        """A step stays incomplete if more was to come after its update, such as an average's."""
        if self._tail is not None and not (is_sudden or self._state.outgrows(self._updated)):
            self._pencil()
        if self._pencilled is not None and not self._state.trainable() - self._updated:
            self._ink(may_stop=False)
        count = self.own_entries if self._tail is None else self.buffer.split_tail(self._tail)
        if any(e.kind not in (Kind.OP, Kind.CONTEXT) for e in self.buffer.sites[:count]):
            self._write(count, StepEnd.PARTIAL)

    def discard(self) -> None:
        self.buffer.clear()
        self._pencilled = self._tail = None

    def restart(self) -> None:
        """The model was rebuilt or reloaded after a trial forward: the run starts only now."""
        self.buffer.restart()
        self.untouched = self._needs_context = True
        self._open()

    def _open(self) -> None:
        for hook in self.before_step if self.untouched or self._needs_context else ():
            hook()
        if self.untouched:
            self.untouched = False
            self._sink.note_place()
            self._sink.describe(context.fingerprint())
        if self._needs_context:
            self._needs_context = False
            for name, values in ("rng", context.rng_states()), ("settings", context.settings()):
                self.buffer.add(
                    OpenRecord(Kind.CONTEXT, Phase.DATA, Level.STEP, name, inputs=values)
                )

    def _add_snapshot(self) -> None:
        for entry in self._state.snapshot():
            self._append(entry)

    def _pencil(self) -> None:
        assert self._tail is not None
        self._add_snapshot()
        self._pencilled = self.buffer.split_tail(self._tail)
        self._tail = None
        self._needs_context = True

    def _ink(self, *, may_stop: bool = True) -> None:
        if self._pencilled is None:
            return
        count, self._pencilled = self._pencilled, None
        self._write(count, StepEnd.COMPLETE)
        self._stepped.clear()
        self._updated.clear()
        self.number += 1
        self._choose_levels()
        self.written += 1
        for hook in self.after_step:
            hook(self.number - 1, may_stop)
        if self.written == self._options.max_steps:
            self.buffer.clear()
            if may_stop:
                raise StopRun(Ending(EndKind.MAX_STEPS), 0)

    def _write_part(self) -> None:
        if self._pencilled is not None:
            self._ink()
            return
        self._write(len(self.buffer.sites), StepEnd.MORE)
        if self._tail is not None:
            self._tail = 0

    def _write(self, count: int, end: StepEnd) -> None:
        self._has_parts = end is StepEnd.MORE
        entries = self.buffer.take(count)
        for hook in self.before_write:
            hook(self.number, entries)
        self._sink.write(self.number, self._level, self._freezer.freeze(entries, self._level), end)
