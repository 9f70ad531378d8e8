"""Whether two runs differ by a change that is usually made on purpose, and must change the bits."""

import re
from enum import Enum

from tracetui.comparison.verdict.result import ComparisonResult
from tracetui.trace.metadata import CaveatCode
from tracetui.trace.records import Kind, Phase
from tracetui.trace.vocabulary import RecordName

from .diagnosis import Diagnosis
from .facts import Facts
from .result import CauseKind, Relevance


class IntendedChange(str, Enum):
    WORLD_SIZE = "world-size"
    COMPILE = "compile"
    PRECISION = "precision"
    BACKEND = "backend"
    BATCH_SPLIT = "batch-split"


_BY_EVIDENCE = {
    "compiled-in-one-run": IntendedChange.COMPILE,
    "dtypes-differ": IntendedChange.PRECISION,
    "extra-cast": IntendedChange.PRECISION,
    "attention-backends-differ": IntendedChange.BACKEND,
    "batch-sizes-differ": IntendedChange.BATCH_SPLIT,
}
_BY_SETTING = {
    r"autocast\..*|.*precision|.*(tf32|TF32).*|torch\.default_dtype": IntendedChange.PRECISION,
    r"attention\..*|(mkldnn|cudnn)\.enabled|cuda\..*_library|gpu\.model": IntendedChange.BACKEND,
}
# No change of layout or kernel explains these.
_OTHER_CAUSES = (CauseKind.RNG, CauseKind.STATE, CauseKind.NONDETERMINISTIC_OP)


def intended_change(result: ComparisonResult, diagnosis: Diagnosis) -> IntendedChange | None:
    """Of runs that diverged."""
    cause, settings, facts = diagnosis.causes[0].explanation, diagnosis.settings, diagnosis.facts
    if result.b is None or result.resharding or cause.kind in _OTHER_CAUSES:
        return None
    if result.a.world_size != result.b.world_size:
        return IntendedChange.WORLD_SIZE
    if found := next((e.code for e in cause.evidence if e.code in _BY_EVIDENCE), None):
        return _BY_EVIDENCE[found]
    if facts is None or facts.place.phase is Phase.INIT:
        return None
    compiled, passes = zip(*(_structure(facts, side) for side in (0, 1)), strict=True)
    if facts.step == facts.restored.first and min(passes) and passes[0] != passes[1]:
        return IntendedChange.BATCH_SPLIT
    if facts.place.phase is Phase.DATA or facts.arguments:
        return None
    if compiled[0] != compiled[1]:
        return IntendedChange.COMPILE
    is_blamed = cause.kind is CauseKind.UNKNOWN or cause.evidence[0].code == "settings-differ"
    keys = [each.key for each in settings if is_blamed and each.relevance is Relevance.CHANGES_BITS]
    changes = (it for glob, it in _BY_SETTING.items() if any(re.fullmatch(glob, k) for k in keys))
    return next(changes, None)


def _structure(facts: Facts, side: int) -> tuple[bool, int]:
    """Whether this side ran compiled code, and how many backward passes the origin's step has."""
    history = facts.sides[side]
    records = [record for record, _ in history.records(facts.step)]
    is_compiled = any(each.name == RecordName.COMPILED_GRAPH for each in records)
    is_compiled |= any(each.code is CaveatCode.COMPILED for each in history.trace.caveats)
    return is_compiled, sum(each.kind is Kind.LOSS and not each.nested for each in records)
