"""The names and texts in a trace that have a meaning. The recorder and the viewer both use these.

Step hashes cover them, so none can change within a format version.
docs/reference/format.md specifies them.
They are plain strings, not enums, as the same fields also hold the user's and PyTorch's names.
"""

import re
from collections.abc import Sequence
from enum import Enum
from typing import Final, NamedTuple

from .metadata import Setting
from .records import IDLE_SLOT, RNG_SLOT, Kind, Record, Role, Slot, number_in

# In the fingerprint of a process that trains several models in turn: the step at which each began.
FOLDS_KEY = "folds"


class RecordName:
    """Names of the records that are not named after an op, a class, a tensor or a mark."""

    BATCH: Final = "batch"
    LOSS: Final = "loss"
    AUTOGRAD_GRAD: Final = "autograd.grad"  # GRADIENT: what that function returned
    RNG: Final = "rng"  # CONTEXT: the global generators as the step begins
    SETTINGS: Final = "settings"  # CONTEXT: PyTorch's switches, under their fingerprint keys
    LOSS_ONLY: Final = "loss only"  # CONTEXT: --every left the rest of this step unread
    SETUP_DRAWS: Final = "draws"  # CONTEXT: the lines that drew random numbers before step one
    SETUP_WRITES: Final = "writes"  # CONTEXT: what lines computed before a resumed run's start
    ATTRIBUTES: Final = "attributes"  # CONTEXT: the plain numbers and tensors of a model's modules
    BUCKETS: Final = "buckets"  # CONTEXT: how DDP laid the gradients out for the reduce
    GENERATION: Final = "generation"  # CONTEXT: a forward pass of `generate` begins
    UNPLACED: Final = "unplaced"  # CONTEXT: cut weights, digested as the first release did
    CHANGED_GRADIENT: Final = "changed gradient"  # CONTEXT: as the optimizer's step left it
    LAST_SAVE: Final = "last save"  # CONTEXT, among the closing records: that of one file
    TOKENS: Final = "generated tokens"  # OUTPUT: what `generate` returned, without its prompt
    COMPILED_GRAPH: Final = "compiled graph"  # OP
    CUDA_GRAPH_REPLAY: Final = "CUDA graph replay"  # OP


class CollectiveName:
    """Names of COLLECTIVE records."""

    ALL_REDUCE: Final = "all_reduce"
    ALL_GATHER: Final = "all_gather"
    ALL_TO_ALL: Final = "all_to_all"
    REDUCE_SCATTER: Final = "reduce_scatter"
    BROADCAST: Final = "broadcast"
    SCATTER: Final = "scatter"
    REDUCE: Final = "reduce"
    GATHER: Final = "gather"
    BARRIER: Final = "barrier"
    SEND: Final = "send"
    RECV: Final = "recv"


POINT_TO_POINT = frozenset({CollectiveName.SEND, CollectiveName.RECV})


