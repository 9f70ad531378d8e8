"""The entry point: the causes of a comparison's result, and the settings that differ."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracetui.comparison.ranks.origin_rank import Divergence
from tracetui.comparison.ranks.replicas import ReplicaMismatch
from tracetui.comparison.step.collectives import collective_id, members
from tracetui.comparison.verdict.result import ComparisonResult
from tracetui.trace.vocabulary import RecordName, ValueType

from .facts import Facts
from .fingerprint import setting_differences
from .ranking import ranked
from .result import (
    Candidate,
    CauseKind,
    Evidence,
    Relevance,
    SettingDifference,
    likely,
    shown,
    unexplained,
)
from .rules import all_rules
from .rules.races import explain_replay, replayed_race
from .rules.recomputation import explain_recomputation, recomputation


@dataclass(frozen=True)
class Diagnosis:
    settings: tuple[SettingDifference, ...]
    causes: tuple[Candidate, ...]  # best first; empty unless the runs diverged
    facts: Facts | None = None  # where one rank of two runs shows the origin


def diagnose(result: ComparisonResult, *, has_other_trainings: bool = False) -> Diagnosis:
    """Causes that lie between ranks exclude each other, so only one rank's origin is ranked."""
    settings, first = _settings(result), result.first
    if result.place is None:
        return Diagnosis(settings, ())
    if result.resharding:
        counted, pairs = result.resharding.diff.counted, result.resharding.diff.pairs
        seen = Evidence("resharded-state-differs", differing=len(counted), records=len(pairs))
        only = Candidate("reshard", shown(CauseKind.STATE, seen))
    elif result.replica_mismatch:
        only = explain_replicas(result.replica_mismatch)
    elif result.recomputation:
        only = Candidate(recomputation.id, explain_recomputation(result.recomputation))
    elif first is None:
        only = Candidate(replayed_race.id, explain_replay(result.replay_mismatches[0]))
    elif not (first.origin_ranks or first.is_unplaced):
        only = explain_collective(first, settings)
    else:
        rank, replays = result.rank_diffs[first.rank], result.replay_mismatches
        facts = Facts(
            rank,
            first.diff,
            first.origin,
            first.place,
            settings,
            replays,
            result.guarantee,
            has_other_trainings,
        )
        if first.is_unplaced:  # the rules would take what differs for where it was born
            unread = Evidence("began-in-unread-steps", earliest=first.earliest_step)
            return Diagnosis(settings, (Candidate("unread-steps", unexplained(unread)),), facts)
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


_COMMUNICATION = ("env.NCCL", "env.TORCH_NCCL", "env.GLOO", "layout.", "version.nccl")


def explain_collective(found: Divergence, settings: Sequence[SettingDifference]) -> Candidate:
    """Why a collective gave other bits, where no rank is seen to have given it other bits."""
    if found.unread_ranks:
        seen = Evidence("collective-inputs-unread", ranks=found.unread_ranks)
        return Candidate("collective-unread", unexplained(seen))
    if found.unaffected_ranks:
        group = members(collective_id(found.origin.pair.event).group)
        affected = tuple(sorted(set(group) - set(found.unaffected_ranks)))
        some = Evidence("collective-differs-on-some-ranks", ranks=affected)
        return Candidate("collective-link", likely(CauseKind.COLLECTIVE, some))
    buckets = found.diff.context(RecordName.BUCKETS)
    if buckets is not None and buckets.differing:
        readable = (both for both in buckets.differing if both[0].slot.dtype != ValueType.HASH)
        layout = Evidence("buckets-differ", change=next(readable, None))
        return Candidate("collective-buckets", shown(CauseKind.COLLECTIVE, layout))
    changed = tuple(each for each in settings if each.key.startswith(_COMMUNICATION))
    seen = Evidence("collective-differs", settings=changed)
    return Candidate("collective-order", likely(CauseKind.COLLECTIVE, seen))


def explain_replicas(found: ReplicaMismatch) -> Candidate:
    if found.at_start:
        return Candidate("replica-start", shown(CauseKind.INIT, Evidence("replicas-start-apart")))
    if found.is_unreduced:
        unreduced = Evidence("gradients-not-reduced", step=found.step)
        return Candidate("replica-unreduced", shown(CauseKind.COLLECTIVE, unreduced))
    if found.tensors == 1 and found.minority:
        changed = Evidence("one-replica-changed", ranks=found.minority)
        return Candidate("replica-write", likely(CauseKind.CORRUPTION, changed))
    if found.may_be_swapped:
        return Candidate("replica-eval", unexplained(Evidence("eval-on-some-ranks")))
    seen = Evidence("replicas-updated-apart", step=found.step)
    return Candidate("replica-update", unexplained(seen))
