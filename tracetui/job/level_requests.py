"""How `tracetui level` and a job's ranks agree on a step, through files beside the trace.

The command proposes a change. Each rank answers with a step that it has yet to begin, and the
command accepts the change for the latest of those. A rank that reaches its own step first withdraws
it. Both rename the one proposal, which only one can do, so all ranks apply a change or none does.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tracetui.trace.records import Level
from tracetui.trace.selections import Window

from .files import split_attempt

LOOKS_PER_SECOND = 1000  # by all ranks together, at most
STALE_SECONDS = 24 * 3600
_PROPOSED, _ACCEPTED, _WITHDRAWN, _START = "proposed", "accepted", "withdrawn", "start"
_NAMED = "named"
_ANSWER = re.compile(r"rank-([0-9]+)-at-([0-9]+)-from-([0-9]+)")


class Proposal(NamedTuple):
    attempt: int
    level: Level
    steps: Window | None  # None: from as soon as all ranks can
    lead: float  # the seconds of training that a rank leaves for the decision


class Answer(NamedTuple):
    rank: int
    step: int  # that it is in
    earliest: int  # from which it can apply the change


class NamedSteps(NamedTuple):
    """Steps for which a `--steps` has chosen the level."""

    level: Level
    steps: Window


def look_seconds(world_size: int) -> float:
    """How long a rank waits between two looks for a request."""
    return max(1.0, world_size / LOOKS_PER_SECOND)


def attempt_of(file: Path) -> int:
    """Of a rank's file."""
    return split[1] if (split := split_attempt(file)) else 1


def folder_of(trace: Path) -> Path:
    """It exists only while there is a request."""
    trace = Path(os.path.realpath(trace))
    return trace.with_name(f".{trace.name[:200]}.level")


@dataclass(frozen=True, order=True)
class LevelRequest:
    """One proposal's folder. They sort by age. Any method may raise OSError."""

    folder: Path

    @classmethod
    def all_in(cls, folder: Path) -> "list[LevelRequest]":
        try:
            return sorted(cls(folder / name) for name in os.listdir(folder))
        except FileNotFoundError:
            return []

    @classmethod
    def propose(cls, folder: Path, proposal: Proposal) -> "LevelRequest":
        for each in cls.all_in(folder):  # of a command that was killed
            with suppress(OSError):
                if each.folder.stat().st_mtime < time.time() - STALE_SECONDS:
                    each.remove()
        own = folder / f"{time.time_ns():020}-{os.urandom(4).hex()}"
        own.mkdir(parents=True)
        (own / "draft").write_text(json.dumps(proposal))
        (own / "draft").rename(own / _PROPOSED)
        return cls(own)

    def proposal(self) -> Proposal:
        """Raises ValueError or TypeError for one of another release."""
        attempt, level, steps, lead = json.loads((self.folder / _PROPOSED).read_bytes())
        window = steps and (int(steps[0]), None if steps[1] is None else int(steps[1]))
        return Proposal(int(attempt), Level(level), window, float(lead))

    def tell_named(self, named: Sequence[NamedSteps]) -> None:
        """By rank 0, before it answers."""
        (self.folder / _NAMED).write_text(json.dumps(named))

    def named(self) -> list[NamedSteps]:
        """What the job was asked for before this request."""
        with suppress(OSError, ValueError):
            told = json.loads((self.folder / _NAMED).read_bytes())
            return [NamedSteps(Level(level), (start, stop)) for level, (start, stop) in told]
        return []

    def answer(self, answer: Answer) -> None:
        self._file_of(answer).touch()

    def take_back(self, answer: Answer) -> None:
        """Tell the command that this rank knows the decision."""
        self._file_of(answer).unlink(missing_ok=True)

    def _file_of(self, answer: Answer) -> Path:
        return self.folder / "rank-{}-at-{}-from-{}".format(*answer)

    def answers(self) -> list[Answer]:
        matches = filter(None, map(_ANSWER.fullmatch, os.listdir(self.folder)))
        return sorted(Answer(*map(int, each.groups())) for each in matches)

    def is_open(self) -> bool:
        return (self.folder / _PROPOSED).exists()

    def accept(self, start: int) -> bool:
        """False if a rank has withdrawn it."""
        (self.folder / _START).write_text(str(start))
        return self._decide(_ACCEPTED)

    def withdraw(self) -> None:
        """Unless it is accepted."""
        self._decide(_WITHDRAWN)

    def _decide(self, decision: str) -> bool:
        with suppress(FileNotFoundError):
            (self.folder / _PROPOSED).rename(self.folder / decision)
        return (self.folder / decision).exists()  # over NFS, a rename that worked may raise

    def accepted_start(self) -> int | None:
        is_accepted = (self.folder / _ACCEPTED).exists()
        return int((self.folder / _START).read_text()) if is_accepted else None

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # it holds another request
            self.folder.parent.rmdir()
