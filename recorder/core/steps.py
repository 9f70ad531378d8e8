"""The open step: its number, level and records, which are written as the detector says."""

from collections.abc import Callable

from tracetui.store.writing.writer import StepEnd
from tracetui.trace.metadata import Ending, EndKind
from tracetui.trace.records import STATE_KINDS, Kind, Level, Phase
from tracetui.trace.selections import name_matches
from tracetui.trace.vocabulary import RecordName

from ..buffer.collector import collector_paused
from ..buffer.records import OpenRecord
from ..buffer.step_buffer import StepBuffer
from ..fingerprint import context
from ..options import Options
from ..output.freezing import Freezer
from ..output.keeper import Keeper
from ..output.sink import Sink
from ..state.state import StateTracker
from .held_steps import HeldSteps, ProposedEnd, split_tail
from .listeners import Listener
from .schedule import Schedule
from .step_detector import Actions, StepAction, StepDetector, StepState

# A longer step is written in parts, at the next outermost call or, failing that, at once.
PART_RECORDS = 20_000
MOST_RECORDS = 60_000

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
        self.is_loss_only = False  # and whether that is no more than the batch and the loss
        self.schedule = Schedule(options)
        self.written = 0
        self.in_setup = True  # no batch, forward or update yet
        self.has_optimizer = False  # one has begun an update
        self._extra_state: Callable[[], list[OpenRecord]] = list
        self._options = options
        self._held = HeldSteps(buffer)
        self._sink = sink
        self._state = state
        self._detector = StepDetector(state.trainable)
        self._freezer = Freezer()
        self._keeper = Keeper(sink, "--keep")
        self._boundary: int | None = None  # the records from here on may be the next step's
        self._has_parts = self._expects_state = False
        self._needs_context = True
        self._state_is_due = self._state_is_unread = False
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
    def has_updated(self) -> bool:
        """Whether the open step has had its update."""
        return self._detector.state is not StepState.OPEN

    @property
    def holds_a_step(self) -> bool:
        """Whether any of a step is written, or one has ended."""
        return bool(self.written or self._has_parts or self._detector.has_updated or self.held_ends)

    @property
    def finds_ends(self) -> bool:
        """Whether neither an optimizer nor the script has said where steps end."""
        return not (self.has_optimizer or self.is_manual)

    @property
    def held_ends(self) -> int:
        return self._held.count

    @property
    def after_held(self) -> int:
        """The open step's number, if every held end stands."""
        return self.number + self._held.count

    @property
    def is_manual(self) -> bool:
        return self._detector.is_manual

    def open_step(self) -> tuple[int, int]:
        """The step's number, and how many of the leading records surely belong to it."""
        return self.number, self._own_records

    def add_to_state(self, records: Callable[[], list[OpenRecord]]) -> None:
        """Add these records to each snapshot, for tensors that no module or optimizer holds."""
        self._extra_state = records

    def take_rank(self, rank: int) -> None:
        self.schedule.take_rank(rank)
        self._options = self.schedule.options
        self._set_boundary(self._boundary)

    def _set_boundary(self, boundary: int | None) -> None:
        """Set the boundary and the level. Past it, capture enough for this step and the next."""
        latest = self.after_held
        steps = self.number, latest, latest + (boundary is not None)
        self._boundary, self.level = boundary, max(map(self.schedule.level_at, steps))
        self.is_loss_only = all(map(self.schedule.is_loss_only, steps))

    def add(self, record: OpenRecord) -> None:
        record.before_start = self.in_setup and record.kind is Kind.OP
        self._append(record)
        if len(self.buffer.sites) < MOST_RECORDS:
            return
        if self.in_setup:
            self.buffer.forget_setup_ops(MOST_RECORDS // 2)
        else:
            self._write_part()

    def _append(self, record: OpenRecord, buffer: StepBuffer | None = None) -> None:
        if self._options.keep:
            self._keep(record)
        (self.buffer if buffer is None else buffer).add(record)

    def _keep(self, record: OpenRecord) -> None:
        is_named = record.module is not None and name_matches(record.module, self._options.keep)
        if is_named and self.level > Level.STEP:
            self._keeper.keep_all(record)
        for slot in record.slots():
            slot.tensor = None

    def work_begins(self, *, new_batch: bool) -> None:
        """A batch is about to be fetched, or an outermost forward or backward pass to run."""
        actions = self._detector.batch_begins() if new_batch else self._detector.pass_begins()
        if actions:
            self._perform(actions)
        elif len(self.buffer.sites) >= PART_RECORDS and not self.in_setup:
            self._write_part()
        self._open()

    def update_begins(self, optimizer: object, parameters: set[int]) -> None:
        self._optimizer_steps()
        for listener in self.listeners:
            listener.update_begins()
        self._perform(self._detector.update_begins(optimizer, parameters))
        self._set_boundary(None)
        self._open()

    def update_ended(self, optimizer: object, parameters: set[int]) -> None:
        self._optimizer_steps()
        self._detector.update_ended(optimizer, parameters)
        if self._detector.state is StepState.UPDATED:
            self._set_boundary(len(self.buffer.sites))

    def _optimizer_steps(self) -> None:
        if not self.has_optimizer:
            self.has_optimizer = True
            self._stop_finding_ends()

    def end_only_manually(self) -> None:
        if not self.is_manual:
            self._detector.is_manual = True
            self._stop_finding_ends()

    def _stop_finding_ends(self) -> None:
        self.withdraw_ends()
        for listener in self.listeners:
            listener.ends_are_given()

    def end_manually(self, *, can_stop: bool = True) -> None:
        self.end_only_manually()
        for listener in self.listeners:
            listener.update_begins()
        self._open()
        self._set_boundary(None)  # all so far belongs to the step
        self._perform(self._detector.end_manually(), can_stop=can_stop)

    def propose_end(
        self, tail: int, end: int | None, closing: list[OpenRecord], next_phase: Phase | None
    ) -> None:
        """Hold an end after the record with the id `end`, or here. With no phase, no step follows.

        The records after the one with the id `tail` may lead to the next step.
        """
        position = len(self.buffer) if end is None else self._after(end)
        proposed = ProposedEnd(self._after(tail), position, StepBuffer(), StepBuffer(), next_phase)
        for record in closing:
            self._append(record, proposed.closing)
        for record in _context_records() if next_phase else ():
            proposed.opening.add(record)
        self._held.add(proposed)
        self._state_is_due = False
        self._set_boundary(None)

    def _after(self, record_id: int) -> int:
        position = self.buffer.position(record_id)
        return 0 if position is None else position + 1

    def withdraw_ends(self) -> None:
        """Drop the proposed ends, so that what was held is a part of the open step."""
        for part in self._held.withdraw():
            if not part.is_trial:
                self._has_parts = True
                self._write_held_part(part.records)
        self._set_boundary(self._boundary)

    def _write_held_part(self, part: StepBuffer) -> None:
        later = StepBuffer()
        later.extend(self.buffer)
        self.buffer.clear()
        self.buffer.extend(part)
        self._write(len(part), StepEnd.MORE)
        self.buffer.extend(later)

    def release_ends(self, *, can_stop: bool = True) -> None:
        """Write the steps that are held."""
        if not self.held_ends:
            return
        for listener in self.listeners:
            listener.update_begins()
        buffer = self.buffer
        for records, ends, start, _ in self._held.release():
            if len(buffer) >= PART_RECORDS:
                self._write(len(buffer), StepEnd.MORE)
            for proposed in ends:
                tail = len(buffer) + max(proposed.tail - start, 0)
                buffer.extend(records, start, proposed.end)
                buffer.extend(proposed.closing)
                self._boundary = split_tail(buffer, tail, proposed.next_phase)
                self._commit_step(can_stop=can_stop)
                if self.is_at_max_steps:
                    return
                buffer.extend(proposed.opening)
                buffer.move_to_front(len(buffer) - len(proposed.opening))
                start = proposed.end
            buffer.extend(records, start)

    @property
    def is_at_max_steps(self) -> bool:
        return self.written == self._options.max_steps

    def state_records(self) -> list[OpenRecord]:
        """The state for a proposed end. What no later snapshot repeats is added at once."""
        state = []
        for record in self._snapshot():
            if record.kind in STATE_KINDS and record.phase is not Phase.INIT:
                state.append(record)
            else:
                self._append(record)
        return state + self._plain_state()

    def read_state(self) -> None:
        """Read the state as this step ends, whatever `--every` says."""
        self._state_is_due = True

    def _snapshot(self) -> list[OpenRecord]:
        # It stays due until the step is over, as an end may be withdrawn and come again.
        self._state_is_due |= self._state.has_freed
        is_planned = self.schedule.reads_state(self.after_held)
        self._state_is_unread = not (self._state_is_due or is_planned)
        return self._state.skip_snapshot() if self._state_is_unread else self._state.snapshot()

    def _plain_state(self) -> list[OpenRecord]:
        """The state of the weights that no module holds.

        Call after `_snapshot`. Plain weights are read in any case, to see where steps end.
        """
        records = self._extra_state()
        return [each for each in records if each.phase is Phase.INIT or not self._state_is_unread]

    def expect_last_state(self) -> None:
        """Write the state after the last step, even if nothing has run since."""
        self._expects_state = True

    def finish(self) -> None:
        """Write what is left of a run that ended normally."""
        only_state = not self.holds_a_step and self.in_setup
        only_state &= any(each.phase is Phase.INIT for each in self.buffer.sites)
        if only_state:
            self._open()
        self._perform(self._detector.commit(), can_stop=False)
        records = self.buffer.sites
        ran = any(each.kind not in _INCIDENTAL and each.phase is not Phase.INIT for each in records)
        if ran or only_state or self._has_parts or self._expects_state or self._state_is_unread:
            self.read_state()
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
        self._held.withdraw()
        self._detector.reopen()
        self._boundary = None

    def restart(self) -> None:
        """Start the run again: the model was rebuilt or reloaded after a trial forward pass."""
        self._held.restart()
        self.in_setup = self._needs_context = True
        self._open()

    def _open(self) -> None:
        if not self._needs_context:
            return
        for listener in self.listeners:
            listener.step_begins()
        if self.in_setup:
            self.in_setup = False
            self._sink.note_place()
            self._sink.describe(context.fingerprint())
        self._needs_context = False
        for record in _context_records():
            self.buffer.add(record)

    def _perform(self, actions: Actions, *, can_stop: bool = True) -> None:
        for action in actions:
            if action is StepAction.END:
                self._end_step()
            else:
                self._commit_step(can_stop=can_stop)

    @collector_paused()
    def _add_snapshot(self) -> None:
        for record in self._snapshot() + self._plain_state():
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
        self._state_is_due = False
        self._set_boundary(None)
        for listener in self.listeners:
            listener.step_written(self.number - 1, can_stop)
        if self.is_at_max_steps:
            self.buffer.clear()
            if can_stop:
                raise StopRun(Ending(EndKind.MAX_STEPS), 0)

    def _write_part(self) -> None:
        if self._detector.state is StepState.TENTATIVELY_ENDED:
            self._perform(self._detector.commit())
            return
        if self.held_ends:
            self._held.spill()
            return
        self._write(len(self.buffer.sites), StepEnd.MORE)
        if self._boundary is not None:
            self._boundary = 0

    def _write(self, count: int, end: StepEnd) -> None:
        self._has_parts = end is StepEnd.MORE
        part = self.buffer.take(count)
        for listener in self.listeners:
            listener.before_write(self.number, part)
        if self.schedule.is_loss_only(self.number):
            part.add(OpenRecord(Kind.CONTEXT, Phase.DATA, Level.STEP, RecordName.LOSS_ONLY))
        level = self.schedule.level_at(self.number)
        self._sink.write(self.number, level, self._freezer.freeze(part, level), end)


def _context_records() -> list[OpenRecord]:
    contexts = {RecordName.RNG: context.rng_states(), RecordName.SETTINGS: context.settings()}
    return [
        OpenRecord(Kind.CONTEXT, Phase.DATA, Level.STEP, name, inputs=slots)
        for name, slots in contexts.items()
    ]
