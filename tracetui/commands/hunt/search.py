"""The walk through the five checkpoints."""

import shlex
from dataclasses import dataclass

from tracetui.comparison.result import Verdict
from tracetui.diagnose.audit import audit
from tracetui.report.comparison import Comparison
from tracetui.report.views.checkpoints import checkpoints
from tracetui.trace.metadata import EndKind, Guarantee
from tracetui.trace.records import Phase

from ..console import say
from ..exits import CommandError, Exit
from .closer import CloserLook, look_closer
from .fix import try_deterministic
from .pairs import Pair, Pairs, PickedUp, RunFailed
from .progress import announce, remark, show_tail

STARTED_ALIKE = (
    "Seen once, and not reproduced: two more runs started alike. That fits something that only a "
    "first run does, such as drawing random numbers while it fills a cache."
)


@dataclass(frozen=True)
class Result:
    code: Exit
    comparison: Comparison  # the closest look that was had
    findings: tuple[str, ...] = ()  # what the hunt adds to its summary, in sentences


def search(pairs: Pairs) -> Result:
    """Raises RunFailed or PickedUp while there is nothing yet to show."""
    guarantee = pairs.request.guarantee or Guarantee.RERUN
    unless = ", or resume if B resumes" if pairs.request.versus else ""
    say(f"[1/5] Pick the guarantee: {guarantee.value}{unless * (not pairs.request.guarantee)}")
    pair = _first_pair(pairs)
    summary = pair.summary
    _, fingerprint, step, layer, kernel = checkpoints(summary)
    if offset := summary.compared.offset:
        side = "B" if offset > 0 else "A"
        remark(f"side {side} resumes at step {abs(offset)}; guarantee: {summary.guarantee.value}")
    _mention_risks(pair)
    for checkpoint in fingerprint, step, layer:
        announce(checkpoint)
    if pair.first is None:
        announce(kernel, "no difference was seen, so there is none to find")
        is_proven = summary.verdict is Verdict.IDENTICAL
        return Result(Exit.OK if is_proven else Exit.INCONCLUSIVE, pair.comparison)

    parted_at = pair.first.step
    if pair.first.phase is Phase.INIT:
        announce(kernel, "the runs differ before any op")
        return _from_the_start(pairs, pair, parted_at)

    announce(kernel, f"looking closer at step {parted_at}")
    try:
        look = look_closer(pairs, parted_at)
    except PickedUp as error:
        return Result(Exit.INCONCLUSIVE, pair.comparison, (f"Not reproduced. {error}",))
    except RunFailed as error:
        show_tail(error.run.log)
        return Result(Exit.ERROR, pair.comparison, (f"The closer look failed: {error}.",))
    if not look.is_reproduced:
        return Result(Exit.INCONCLUSIVE, pair.comparison, _reproduction(look))
    closest = look.caught or pair.comparison
    remark(f"found: {checkpoints(closest.summary)[-1].detail}; trying deterministic mode")
    tried = try_deterministic(pairs, pair, max(look.steps), is_rare=look.is_rare)
    return Result(Exit.DIVERGED, closest, (*_reproduction(look), *tried))


def _from_the_start(pairs: Pairs, pair: Pair, step: int) -> Result:
    """Two more starts come first, or deterministic mode gets the credit for a cache now filled."""
    try:
        again = pair if pairs.request.versus else pairs.run(until=step + 1)
    except PickedUp as error:
        return Result(Exit.INCONCLUSIVE, pair.comparison, (f"Not reproduced. {error}",))
    except RunFailed as error:
        show_tail(error.run.log)
        return Result(Exit.ERROR, pair.comparison, (f"Starting again failed: {error}.",))
    if again.first is None:
        return Result(Exit.INCONCLUSIVE, pair.comparison, (STARTED_ALIKE,))
    remark("trying deterministic mode")
    return Result(Exit.DIVERGED, pair.comparison, tuple(try_deterministic(pairs, pair, step)))


def _first_pair(pairs: Pairs) -> Pair:
    pair = pairs.run()
    if pairs.request.versus and _may_be_a_failed_resume(pair):
        remark("B differs from its first batch on; running both in full, to see if B is a resume")
        pair = pairs.run(stop_early=False)
    if pair.resumes_beyond_a and pairs.runner.guarantee is not Guarantee.RESHARD:
        raise CommandError(
            f"side B resumes from a state that side A did not reach in {pair.a.steps:,} steps: "
            "raise --max-steps, or start A from an earlier checkpoint of the same run"
        )
    if pair.b.has_failed:
        show_tail(pair.b.log)
    pairs.offset = pair.summary.compared.offset
    return pair


def _mention_risks(pair: Pair) -> None:
    assert pair.a.trace is not None
    checklist = audit(pair.a.trace, pair.summary.guarantee)
    if checklist.at_risk:
        command = f"tracetui audit {shlex.quote(str(pair.a.path))}"
        remark(
            f"{checklist.headline} `{command} --guarantee {checklist.guarantee.value}` has more."
        )


def _may_be_a_failed_resume(pair: Pair) -> bool:
    """A resume that loaded no weights is aligned by its batches and its length."""
    first = pair.first
    return (
        first is not None
        and (first.step, pair.summary.compared.offset) == (0, 0)
        and first.phase is Phase.DATA
        and pair.b.ended_by(EndKind.DIVERGED)
        and not pair.a.ended_by(EndKind.MAX_STEPS)
    )


def _reproduction(look: CloserLook) -> tuple[str, ...]:
    if not look.is_reproduced:
        return (
            f"Seen once, at step {look.steps[0]}, and not reproduced in {look.attempts} more "
            "pairs of runs. That fits a rare race, a hardware fault, or something that only a "
            "first run does, such as filling a cache. Hunt again, or keep "
            "`tracetui record --against` on to catch the next one.",
        )
    steps = ", ".join(map(str, look.steps))
    moves = f"The divergence moves between runs: the pairs parted at steps {steps}."
    if look.caught is None:
        return (f"{moves} None did so inside the steps recorded at kernel level.",)
    return (moves,) if len(set(look.steps)) > 1 else ()
