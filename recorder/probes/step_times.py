"""Times the steps for `tracetui hunt`. A trace holds no times, so they go to a file beside it."""

import json
import os
import time
from itertools import pairwise

from ..core.session import Session

FILE_VARIABLE = "TRACETUI_PACE"  # set by tracetui/commands/hunt/runs.py
MOST_STEPS = 1000


def install(session: Session) -> None:
    file = os.environ.get(FILE_VARIABLE)
    if not file:
        return
    ends: list[float] = []

    def note(step: int, is_running: bool) -> None:
        if is_running and len(ends) <= MOST_STEPS:
            ends.append(time.perf_counter())

    def write() -> None:
        if len(ends) > 1 and os.getpid() == process and session.sink.note_place()[0] == 0:
            with open(file, "w") as stream:
                json.dump([round(end - start, 7) for start, end in pairwise(ends)], stream)

    process = os.getpid()
    session.steps.after_step.append(note)
    session.undo.append(write)
