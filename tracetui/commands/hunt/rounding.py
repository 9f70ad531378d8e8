"""The hunt under the `equivalent` guarantee: both sides, then as many noise runs as it takes."""

from tracetui.comparison.equivalence.result import THRESHOLD, DoubtCode, Equivalence, Quantity
from tracetui.report.comparison import Comparison
from tracetui.report.equivalence.words import how_far, subject
from tracetui.report.hunt import run_failed
from tracetui.trace.metadata import Guarantee

from ..compare import EXIT_CODES
from ..console import Exit, say
from .process import remark, show_tail
from .runs import CheckpointReused, HuntRun, PairRunner, RunFailed
from .search import HuntResult

DEFAULT_STEPS = 3
MOST_NOISE_RUNS = 4
# A router that flips on rounding can be this many floors off, where one noise run did not flip it.
DOUBTFUL = 4 * THRESHOLD
CONFIRMING_NOISE_RUNS = 3
_HELPED_BY_NOISE = {DoubtCode.NO_NOISE, DoubtCode.NEAR, DoubtCode.FLIP}


def weigh(pairs: PairRunner) -> HuntResult:
    """Raises RunFailed or CheckpointReused while there is nothing yet to show."""
    steps = dict.fromkeys("ab", pairs.request.max_steps or DEFAULT_STEPS)
    noise: list[HuntRun] = []

    def compared() -> Comparison:
        a, b, *noisy = (each.trace for each in (*sides.values(), *noise) if each.trace)
        return Comparison(a, b, guarantee=Guarantee.EQUIVALENT, noise=noisy, maps=pairs.request.map)

    say("[1/3] Record both sides")
    sides = {side: pairs.sketch(side, steps[side]) for side in "ab"}
    comparison = compared()
    for doubt in found.doubts if (found := comparison.result.equivalence) else ():
        if doubt.code is DoubtCode.TOO_FEW_BATCHES and not pairs.request.max_steps:
            side = (doubt.side or "").lower()
            remark(f"side {doubt.side} has smaller batches, and needs more steps")
            steps[side] = doubt.step or steps[side]
            sides[side] = pairs.sketch(side, steps[side])
            comparison = compared()
    say("[2/3] Measure the rounding floor")
    while (found := comparison.result.equivalence) and wants_noise(found):
        if noise and (nearest := found.furthest):
            remark(f"{subject(nearest)} {how_far(nearest)}: taking another noise run")
        side = found.noise_side.lower()
        try:
            noise.append(pairs.sketch(side, steps[side], jitter_seed=len(noise) + 1))
        except CheckpointReused as error:
            return HuntResult(Exit.INCONCLUSIVE, comparison, [error.note()])
        except RunFailed as error:
            show_tail(error.run.log)
            note = run_failed("noise", str(error), error.data)
            return HuntResult(Exit.ERROR, comparison, [note])
        comparison = compared()
    if not noise:
        remark("no noise run is needed")
    say(f"[3/3] Judge: {comparison.summary.verdict.value}")
    return HuntResult(EXIT_CODES[comparison.summary.verdict], comparison)


def wants_noise(found: Equivalence) -> bool:
    codes = {each.code for each in found.doubts}
    if found.difference is None:
        return len(found.noise) < MOST_NOISE_RUNS and bool(codes & _HELPED_BY_NOISE)
    deciding = found.difference.deciding
    is_doubtful = deciding.quantity is not Quantity.START and (deciding.ratio or 0) < DOUBTFUL
    return is_doubtful and len(found.noise) < CONFIRMING_NOISE_RUNS
