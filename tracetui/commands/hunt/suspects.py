"""The changes that might make two runs agree, the likeliest first."""

from collections.abc import Iterator

from tracetui.diagnose import sources
from tracetui.diagnose.facts import History
from tracetui.diagnose.result import CauseKind, Relevance
from tracetui.job.guarantees import PARALLEL, is_chosen_seed
from tracetui.job.secrets import MASK
from tracetui.report.comparison import Comparison
from tracetui.report.summary import ComparisonSummary
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.changes import SETTERS, Change
from tracetui.trace.changes import ChangeKind as Kind
from tracetui.trace.vocabulary import SlotName

HASH_SEED = "PYTHONHASHSEED"
MAY_BE_A_RACE = CauseKind.NONDETERMINISTIC_OP, CauseKind.UNKNOWN
_GENERATORS = Kind.SEED_GENERATOR, Kind.SEED_GLOBAL, Kind.RESTORE_GENERATOR, Kind.FOLLOW_GENERATOR
# The changes that fit each diagnosis go first. It may be wrong, so the others still follow.
_FITTING = {
    CauseKind.DATA: (Kind.SORT_LISTING, *_GENERATORS),
    CauseKind.RNG: _GENERATORS,
    CauseKind.INIT: _GENERATORS,
    CauseKind.CONFIG: (Kind.COPY_SETTING, Kind.SET_VARIABLE),
    CauseKind.NONDETERMINISTIC_OP: (Kind.DETERMINISTIC_OP, Kind.DETERMINISTIC_ALGORITHMS),
}
_SEARCHED_STEPS = 30


def suspects(comparison: Comparison, closest: ComparisonSummary) -> list[Change]:
    """Of two runs that diverged. `closest` is the same difference at the closest level seen."""
    summary = comparison.summary
    assert summary.first is not None
    a, b = comparison.traces(summary.first.rank or comparison.ranks[0])
    if a is None or b is None:
        return []
    kinds = {sources.LISTING: Kind.SORT_LISTING, sources.UNSEEDED: Kind.SEED_GENERATOR}
    found = [Change(kinds[each.kind], each.source) for each in sources.suspects(a, b)]
    found += _settings(summary)
    found += _global_generators(a, b, summary.first.step, summary.compared.offset)
    found += _generator_objects(a, summary.compared.offset)
    if not all(str(each.fingerprint.get(f"env.{HASH_SEED}")).isdecimal() for each in (a, b)):
        found.append(Change(Kind.SET_VARIABLE, HASH_SEED, "0"))
    found += _races(closest, a, b)
    fitting = _FITTING.get(closest.cause.kind, ()) if closest.cause else ()
    return sorted(dict.fromkeys(found), key=lambda change: change.kind not in fitting)


def _settings(summary: ComparisonSummary) -> Iterator[Change]:
    for each in summary.fingerprint:
        name = each.key.removeprefix("env.")
        if each.relevance is Relevance.HARMLESS:
            continue
        if each.key in SETTERS and each.a is not None:
            yield Change(Kind.COPY_SETTING, each.key, each.a)
        elif name == HASH_SEED and not (str(each.a).isdecimal() and str(each.b).isdecimal()):
            continue  # one of them is drawn anew in each run
        elif name != each.key and MASK not in str(each.a):
            yield Change(Kind.SET_VARIABLE, name, None if each.a is None else str(each.a))


def _global_generators(a: RankTrace, b: RankTrace, step: int, offset: int) -> Iterator[Change]:
    sides = ours, theirs = History("A", a, 0), History("B", b, offset)
    start = max(ours.first, theirs.first)

    def differs(name: str, at: int) -> bool:
        states = ours.generator(at, name), theirs.generator(at, name)
        return None not in states and states[0] != states[1]

    def is_used(name: str) -> bool:
        steps = range(max(start, step - _SEARCHED_STEPS), step + 1)
        return (
            name == SlotName.TORCH_RNG
            or any(sources.was_drawn_in_setup(side, name) for side in sides)
            or any(side.drew(at, name) for side in sides for at in steps)
            or ours.generator(step + 1, name) is None  # the last step's draws do not show
        )

    is_unseeded = {
        SlotName.TORCH_RNG: not all(
            is_chosen_seed(x.fingerprint.get("seed.torch")) for x in (a, b)
        ),
        SlotName.NUMPY_RNG: differs(SlotName.NUMPY_RNG, start),
        SlotName.PYTHON_RNG: differs(SlotName.PYTHON_RNG, start),
    }
    for name in filter(is_used, is_unseeded):
        if offset > 0 and differs(name, start):
            yield Change(Kind.RESTORE_GENERATOR, name, start)
        if is_unseeded[name] and (offset == 0 or name == SlotName.TORCH_RNG):
            yield Change(Kind.SEED_GLOBAL, name)
        if differs(name, step):
            yield Change(Kind.FOLLOW_GENERATOR, name, step)


def _generator_objects(a: RankTrace, offset: int) -> Iterator[Change]:
    """Those that A drew on before the step at which B resumes."""
    for site in sources.advanced_before(a, offset) if offset > 0 else ():
        if not site.in_worker:
            yield Change(Kind.RESTORE_GENERATOR, site.source, offset)


def _races(closest: ComparisonSummary, a: RankTrace, b: RankTrace) -> Iterator[Change]:
    findings = [each.finding for each in closest.unstable]
    if closest.cause and closest.cause.kind in MAY_BE_A_RACE:
        if closest.first and closest.first.inputs_match:
            findings.insert(0, closest.first)
    elif not findings:
        return
    for op in (each.op for each in findings):
        if op and op.startswith("aten."):
            yield Change(Kind.DETERMINISTIC_OP, op)
    if any(PARALLEL.holds(each.fingerprint) for each in (a, b)):
        yield Change(Kind.DETERMINISTIC_ALGORITHMS)
