"""What a result is made of: the verdict, statuses, and remarks with the codes that scripts use."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from tracetui.trace.metadata import Ending, LastPosition
from tracetui.trace.records import Record


class Verdict(str, Enum):
    IDENTICAL = "identical"
    EQUIVALENT = "equivalent"  # within rounding, under that guarantee alone
    DIVERGED = "diverged"
    INCONCLUSIVE = "inconclusive"


class Status(str, Enum):
    """Of a step or of a row in its tree."""

    EQUAL = "equal"
    ORIGIN = "origin"  # the origin, or a row that holds it
    FIRST_SEEN = "first-seen"  # in its place, when it may lie in what --every left unread
    DOWNSTREAM = "downstream"
    RECEIVED = "received"  # on this rank, the difference came in through a collective
    HEALED = "healed"  # a step that differs inside and ends with equal state
    NOTE = "note"  # differs, and training does not depend on it
    WAIVED = "waived"  # differs, and matches --ignore
    ONLY_A = "only-a"
    ONLY_B = "only-b"
    UNREADABLE = "unreadable"  # damaged
    UNCHECKED = "unchecked"  # a loss-only step that is equal, and that no equal state follows
    RECORDED = "recorded"  # one trace alone: nothing to compare with
    # Under the `equivalent` guarantee, where the origin is the first place beyond rounding.
    BEYOND = "beyond"
    NEAR = "near"
    WITHIN = "within"
    MEASURED = "measured"  # with no floor to judge it by

    @property
    def is_first(self) -> bool:
        """Whether it marks the first difference, which is where a view opens."""
        return self in (Status.ORIGIN, Status.FIRST_SEEN)


@dataclass(frozen=True)
class TensorDifference:
    """How two kept tensors of one dtype and shape differ. Complex parts count as elements."""

    dtype: str
    shape: tuple[int, ...]
    elements: int
    differing: int
    box: tuple[tuple[int, int], ...]  # per dimension, the half-open range that holds them all
    first_index: tuple[int, ...]
    most_ulps: int | None  # for integers, the largest difference; None if only NaNs differ
    median_ulps: int | None
    values: tuple[str, str]  # of the first differing element, in A and B
    bits: tuple[str, str]  # the same in binary, with spaces between sign, exponent and fraction
    picture: tuple[tuple[int, ...], ...] = ()  # in a few cells: 0 where none differ, 4 where all do


class OmissionReason(str, Enum):
    UNREAD = "unread"  # its bits could not be read, or an empty tensor stands in for it
    UNPAIRED = "unpaired"  # only one run has it
    NOT_RECORDED = "not-recorded"  # a trace of an earlier format cannot hold it
    NO_OUTPUT = "no-output"  # a model was called, and its outputs were not read or not paired
    NO_COPY = "no-copy"  # one trace alone: no other rank holds the same part


@dataclass(frozen=True)
class Omission:
    """Weights or outputs that were not compared, for one reason."""

    reason: OmissionReason
    side: str | None  # the run that alone has them, or that alone could not read them
    is_needed: bool  # for `identical`
    names: tuple[str, ...]


@dataclass(frozen=True)
class TensorCoverage:
    """The weights and outputs that were read on both sides and paired, and those that were not."""

    weights: int = 0
    elements: int = 0  # shards add up, and copies count once
    trained_weights: int = 0
    outputs: int = 0  # of outermost calls, and marks; each counts once, however often it came
    output_elements: int = 0
    trains: bool = False  # there was a backward pass or a gradient
    has_result: bool = False  # something that the run yields was compared
    not_compared: tuple[Omission, ...] = ()

    @property
    def is_complete(self) -> bool:
        return self.has_result and not any(each.is_needed for each in self.not_compared)


class RankRole(str, Enum):
    ORIGIN = "origin"  # the difference began here
    RECEIVED = "received"
    EQUAL = "equal"
    LAGGING = "lagging"  # its trace ends before the others'
    MISSING = "missing"


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps of one status, in A's numbering."""

    start: int
    stop: int  # exclusive
    status: Status


_STATUSES = list(Status)


def status_code(status: Status) -> np.uint8:
    """A status as an array holds it: a run may have millions of steps."""
    return np.uint8(_STATUSES.index(status))


def stretches_of(steps: NDArray[np.int64], codes: NDArray[np.uint8]) -> tuple[Stretch, ...]:
    if not len(steps):
        return ()
    cuts = np.flatnonzero((np.diff(steps) != 1) | (codes[1:] != codes[:-1])) + 1
    starts, ends = [0, *cuts.tolist()], [*cuts.tolist(), len(steps)]
    return tuple(
        Stretch(int(steps[start]), int(steps[end - 1]) + 1, _STATUSES[codes[start]])
        for start, end in zip(starts, ends, strict=True)
    )


