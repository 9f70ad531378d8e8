"""Causes that lie between ranks: a collective, replicas that disagree, a resharded checkpoint.

These exclude each other, so there is nothing to rank.
"""

from collections.abc import Sequence

from tracetui.comparison.ranks.origin_rank import Divergence
from tracetui.comparison.ranks.replicas import ReplicaMismatch
from tracetui.comparison.step.exchanges import exchange_of, members
from tracetui.comparison.step.judgement import StepDiff
from tracetui.trace.vocabulary import RecordName, ValueType

from .result import Candidate, CauseKind, Evidence, SettingDifference, likely, shown, unexplained

_COMMUNICATION = ("env.NCCL", "env.TORCH_NCCL", "env.GLOO", "layout.", "version.nccl")


def explain_collective(found: Divergence, settings: Sequence[SettingDifference]) -> Candidate:
    """Why a collective gave other bits, where no rank is seen to have given it other bits."""
    if found.unread_ranks:
        return Candidate(
            "collective-unread",
            unexplained(Evidence("collective-inputs-unread", ranks=found.unread_ranks)),
        )
    if found.unaffected_ranks:
        group = members(exchange_of(found.origin.pair.event).group)
        some = Evidence(
            "collective-differs-on-some-ranks",
            ranks=tuple(sorted(set(group) - set(found.unaffected_ranks))),
        )
        return Candidate("collective-link", likely(CauseKind.COLLECTIVE, some))
    buckets = found.diff.context(RecordName.BUCKETS)
    if buckets is not None and buckets.differing:
        readable = (both for both in buckets.differing if both[0].slot.dtype != ValueType.HASH)
        layout = Evidence("buckets-differ", change=next(readable, None))
        return Candidate("collective-buckets", shown(CauseKind.COLLECTIVE, layout))
    changed = tuple(each for each in settings if each.key.startswith(_COMMUNICATION))
    return Candidate(
        "collective-order",
        likely(CauseKind.COLLECTIVE, Evidence("collective-differs", settings=changed)),
    )


def explain_replicas(found: ReplicaMismatch) -> Candidate:
    if found.at_start:
        return Candidate("replica-start", shown(CauseKind.INIT, Evidence("replicas-start-apart")))
    if found.tensors == 1 and found.minority:
        changed = Evidence("one-replica-changed", ranks=found.minority)
        return Candidate("replica-write", likely(CauseKind.CORRUPTION, changed))
    if found.may_be_swapped:
        return Candidate("replica-eval", unexplained(Evidence("eval-on-some-ranks")))
    return Candidate(
        "replica-update", unexplained(Evidence("replicas-updated-apart", step=found.step))
    )


def explain_resharding(diff: StepDiff) -> Candidate:
    differs = Evidence(
        "resharded-state-differs", differing=len(diff.counted), records=len(diff.pairs)
    )
    return Candidate("reshard", shown(CauseKind.STATE, differs))
