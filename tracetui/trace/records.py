"""The records of a step. Records and slots are tuples: the recorder builds thousands a step."""

import struct
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .sketch import Sketch, Sketches


class Level(IntEnum):
    """How closely a step was recorded. Each level holds the ones before it."""

    STEP = 0
    LAYER = 1
    KERNEL = 2

    @property
    def label(self) -> str:
        return self.name.lower()


class Phase(str, Enum):
    INIT = "init"
    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    REDUCE = "reduce"
    OPTIMIZER = "optimizer"


class Kind(str, Enum):
    STATE = "state"  # a weight, a buffer or a loss scale, at the start of a run or end of a step
    OPTIMIZER_STATE = "optimizer-state"  # one parameter's, at the same moments
    BATCH = "batch"
    INPUT = "input"  # a module is called
    OUTPUT = "output"  # and returns
    LOSS = "loss"
    GRAD_OUTPUT = "grad-output"  # a gradient enters a module
    GRAD_INPUT = "grad-input"  # and one leaves it
    GRAD_PARAMETER = "grad-parameter"  # what one backward pass adds to a parameter's gradient
    LOCAL_GRADIENT = "local-gradient"  # this rank's own, as it goes into the reduce
    REDUCTION = "reduction"  # one parameter's gradient before and after the reduce
    COLLECTIVE = "collective"  # or a send or receive: evidence of which rank, never the verdict
    GRADIENT = "gradient"  # a parameter's gradient as the optimizer gets it
    UPDATE = "update"  # one parameter before and after optimizer.step()
    MARK = "mark"
    CONTEXT = "context"  # RNG states, settings, hyperparameters: evidence, never the verdict
    OP = "op"
    FINAL = "final"  # a module's tensor or extra state, as the module is freed or the run ends
    SAVE = "save"  # a tensor or value that the run saves, named by its key
    LOAD = "load"  # one that it loads, or gives to load_state_dict: evidence, never the verdict


class Role(str, Enum):
    TENSOR = "tensor"
    HELD = "held"  # a module's own parameter or buffer, beside its arguments or results
    VALUE = "value"  # a Python value or a generator's state
    UNREAD = "unread"  # a tensor whose bits were not read: a view, fresh memory, a meta tensor


class Placement(NamedTuple):
    """Where a tensor lies in one that a group of ranks holds. Equal boxes are replicas.

    The slot's digest is taken at these offsets, so distinct boxes add up to the whole's digest.
    A flat piece has a `start`: it is a run of the row-major elements of the box at `offsets`.
    """

    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    group: str  # as selections.py spells it
    box: tuple[int, ...] = ()  # the shape of the box that a flat piece is a run of
    start: int | None = None  # the index in that box of a flat piece's first element


class Slot(NamedTuple):
    """One tensor or value of a record. Its 64 bits are in the step's digest array.

    vocabulary.py has the names, and the dtypes of values. Links count slots backwards through the
    step; 0 is no link.
    """

    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...] = ()
    device: str = ""
    strides: tuple[int, ...] = ()  # empty when contiguous
    text: str = ""
    writer: int = 0  # the op output that last wrote or viewed this memory
    seen: int = 0  # the module boundary that last saw this very tensor, with no op on it since
    placement: Placement | None = None  # of state that is sharded or replicated


_NUMBER_FORMATS = {"float": "<d", "int": "<q", "bool": "<?7x"}


def number_in(slot: Slot, digest: int) -> float | int | bool | None:
    """The value of a VALUE slot. None if it holds a text or a hash."""
    if slot.dtype not in _NUMBER_FORMATS:
        return None
    number: float = struct.unpack(_NUMBER_FORMATS[slot.dtype], digest.to_bytes(8, "little"))[0]
    return number


class Launch(NamedTuple):
    """A device kernel that an op launched. What the profiler did not report is empty."""

    name: str
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    stream: int | None = None


class Record(NamedTuple):
    kind: Kind
    phase: Phase
    level: Level  # the lowest level that holds this record
    name: str  # the op, the module's class, the tensor's name in its module, the mark
    model: str | None = None
    module: str | None = None
    caller: str | None = None  # the module whose code handed over an INPUT or a GRAD_OUTPUT
    source: str | None = None  # the user's "path:line"
    nested: bool = False  # continues the module call or backward pass that an earlier record began
    live: bool = True  # false for an op whose results reach no record but other such ops
    inputs: tuple[Slot, ...] = ()
    outputs: tuple[Slot, ...] = ()
    kernels: tuple[Launch, ...] = ()


STATISTICS = ("norm", "largest", "nans", "infs")  # norm and largest are over the finite elements
STATE_KINDS = frozenset({Kind.STATE, Kind.OPTIMIZER_STATE})
YIELD_KINDS = frozenset({Kind.FINAL, Kind.SAVE, Kind.LOAD})
# The number under which a trace holds its closing records: the final states and the last saves.
CLOSING_STEP = 1 << 62
# vocabulary.py gives these their place among the names.
IDLE_SLOT, RNG_SLOT = "idle", "rng"
ENTRY_KINDS = frozenset({Kind.INPUT, Kind.GRAD_OUTPUT})
_KINDS_WITH_DECIDING_VALUES = STATE_KINDS | {Kind.MARK, Kind.UPDATE}


def decides(record: Record, slot: Slot, *, is_output: bool) -> bool:
    """Whether a difference in this slot can make two runs `diverged`."""
    if slot.role is Role.UNREAD or record.kind in (Kind.CONTEXT, Kind.COLLECTIVE):
        return False
    if record.kind in YIELD_KINDS:
        if not is_output or record.kind is Kind.LOAD or slot.name == RNG_SLOT:
            return False
        if record.kind is Kind.SAVE:
            return slot.role is not Role.VALUE
        return all(each.name != IDLE_SLOT for each in record.inputs)
    if record.kind is Kind.OP:
        return record.live and slot.role is Role.TENSOR
    if not is_output:
        return record.kind in ENTRY_KINDS and slot.role is Role.TENSOR
    return slot.role is not Role.VALUE or record.kind in _KINDS_WITH_DECIDING_VALUES


@dataclass(frozen=True)
class Step:
    number: int
    level: Level
    complete: bool  # false for what followed the last update: a final eval, or a crash
    records: tuple[Record, ...]  # in execution order; steps of one structure share the tuple
    digests: NDArray[np.uint64]  # one per slot: each record's inputs, then its outputs
    stats: NDArray[np.float64] | None = None  # with --stats: a row per slot, all NaN where none
    sketches: Sketches | None = None  # with --sketch

    def sketch(self, slot: int) -> Sketch | None:
        """That of the slot at this index of `digests`."""
        return None if self.sketches is None else self.sketches.of(slot)
