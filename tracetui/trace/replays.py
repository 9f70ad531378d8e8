"""Kept tensors, and what --replay found."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .records import Phase


class TensorKey(NamedTuple):
    """The content by which a kept tensor is found, so that it is stored only once."""

    digest: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class UnstableOp:
    """An op, at one place in the code, that gave two results for the same inputs."""

    op: str
    phase: Phase
    model: str | None
    module: str | None
    source: str | None
    calls: int  # replayed here
    mismatches: int
    first_step: int
    tensor: str  # the first output that differed
    results: tuple[TensorKey, TensorKey] | None  # of the run and of the replay, if they were kept
    call: dict[str, Any] | None  # how to run it again; None if its inputs were not kept


@dataclass(frozen=True)
class Replays:
    calls: int  # ops run twice
    unstable: tuple[UnstableOp, ...]
    skipped: tuple[str, ...]  # names of the ops that ran and could not be repeated
