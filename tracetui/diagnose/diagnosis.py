"""The entry point: the causes of a comparison's result, and the settings that differ."""

from dataclasses import dataclass

from tracetui.comparison.verdict.result import ComparisonResult

from . import ranks
from .facts import Facts
from .fingerprint import setting_differences
from .ranking import all_rules, ranked
from .result import Candidate, Relevance, SettingDifference
from .rules.races import explain_replay, replayed_race


@dataclass(frozen=True)
class Diagnosis:
    settings: tuple[SettingDifference, ...]
    causes: tuple[Candidate, ...]  # best first; empty unless the runs diverged
    facts: Facts | None = None  # where one rank of two runs shows the origin


def diagnose(result: ComparisonResult) -> Diagnosis:
    settings, first = _settings(result), result.first
    if result.place is None:
        return Diagnosis(settings, ())
    if result.resharding:
        only = ranks.explain_resharding(result.resharding.diff)
    elif result.replica_mismatch:
        only = ranks.explain_replicas(result.replica_mismatch)
    elif first is None:
        only = Candidate(replayed_race.id, explain_replay(result.replay_mismatches[0]))
    elif not first.origin_ranks:
        only = ranks.explain_collective(first, settings)
    else:
        rank, replays = result.rank_diffs[first.rank], result.replay_mismatches
        facts = Facts(
            rank, first.diff, first.origin, first.place, settings, replays, result.guarantee
        )
        return Diagnosis(settings, ranked(facts, all_rules()), facts)
    return Diagnosis(settings, (only,))


def _settings(result: ComparisonResult) -> tuple[SettingDifference, ...]:
    """Those of the origin's rank, and those that the first rank alone holds, such as git's."""
    if result.resharding and result.b:
        return setting_differences(result.a.first_rank, result.b.first_rank, result.guarantee)
    diffs = result.rank_diffs
    numbers = dict.fromkeys([*([result.first.rank] if result.first else []), *list(diffs)[:1]])
    found: dict[str, SettingDifference] = {}
    known: set[str] = set()
    for diff in (diffs[number] for number in numbers):
        differences = setting_differences(diff.a, diff.b, result.guarantee)
        found |= {each.key: each for each in differences if each.key not in known}
        known = {*diff.a.fingerprint, *diff.b.fingerprint}
    return tuple(sorted(found.values(), key=lambda each: list(Relevance).index(each.relevance)))
