"""The result of a diagnosis."""

from enum import Enum


class CauseKind(str, Enum):
    DATA = "data"
    RNG = "rng"
    INIT = "init"
    STATE = "state"
    CONFIG = "config"
    NONDETERMINISTIC_OP = "nondeterministic-op"
    CORRUPTION = "corruption"
    CONTROL_FLOW = "control-flow"
    COLLECTIVE = "collective"
    UNKNOWN = "unknown"


class Confidence(str, Enum):
    SHOWN = "shown"  # the traces hold the cause itself
    LIKELY = "likely"  # a guess that fits the evidence
    NONE = "none"


class Relevance(str, Enum):
    """What a differing setting means under the guarantee, gravest first."""

    CHANGES_BITS = "changes-bits"
    MAY_CHANGE_BITS = "may-change-bits"
    HARMLESS = "harmless"  # or allowed by the guarantee; shown folded
