"""A run's recomputation in backward disagrees with its own forward pass."""

from tracetui.comparison.recomputation import Recomputation, mismatch_in
from tracetui.trace.records import Phase
from tracetui.trace.vocabulary import SlotName, find_added

from ..facts import Facts
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown


def explain_recomputation(found: Recomputation, side: str | None = None) -> Explanation:
    record = found.record
    seen = Evidence("recomputation-differs", record, side=side)
    if found.drew_anew:
        is_own = find_added(record, SlotName.GENERATOR_SEED) is not None
        drew = Evidence("recomputation-not-rewound", has_own_generator=is_own)
        return shown(CauseKind.RNG, seen, drew)
    if found.has_other_mode:
        return shown(CauseKind.CONFIG, seen, Evidence("recomputation-in-other-mode", record))
    if found.changed:
        changed = Evidence("recomputation-read-other-state", record, tensor=found.changed)
        return shown(CauseKind.STATE, seen, changed)
    return likely(CauseKind.STATE, seen, Evidence("recomputation-source-unknown", record))


@rule(
    "recomputation",
    Directness.STATE,
    Specificity.ONE_FAULT,
    lambda facts: facts.place.phase in (Phase.BACKWARD, None),
)
def recomputation(facts: Facts) -> Explanation | None:
    steps = ((side, side.read(facts.step)) for side in facts.sides)
    found = [(s.name, m) for s, step in steps if step and (m := mismatch_in(s.trace, step))]
    if not found:
        return None
    # If both recompute the same wrong bits, that is not what sets them apart.
    if len(found) == 2 and not found[0][1].values[1].differs_from(found[1][1].values[1]):
        return None
    return explain_recomputation(found[0][1], "each run" if len(found) == 2 else found[0][0])
