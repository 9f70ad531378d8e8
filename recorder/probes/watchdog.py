"""A thread that notes where a stalled run stands, and closes the trace on SIGTERM.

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

LOOK_SECONDS = 0.25
LOOKS_FOR_A_STALL = 2
LOOKS_BETWEEN_NOTES = 4
DRAFTS_BEFORE_SLOWING = 8
MOST_RECORDS_WHEN_DYING = 10_000  # copying more could outlast the time to close the trace


class Watchdog(Listener):
    """A run that keeps finishing steps gets no note: its last step says where it is.

    A stall gets a note and a draft of the open step. A long step that keeps moving gets a note
    after 1, 2, 4... seconds.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._drafts = Drafts(
            session.options, session.sink, session.buffer, session.steps.open_step
        )
        self._started = False
        self._seen: tuple[LastPosition, StepProgress] | None = None
        self._noted: LastPosition | None = None
        self._still = 0  # looks since anything changed
        self._age = 0  # looks since the step began
        self._since_note = LOOKS_BETWEEN_NOTES
        self._drafted = 0

    def install(self) -> None:
        self._session.listen(self)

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
                time.sleep(LOOK_SECONDS)
            elif _sigterm.wait(LOOK_SECONDS):
                with suppress(Exception):
                    self._close_for_sigterm()
                _sigterm.die()
                return
            # The training thread meets a failure of the trace by itself, and reports it.
            with suppress(Exception):
                self._look()

    def _place(self) -> LastPosition:
        loop = self._session.loop
        call, collective = loop.call, loop.collective or ()
        module = call.module if call else None
        return LastPosition(self._session.steps.running, loop.phase, module, *collective)

    def _look(self) -> None:
        place, _ = now = self._place(), self._drafts.progress()
        before, self._seen = self._seen, now
        self._still = self._still + 1 if now == before else 0
        self._age = self._age + 1 if before and before[0].step == place.step else 0
        self._since_note += 1
        is_long = self._age >= LOOKS_BETWEEN_NOTES and self._age.bit_count() == 1
        is_due = is_long or self._still >= LOOKS_FOR_A_STALL
        if is_due and place != self._noted and self._since_note >= LOOKS_BETWEEN_NOTES:
            self._note(place)
        # A run that stalls in every step would store each twice, so patience grows.
        if self._still == LOOKS_FOR_A_STALL << self._drafted // DRAFTS_BEFORE_SLOWING:
            self._draft()

    def _note(self, place: LastPosition) -> None:
        if writer := self._session.sink.open_early():
            self._noted, self._since_note = place, 0
            writer.last_position(place)

    def _draft(self) -> None:
        progress = self._drafts.progress()
        if (writer := self._session.sink.open_early()) and (step := self._drafts.take()):
            self._drafted += 1
            writer.draft(step, lambda: self._drafts.progress() == progress)

    def run_failed(self) -> None:
        """An exception has left the calls that it came from, so a stall's note is the truer."""
        was_stalled = self._still >= LOOKS_FOR_A_STALL and self._seen is not None
        place = self._seen[0] if was_stalled and self._seen else self._place()
        if self._started and place != self._noted:
            with suppress(Exception):
                self._note(place)

    def _close_for_sigterm(self) -> None:
        if writer := self._session.sink.open_early():
            writer.last_position(self._place())
            step = None
            if self._drafts.progress().records <= MOST_RECORDS_WHEN_DYING:
                with suppress(Exception):  # the training thread stopped at any point
                    step = self._drafts.take()
            writer.interrupt(Ending(EndKind.SIGNAL, "SIGTERM"), step)
