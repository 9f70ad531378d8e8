"""Why a comparison within rounding is inconclusive, and the way out of each."""

import shlex
from collections.abc import Sequence

from tracetui.comparison.equivalence.result import Doubt, DoubtCode, Equivalence

from ..summary import Message, RunSummary
from ..words import count
from .words import how_far, listed, subject

# The reason, which a headline can quote, and the way out. Templates over the fields of `message`.
DOUBTS = {
    DoubtCode.NO_SKETCHES: (
        "{side} recorded without --sketch",
        "`{hunt}` records what is needed.",
    ),
    DoubtCode.NO_NOISE: (
        "with no noise trace, it is unknown how far rounding alone moves these runs",
        "`{record}` measures that: pass its trace with `--noise`.",
    ),
    DoubtCode.NOISE_TOO_FINE: (
        "the noise is of the run with the higher precision, and {side} computes in {precision}",
        "`{record}` gets the floor: pass that trace with `--noise`.",
    ),
    DoubtCode.NOISE_TOO_SHORT: (
        "no noise trace holds step {step}",
        "Record one that does with `{record}`, or leave the step out with `--steps`.",
    ),
    DoubtCode.TOO_FEW_BATCHES: (
        "{side} was stopped before its smaller batches added up to the other run's",
        "Record it with `--max-steps {step}`.",
    ),
    DoubtCode.NOTHING_DECIDES: (
        "the runs have no gradient, update or output in common",
        "Both must hold the same steps of the same model.",
    ),
    DoubtCode.STEPS_DIFFER: (
        "{side} goes on after step {step}, and the other run does not",
        "`--steps :{stop}` compares what both hold.",
    ),
    DoubtCode.UNMATCHED: (
        "{parameters} that {side} trains matched none in the other run: {names}",
        "Start both from the same weights, or name the pairs with `--map GLOB_A=GLOB_B`.",
    ),
    DoubtCode.OUTPUTS_UNMATCHED: (
        "B has no result with the size of A's {names} in step {step}",
        "Have the outermost module return the same rows on both sides, with no padding.",
    ),
    DoubtCode.UNSKETCHED: (
        "{side} has no sketch of {parameters}, or of their gradients: {names}",
        "Sparse and quantised tensors have none, nor do the pieces of a flat buffer that the "
        "script cuts itself. `--ignore` waives them.",
    ),
    DoubtCode.UPDATED_BY_HAND: (
        "{side} updates its weights by hand, and the gradients that it goes by are not recorded",
        "The updates alone could hide a wrong scale in step {step}. Divide the loss and not the "
        "gradients, or put the update in a `torch.optim.Optimizer`.",
    ),
    DoubtCode.DROPOUT: (
        "the runs draw other dropout masks from step {step} on, in {names}",
        "Masks depend on the layout. Set every dropout to 0 on both sides, and compare again.",
    ),
    DoubtCode.NEAR: (
        "step {step} is too close to call: {about}",
        "More noise runs may settle it (`{record}`){finer}.",
    ),
    DoubtCode.FLIP: (
        "rounding may have flipped a ReLU, a maximum or a router in step {step}: {about}",
        "A bug would show with other data too: try another seed, or more noise runs (`{record}`).",
    ),
    DoubtCode.LONG_SUM: (
        "a norm's long sums may round more than the noise does in step {step}: {about}",
        "Its kernel depends on the memory format. Compare on a smaller batch, or in float64.",
    ),
    DoubtCode.FLOOR_TOO_LARGE: (
        "by step {step}, rounding alone moves the run too far to judge",
        "{earlier}{lower}.",
    ),
}


def reason(doubt: Doubt, found: Equivalence, runs: Sequence[RunSummary]) -> str:
    return DOUBTS[doubt.code][0].format(**_fields(doubt, found, runs))


def message(doubt: Doubt, found: Equivalence, runs: Sequence[RunSummary]) -> Message:
    text = "{}. {}".format(*DOUBTS[doubt.code]).format(**_fields(doubt, found, runs))
    data = {"side": doubt.side, "step": doubt.step, "names": list(doubt.names)}
    return Message(doubt.code.value, text[0].upper() + text[1:], data)


def _fields(doubt: Doubt, found: Equivalence, runs: Sequence[RunSummary]) -> dict[str, object]:
    a, b = (run.command or f"COMMAND {side}" for side, run in zip("AB", runs, strict=True))
    side, step = doubt.side or "", doubt.step or 0
    if doubt.code is DoubtCode.NO_SKETCHES:
        side = f"{side} was" if side else "the runs were"
    is_fine = found.precision in ("float32", "float64")
    earlier = f"Compare with `--steps :{step}` to judge the steps before it"
    return {
        "side": side,
        "step": step,
        "stop": step + 1,
        "names": listed(doubt.names),
        "parameters": count(len(doubt.names), "parameter"),
        "precision": found.precision,
        "about": f"{subject(doubt.about)} {how_far(doubt.about)}" if doubt.about else "",
        "hunt": f"tracetui hunt --guarantee equivalent --versus {shlex.quote(b)} -- {a}",
        "record": noise_command(found, runs, len(found.noise) + 1),
        "earlier": earlier if found.steps[:1] != (step,) else "A larger batch has a lower floor",
        "lower": "" if is_fine else ". Running both sides in float32 lowers the floor",
        "finer": "" if is_fine else ", and so may running both sides in float32",
    }


def noise_command(found: Equivalence, runs: Sequence[RunSummary], number: int) -> str:
    run = runs["AB".index(found.noise_side)]
    command = run.command or f"COMMAND {found.noise_side}"
    flags = f"-o noise-{number}.trace --jitter --max-steps {max(run.steps, 1)}"
    return f"tracetui record {flags} -- {command}"
