"""What `tracetui level` says."""

import shlex

from tracetui.job.level_requests import NamedSteps
from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import Level
from tracetui.trace.selections import Window, format_window
from tracetui.trace.text import clean

from .words import after_step, ending_words, ranks_words, span_words


def changed(trace: Trace, level: Level, steps: Window, *, is_named: bool) -> str:
    ranks = f", on all {trace.world_size:,} ranks" if trace.world_size > 1 else ""
    every = None if is_named else trace.first_rank.header.every
    which = f" It still reads one step in {every}; --steps has it read each." if every else ""
    return f"{clean(trace.path)} is recorded at {level.label} level {_when(steps)}{ranks}.{which}"


def replaced(trace: Trace, named: NamedSteps) -> str:
    level, steps = named.level.label, named.steps
    again = ["tracetui", "level", clean(trace.path), level, "--steps", format_window(steps)]
    return f"This replaces {level} level {_when(steps)}. To have that again: {shlex.join(again)}"


def has_ended(trace: Trace, rank: RankTrace) -> str:
    where = f" on rank {rank.header.rank}" if trace.world_size > 1 else ""
    how = f"{ending_words(rank.ending)} {after_step(rank.last_step)}"
    return f"{trace.path}: its recording is over{where} ({how}), so there is no level to change"


def is_past(trace: Trace, start: int, rank: int, step: int) -> str:
    return (
        f"{trace.path}: it is too late for step {start}, as {_who(trace, [rank])} has reached "
        f"step {step}; name later steps, or leave --steps out"
    )


def overtaken(path: str, steps: Window | None) -> str:
    step = f"step {steps[0]}" if steps else "the step"
    return f"{path}: the job reached {step} before all ranks had agreed, and its level is unchanged"


def waiting(trace: Trace, silent: list[int]) -> str:
    return f"waiting for {_who(trace, silent)} to answer"


def no_answer(trace: Trace, silent: list[int]) -> str:
    return (
        f"{trace.path}: {_who(trace, silent)} did not answer, and the level is unchanged; the job "
        "was killed or is stopped, or it does not share this folder"
    )


def _when(steps: Window) -> str:
    start, stop = steps
    return f"from step {start} on" if stop is None else f"in {span_words(start, stop - 1)}"


def _who(trace: Trace, ranks: list[int]) -> str:
    return ranks_words(ranks) if trace.world_size > 1 else "the job"
