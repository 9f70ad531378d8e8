"""The cause, evidence and fix for each pattern of a difference beyond rounding."""

from typing import NamedTuple

from tracetui.comparison.equivalence.result import Difference, Pattern, Quantity
from tracetui.diagnose.result import CauseKind, Confidence

from ..summary import Cause, Message
from ..words import module_words
from .words import factor, how_far, sentence, subject


class PatternWording(NamedTuple):
    kind: CauseKind
    confidence: Confidence
    evidence: str
    fix: str


_UNKNOWN = CauseKind.UNKNOWN, Confidence.NONE
# Templates over the fields of `cause_of`.
PATTERNS = {
    Pattern.OTHER_WEIGHTS: PatternWording(
        CauseKind.INIT,
        Confidence.SHOWN,
        "The runs start from other weights, first in {name}.",
        "Load one checkpoint on both sides. An equal seed is not enough where the sides build "
        "their weights in another order or in other shapes.",
    ),
    Pattern.OTHER_DATA: PatternWording(
        CauseKind.DATA,
        Confidence.SHOWN,
        "Added up over microbatches and ranks, the runs train on other data in this step.",
        "Give each step the same samples on both sides, in any order and any split. Look at the "
        "sampler's seed, the global batch size, and random augmentation or noise.",
    ),
    Pattern.PADDED: PatternWording(
        *_UNKNOWN,
        "One run pads the same tokens further. Padding counts at every boundary, so no module "
        "can be named.",
        "See that attention masks the padding, that positions skip it, and that the loss ignores "
        "it. To locate another bug, pad both sides alike.",
    ),
    Pattern.FORWARD: PatternWording(
        *_UNKNOWN,
        "The forward pass is within rounding up to {module}, and beyond it there.",
        "Compare the forward code of {module} on both sides: its formula, constants and masks, "
        "the layout that it assumes, and its dtypes.",
    ),
    Pattern.LOSS: PatternWording(
        *_UNKNOWN,
        "The model's results agree, and the loss computed from them does not.",
        "Compare the labels, and how the loss is computed and averaged. A mean of microbatches' or "
        "ranks' means is not the whole mean if they count unequal numbers of tokens.",
    ),
    Pattern.BACKWARD: PatternWording(
        *_UNKNOWN,
        "The forward pass is right and the backward pass is not, first in {module}.",
        "Look in {module} for a custom backward, a `detach` or a hook, or a sum over ranks that "
        "is missing or made twice.",
    ),
    Pattern.CONSTANT_FACTOR: PatternWording(
        CauseKind.CONFIG,
        Confidence.LIKELY,
        "The gradients point the same way on both sides.",
        "Look for a division of the loss or of the gradients that is missing or made twice. DDP "
        "and FSDP average over ranks by themselves, and accumulation sums over microbatches.",
    ),
    Pattern.NOT_REDUCED: PatternWording(
        CauseKind.COLLECTIVE,
        Confidence.SHOWN,
        "The gradient of {name} was not reduced: the ranks of {side} that hold it give their "
        "optimizers different ones.",
        "Reduce it over every rank that holds the weight, tied copies on other stages included. "
        "Look for `no_sync` around the last microbatch, and for a call that bypasses the wrapper.",
    ),
    Pattern.NOT_SUMMED: PatternWording(
        CauseKind.COLLECTIVE,
        Confidence.LIKELY,
        "From {module} on, the ranks of {side} hold terms that add up to the right tensor, and "
        "each goes on with its own.",
        "An all-reduce is missing there: after a row-parallel layer in the forward pass, or at a "
        "column-parallel layer's input in the backward pass.",
    ),
    Pattern.MISSING_GRADIENT: PatternWording(
        CauseKind.CONTROL_FLOW,
        Confidence.SHOWN,
        "The optimizer of {side} gets no gradient for {name}.",
        "See whether {side} freezes it, detaches it, never uses it, or leaves it out of the "
        "optimizer.",
    ),
    Pattern.NOT_TIED: PatternWording(
        CauseKind.STATE,
        Confidence.SHOWN,
        "{side} trains copies of {name} apart, and the other run ties them.",
        "Tie the weights again after whatever copies, casts, loads or shards the model.",
    ),
    Pattern.NOT_CLEARED: PatternWording(
        CauseKind.STATE,
        Confidence.SHOWN,
        "In {side}, the gradient of {name} still holds that of the step before.",
        "Call `zero_grad` once for every update.",
    ),
    Pattern.REDUCE: PatternWording(
        CauseKind.COLLECTIVE,
        Confidence.LIKELY,
        "The ranks' own gradients add up to the same, and the reduced ones differ.",
        "Compare the reduce: its group, its operation, its dtype, and any hook that compresses.",
    ),
    Pattern.CHANGED_GRADIENT: PatternWording(
        CauseKind.CONFIG,
        Confidence.LIKELY,
        "The backward passes agree, and {side} changed the gradients before the update.",
        "Compare clipping and unscaling. A norm for clipping must be taken over all shards, after "
        "the reduce and after unscaling.",
    ),
    Pattern.GRADIENT: PatternWording(
        *_UNKNOWN,
        "The gradients differ, and no module boundary that both traces hold shows where.",
        "Record both runs at `--level layer`, and without `torch.compile` if it is on.",
    ),
    Pattern.UPDATE: PatternWording(
        CauseKind.CONFIG,
        Confidence.LIKELY,
        "The update differs on equal gradients.",
        "Compare the optimizers: learning rate and schedule, weight decay and who is exempt from "
        "it, betas and eps, the state that was loaded, and what else writes to the weights.",
    ),
    Pattern.NOT_FINITE: PatternWording(
        *_UNKNOWN,
        "One run has a NaN or an infinity, first in {module}.",
        "Look in {module} for an overflow, a division by zero, or a row that is wholly masked.",
    ),
}
_FROM_THE_LOSS = PatternWording(
    *_UNKNOWN,
    "The forward pass is right, and the gradient that the loss sends back is not.",
    PATTERNS[Pattern.LOSS].fix,
)


