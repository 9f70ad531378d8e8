"""Tells the trainings of one command from the attempts that a restart took the place of."""

import shlex
from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol, TypeVar

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Ending, EndKind, ProcessLaunch
from tracetui.trace.records import Kind

# The recorder's own failure, or a limit that the user set, is no reason for a restart.
_FAILURES = (EndKind.EXCEPTION, EndKind.SIGNAL)


class Recording(Protocol):
    """What one process wrote, or the ranks of one job together."""

    @property
    def ranks(self) -> dict[int, RankTrace]: ...


R = TypeVar("R", bound=Recording)


def launch_of(recording: Recording) -> ProcessLaunch | None:
    return next(iter(recording.ranks.values())).header.launch


def broke_off(recording: Recording) -> bool:
    return any(_is_failure(rank.ending) for rank in recording.ranks.values())


def is_idle(recording: Recording) -> bool:
    """Whether it is that of a process which ended well and took no step, such as a launcher."""
    return all(
        rank.ending == Ending(EndKind.FINISHED) and rank.last_step is None and not rank.damage
        for rank in recording.ranks.values()
    )


def first_kinds(recording: Recording) -> set[Kind]:
    """Of the records of its first step, which is all that tells an evaluation from a training."""
    rank = next(iter(recording.ranks.values()))
    step = rank.get(int(rank.index["step"][0])) if len(rank.index) else None
    return {record.kind for record in step.records} if step else set()


def only_saves(recording: Recording) -> bool:
    """Whether it is that of a script which runs no model, as one that averages checkpoints."""
    kinds = first_kinds(recording)
    return Kind.SAVE in kinds and kinds.isdisjoint((Kind.INPUT, Kind.GRADIENT, Kind.MARK))


def with_models(recordings: Sequence[R]) -> list[R]:
    """Less those that only save, unless all do."""
    return [each for each in recordings if not only_saves(each)] or list(recordings)


def trainings_among(recordings: Sequence[R]) -> list[R]:
    """Of one command's recordings, those that no restart replaced, in the order that they began."""
    kept: list[R] = []
    for each in sorted(recordings, key=lambda each: (_launch(each).born, _launch(each).opened)):
        earlier = (at for at in reversed(range(len(kept))) if _restarts(_launch(each), kept[at]))
        if (at := next(earlier, None)) is None:
            kept.append(each)
        else:
            kept[at] = each
    return [each for each in kept if not is_idle(each)] or kept[-1:]


def ran_in_turn(trainings: Sequence[Recording]) -> bool:
    """Whether their order is the command's own, and not the outcome of a race."""
    launches = [_launch(each) for each in trainings]
    return all(a.opened < b.born for a, b in pairwise(launches))


def _launch(recording: Recording) -> ProcessLaunch:
    return launch_of(recording) or ProcessLaunch("")


def _is_failure(ending: Ending | None) -> bool:
    if ending is None:
        return True
    return ending.kind in _FAILURES or (ending.kind is EndKind.FINISHED and bool(ending.detail))


def _restarts(later: ProcessLaunch, recording: Recording) -> bool:
    """A restart runs the same program again, perhaps with a flag added, after a failure."""
    earlier = _launch(recording)
    if later.born < earlier.opened:
        return False
    if later.restarts > earlier.restarts and earlier.opened >= later.agent_born:
        return later.program == earlier.program
    # A process's children all have its arguments, whatever they train.
    is_alone = next(iter(recording.ranks.values())).header.world_size == 1
    if (later.is_child or earlier.is_child) and is_alone:
        return False
    return broke_off(recording) and _extends(later.program, earlier.program)


def _extends(program: str, earlier: str) -> bool:
    try:
        words = iter(shlex.split(program))
        return all(word in words for word in shlex.split(earlier))
    except ValueError:  # cut short, inside quotes
        return program == earlier
