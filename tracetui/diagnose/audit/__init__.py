"""A checklist for one run: is it set up for its guarantee?"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tracetui.job.traces import Trace
from tracetui.report.record_again import record_again
from tracetui.report.words import count
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import CaveatKind, Guarantee

from . import ops, settings
from .checklist import Audit, Item, Mark
from .survey import Survey, survey

__all__ = ["Audit", "Item", "Mark", "audit"]

# The most steps that are read, shared among the ranks.
STEPS_WITHOUT_OPS = 2_000
STEPS_WITH_OPS = 20_000
STEPS_TO_RECORD = 3


def audit(trace: Trace, guarantee: Guarantee | None = None) -> Audit:
    first = trace.first_rank
    guarantee = guarantee or first.header.guarantee or Guarantee.RERUN
    shares = [max(3, most // len(trace.ranks)) for most in (STEPS_WITHOUT_OPS, STEPS_WITH_OPS)]
    surveys = {number: survey(rank, *shares) for number, rank in trace.ranks.items()}
    trains = guarantee is not Guarantee.RESHARD  # which promises the starting state alone
    sees_ops = any(settings.sees_every_op(trace.ranks[n], each) for n, each in surveys.items())

    items = list(ops.racing_ops(trace, surveys)) if trains else []
    if trains and sees_ops and not items:
        items.append(Item(Mark.OK, "No op", "that is known to race was recorded."))
    items += _by_rank(trace, surveys, guarantee)
    items += ops.harmless_ops(trace, surveys) if trains else ()
    closer = "" if sees_ops or not trains else _closer(first, guarantee)
    if closer:
        only = ", ".join(first.header.only) if any(s.with_ops for s in surveys.values()) else ""
        text = f"outside {only} were not recorded" if only else "were not recorded"
        fix = "Record a few steps at kernel level, and audit those."
        items.append(Item(Mark.UNKNOWN, "The ops", f"{text}, so one may race unseen.", fix, closer))
    items += _losses(trace)
    items.sort(key=lambda item: list(Mark).index(item.mark))
    headline = _headline(guarantee, items, has_ops=not closer)
    return Audit(guarantee, headline, tuple(items), _covered(surveys), closer)


def _by_rank(trace: Trace, surveys: dict[int, Survey], guarantee: Guarantee) -> Iterator[Item]:
    """Ranks with the same finding share a line."""
    ranks: dict[Item, list[int]] = defaultdict(list)
    for number, found in surveys.items():
        rank = trace.ranks[number]
        items = list(settings.requirements(rank, found, guarantee))
        if guarantee is not Guarantee.RESHARD:
            items += [*settings.changes(found), *settings.generators(rank, found, guarantee)]
            unseen = (each.text for each in rank.caveats if each.kind is CaveatKind.UNSEEN)
            items += [Item(Mark.UNKNOWN, "Not seen:", f"{text}.") for text in unseen]
        for item in dict.fromkeys(items):
            ranks[item].append(number)
    # A seed, for one, is another on each rank: the first few stand for the rest.
    variants: dict[tuple[Mark, str], int] = defaultdict(int)
    for item, numbers in ranks.items():
        if len(numbers) == len(surveys):
            yield item
            continue
        variants[item.mark, item.subject] += 1
        if variants[item.mark, item.subject] <= 3:
            more = f" and {len(numbers) - 4:,} more" if len(numbers) > 4 else ""
            where = f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:4]))}{more}"
            yield replace(item, text=f"{item.text} (On {where}.)")


def _losses(trace: Trace) -> Iterator[Item]:
    if len(trace.ranks) < trace.world_size:
        text = f"holds {len(trace.ranks):,} of {trace.world_size:,} ranks."
        yield Item(Mark.UNKNOWN, "The trace", text)
    damage = [*trace.damage, *(line for rank in trace.ranks.values() for line in rank.damage)]
    if damage:
        yield Item(Mark.UNKNOWN, "The trace", f"is not whole. {damage[0]}")


def _closer(rank: RankTrace, guarantee: Guarantee) -> str:
    record = record_again(rank, "ops.trace", [f"--level kernel --max-steps {STEPS_TO_RECORD}"])
    return f"{record}\ntracetui audit ops.trace --guarantee {guarantee.value}"


def _headline(guarantee: Guarantee, items: list[Item], *, has_ops: bool) -> str:
    risks = sum(item.mark is Mark.RISK for item in items)
    name = f"the {guarantee.value} guarantee"
    if risks:
        return f"{count(risks, 'finding')} put{'s' * (risks == 1)} {name} at risk."
    if not has_ops:
        return f"No setting breaks {name}, but the ops were not recorded. This is no proof."
    return f"Nothing found breaks {name}. Only comparing two runs proves it."


def _covered(surveys: dict[int, Survey]) -> str:
    read = max(each.read for each in surveys.values())
    with_ops = max(each.with_ops for each in surveys.values())
    skipped = max(each.skipped for each in surveys.values())
    steps = (
        f"{read:,} evenly spaced steps of {read + skipped:,}" if skipped else count(read, "step")
    )
    ranks = f" on {len(surveys):,} ranks" if len(surveys) > 1 else ""
    return f"{steps}{ranks}, {f'{with_ops:,}' if with_ops else 'none'} of them with ops."
