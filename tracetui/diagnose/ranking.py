"""Cause rules, and the principle that ranks them.

Every rule whose guard holds is evaluated. Those that apply rank by how directly their evidence
bears on the origin, then by how specific it is, then by their confidence, and last by id.
A rule's place in a file never matters. To add one, put a module like this in `rules/`:

    from ..facts import Facts
    from ..ranking import Directness, Specificity, rule
    from ..result import CauseKind, Evidence, Explanation, likely

    @rule("saturation", Directness.ORIGIN, Specificity.ONE_FAULT, lambda facts: facts.is_forward)
    def saturation(facts: Facts) -> Explanation | None:
        if facts.record.name != "aten.tanh":
            return None
        return likely(CauseKind.CONFIG, Evidence("saturated", module=facts.place.module))

Evidence that `report/causes/` has no wording for is shown by its code and data.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum, auto

from .facts import Facts
from .result import Candidate, Confidence, Explanation

Guard = Callable[[Facts], object]
Explain = Callable[[Facts], Explanation | None]


class Directness(IntEnum):
    """Where a rule's evidence lies, nearest to the origin first."""

    ORIGIN = auto()  # in the differing bits themselves: no computation is needed to explain them
    STATE = auto()  # in state that the origin reads: a mode, a buffer, a generator
    INPUT = auto()  # in what the origin is given: tensors, or an optimizer's hyperparameters
    KERNEL = auto()  # in the kernel that ran for it
    ARGUMENT = auto()  # in a Python number or branch, whose own source is not recorded
    OP = auto()  # in how the op behaves when all of the above are equal
    SETTING = auto()  # in a setting or layout that can change the op's rounding
    SURROUNDINGS = auto()  # in the records around the origin
    NONE = auto()


class Specificity(IntEnum):
    """How many different faults leave such evidence, fewest first."""

    ONE_FAULT = auto()
    FEW_FAULTS = auto()
    MANY_FAULTS = auto()
    ANY_FAULT = auto()  # it says what differs, and little more


@dataclass(frozen=True)
class Rule:
    id: str  # stable: the JSON summary carries it
    directness: Directness
    specificity: Specificity
    guard: Guard  # whether the rule is about this sort of origin
    explain: Explain
    refines: "Rule | None" = None

    def applies_to(self, facts: Facts) -> bool:
        return (self.refines is None or self.refines.applies_to(facts)) and bool(self.guard(facts))

    @property
    def rank(self) -> tuple[int, ...]:
        """Lower is better. A refinement shares its parent's place, and goes just before it."""
        inherited = self.refines.rank[:-1] if self.refines else ()
        return *inherited, self.directness, self.specificity, len(Directness) + 1


def rule(
    id: str,
    directness: Directness,
    specificity: Specificity,
    guard: Guard = lambda facts: True,
    *,
    refines: Rule | None = None,
) -> Callable[[Explain], Rule]:
    """Make a rule of a function. One that `refines` another is under that one's guard too."""
    return lambda explain: Rule(id, directness, specificity, guard, explain, refines)


def ranked(facts: Facts, among: Iterable[Rule]) -> tuple[Candidate, ...]:
    """The rules that apply, best first."""
    found = {}
    for each in among:
        if each.applies_to(facts) and (explanation := each.explain(facts)) is not None:
            doubt = list(Confidence).index(explanation.confidence)
            found[each.rank, doubt, each.id] = Candidate(each.id, explanation)
    return tuple(found[key] for key in sorted(found))
