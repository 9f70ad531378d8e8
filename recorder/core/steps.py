"""The open step: its number, level and records, which are written as the detector says."""

from tracetui.store.writing.writer import StepEnd
from tracetui.trace.errors import TraceExists
from tracetui.trace.metadata import Ending, EndKind
from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.selections import name_matches
from tracetui.trace.vocabulary import RecordName

from ..buffer.records import OpenRecord
from ..buffer.step_buffer import StepBuffer
from ..fingerprint import context
from ..messages import warn
from ..options import Options
from ..output.freezing import Freezer
from ..output.sink import Keeper, Sink
from ..state.state import StateTracker
from .listeners import Listener
from .step_detector import Actions, StepAction, StepDetector, StepState

# A longer step is written in parts, at the next outermost call or, failing that, at once.
PART_RECORDS = 20_000
MOST_RECORDS = 60_000
REFUSED_EXIT_CODE = 2

# Alone, these do not show that any training ran.
_INCIDENTAL = (Kind.OP, Kind.CONTEXT)


class StopRun(BaseException):
    """The user asked for the run to end here."""

    def __init__(self, ending: Ending, exit_code: int) -> None:
        self.ending, self.exit_code = ending, exit_code


class Steps:
    """Chooses the level, takes the snapshots and writes, at the ends that the detector finds."""

    def __init__(
        self, options: Options, sink: Sink, buffer: StepBuffer, state: StateTracker
    ) -> None:
        self.buffer = buffer
        self.listeners: list[Listener] = []
        self.number = options.first_step or 0
        self.level = Level.STEP  # what to capture at this moment
        self.written = 0
        self.untouched = True  # no batch, forward or update yet
        self._options = self._given_options = options
        self._sink = sink
        self._state = state
        self._detector = StepDetector(state.trainable)
        self._freezer = Freezer()
        self._keeper = Keeper(sink, "--keep")
        self._boundary: int | None = None  # the records from here on may be the next step's
        self._has_parts = False
        self._needs_context = True
        self._set_boundary(None)

    @property
    def _own_records(self) -> int:
        boundary = self._boundary  # read once: the watchdog's thread asks too
        return len(self.buffer.sites) if boundary is None else boundary

    @property
    def running(self) -> int:
        """The step that the script is most likely in."""
        return self.number + (self._detector.state is StepState.TENTATIVELY_ENDED)

    @property
    def holds_a_step(self) -> bool:
        """Whether any of a step is written, or an update has ended one."""
        return self.written > 0 or self._has_parts or self._detector.has_updated

    @property
    def is_manual(self) -> bool:
        return self._detector.is_manual

    def open_step(self) -> tuple[int, int]:
        """The step's number, and how many of the leading records surely belong to it."""
        return self.number, self._own_records

    def take_rank(self, rank: int) -> None:
        self._options = self._given_options.on_rank(rank)
        self._set_boundary(self._boundary)

    def _set_boundary(self, boundary: int | None) -> None:
        """Past the boundary, capture enough for this step and for the next."""
        level = self._options.level_at(self.number)
        if boundary is not None:
            level = max(level, self._options.level_at(self.number + 1))
        self._boundary, self.level = boundary, level

    def add(self, record: OpenRecord) -> None:
        record.before_start = self.untouched and record.kind is Kind.OP
        self._append(record)
        if len(self.buffer.sites) < MOST_RECORDS:
            return
        if self.untouched:
            self.buffer.forget_setup_ops(MOST_RECORDS // 2)
        else:
            self._write_part()

    def _append(self, record: OpenRecord) -> None:
        if keep := self._options.keep:
            is_named = record.module is not None and name_matches(record.module, keep)
            if is_named and self.level > Level.STEP:
                self._keeper.keep_all(record)
            for slot in record.slots():
                slot.tensor = None
        self.buffer.add(record)

    def work_begins(self, *, new_batch: bool) -> None:
        """A batch is about to be fetched, or an outermost forward or backward pass to run."""
        actions = self._detector.batch_begins() if new_batch else self._detector.pass_begins()
        if actions:
            self._perform(actions)
        elif len(self.buffer.sites) >= PART_RECORDS and not self.untouched:
            self._write_part()
        self._open()

    def update_begins(self, optimizer: object, parameters: set[int]) -> None:
        for listener in self.listeners:
            listener.update_begins()
        self._perform(self._detector.update_begins(optimizer, parameters))
        self._set_boundary(None)
        self._open()

    def update_ended(self, optimizer: object, parameters: set[int]) -> None:
        self._detector.update_ended(optimizer, parameters)
        if self._detector.state is StepState.UPDATED:
            self._set_boundary(len(self.buffer.sites))

    def end_manually(self) -> None:
        for listener in self.listeners:
            listener.update_begins()
        self._open()
        self._set_boundary(None)  # all so far belongs to the step
        self._perform(self._detector.end_manually())

    def finish(self) -> None:
        """Write what is left of a run that ended normally."""
        only_state = not self.holds_a_step and self.untouched
        only_state &= any(each.phase is Phase.INIT for each in self.buffer.sites)
        if only_state:
            self._open()
        self._perform(self._detector.commit(), can_stop=False)
        records = self.buffer.sites
        ran = any(each.kind not in _INCIDENTAL and each.phase is not Phase.INIT for each in records)
        if ran or only_state or self._has_parts:
            self._add_snapshot()
            self._write(len(self.buffer.sites), StepEnd.PARTIAL)

    def finish_failed(self, *, is_sudden: bool) -> None:
        """Write what is left of a run that raised."""
        actions = self._detector.run_failed(
            lambda updated: is_sudden or self._state.has_weights_beside(updated)
        )
        self._perform(actions, can_stop=False)
        count = self._own_records
        if self._detector.state is StepState.UPDATED:
            count = self.buffer.split_tail(count)
        if any(each.kind not in _INCIDENTAL for each in self.buffer.sites[:count]):
            self._write(count, StepEnd.PARTIAL)

    def discard(self) -> None:
        self.buffer.clear()
        self._detector.reopen()
        self._boundary = None

    def restart(self) -> None:
        """The model was rebuilt or reloaded after a trial forward pass: the run starts here."""
        self.buffer.restart()
        self.untouched = self._needs_context = True
        self._open()

    def _open(self) -> None:
        if not self._needs_context:
            return
        for listener in self.listeners:
            listener.step_begins()
        if self.untouched:
            self.untouched = False
            self._sink.note_place()
            self._sink.describe(context.fingerprint())
        self._needs_context = False
        contexts = {RecordName.RNG: context.rng_states(), RecordName.SETTINGS: context.settings()}
        for name, slots in contexts.items():
            self.buffer.add(OpenRecord(Kind.CONTEXT, Phase.DATA, Level.STEP, name, inputs=slots))

    def _perform(self, actions: Actions, *, can_stop: bool = True) -> None:
        for action in actions:
            if action is StepAction.END:
                self._end_step()
            else:
                self._commit_step(can_stop=can_stop)

    def _add_snapshot(self) -> None:
        for record in self._state.snapshot():
            self._append(record)

    def _end_step(self) -> None:
        self._add_snapshot()
        if self._boundary is not None:
            self._boundary = self.buffer.split_tail(self._boundary)
        self._needs_context = True

    def _commit_step(self, *, can_stop: bool) -> None:
        count, self._boundary = self._own_records, None
        self._write(count, StepEnd.COMPLETE)
        self.number += 1
        self.written += 1
        self._set_boundary(None)
        for listener in self.listeners:
            listener.step_written(self.number - 1, can_stop)
        if self.written == self._options.max_steps:
            self.buffer.clear()
            if can_stop:
                raise StopRun(Ending(EndKind.MAX_STEPS), 0)

    def _write_part(self) -> None:
        if self._detector.state is StepState.TENTATIVELY_ENDED:
            self._perform(self._detector.commit())
            return
        self._write(len(self.buffer.sites), StepEnd.MORE)
        if self._boundary is not None:
            self._boundary = 0

    def _write(self, count: int, end: StepEnd) -> None:
        self._has_parts = end is StepEnd.MORE
        part = self.buffer.take(count)
        for listener in self.listeners:
            listener.before_write(self.number, part)
        level = self._options.level_at(self.number)
        self._sink.write(self.number, level, self._freezer.freeze(part, level), end)


class PathClaim(Listener):
    """Takes the trace file once the process knows its rank, and before its first update.

    A script may start its process group after the recording, even after a trial forward pass.
    """

    def __init__(self, options: Options, sink: Sink, steps: Steps) -> None:
        self._options = options
        self._sink = sink
        self._steps = steps
        self._decided = False
        self._refused = False

    def step_begins(self) -> None:
        self._decide(may_wait=True)

    def update_begins(self) -> None:
        self._decide(may_wait=False)

    def _decide(self, *, may_wait: bool) -> None:
        if self._decided:
            return
        place = rank, world_size = self._sink.note_place()
        self._steps.take_rank(rank)
        if world_size == 1 and may_wait:
            return
        self._decided = True
        # Alone under `tracetui record`, this may be a helper of the job that owns the trace.
        if self._sink.has_file or (self._sink.lazy and world_size == 1):
            return
        try:
            self._options.check_path(place)
            if not self._sink.lazy and not self._options.would_replace(place):
                self._sink.open()
        except TraceExists as error:
            self._refused = True
            warn(str(error))
            raise StopRun(Ending(EndKind.RECORDER_FAILED, str(error)), REFUSED_EXIT_CODE) from None

    def settle(self, ending: Ending) -> bool:
        """Whether there is a trace to finish. A run with no step leaves others' traces alone."""
        self._decided = True
        if self._refused:
            return False
        if self._sink.has_file or self._steps.holds_a_step:
            return True
        place = self._sink.note_place()
        self._steps.take_rank(place[0])
        is_taken = self._options.path.exists() and not self._options.force
        if self._sink.lazy and place[1] == 1 and (is_taken or self._options.launch.files()):
            return False
        if ending.kind is not EndKind.FINISHED and self._options.would_replace(place):
            return False
        if not self._sink.lazy:
            self._sink.open()
        return True