class SlotName:
    """Slot names that the recorder chooses. `split_name` takes a whole name apart."""

    PARAMETER: Final = "parameter"
    BUFFER: Final = "buffer"
    UNSAVED_BUFFER: Final = "unsaved buffer"  # `persistent=False`: no checkpoint holds it
    # Of optimizer state: the copy that is updated in a parameter's place, and the whole copy that
    # a rank keeps of a sharded parameter, which is unread while there is none.
    MASTER_WEIGHT: Final = "master weight"
    GATHERED_WEIGHT: Final = "gathered weight"
    VALUE: Final = "value"  # a mark, or state that no module holds
    BATCH: Final = "batch"
    LOSS: Final = "loss"
    INPUT: Final = "input"
    OUTPUT: Final = "output"
    TENSOR: Final = "tensor"  # of a CUDA graph replay
    ARGUMENT: Final = "argument"  # of a compiled kernel that does not name its own
    GRADIENT: Final = "gradient"
    LOCAL_GRADIENT: Final = "local gradient"
    INPUT_GRADIENT: Final = "input gradient"
    OUTPUT_GRADIENT: Final = "output gradient"
    ADDS_TO_EARLIER: Final = "adds to an earlier gradient"
    # Added beside the user's arguments, which may have the same names: see `find_added`.
    TRAINING: Final = "training"
    GRAD_ENABLED: Final = "grad enabled"
    RNG: Final = RNG_SLOT
    GENERATOR_SEED: Final = "generator seed"  # only where an op was given a generator
    DETERMINISTIC_MODE: Final = "deterministic mode"
    REPLAY: Final = "replay"  # an extra output of an op call that disagreed with its replay
    # Of `generate`, each counted from 0.
    CALL: Final = "call"
    PASS: Final = "pass"
    TOKEN: Final = "token"
    # Of collectives.
    GROUP: Final = "group"  # its ranks, as selections.py spells them
    NUMBER: Final = "number"  # how many this rank had launched in the group, or to this peer
    PEER: Final = "peer"  # the other end of a send or receive, or the root
    REDUCE_OP: Final = "op"
    # Of FINAL records, beside NUMBER, which the records of one module share.
    BUILT_AT: Final = "built at"  # the line
    BUILT_IN: Final = "built in step"  # left out before the first step
    FREED_IN: Final = "freed in step"  # left out from the last step on
    LAST_READ: Final = "last read"  # a hash of the module's state as a step last held it
    IDLE: Final = IDLE_SLOT  # it was never used or changed
    CHANGED: Final = "changed"  # beside IDLE: single numbers that changed, in a module never called
    # Of SAVE and LOAD records, beside NUMBER, which the records of one call share.
    BY: Final = "by"  # the function or library
    UPDATES: Final = "before step"  # the first whose update was still to come
    HELD: Final = "held"  # what the module holds by this key after load_state_dict
    # Of the `rng` and `buckets` records.
    TORCH_RNG: Final = "torch"
    PYTHON_RNG: Final = "python"
    NUMPY_RNG: Final = "numpy"
    BUCKET_COUNT: Final = "count"
    BUCKET_ORDER: Final = "order"


EXTRA_STATE: Final = "_extra_state"  # begins the names of its FINAL records, as in a state_dict
PACKED_WEIGHTS: Final = "_packed_params"  # and this those of a quantized module's weights
REPLAY_DIFFERS: Final = "differs"  # the text of a `replay` slot


class ValueType:
    """The dtypes of VALUE slots."""

    FLOAT: Final = "float"
    INT: Final = "int"
    BOOL: Final = "bool"
    TEXT: Final = "text"
    HASH: Final = "hash"


def python_value(slot: Slot, digest: int) -> Setting:
    """What a VALUE slot holds: a string without its quotes, and a hash as hex digits."""
    if (number := number_in(slot, digest)) is not None:
        return number
    if slot.dtype != ValueType.TEXT:
        return f"{digest:016x}"
    return None if slot.text == "None" else slot.text.strip("'")


class SlotPath(NamedTuple):
    """A slot's name in its parts: "output 1.logits[0]" is ("output", 1, ".logits[0]")."""

    stem: str
    number: int | None
    path: str  # into a container, or to a part of a sparse or wrapped tensor


_SLOT_PATH = re.compile(r"([^.\[]*?)(?: ([0-9]{1,9})(?: of [0-9]+)?)?([.\[].*)?", re.DOTALL)


def numbered(stem: str, number: int) -> str:
    """The slot of a positional argument or result: "input 0"."""
    return f"{stem} {number}"


def loss_name(number: int) -> str:
    """The slot of one root of a backward pass, counted from 0."""
    return numbered(SlotName.LOSS, number) if number else SlotName.LOSS


def share_name(stem: str, number: int, total: int) -> str:
    """The slot of one of the gradients that cross a module's edge, counted from 1."""
    return f"{stem} {number} of {total}" if total > 1 else stem


def split_name(name: str) -> SlotPath:
    match = _SLOT_PATH.fullmatch(name)
    assert match is not None  # every part may be empty
    return SlotPath(match[1], int(match[2]) if match[2] else None, match[3] or "")


_ADDED: dict[Kind, dict[str, str | None]] = {
    Kind.INPUT: {
        SlotName.TRAINING: ValueType.BOOL,
        SlotName.GRAD_ENABLED: ValueType.BOOL,
        SlotName.RNG: ValueType.HASH,
    },
    Kind.OUTPUT: {SlotName.RNG: ValueType.HASH},
    Kind.OP: {
        SlotName.RNG: ValueType.HASH,
        SlotName.GENERATOR_SEED: None,  # an int, or a text from 2**63 up
        SlotName.DETERMINISTIC_MODE: ValueType.INT,
    },
}


