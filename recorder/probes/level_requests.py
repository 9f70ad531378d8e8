"""A rank's side of `tracetui level`: a thread that looks for requests, and answers them."""

import math
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from tracetui.job.level_requests import (
    Answer,
    LevelRequest,
    Proposal,
    attempt_of,
    folder_of,
    look_seconds,
)

from ..core.listeners import Listener
from ..core.schedule import LevelChange
from ..core.session import Session

DECISION_LOOKS = 10  # in the time of one look for a request
MOST_SECONDS_OPEN = 600  # its command may have been killed


class _Answered(NamedTuple):
    proposal: Proposal
    answer: Answer
    expires: float


class LevelRequests(Listener):
    """The training thread touches a file only if it reaches a step that is still undecided."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._schedule = session.steps.schedule
        self._thread: threading.Thread | None = None
        self._is_over = threading.Event()
        self._seen: set[LevelRequest] = set()
        self._open: dict[LevelRequest, _Answered] = {}  # replaced whole, as two threads read it
        self._deciding = threading.Lock()
        self._pace = 0.0  # steps a second

    def step_begins(self) -> None:
        if self._thread is None:
            self._schedule.before_step = self._before_step
            self._session.patches.add("level requests", self._stop)
            self._thread = threading.Thread(target=self._watch, name="tracetui-level", daemon=True)
            self._thread.start()

    def _stop(self) -> None:
        if self._thread is not None and self._thread.is_alive():  # not in a forked child
            self._is_over.set()

    def _watch(self) -> None:
        folder, seconds = folder_of(self._session.options.path), look_seconds(1)
        before = time.monotonic(), self._schedule.latest
        while not self._is_over.wait(seconds / DECISION_LOOKS if self._open else seconds):
            now = time.monotonic(), self._schedule.latest
            # It falls slowly, since training goes on at its pace after an evaluation.
            self._pace = max(0.9 * self._pace, (now[1] - before[1]) / (now[0] - before[0]))
            before = now
            for request, answered in self._open.items():
                self._learn_decision(request, is_due=now[0] > answered.expires)
            # Whatever fails here, the command reports that this rank gave no answer.
            with suppress(Exception):
                seconds = look_seconds(self._session.sink.note_place()[1])
                for request in LevelRequest.all_in(folder):
                    with suppress(Exception):
                        self._answer(request)

    def _answer(self, request: LevelRequest) -> None:
        if request in self._seen:
            return
        proposal, sink, schedule = request.proposal(), self._session.sink, self._schedule
        writer = sink.open_early()
        if writer is None or attempt_of(writer.file) != proposal.attempt:
            return
        self._seen.add(request)
        ahead = schedule.latest + 2 + math.ceil(self._pace * proposal.lead)
        start = proposal.steps[0] if proposal.steps else ahead
        answer = Answer(sink.note_place()[0], self._session.steps.running, start)
        if answer.rank == 0:
            request.tell_named(schedule.named())
        answered = _Answered(proposal, answer, time.monotonic() + MOST_SECONDS_OPEN)
        with self._deciding:
            self._open = {**self._open, request: answered}
        # Read after that: from here on the training thread sees the request before any new step.
        if (latest := schedule.latest) < start:
            request.answer(answer)
            return
        if proposal.steps:  # which the command refuses, and says why
            request.answer(answer._replace(earliest=latest + 1))
        self._learn_decision(request, is_due=True)

    def _before_step(self, step: int) -> None:
        for request, answered in self._open.items():
            if step >= answered.answer.earliest:
                self._learn_decision(request, is_due=True)

    def _learn_decision(self, request: LevelRequest, *, is_due: bool) -> None:
        with self._deciding, suppress(OSError, ValueError):
            if request not in self._open or (not is_due and request.is_open()):
                return
            (_, level, steps, _), answer, _ = self._open[request]
            try:
                request.withdraw()
                if (start := request.accepted_start()) is not None:
                    order, is_named = request.folder.name, steps is not None
                    self._schedule.add(LevelChange(order, level, steps or (start, None), is_named))
                    request.take_back(answer)
            finally:  # last, or the training thread would not wait for the change
                self._open = {key: each for key, each in self._open.items() if key != request}
