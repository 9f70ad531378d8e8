"""Why a collective gave other bits from equal inputs."""

from collections.abc import Sequence

from tracetui.comparison.ranks.origin_rank import OriginRank
from tracetui.comparison.step.exchanges import exchange_of
from tracetui.report.summary import Cause, SettingDifference
from tracetui.report.verdict.rank_words import members, ranks_words
from tracetui.report.words import change
from tracetui.trace.records import BUCKETS

from ..result import CauseKind, Confidence

_COMMUNICATION = ("env.NCCL", "env.TORCH_NCCL", "env.GLOO", "layout.", "version.nccl")


def collective_cause(place: OriginRank, settings: Sequence[SettingDifference]) -> Cause:
    if place.unheard:
        return Cause(
            CauseKind.UNKNOWN,
            Confidence.NONE,
            f"The difference came through a collective, and the traces lack what "
            f"{ranks_words(place.unheard)} put into it.",
            "Copy every node's rank files into the trace's directory, or record again.",
        )
    equal = "Every rank put equal bits into the collective, and its result differs"
    if place.spared:
        group = members(exchange_of(place.origin.pair.event).group)
        odd = ranks_words(set(group) - set(place.spared))
        return Cause(
            CauseKind.COLLECTIVE,
            Confidence.LIKELY,
            f"{equal} on {odd} alone. Another order of summation would change it on every rank.",
            f"Check the device and network link of {odd}, and any hook that handles the result.",
        )
    buckets = place.diff.context(BUCKETS)
    if buckets is not None and buckets.differing:
        readable = [both for both in buckets.differing if both[0].slot.dtype != "hash"]
        how = f" ({change(readable[0])})" if readable else ""
        return Cause(
            CauseKind.COLLECTIVE,
            Confidence.SHOWN,
            f"{equal}. The runs laid their gradients out in different buckets{how}, which changes "
            "the order of the sum. DDP re-sorts its buckets after a run's first step, so a resumed "
            "run differs there.",
            "Give both runs the same bucket size, and keep DDP from re-sorting its buckets.",
            "model = DistributedDataParallel(model, find_unused_parameters=True)",
        )
    changed = [each for each in settings if each.key.startswith(_COMMUNICATION)]
    changes = "; ".join(f"{each.key} is {each.a} in A and {each.b} in B" for each in changed[:3])
    return Cause(
        CauseKind.COLLECTIVE,
        Confidence.LIKELY,
        f"{equal}. {changes or 'The likely reason is another order of summation'}.",
        "Pin the algorithm, and keep the world size, the message sizes and each rank's node alike.",
        "export NCCL_ALGO=Ring NCCL_NVLS_ENABLE=0",
    )
