"""Causes that lie between ranks: a collective, replicas that disagree, a resharded checkpoint.

These exclude each other, so there is nothing to rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tracetui.comparison.ranks.origin_rank import Divergence
from tracetui.comparison.ranks.replicas import ReplicaMismatch
from tracetui.comparison.step.align import Values
from tracetui.comparison.step.exchanges import exchange_of, members
from tracetui.comparison.step.judgement import StepDiff
from tracetui.trace.vocabulary import RecordName, ValueType

from .result import Candidate, CauseKind, Evidence, SettingDifference, likely, shown, unexplained

_COMMUNICATION = ("env.NCCL", "env.TORCH_NCCL", "env.GLOO", "layout.", "version.nccl")


@dataclass(frozen=True)
class UnreadInputs(Evidence, code="collective-inputs-unread"):
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class ResultDiffersOnSome(Evidence, code="collective-differs-on-some-ranks"):
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class BucketsDiffer(Evidence, code="buckets-differ"):
    change: Values | None


@dataclass(frozen=True)
class ResultDiffersOnAll(Evidence, code="collective-differs"):
    settings: tuple[SettingDifference, ...]  # those that bear on communication


class ReplicasStartApart(Evidence, code="replicas-start-apart"):
    """The ranks' copies differ before the first step."""


@dataclass(frozen=True)
class OneReplicaChanged(Evidence, code="one-replica-changed"):
    ranks: tuple[int, ...]


class EvalOnSomeRanks(Evidence, code="eval-on-some-ranks"):
    """Only some ranks ran an eval pass after the step."""


@dataclass(frozen=True)
class ReplicasUpdatedApart(Evidence, code="replicas-updated-apart"):
    step: int


@dataclass(frozen=True)
class ReshardedStateDiffers(Evidence, code="resharded-state-differs"):
    differing: int
    records: int


def explain_collective(found: Divergence, settings: Sequence[SettingDifference]) -> Candidate:
    """Why a collective gave other bits, where no rank is seen to have given it other bits."""
    if found.unread_ranks:
        return Candidate("collective-unread", unexplained(UnreadInputs(found.unread_ranks)))
    if found.unaffected_ranks:
        group = members(exchange_of(found.origin.pair.event).group)
        some = ResultDiffersOnSome(tuple(sorted(set(group) - set(found.unaffected_ranks))))
        return Candidate("collective-link", likely(CauseKind.COLLECTIVE, some))
    buckets = found.diff.context(RecordName.BUCKETS)
    if buckets is not None and buckets.differing:
        readable = (both for both in buckets.differing if both[0].slot.dtype != ValueType.HASH)
        layout = BucketsDiffer(next(readable, None))
        return Candidate("collective-buckets", shown(CauseKind.COLLECTIVE, layout))
    changed = tuple(each for each in settings if each.key.startswith(_COMMUNICATION))
    return Candidate("collective-order", likely(CauseKind.COLLECTIVE, ResultDiffersOnAll(changed)))


def explain_replicas(found: ReplicaMismatch) -> Candidate:
    if found.at_start:
        return Candidate("replica-start", shown(CauseKind.INIT, ReplicasStartApart()))
    if found.tensors == 1 and found.minority:
        changed = OneReplicaChanged(found.minority)
        return Candidate("replica-write", likely(CauseKind.CORRUPTION, changed))
    if found.may_be_swapped:
        return Candidate("replica-eval", unexplained(EvalOnSomeRanks()))
    return Candidate("replica-update", unexplained(ReplicasUpdatedApart(found.step)))


def explain_resharding(diff: StepDiff) -> Candidate:
    differs = ReshardedStateDiffers(len(diff.counted), len(diff.pairs))
    return Candidate("reshard", shown(CauseKind.STATE, differs))