def cause_of(found: Difference) -> Cause:
    place, first = found.place, found.first
    is_from_loss = first.quantity is Quantity.OUTPUT_GRADIENT and place.module is None
    wording = _FROM_THE_LOSS if is_from_loss else PATTERNS[found.pattern]
    module = "the script" if place.module is None else module_words(place.model, place.module)
    fields = {"name": first.name, "module": module, "side": found.side or "each run"}
    details = [
        Message(found.pattern.value, wording.evidence.format(**fields), {"side": found.side})
    ]
    if found.scale is not None:
        data = {"scale": found.scale, "counts": [each._asdict() for each in found.counts]}
        details.append(Message("scale", scale_words(found), data))
    for each in found.settings:
        a, b = (" and ".join(map(str, values)) for values in (each.a, each.b))
        said = f"The optimizer's {each.name} is {a} in A and {b} in B."
        details.append(Message("hyperparameter-differs", said, each._asdict()))
    evidence, fix = " ".join(each.text for each in details), wording.fix.format(**fields)
    return Cause(*wording[:2], evidence, fix, "", found.pattern.value, tuple(details))


def scale_words(found: Difference) -> str:
    assert found.scale is not None
    plural = {Quantity.GRADIENT: "gradients are", Quantity.UPDATE: "updates are"}
    what = plural.get(found.first.quantity, f"{found.first.quantity.value} is")
    equals = [f"the {each.number} {each.of} of {each.side}" for each in found.counts]
    one_over = "one over " * (abs(found.scale) < 1)
    counts = f", which is {one_over}{' or '.join(equals)}" if equals else ""
    left = f" After clipping it is {factor(found.scale_left)}." if found.scale_left else ""
    return f"B's {what} {factor(found.scale)} times A's{counts}.{left}"


def explanation(found: Difference) -> str:
    text = sentence(f"{subject(found.first)} {how_far(found.first)}")
    if not found.first.decides:
        text += f" It leads to {subject(found.deciding)}, which {how_far(found.deciding)}."
    elif found.is_everywhere:
        text += f" It is only the first: most parameters' {found.first.quantity.value}s differ."
    return text
