"""Times the steps for `tracetui hunt`. A trace holds no times, so they go to a file beside it."""

import json
import os
import time
from itertools import pairwise

from ..core.listeners import Listener
from ..core.session import Session

FILE_VARIABLE = "TRACETUI_PACE"  # set by tracetui/commands/hunt/runs.py
MOST_STEPS = 1000


class StepTimer(Listener):
    """Notes when each step is written, and saves the intervals as the recording stops."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._process = os.getpid()
        self._ends: list[float] = []

    def install(self) -> None:
        if file := os.environ.get(FILE_VARIABLE):
            self._session.listen(self)
            self._session.patches.add("step times", lambda: self._write(file))

    def step_written(self, step: int, can_stop: bool) -> None:
        if can_stop and len(self._ends) <= MOST_STEPS:
            self._ends.append(time.perf_counter())

    def _write(self, file: str) -> None:
        times = [round(end - start, 7) for start, end in pairwise(self._ends)]
        if times and os.getpid() == self._process and self._session.sink.note_place()[0] == 0:
            with open(file, "w") as stream:
                json.dump(times, stream)
