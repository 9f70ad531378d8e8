"""Audit one run: is it set up for its guarantee?"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tracetui.comparison.replays import replayed_calls, skipped_ops
from tracetui.job.traces import Trace
from tracetui.trace.metadata import Guarantee

from ..hazards import hazard_of_caught
from . import findings, settings
from .findings import Audit, AuditFinding, Severity
from .survey import OpSite, RacingCall, Survey, survey

# The most steps that are read, shared among the ranks.
STEPS_WITHOUT_OPS = 2_000
STEPS_WITH_OPS = 20_000
MOST_VARIANTS = 3


def audit(trace: Trace, guarantee: Guarantee | None = None) -> Audit:
    first = trace.first_rank
    guarantee = guarantee or first.header.guarantee or Guarantee.RERUN
    shares = [max(3, most // len(trace.ranks)) for most in (STEPS_WITHOUT_OPS, STEPS_WITH_OPS)]
    surveys = {number: survey(rank, *shares) for number, rank in trace.ranks.items()}
    trains = guarantee is not Guarantee.RESHARD  # which promises the starting state alone
    has_ops = any(settings.has_every_op(trace.ranks[n], each) for n, each in surveys.items())
    with_ops = max(each.with_ops for each in surveys.values())

    found = list(_racing_ops(trace, surveys)) if trains else []
    if trains and has_ops and not found:
        found.append(AuditFinding(Severity.OK, findings.NoOpCanRace()))
    found += _by_rank(trace, surveys, guarantee)
    found += _harmless_ops(trace, surveys) if trains else ()
    if trains and not has_ops:
        outside = findings.OpsNotAudited(tuple(first.header.only) if with_ops else ())
        found.append(AuditFinding(Severity.UNKNOWN, outside))
    if len(trace.ranks) < trace.world_size:
        held = findings.RanksNotAudited(len(trace.ranks), trace.world_size)
        found.append(AuditFinding(Severity.UNKNOWN, held))
    damage = [*trace.damage, *(line for rank in trace.ranks.values() for line in rank.damage)]
    found += [AuditFinding(Severity.UNKNOWN, findings.TraceDamaged(line)) for line in damage[:1]]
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
        for each in dict.fromkeys(settings.findings_of(trace.ranks[number], found, guarantee)):
            ranks[each].append(number)
    # A seed, for one, is another on each rank: the first few stand for the rest.
    variants: Counter[tuple[Severity, str]] = Counter()
    for each, numbers in ranks.items():
        if len(numbers) == len(surveys):
            yield each
            continue
        topic = each.severity, each.name or each.evidence.code
        variants[topic] += 1
        if variants[topic] <= MOST_VARIANTS:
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
        raced = findings.OpRaced(site, calls[site], mismatches, *hazard_of_caught(site.op, call))
        yield AuditFinding(Severity.RISK, raced, site.op)

    lines: dict[RacingCall, Counter[OpSite]] = defaultdict(Counter)
    for found in surveys.values():
        for race, times in found.races.items():
            if race.site not in caught:
                line = race._replace(site=race.site._replace(model=None, module=None))
                lines[line][race.site] += times
    for (site, hazard, mode), sites in lines.items():
        can_race = findings.OpCanRace(tuple(sites), sites.total(), hazard, mode)
        yield AuditFinding(Severity.RISK, can_race, site.op)


def _harmless_ops(trace: Trace, surveys: dict[int, Survey]) -> Iterator[AuditFinding]:
    for name in sorted({name for found in surveys.values() for name in found.made_deterministic}):
        yield AuditFinding(Severity.OK, findings.OpMadeDeterministic(), name)
    calls = replayed_calls(trace)
    if calls and not any(rank.replays and rank.replays.unstable for rank in trace.ranks.values()):
        yield AuditFinding(Severity.OK, findings.ReplaysAgreed(calls))
    if skipped := skipped_ops(trace):
        yield AuditFinding(Severity.UNKNOWN, findings.OpsNotReplayed(skipped))
