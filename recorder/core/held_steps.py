"""Steps whose ends are only proposed, held until it is clear that no optimizer ends them.

An evaluation before the first update looks like inference, and an inner loop like a hand-written
update. If an optimizer or `run.step()` follows, all of that is a part of its first step.
"""

import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import torch

from tracetui.trace.records import Kind, Phase

from ..buffer.records import Pending
from ..buffer.step_buffer import StepBuffer
from ..tensors.digest.deferred import collect


class ProposedEnd(NamedTuple):
    """A step's end that may yet be withdrawn, with the records that exist only if it stands."""

    tail: int  # the position at which the step's last pass ended
    end: int
    closing: StepBuffer  # gradients and state
    opening: StepBuffer  # the next step's context
    next_phase: Phase | None  # of the ops in the tail that lead to the next step, if one follows


class HeldPart(NamedTuple):
    """Consecutive held records, and the proposed ends among them."""

    records: StepBuffer
    ends: list[ProposedEnd]
    repeated: int  # leading records that a trial part before this one holds too
    is_trial: bool  # weights were loaded after it, so training would start later


class HeldSteps:
    """The proposed ends, with the records between them.

    The records stay in the step buffer until that is full, and then go to a temporary file.
    """

    def __init__(self, buffer: StepBuffer) -> None:
        self.count = 0
        self._buffer = buffer
        self._ends: list[ProposedEnd] = []
        self._repeated = 0
        self._file: IO[bytes] | None = None
        self._stored = 0
        self._on_device: list[object] = []  # sketches and statistics, which stay in memory

    def add(self, proposed: ProposedEnd) -> None:
        self._ends.append(proposed)
        self.count += 1

    def spill(self) -> None:
        self._store(self._empty_buffer())

    def restart(self) -> None:
        """Like `StepBuffer.restart`, but inference keeps the passes that came before."""
        end = self._ends[-1].end if self._ends else 0
        earlier = set(self._buffer.ids[:end])
        if self._ends:
            self._store(HeldPart(self._copy(end), self._ends, self._repeated, is_trial=True))
        self._buffer.restart()
        self._ends, self._repeated = [], sum(each in earlier for each in self._buffer.ids)

    def release(self) -> Iterator[HeldPart]:
        """Yield all that is held. The buffer is left empty."""
        last = self._empty_buffer()
        yield from self.withdraw()
        yield last

    def withdraw(self) -> Iterator[HeldPart]:
        """Forget the ends. Returns the parts that have left the buffer."""
        file, stored, on_device = self._file, self._stored, self._on_device
        self._file, self._ends, self._on_device = None, [], []
        self.count = self._stored = self._repeated = 0
        return iter(()) if file is None else _load(file, stored, on_device)

    def _copy(self, count: int) -> StepBuffer:
        copy = StepBuffer()
        copy.extend(self._buffer, 0, count)
        return copy

    def _empty_buffer(self) -> HeldPart:
        part = HeldPart(self._copy(len(self._buffer)), self._ends, self._repeated, is_trial=False)
        self._buffer.clear()
        self._ends, self._repeated = [], 0
        return part

    def _store(self, part: HeldPart) -> None:
        # The file has no name, and only this object reads it.
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        _Pickler(self._file, self._on_device).dump(part)
        self._stored += 1


def split_tail(buffer: StepBuffer, start: int, next_phase: Phase | None) -> int:
    """Order what followed a step's last pass: its own part first. Returns where that ends.

    The step keeps its gradients, state and marks, and the ops that wrote them.
    """
    sites, tail = buffer.sites, range(start, len(buffer))
    kept = buffer.ancestry((at for at in tail if sites[at].kind is not Kind.OP), since=start)
    kept = set(tail) if next_phase is None else kept
    is_update = any(sites[at].kind is Kind.STATE for at in tail)
    for at in tail:
        if at not in kept:
            buffer.amend(at, phase=next_phase)
        elif sites[at].kind is Kind.OP and is_update:
            buffer.amend(at, phase=Phase.OPTIMIZER)
    order = sorted(tail, key=lambda at: (at not in kept, sites[at].kind is not Kind.GRADIENT))
    buffer.rearrange(start, order)
    return start + len(kept)


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], on_device: list[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._on_device = on_device

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Pending | torch.Tensor):
            self._on_device.append(value)
            return _Unpickler, (len(self._on_device) - 1,)
        if not isinstance(value, StepBuffer):
            return NotImplemented
        slots = value.slots._replace(digests=collect(value.slots.digests)().tolist())
        return _rebuilt, (value.sites, value.ids, value.input_counts, value.ends, *slots)


class _Unpickler(pickle.Unpickler):
    """Loads a held part.

    Its own name stands in the file for a look-up among what has stayed in memory.
    """

    def __init__(self, file: IO[bytes], on_device: list[object]) -> None:
        super().__init__(file)
        self._on_device = on_device

    def find_class(self, module: str, name: str) -> Any:
        is_kept = (module, name) == (__name__, type(self).__name__)
        return self._on_device.__getitem__ if is_kept else super().find_class(module, name)


def _rebuilt(*columns: list[Any]) -> StepBuffer:
    buffer = StepBuffer()
    empty: tuple[Any, ...] = (
        buffer.sites,
        buffer.ids,
        buffer.input_counts,
        buffer.ends,
        *buffer.slots,
    )
    for column, cells in zip(empty, columns, strict=True):
        column.extend(cells)
    return buffer


def _load(file: IO[bytes], count: int, on_device: list[object]) -> Iterator[HeldPart]:
    with file, open(file.fileno(), "rb", closefd=False) as buffered:
        buffered.seek(0)
        for _ in range(count):
            yield _Unpickler(buffered, on_device).load()
