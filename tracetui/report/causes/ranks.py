"""The wording of evidence that lies between ranks."""

from tracetui.diagnose import ranks
from tracetui.diagnose.result import Evidence

from ..words import change, count, ranks_words
from .wording import Wording

_EQUAL_INPUTS = "Every rank put equal bits into the collective, and its result differs"


def word(evidence: Evidence) -> Wording | None:
    match evidence:
        case ranks.UnreadInputs(some):
            return Wording(
                "The difference came through a collective, and the traces lack what "
                f"{ranks_words(some)} put into it.",
                "Copy every node's rank files into the trace's directory, or record again.",
            )
        case ranks.ResultDiffersOnSome(some):
            return Wording(
                f"{_EQUAL_INPUTS} on {ranks_words(some)} alone. Another order of summation would "
                "change it on every rank.",
                f"Check the device and network link of {ranks_words(some)}, and any hook that "
                "handles the result.",
            )
        case ranks.BucketsDiffer(both):
            how = f" ({change(both)})" if both else ""
            return Wording(
                f"{_EQUAL_INPUTS}. The runs laid their gradients out in different buckets{how}, "
                "which changes the order of the sum. DDP re-sorts its buckets after a run's first "
                "step, so a resumed run differs there.",
                "Give both runs the same bucket size, and keep DDP from re-sorting its buckets.",
                "model = DistributedDataParallel(model, find_unused_parameters=True)",
            )
        case ranks.ResultDiffersOnAll(settings):
            changes = "; ".join(f"{x.key} is {x.a} in A and {x.b} in B" for x in settings[:3])
            return Wording(
                f"{_EQUAL_INPUTS}. {changes or 'The likely reason is another order of summation'}.",
                "Pin the algorithm, and keep the world size, the message sizes and each rank's "
                "node alike.",
                "export NCCL_ALGO=Ring NCCL_NVLS_ENABLE=0",
            )
        case ranks.ReplicasStartApart():
            fix = "Load the checkpoint on every rank, and change no weight on one rank alone."
            return Wording("The ranks start from different copies.", fix)
        case ranks.OneReplicaChanged(some):
            text = f"One tensor changed on {ranks_words(some)}, and the other ranks agree."
            fix = "Look for a write that only this rank makes. If there is none, swap its device."
            return Wording(text, fix)
        case ranks.EvalOnSomeRanks():
            return Wording(
                "Only some ranks ran an eval pass next. They may have loaded other weights for it, "
                "such as an EMA's or the best checkpoint's.",
                "If they did, evaluate a copy of the model, or leave this step out with --steps.",
            )
        case ranks.ReplicasUpdatedApart(step):
            return Wording(
                "The ranks updated their copies differently: a failing device, a gradient that was "
                "not reduced, or a learning rate or clipping factor that depends on the rank.",
                f"Compare with a second run at step {step}; a failing device will not repeat "
                "itself.",
            )
        case ranks.ReshardedStateDiffers(differing, records):
            return Wording(
                f"Put together from their shards, {differing:,} of "
                f"{count(records, 'state record')} {'differs' if differing == 1 else 'differ'}.",
                "Load the checkpoint whole, without casting, and let nothing change it before "
                "training. If all differ, check that both runs load the same checkpoint.",
            )
    return None
