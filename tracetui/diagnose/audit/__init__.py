"""Audit one run: is it set up for its guarantee?"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import pairwise

from tracetui.comparison.replays import replayed_calls, skipped_ops
from tracetui.job.guarantees import Check, CheckStatus, check, uses_gpu
from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import CaveatKind, Guarantee
from tracetui.trace.vocabulary import SlotName

from ..hazards import hazard_of_caught
from ..result import Evidence
from .survey import OpSite, RacingCall, Survey, survey

# The most steps that are read, shared among the ranks.
STEPS_WITHOUT_OPS = 2_000
STEPS_WITH_OPS = 20_000
MOST_VARIANTS = 3


class Severity(str, Enum):
    """Most serious first."""

    RISK = "risk"
    ADVICE = "advice"  # it matters to some scripts only
    UNKNOWN = "unknown"  # the trace does not say
    OK = "ok"


@dataclass(frozen=True)
class AuditFinding:
    severity: Severity
    evidence: Evidence
    name: str = ""  # of the setting, the op or the generator, if it is about one
    ranks: tuple[int, ...] = ()  # empty unless only some ranks show it


@dataclass(frozen=True)
class Audit:
    guarantee: Guarantee
    findings: tuple[AuditFinding, ...]  # most serious first
    lacks_ops: bool  # the guarantee depends on ops that were not recorded
    # The most of any rank.
    steps_read: int
    steps_with_ops: int
    steps_skipped: int


_MODE_KEYS = ("torch.deterministic_algorithms", "torch.deterministic_warn_only")
_GENERATORS = SlotName.TORCH_RNG, SlotName.PYTHON_RNG, SlotName.NUMPY_RNG
_SEVERITIES = {
    CheckStatus.BROKEN: Severity.RISK,
    CheckStatus.ADVISED: Severity.ADVICE,
    CheckStatus.UNKNOWN: Severity.UNKNOWN,
    CheckStatus.MET: Severity.OK,
}


def audit(trace: Trace, guarantee: Guarantee | None = None) -> Audit:
    first = trace.first_rank
    guarantee = guarantee or first.header.guarantee or Guarantee.RERUN
    shares = [max(3, most // len(trace.ranks)) for most in (STEPS_WITHOUT_OPS, STEPS_WITH_OPS)]
    surveys = {number: survey(rank, *shares) for number, rank in trace.ranks.items()}
    trains = guarantee is not Guarantee.RESHARD  # which promises the starting state alone
    has_ops = any(_has_every_op(trace.ranks[n], each) for n, each in surveys.items())
    with_ops = max(each.with_ops for each in surveys.values())

    found = list(_racing_ops(trace, surveys)) if trains else []
    if trains and has_ops and not found:
        found.append(AuditFinding(Severity.OK, Evidence("no-op-can-race")))
    found += _by_rank(trace, surveys, guarantee)
    found += _harmless_ops(trace, surveys) if trains else ()
    if trains and not has_ops:
        outside = Evidence("ops-not-audited", outside=tuple(first.header.only) if with_ops else ())
        found.append(AuditFinding(Severity.UNKNOWN, outside))
    if len(trace.ranks) < trace.world_size:
        held = Evidence("ranks-not-audited", held=len(trace.ranks), world_size=trace.world_size)
        found.append(AuditFinding(Severity.UNKNOWN, held))
    damage = [*trace.damage, *(line for rank in trace.ranks.values() for line in rank.damage)]
    if damage:
        found.append(AuditFinding(Severity.UNKNOWN, Evidence("trace-damaged", damage=damage[0])))
    found.sort(key=lambda each: list(Severity).index(each.severity))
    read = max(each.read for each in surveys.values())
    skipped = max(each.skipped for each in surveys.values())
    return Audit(guarantee, tuple(found), trains and not has_ops, read, with_ops, skipped)


def _by_rank(
    trace: Trace, surveys: dict[int, Survey], guarantee: Guarantee
) -> Iterator[AuditFinding]:
    """The findings about settings, once for all the ranks that share one."""
    ranks: dict[AuditFinding, list[int]] = defaultdict(list)
    for number, found in surveys.items():
        for each in dict.fromkeys(_settings_of_rank(trace.ranks[number], found, guarantee)):
            ranks[each].append(number)
    # A seed, for one, is another on each rank: the first few stand for the rest.
    variants: Counter[tuple[Severity, str]] = Counter()
    for each, numbers in ranks.items():
        topic = each.severity, each.name or each.evidence.code
        if len(numbers) == len(surveys):
            yield each
        elif variants[topic] < MOST_VARIANTS:
            variants[topic] += 1
            yield replace(each, ranks=tuple(numbers))


def _racing_ops(trace: Trace, surveys: dict[int, Survey]) -> Iterator[AuditFinding]:
    """Those that --replay caught, and then those that are known to race."""
    calls: Counter[OpSite] = Counter()
    caught: Counter[OpSite] = Counter()
    for rank in trace.ranks.values():
        for op in rank.replays.unstable if rank.replays else ():
            site = OpSite(op.op, op.phase, op.model, op.module, op.source)
            calls[site] += op.calls
            caught[site] += op.mismatches
    for site, mismatches in caught.items():
        call = next((each.calls[site] for each in surveys.values() if site in each.calls), None)
        hazard, mode = hazard_of_caught(site.op, call)
        raced = Evidence(
            "op-raced",
            op=site.op,
            sites=(site,),
            calls=calls[site],
            mismatches=mismatches,
            hazard=hazard,
            mode=mode,
        )
        yield AuditFinding(Severity.RISK, raced, site.op)

    lines: dict[RacingCall, Counter[OpSite]] = defaultdict(Counter)
    for found in surveys.values():
        for race, times in found.races.items():
            if race.site not in caught:
                line = race._replace(site=race.site._replace(model=None, module=None))
                lines[line][race.site] += times
    for (site, hazard, mode), sites in lines.items():
        can_race = Evidence(
            "op-can-race", sites=tuple(sites), calls=sites.total(), hazard=hazard, mode=mode
        )
        yield AuditFinding(Severity.RISK, can_race, site.op)


def _harmless_ops(trace: Trace, surveys: dict[int, Survey]) -> Iterator[AuditFinding]:
    for name in sorted({name for found in surveys.values() for name in found.made_deterministic}):
        yield AuditFinding(Severity.OK, Evidence("op-made-deterministic"), name)
    calls = replayed_calls(trace)
    if calls and not any(rank.replays and rank.replays.unstable for rank in trace.ranks.values()):
        yield AuditFinding(Severity.OK, Evidence("replays-agreed", calls=calls))
    if skipped := skipped_ops(trace):
        yield AuditFinding(Severity.UNKNOWN, Evidence("ops-not-replayed", ops=skipped))


def _settings_of_rank(
    trace: RankTrace, found: Survey, guarantee: Guarantee
) -> Iterator[AuditFinding]:
    yield from _requirements(trace, found, guarantee)
    if guarantee is not Guarantee.RESHARD:
        yield from _changes(found)
        yield from _generators(trace, found, guarantee)
        for caveat in trace.caveats:
            if caveat.kind is CaveatKind.UNSEEN:
                yield AuditFinding(Severity.UNKNOWN, Evidence("blind-spot", caveat=caveat.text))


def _has_every_op(trace: RankTrace, found: Survey) -> bool:
    return bool(found.with_ops) and not trace.header.only


def _requirements(trace: RankTrace, found: Survey, guarantee: Guarantee) -> Iterator[AuditFinding]:
    """Each at its worst: as the run began, or after a change in mid-run."""
    worst: dict[str, tuple[Check, int | None]]
    worst = {each.requirement.key: (each, None) for each in check(trace.fingerprint, guarantee)}
    order = list(CheckStatus)
    for step, settings in found.settings[1:]:
        for each in check({**trace.fingerprint, **settings}, guarantee):
            key = each.requirement.key
            if key not in worst or order.index(each.status) < order.index(worst[key][0].status):
                worst[key] = each, step
    for key, (each, since) in worst.items():
        severity = _SEVERITIES[each.status]
        if severity is Severity.UNKNOWN:
            unknown = Evidence("setting-unknown", requirement=each.requirement)
            yield AuditFinding(severity, unknown, key)
            continue
        is_mode = severity is Severity.RISK and key in _MODE_KEYS and not found.races
        is_no_op_racing = is_mode and _saw_every_op(trace, found)
        is_on_cpu = is_mode and not is_no_op_racing and _is_steady_on_cpu(trace, found, key)
        is_excused = is_no_op_racing or is_on_cpu
        checked = Evidence(
            "setting-checked",
            requirement=each.requirement,
            value=each.value,
            is_late=each.is_late,
            since=since,
            is_met=severity is Severity.OK,
            is_unmet=severity is not Severity.OK and not is_excused,
            is_no_op_racing=is_no_op_racing,
            is_on_cpu=is_on_cpu,
        )
        yield AuditFinding(Severity.ADVICE if is_excused else severity, checked, key)


def _saw_every_op(trace: RankTrace, found: Survey) -> bool:
    """On a GPU, code whose inside was not recorded may race."""
    has_blind_spots = any(each.kind is CaveatKind.UNSEEN for each in trace.caveats)
    return _has_every_op(trace, found) and not (has_blind_spots and uses_gpu(trace.fingerprint))


def _is_steady_on_cpu(trace: RankTrace, found: Survey, key: str) -> bool:
    values = {settings.get(key) for _, settings in found.settings}
    was_switched = len(values) > 1 or f"changed.{key}" in trace.fingerprint
    return not (was_switched or uses_gpu(trace.fingerprint))


def _changes(found: Survey) -> Iterator[AuditFinding]:
    """The first change of each setting."""
    changed: set[str] = set()
    for (_, before), (step, after) in pairwise(found.settings):
        for key, value in after.items():
            if before.get(key, value) != value and key not in changed:
                changed.add(key)
                change = Evidence("setting-changed", before=before[key], after=value, step=step)
                yield AuditFinding(Severity.ADVICE, change, key)


def _generators(trace: RankTrace, found: Survey, guarantee: Guarantee) -> Iterator[AuditFinding]:
    used = tuple(name for name in _GENERATORS if name in found.drawn_on)
    for name in used:
        seed = trace.fingerprint.get(f"seed.{name}")
        if seed == "unseeded":
            severity = Severity.ADVICE if guarantee is Guarantee.RESUME else Severity.RISK
            yield AuditFinding(severity, Evidence("generator-unseeded", generator=name), name)
        elif seed is None and name != SlotName.TORCH_RNG:
            yield AuditFinding(Severity.UNKNOWN, Evidence("seeding-unknown", generator=name), name)
    if used and guarantee is Guarantee.RESUME:
        yield AuditFinding(Severity.ADVICE, Evidence("generators-to-save", generators=used))
