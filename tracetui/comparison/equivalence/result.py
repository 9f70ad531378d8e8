"""What a comparison under the `equivalent` guarantee found: distances, floors, and the place."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from tracetui.trace.metadata import Setting
from tracetui.trace.records import Phase

from ..step.place import Place

THRESHOLD = 8.0  # a distance of this many floors is beyond rounding
NEAR = 5.0  # harmless pairs stay below this many


class Quantity(str, Enum):
    """What was measured."""

    START = "starting value"
    DATA = "data"  # a loader's batch, or an input of the outermost call
    INPUT = "input"
    OUTPUT = "output"
    LOSS = "loss"
    OUTPUT_GRADIENT = "output gradient"
    INPUT_GRADIENT = "input gradient"
    LOCAL_GRADIENT = "local gradient"  # a parameter's, summed over backward passes and ranks
    REDUCED_GRADIENT = "reduced gradient"  # before the script clips or unscales it
    GRADIENT = "gradient"  # as the optimizer gets it
    CHANGED_GRADIENT = "changed gradient"  # as its step left it; measured only as GRADIENT
    UPDATE = "update"


class Grade(str, Enum):
    WITHIN = "within"
    NEAR = "near"
    BEYOND = "beyond"
    UNJUDGED = "unjudged"  # there is no floor


class Terms(NamedTuple):
    """Each rank of a side has a tensor of its own, of the full size: at best a term of a sum."""

    side: str
    distance: float  # of one rank's from the other side's


@dataclass(frozen=True)
class Measurement:
    """One tensor of one step, added up over microbatches and ranks. Names are A's."""

    step: int
    phase: Phase
    quantity: Quantity
    model: str | None
    module: str | None  # a parameter's is its owner
    tensor: str  # "output 0", or a parameter's name in its module
    distance: float  # relative to the norm of A's; infinite beside a NaN
    floor: float | None  # likewise; None with no noise trace
    decides: bool = False  # the others locate
    scale: float | None = None  # where B is this multiple of A, and that is not 1
    caller: str | None = None  # the module whose code made an input or an output gradient
    source: str | None = None
    # It differs, and what it feeds does not: the runs lay it out or split it differently.
    is_dismissed: bool = False
    # A few elements or rows make all of the distance, as when rounding tips a ReLU or a router.
    may_be_flip: bool = False
    terms: Terms | None = None
    # A norm over a whole batch or image, and no further off than summing it in order may be.
    may_be_long_sum: bool = False
    is_padded: bool = False  # of tokens: one side has more of one value, and they are else alike

    @property
    def ratio(self) -> float | None:
        """The distance in floors."""
        if self.floor is None:
            return None
        return self.distance / self.floor if self.floor else math.inf if self.distance else 0.0

    @property
    def grade(self) -> Grade:
        if (ratio := self.ratio) is None:
            return Grade.UNJUDGED
        return Grade.WITHIN if ratio < NEAR else Grade.NEAR if ratio < THRESHOLD else Grade.BEYOND

    @property
    def name(self) -> str:
        """Of the parameter, or of the module at whose boundary it lies."""
        if self.quantity in PARAMETER_QUANTITIES:
            return ".".join(filter(None, (self.module, self.tensor)))
        return self.module or self.model or self.tensor


PARAMETER_QUANTITIES = frozenset(
    {
        Quantity.START,
        Quantity.LOCAL_GRADIENT,
        Quantity.REDUCED_GRADIENT,
        Quantity.GRADIENT,
        Quantity.UPDATE,
    }
)


class Pattern(str, Enum):
    """What a difference looks like."""

    OTHER_WEIGHTS = "other-weights"
    OTHER_DATA = "other-data"
    PADDED = "padding-differs"
    FORWARD = "forward-differs"
    LOSS = "loss-differs"
    BACKWARD = "backward-differs"  # and the forward pass does not
    CONSTANT_FACTOR = "constant-factor"
    NOT_REDUCED = "not-reduced"
    NOT_SUMMED = "not-summed"  # an activation or its gradient, over the ranks that hold its terms
    MISSING_GRADIENT = "gradient-missing"
    NOT_TIED = "not-tied"
    NOT_CLEARED = "not-cleared"
    REDUCE = "reduce-differs"
    CHANGED_GRADIENT = "gradient-changed"  # after the backward pass: clipped or unscaled
    GRADIENT = "gradient-differs"  # and no boundary shows where
    UPDATE = "update-differs"  # on equal gradients
    NOT_FINITE = "not-finite"


