"""Words each group of ranks, and what the spread of the origin over them suggests."""

from tracetui.comparison.ranks.groups import Lag, OriginSpread, RankGroup, hosts_of
from tracetui.comparison.result import RankRole
from tracetui.comparison.verdict.result import ComparisonResult
from tracetui.trace.records import Phase

from ..summary import RankRow
from ..words import after_step, count, ranks_words
from .headline import place_words

_SHARED = "which suggests something that they share: the code, a setting, a seed or the checkpoint."
_SPREADS = {
    OriginSpread.NO_RANK: (
        "No rank shows the origin by itself, which points to the communication between them."
    ),
    OriginSpread.EVERY_RANK: f"Every rank shows the origin, {_SHARED}",
    OriginSpread.EVERY_RANK_COMPARED: f"Every rank that was compared shows the origin, {_SHARED}",
    OriginSpread.ONE_RANK: (
        "Only {ranks} shows the origin, which suggests "
        "a setting or code that only it has, its device, or a rare race."
    ),
    OriginSpread.ONE_HOST: (
        "Only {ranks} show the origin. They share one host, which suggests "
        "that machine: its hardware, driver or environment."
    ),
    OriginSpread.ALL_BUT_RANK_0: (
        "Every rank but rank 0 shows the origin, which suggests a checkpoint that holds only "
        "rank 0's state, or code that only rank 0 runs."
    ),
    OriginSpread.SOME_RANKS: (
        "{share} show the origin, which suggests "
        "their seeds or settings, a layer or data that only they hold, or a race."
    ),
}
_SPREADS_OF_INPUTS = _SPREADS | {
    OriginSpread.ONE_RANK: (
        "Only {ranks} shows the origin, which suggests "
        "its part of the data or the checkpoint, or its seed."
    ),
    OriginSpread.SOME_RANKS: (
        "{share} show the origin, which suggests "
        "their part of the data or the checkpoint, or their seeds."
    ),
}


def spread_words(result: ComparisonResult) -> str:
    a, b, first = result.a, result.b, result.first
    if result.spread is None or first is None or b is None:
        return ""
    ranks, hosts = first.origin_ranks, hosts_of(first.origin_ranks, a, b)
    where = f" on {' and '.join(hosts)}" if 0 < len(hosts) <= 2 else ""
    share = f"{len(ranks):,} of {count(max(a.world_size, b.world_size), 'rank')}"
    table = _SPREADS_OF_INPUTS if first.place.phase in (Phase.INIT, Phase.DATA) else _SPREADS
    return table[result.spread].format(ranks=ranks_words(ranks) + where, share=share)


def rank_row(group: RankGroup, result: ComparisonResult) -> RankRow:
    text = _in_one_run(group) if result.b is None else _in_two_runs(group, result)
    return RankRow(group.ranks, group.role, group.hosts, f"{text[0].upper()}{text[1:]}.")


def _in_one_run(group: RankGroup) -> str:
    if group.role is RankRole.MISSING:
        return "there is no trace"
    if group.role is RankRole.ORIGIN:
        return f"copies disagree from step {group.step}"
    return _lag(group.lags[0]) if group.lags else "nothing sets it apart"


def _in_two_runs(group: RankGroup, result: ComparisonResult) -> str:
    if group.role is RankRole.MISSING:
        return f"there is no trace in {' or '.join(group.missing_in)}"
    if group.role is RankRole.ORIGIN:
        place = group.place
        return f"born at step {place.step}{place_words(place)}" if place else "born here too"
    if group.role is RankRole.RECEIVED:
        if result.place and (group.step or 0) > result.place.step:
            return f"first differs at step {group.step}, after the origin"
        guess = "most likely " if group.is_guess else ""
        return f"received at step {group.step}, {guess}through a collective"
    lags = "; ".join(f"in {lag.side} {_lag(lag)}" for lag in group.lags)
    return lags or "no difference in the steps compared"


def _lag(lag: Lag) -> str:
    if lag.last_step == lag.furthest_step:
        return f"it is cut short {after_step(lag.last_step)}"
    return f"it ends {after_step(lag.last_step)}, and others reach step {lag.furthest_step}"
