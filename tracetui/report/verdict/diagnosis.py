"""The cause of a result, and the settings that differ."""

from tracetui.comparison.ranks.replicas import ReplicaMismatch
from tracetui.comparison.reshard import Resharding
from tracetui.comparison.verdict.result import ComparisonResult
from tracetui.diagnose.causes import Case, name_cause
from tracetui.diagnose.causes.collective import collective_cause
from tracetui.diagnose.fingerprint import setting_differences
from tracetui.diagnose.result import CauseKind, Confidence, Relevance

from ..summary import Cause, SettingDifference
from ..words import count, ranks_words
from .finding import divergence_finding, unstable_op
from .replays import proven_race


def diagnose(result: ComparisonResult) -> tuple[Cause | None, tuple[SettingDifference, ...]]:
    settings = _settings(result)
    return _cause(result, settings), settings


def _settings(result: ComparisonResult) -> tuple[SettingDifference, ...]:
    """Those of the origin's rank, and those that the first rank alone holds, such as git's."""
    if result.resharding and result.b:
        return setting_differences(result.a.first_rank, result.b.first_rank, result.guarantee)
    diffs = result.rank_diffs
    ranks = dict.fromkeys([*([result.first.rank] if result.first else []), *list(diffs)[:1]])
    found: dict[str, SettingDifference] = {}
    known: set[str] = set()
    for diff in (diffs[rank] for rank in ranks):
        differences = setting_differences(diff.a, diff.b, result.guarantee)
        found |= {each.key: each for each in differences if each.key not in known}
        known = {*diff.a.fingerprint, *diff.b.fingerprint}
    return tuple(sorted(found.values(), key=lambda each: list(Relevance).index(each.relevance)))


def _cause(result: ComparisonResult, settings: tuple[SettingDifference, ...]) -> Cause | None:
    if result.place is None:
        return None
    if result.resharding:
        return _reshard_cause(result.resharding)
    if result.replica_mismatch:
        return _replica_cause(result.replica_mismatch)
    if (first := result.first) is None:
        return proven_race(unstable_op(result.replay_mismatches[0]))
    if not first.origin_ranks:
        return collective_cause(first, settings)
    rank = result.rank_diffs[first.rank]
    case = Case(
        rank=rank,
        diff=first.diff,
        origin=first.origin,
        finding=divergence_finding(first),
        resumed=rank.is_resumed,
        both_ran_before=rank.both_ran_before and first.place.step == int(rank.common[0]),
        fingerprint=settings,
        unstable=tuple(map(unstable_op, result.replay_mismatches)),
        guarantee=result.guarantee,
    )
    return name_cause(case)


def _replica_cause(split: ReplicaMismatch) -> Cause:
    if split.at_start:
        return Cause(
            CauseKind.INIT,
            Confidence.SHOWN,
            "The ranks start from different copies.",
            "Load the checkpoint on every rank, and change no weight on one rank alone.",
        )
    if split.tensors == 1 and split.minority:
        return Cause(
            CauseKind.CORRUPTION,
            Confidence.LIKELY,
            f"One tensor changed on {ranks_words(split.minority)}, and the other ranks agree.",
            "Look for a write that only this rank makes. If there is none, swap its device.",
        )
    if split.may_be_swapped:
        return Cause(
            CauseKind.UNKNOWN,
            Confidence.NONE,
            "Only some ranks ran an eval pass next. They may have loaded other weights for it, "
            "such as an EMA's or the best checkpoint's.",
            "If they did, evaluate a copy of the model, or leave this step out with --steps.",
        )
    return Cause(
        CauseKind.UNKNOWN,
        Confidence.NONE,
        "The ranks updated their copies differently: a failing device, a gradient that was not "
        "reduced, or a learning rate or clipping factor that depends on the rank.",
        f"Compare with a second run at step {split.step}; a failing device will not repeat itself.",
    )


def _reshard_cause(found: Resharding) -> Cause:
    differing, records = len(found.diff.counted), count(len(found.diff.pairs), "state record")
    return Cause(
        CauseKind.STATE,
        Confidence.SHOWN,
        f"Put together from their shards, {differing:,} of "
        f"{records} {'differs' if differing == 1 else 'differ'}.",
        "Load the checkpoint whole, without casting, and let nothing change it before training. "
        "If all differ, check that both runs load the same checkpoint.",
    )