class Count(NamedTuple):
    """A number of ranks or of microbatches that a constant factor equals, or is the inverse of."""

    of: str  # "ranks" or "microbatches"
    side: str
    number: int


class Hyperparameter(NamedTuple):
    """With its values in all parameter groups."""

    name: str
    a: tuple[Setting, ...]
    b: tuple[Setting, ...]


@dataclass(frozen=True)
class Difference:
    """The first place beyond rounding, and what it led to."""

    place: Place
    first: Measurement
    deciding: Measurement  # the furthest beyond rounding of those that decide, in that step
    pattern: Pattern
    scale: float | None = None
    scale_left: float | None = None  # of that factor, if the gradients were then clipped
    counts: tuple[Count, ...] = ()
    side: str | None = None  # that did not reduce a gradient, or changed it, or lacks it
    is_everywhere: bool = False  # it begins in most parameters at once, so in no one module
    settings: tuple[Hyperparameter, ...] = ()  # of the optimizers, where updates differ


class DoubtCode(str, Enum):
    """Why the verdict is `inconclusive`."""

    NO_SKETCHES = "no-sketches"
    NO_NOISE = "no-noise"
    NOISE_TOO_FINE = "noise-too-fine"  # it is of the side with the higher precision
    NOISE_TOO_SHORT = "noise-too-short"
    TOO_FEW_BATCHES = "too-few-batches"  # of inference, to fill one of the other side's
    NOTHING_DECIDES = "nothing-decides"
    STEPS_DIFFER = "steps-differ"
    UNMATCHED = "parameters-unmatched"
    OUTPUTS_UNMATCHED = "outputs-unmatched"
    UNSKETCHED = "parameters-unsketched"
    UPDATED_BY_HAND = "updated-by-hand"
    DROPOUT = "dropout-masks-differ"
    NEAR = "near-threshold"
    FLIP = "rounding-flip"
    LONG_SUM = "long-sum"
    FLOOR_TOO_LARGE = "floor-too-large"


@dataclass(frozen=True)
class Doubt:
    code: DoubtCode
    side: str | None = None
    step: int | None = None
    names: tuple[str, ...] = ()
    about: Measurement | None = None


class Sensitivity(NamedTuple):
    """The relative difference that would have been beyond rounding, in the first step judged."""

    quantity: Quantity
    typical: float  # the median over tensors
    worst: float
    worst_name: str


class MeanLoss(NamedTuple):
    """The sum of a step's losses on each rank, averaged over the ranks that have one."""

    step: int
    a: float
    b: float


@dataclass(frozen=True)
class Equivalence:
    measurements: tuple[Measurement, ...] = ()  # step by step, in A's execution order
    difference: Difference | None = None
    doubts: tuple[Doubt, ...] = ()
    sensitivity: tuple[Sensitivity, ...] = ()
    steps: tuple[int, ...] = ()  # that were measured
    losses: tuple[MeanLoss, ...] = ()
    matched: int = 0  # A's parameters
    elements: int = 0  # of those
    noise: tuple[tuple[str, str], ...] = ()  # each noise trace's side and path
    precision: str = ""  # the lower of the two sides': "bfloat16"
    noise_side: str = "A"  # of which more noise runs are best made
    is_floor_scaled: bool = False  # from a higher precision, where noise cannot reach the lower
    maps: tuple[str, ...] = ()
    unused_maps: tuple[str, ...] = ()
    waived: tuple[tuple[str, str], ...] = ()  # a glob of --ignore, and a name that it set aside

    def of_step(self, step: int) -> tuple[Measurement, ...]:
        return tuple(each for each in self.measurements if each.step == step)

    def ranked(self) -> list[Measurement]:
        """Those that decide, by their floors or else their distances. Equal starts say nothing."""
        equal_start = Quantity.START, Grade.WITHIN
        found = (m for m in self.measurements if m.decides and (m.quantity, m.grade) != equal_start)
        return sorted(found, key=lambda each: (-(each.ratio or 0), each.step, -each.distance))

    @property
    def furthest(self) -> Measurement | None:
        return next(iter(self.ranked()), None)