class RemarkCode(str, Enum):
    # Problems of one run.
    UNUSABLE_FILE = "unusable-file"
    RANK_MISSING = "rank-missing"
    DAMAGED = "damaged"
    CUT_SHORT = "cut-short"
    RECORDING_FAILED = "recording-failed"
    TENSORS_UNREAD = "tensors-unread"
    PERTURBED = "perturbed"
    COLLECTIVE_MISMATCH = "collective-mismatch"
    # Problems of two runs together.
    WORLD_SIZES_DIFFER = "world-sizes-differ"
    TRAININGS_DIFFER = "trainings-differ"
    NO_STEPS = "no-steps"
    NO_SHARED_STEPS = "no-shared-steps"
    LAST_STEPS_DIFFER = "last-steps-differ"
    STEPS_NOT_COMPARED = "steps-not-compared"
    STATE_NOT_COMPARED = "state-not-compared"
    NO_SHARED_TENSORS = "no-shared-tensors"
    WEIGHTS_UNREAD = "weights-unread"
    WEIGHTS_UNPAIRED = "weights-unpaired"
    NO_TRAINED_WEIGHTS = "no-trained-weights"
    OUTPUTS_NOT_COMPARED = "outputs-not-compared"
    WEIGHTS_NOT_RECORDED = "weights-not-recorded"
    OUTPUTS_NOT_RECORDED = "outputs-not-recorded"
    LAST_SAVES_DIFFER = "last-saves-differ"
    FINAL_NUMBERS_DIFFER = "final-numbers-differ"
    NOTHING_COMPARED = "nothing-compared"
    FAILED_AFTER_LAST_STEP = "failed-after-last-step"
    TRAINED_AFTER_LAST_STEP = "trained-after-last-step"
    CHANGED_AFTER_LAST_STEP = "changed-after-last-step"
    UNREADABLE_BEFORE_ORIGIN = "unreadable-before-origin"
    MORE_PROBLEMS = "more-problems"
    # Problems under the `reshard` guarantee.
    START_UNREADABLE = "start-unreadable"
    TENSOR_UNPAIRED = "tensor-unpaired"
    OPTIMIZER_STATE_UNPAIRED = "optimizer-state-unpaired"
    SHARD_MISSING = "shard-missing"
    SHARDING_UNKNOWN = "sharding-unknown"
    # Notes on one run.
    NOT_REPLAYED = "not-replayed"
    OTHER_ATTEMPTS = "other-attempts"
    ENDING = "ending"
    LAST_POSITION = "last-position"
    FIRST_NAN = "first-nan"
    LASTING_NAN = "lasting-nan"
    NOT_SEEN = "not-seen"
    CHANGED_BY_EXPERIMENT = "changed-by-experiment"
    # Notes on differences that decide nothing.
    SAME_TRACE = "same-trace"
    TRAINING_NOT_RECORDED = "training-not-recorded"
    TRAINING_LEFT_OUT = "training-left-out"
    UNUSED_STATE_DIFFERS = "unused-state-differs"
    UNUSED_OP_DIFFERS = "unused-op-differs"
    KERNELS_DIFFER = "kernels-differ"
    BATCH_VALUE_DIFFERS = "batch-value-differs"
    UNUSED_FIELD_DIFFERS = "unused-field-differs"
    UNUSED_CALL_DIFFERS = "unused-call-differs"
    RENAMED = "renamed"
    RENAMED_BY_PLACE = "renamed-by-place"
    EXTRA_OP = "extra-op"
    EXTRA_CALL = "extra-call"
    EXTRA_RECOMPUTATION = "extra-recomputation"
    EXTRA_MODEL = "extra-model"
    EXTRA_BATCH = "extra-batch"
    EXTRA_BACKWARD = "extra-backward"
    EXTRA_MARK = "extra-mark"
    EXTRA_FINAL_STATE = "extra-final-state"
    EXTRA_SAVE = "extra-save"
    SAVED_VALUE_DIFFERS = "saved-value-differs"
    YIELDS_NOT_RECORDED = "yields-not-recorded"
    GRADIENTS_NOT_COMPARED = "gradients-not-compared"
    EXTRA_COLLECTIVE = "extra-collective"
    # What a glob of --ignore matched.
    WAIVED = "waived"
    WAIVED_NOTHING = "waived-nothing"


@dataclass(frozen=True)
class StepSpan:
    first: int
    last: int  # inclusive
    count: int  # less than the span's length if steps are missing from it


def span_of(steps: Sequence[int] | NDArray[np.int64]) -> StepSpan | None:
    """Of steps in order."""
    return StepSpan(int(steps[0]), int(steps[-1]), len(steps)) if len(steps) else None


@dataclass(frozen=True)
class LaunchedCollective:
    """What some ranks launched where all ranks of a group had to launch the same."""

    name: str
    tensors: tuple[tuple[str, tuple[int, ...]], ...]  # dtypes and shapes, if they have to match
    source: str | None
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Remark:
    """A problem, a note or a waived difference. Each code fills the fields that apply to it."""

    code: RemarkCode
    side: str | None = None  # "A" or "B"; None if it is about both runs
    ranks: tuple[int, ...] = ()
    step: int | None = None
    steps: StepSpan | None = None
    count: int | None = None
    names: tuple[str, ...] = ()  # of tensors, modules or ops
    source: str | None = None
    detail: str | None = None  # text that the trace or the user supplied
    a: int | StepSpan | None = None  # what A has, where B has something else
    b: int | StepSpan | None = None
    about: Record | Ending | LastPosition | None = None
    calls: tuple[LaunchedCollective, ...] = ()
    blocks_identical: bool = False
    alike: int | None = None  # further notes of this kind, whose names follow its own
