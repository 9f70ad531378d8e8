"""The checklist's lines about ops: those known to race, and those that --replay caught."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tracetui.job.traces import Trace
from tracetui.report.verdict.replays import race_fix, replayed_calls, skipped_note
from tracetui.report.words import count, module_words

from ..hazards import advice
from .checklist import Item, Mark
from .survey import Race, Site, Survey


def _place(sites: list[Site]) -> str:
    """Of one line of code, which every block of a deep model may run."""
    site = sites[0]
    names = list(
        dict.fromkeys(module_words(s.model, s.module) for s in sites if s.module is not None)
    )
    more = f" and {count(len(names) - 2, 'more module')}" if len(names) > 2 else ""
    modules = f" of {', '.join(names[:2])}{more}" if names else ""
    return f"in the {site.phase.value} phase{modules}" + (
        f", at {site.source}" if site.source else ""
    )


def racing_ops(trace: Trace, surveys: dict[int, Survey]) -> Iterator[Item]:
    caught: dict[Site, Counter[str]] = defaultdict(Counter)
    for rank in trace.ranks.values():
        for op in rank.replays.unstable if rank.replays else ():
            site = Site(op.op, op.phase, op.model, op.module, op.source)
            caught[site].update(calls=op.calls, mismatches=op.mismatches)
    for site, numbers in caught.items():
        call = next((each.calls[site] for each in surveys.values() if site in each.calls), None)
        text = (
            f"differed from its own replay in {numbers['mismatches']:,} of "
            f"{count(numbers['calls'], 'call')}, {_place([site])}."
        )
        yield Item(Mark.RISK, site.op, text, *race_fix(site.op, call))

    lines: dict[Race, Counter[Site]] = defaultdict(Counter)
    for found in surveys.values():
        for race, calls in found.races.items():
            if race.site not in caught:
                line = race._replace(site=race.site._replace(model=None, module=None))
                lines[line][race.site] += calls
    for (site, hazard, mode), sites in lines.items():
        text = f"ran {count(sites.total(), 'time')} {_place(list(sites))}. It {hazard.why}."
        yield Item(Mark.RISK, site.op, text, *advice(hazard, mode))


def harmless_ops(trace: Trace, surveys: dict[int, Survey]) -> Iterator[Item]:
    for name in sorted({name for found in surveys.values() for name in found.tamed}):
        yield Item(Mark.OK, name, "ran under deterministic mode.")
    calls = replayed_calls(trace)
    if calls and not any(rank.replays and rank.replays.unstable for rank in trace.ranks.values()):
        yield Item(Mark.OK, "--replay", f"ran {count(calls, 'op call')} twice, with equal results.")
    for note in skipped_note("this run", trace):
        yield Item(Mark.UNKNOWN, "--replay", f"left some ops out. {note}")
