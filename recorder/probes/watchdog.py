"""A thread that notes the position of a stalled run, and closes the trace on SIGTERM.

It reads host data alone. It is not the writer's thread, which may be waiting on a hung device.
"""

import threading
import time
from contextlib import suppress

from tracetui.trace.metadata import Ending, EndKind, LastPosition

from ..core.listeners import Listener
from ..core.session import Session
from ..output.drafts import Drafts, StepProgress

try:
    from .. import _sigterm
except ImportError:  # installed without a compiler: SIGTERM leaves a trace as SIGKILL does
    _sigterm = None  # type: ignore[assignment]

POLL_SECONDS = 0.25
POLLS_FOR_A_STALL = 2
POLLS_BETWEEN_NOTES = 4
DRAFTS_BEFORE_SLOWING = 8
MOST_RECORDS_WHEN_DYING = 10_000  # copying more could outlast the time to close the trace


class Watchdog(Listener):
    """Polls the loop state, and writes the position when no finished step shows it.

    A stall gets a note of the position and a draft of the open step. A long step that keeps
    moving gets a note after 1, 2, 4... seconds.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        steps, schedule = session.steps, session.steps.schedule
        self._drafts = Drafts(
            session.sink, session.buffer, steps.open_step, schedule.level_at, schedule.is_loss_only
        )
        self._started = False
        self._latest: tuple[LastPosition, StepProgress] | None = None
        self._noted: LastPosition | None = None
        self._unchanged_polls = 0
        self._step_polls = 0  # polls since the step began
        self._polls_since_note = POLLS_BETWEEN_NOTES
        self._drafted = 0

    def step_begins(self) -> None:
        if self._started:
            return
        self._started = True
        is_armed = _sigterm is not None and _sigterm.arm()
        if is_armed:
            self._session.patches.add("SIGTERM handler", _sigterm.disarm)
        name = "tracetui-watchdog"
        threading.Thread(target=self._watch, args=(is_armed,), name=name, daemon=True).start()

    def _watch(self, is_armed: bool) -> None:
        while not self._session.closed:
            if not is_armed:
                time.sleep(POLL_SECONDS)
            elif _sigterm.wait(POLL_SECONDS):
                with suppress(Exception):
                    self._close_for_sigterm()
                _sigterm.die()
                return
            # The training thread finds a failure of the trace by itself, and reports it.
            with suppress(Exception):
                self._poll()

    def _position(self) -> LastPosition:
        loop = self._session.loop
        call, collective = loop.call, loop.collective or ()
        module = call.module if call else None
        return LastPosition(self._session.steps.running, loop.phase, module, *collective)

    def _poll(self) -> None:
        position, _ = now = self._position(), self._drafts.progress()
        before, self._latest = self._latest, now
        self._unchanged_polls = self._unchanged_polls + 1 if now == before else 0
        self._step_polls = self._step_polls + 1 if before and before[0].step == position.step else 0
        self._polls_since_note += 1
        is_long = self._step_polls >= POLLS_BETWEEN_NOTES and self._step_polls.bit_count() == 1
        is_due = is_long or self._unchanged_polls >= POLLS_FOR_A_STALL
        if is_due and position != self._noted and self._polls_since_note >= POLLS_BETWEEN_NOTES:
            self._note(position)
        # A run that stalls in every step would store each twice, so the wait grows.
        if self._unchanged_polls == POLLS_FOR_A_STALL << self._drafted // DRAFTS_BEFORE_SLOWING:
            self._draft()

    def _note(self, position: LastPosition) -> None:
        if writer := self._session.sink.open_early():
            self._noted, self._polls_since_note = position, 0
            writer.last_position(position)

    def _draft(self) -> None:
        progress = self._drafts.progress()
        if (writer := self._session.sink.open_early()) and (step := self._drafts.take()):
            self._drafted += 1
            writer.draft(step, lambda: self._drafts.progress() == progress)

    def run_failed(self) -> None:
        """Prefer a stall's position: the exception has already left the calls that raised it."""
        was_stalled = self._unchanged_polls >= POLLS_FOR_A_STALL
        position = self._latest[0] if was_stalled and self._latest else self._position()
        if self._started and position != self._noted:
            with suppress(Exception):
                self._note(position)

    def _close_for_sigterm(self) -> None:
        if writer := self._session.sink.open_early():
            writer.last_position(self._position())
            step = None
            if self._drafts.progress().records <= MOST_RECORDS_WHEN_DYING:
                with suppress(Exception):  # the training thread stopped at any point
                    step = self._drafts.take()
            writer.interrupt(Ending(EndKind.SIGNAL, "SIGTERM"), step)