def find_added(record: Record, name: str) -> int | None:
    """Where the recorder's own slot of this name is, among the record's inputs and then outputs.

    A user's `training=` or `rng=` argument has the same name. The recorder's slots come after
    all arguments, and those of a module call begin with `training`.
    """
    added = _ADDED.get(record.kind, {})
    if name not in added:
        return None
    slots = record.inputs + record.outputs if record.kind is Kind.OUTPUT else record.inputs
    for at in range(len(slots) - 1, -1, -1):
        slot = slots[at]
        if slot.role is not Role.VALUE:
            continue
        if slot.name == name and added[name] in (None, slot.dtype):
            return at
        if slot.name == SlotName.TRAINING and record.kind is Kind.INPUT:
            break
    return None


def is_added(record: Record, at: int) -> bool:
    """Whether the slot at this place is the recorder's own, not an argument or a result."""
    inputs = len(record.inputs)
    slot = record.inputs[at] if at < inputs else record.outputs[at - inputs]
    return slot.role is Role.VALUE and find_added(record, slot.name) == at


class StateType(Enum):
    """What a slot of a STATE record holds."""

    PARAMETER = SlotName.PARAMETER  # or a tie to one: see `tied_to`
    BUFFER = SlotName.BUFFER
    UNSAVED_BUFFER = SlotName.UNSAVED_BUFFER
    UNOWNED = SlotName.VALUE  # a parameter that no module holds, or a part of a gradient scaler

    @property
    def is_buffer(self) -> bool:
        return self in (StateType.BUFFER, StateType.UNSAVED_BUFFER)


_STATE_TYPES = {each.value: each for each in StateType}


def state_type(record: Record, slot: Slot) -> StateType | None:
    """None outside STATE records, where an optimizer or a user may have chosen the same name."""
    return _STATE_TYPES.get(slot.name.partition(".")[0]) if record.kind is Kind.STATE else None


# The `model` of trained tensors that neither a module nor an optimizer holds.
PLAIN_TENSORS: Final = "tensors"

# The STATE records of a gradient scaler, which belong to no module.
SCALE: Final = "scale"
GROWTH_TRACKER: Final = "growth_tracker"


def is_scaler_state(record: Record) -> bool:
    is_unowned = record.kind is Kind.STATE and record.module is None
    return is_unowned and record.name in (SCALE, GROWTH_TRACKER)


_TIE = "tied to "


def tie_text(first_name: str) -> str:
    """The text that stands for a parameter which the model already holds under `first_name`."""
    return _TIE + first_name


def tied_to(slot: Slot) -> str | None:
    is_tie = slot.name == SlotName.PARAMETER and slot.text.startswith(_TIE)
    return slot.text.removeprefix(_TIE) if is_tie else None


def with_ordinal(name: str, ordinal: int) -> str:
    """Tell apart models, optimizers or loaders of one name, counted from 1: "AdamW#2"."""
    return f"{name}#{ordinal}" if ordinal > 1 else name


def without_ordinal(label: str) -> str:
    return label.partition("#")[0]


class ParameterGroup(NamedTuple):
    optimizer: str  # its label, which may have an ordinal
    number: int  # in `param_groups`


def group_name(optimizer: str, number: int) -> str:
    """The CONTEXT record that holds one parameter group's hyperparameters."""
    return f"{optimizer} group {number}"


def parameter_group(record: Record) -> ParameterGroup | None:
    match = record.kind is Kind.CONTEXT and re.fullmatch(r"(.*) group ([0-9]{1,9})", record.name)
    return ParameterGroup(match[1], int(match[2])) if match else None


def unowned_parameter_name(group: int, position: int) -> str:
    """The records of an optimizer's parameter that no module holds."""
    return f"group {group} parameter {position}"


def draw_text(op: str, shape: Sequence[int]) -> str:
    """The text of a slot of the `draws` record. The slot's name is the source line."""
    return f"{op} {list(shape)}"


def drawing_op(slot: Slot) -> str:
    return slot.text.partition(" ")[0]
