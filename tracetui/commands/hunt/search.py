"""The search through the five checkpoints: which pairs of runs to record, and what they show."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from tracetui.comparison.result import Verdict
from tracetui.report.audit import audit_checklist
from tracetui.report.comparison import Comparison
from tracetui.report.summary import Message
from tracetui.report.views.checkpoints import checkpoints
from tracetui.trace.metadata import EndKind, Guarantee
from tracetui.trace.records import Phase

from ..console import CommandError, Exit, say
from .fix import try_deterministic
from .process import remark, show_tail
from .runs import CheckpointReused, HuntNote, PairRunner, RunFailed, RunPair

# How many steps each attempt records at kernel level, around those where the runs have diverged.
MARGINS = (1, 10, 50)
MOST_WINDOW_STEPS = 400


@dataclass(frozen=True)
class HuntResult:
    code: Exit
    comparison: Comparison  # at the closest level that caught the divergence
    notes: Sequence[Message] = ()  # what the hunt adds to the summary


def search(pairs: PairRunner) -> HuntResult:
    """Raises RunFailed or CheckpointReused while there is nothing yet to show."""
    guarantee = pairs.request.guarantee or Guarantee.RERUN
    unless = ", or resume if B resumes" if pairs.request.versus else ""
    say(f"[1/5] Pick the guarantee: {guarantee.value}{unless * (not pairs.request.guarantee)}")
    pair = _first_pair(pairs)
    summary = pair.summary
    _, fingerprint, step, layer, kernel = checkpoints(summary)
    if offset := summary.compared.offset:
        side = "B" if offset > 0 else "A"
        remark(f"side {side} resumes at step {abs(offset)}; guarantee: {summary.guarantee.value}")
    assert pair.a.trace is not None
    if (checklist := audit_checklist(pair.a.trace, summary.guarantee)).at_risk:
        audit = ["tracetui", "audit", str(pair.a.path), "--guarantee", checklist.guarantee.value]
        remark(f"{checklist.headline} `{shlex.join(audit)}` has more.")
    for each in fingerprint, step, layer:
        say(f"[{each.number}/5] {each.title}: {each.detail}")
    last = f"[{kernel.number}/5] {kernel.title}"
    if pair.first is None:
        say(f"{last}: no difference was seen, so there is none to find")
        is_proven = summary.verdict is Verdict.IDENTICAL
        return HuntResult(Exit.OK if is_proven else Exit.INCONCLUSIVE, pair.comparison)

    at_start, at = pair.first.phase is Phase.INIT, pair.first.step
    plan = "the runs differ before any op" if at_start else f"looking closer at step {at}"
    say(f"{last}: {plan}")
    try:
        return (_start_again if at_start else _find_kernel)(pairs, pair, at)
    except CheckpointReused as error:
        return HuntResult(Exit.INCONCLUSIVE, pair.comparison, [error.note("Not reproduced. ")])
    except RunFailed as error:
        show_tail(error.run.log)
        text = f"{'Starting again' if at_start else 'The closer look'} failed: {error}."
        note = HuntNote.RUN_FAILED.message(text, **error.data)
        return HuntResult(Exit.ERROR, pair.comparison, [note])


def _start_again(pairs: PairRunner, pair: RunPair, step: int) -> HuntResult:
    """Two more starts come first, or deterministic mode gets the credit for a cache now filled."""
    again = pair if pairs.request.versus else pairs.run(until=step + 1)
    if again.first is None:
        text = (
            "Seen once, and not reproduced: two more runs started alike. That fits something that "
            "only a first run does, such as drawing random numbers while it fills a cache."
        )
        note = HuntNote.NOT_REPRODUCED.message(text, step=step, pairs=1)
        return HuntResult(Exit.INCONCLUSIVE, pair.comparison, [note])
    remark("trying deterministic mode")
    return HuntResult(Exit.DIVERGED, pair.comparison, try_deterministic(pairs, pair, step))


def _find_kernel(pairs: PairRunner, pair: RunPair, step: int) -> HuntResult:
    caught, steps, is_rare = _catch_again(pairs, step)
    if caught is None and len(steps) == 1:
        text = (
            f"Seen once, at step {step}, and not reproduced in {len(MARGINS)} more "
            "pairs of runs. That fits a rare race, a hardware fault, or something that only a "
            "first run does, such as filling a cache. Hunt again, or keep "
            "`tracetui record --against` on to catch the next one."
        )
        note = HuntNote.NOT_REPRODUCED.message(text, step=step, pairs=len(MARGINS))
        return HuntResult(Exit.INCONCLUSIVE, pair.comparison, [note])
    notes = []
    if caught is None or len(set(steps)) > 1:
        listed = ", ".join(map(str, steps))
        text = f"The divergence moves between runs: the pairs parted at steps {listed}."
        text += "" if caught else " None did so inside the steps recorded at kernel level."
        notes.append(HuntNote.DIVERGENCE_MOVES.message(text, steps=steps, caught=bool(caught)))
    closest = caught or pair.comparison
    remark(f"found: {checkpoints(closest.summary)[-1].detail}; trying deterministic mode")
    notes += try_deterministic(pairs, pair, max(steps), is_rare=is_rare)
    return HuntResult(Exit.DIVERGED, closest, notes)


def _catch_again(pairs: PairRunner, step: int) -> tuple[Comparison | None, list[int], bool]:
    """What shows the origin at kernel level, where each pair diverged, and whether that is rare.

    It is rare if a pair ran well past the step without diverging.
    """
    seen, is_rare = [step], False
    for margin in MARGINS:
        # Of a range too long to record, take the start: a race shows first where it first can.
        start = max(min(seen) - margin, 0)
        window = range(start, min(max(seen) + 1 + margin, start + MOST_WINDOW_STEPS))
        # The first attempt trusts the step. The others run on, to see where a race went.
        runs_on = margin != MARGINS[0]
        until = max(window.stop, pairs.well_past(max(seen))) if runs_on else window.stop
        pair = pairs.run(window=window, until=until, stop_early=runs_on)
        if pair.first is None:
            is_rare = is_rare or runs_on
        else:
            seen.append(pair.first.step)
            if pair.first.step in window:
                return pair.comparison, seen, is_rare
        if not pairs.request.versus and pair.summary.unstable:
            remark("an op gave two results for the same inputs, within one run")
            run = pair.a if pair.summary.unstable[0].side == "A" else pair.b
            assert run.trace is not None
            return Comparison(run.trace), seen, is_rare
        outcome = f"parted at step {pair.first.step}" if pair.first else "did not part"
        remark(f"this time the runs {outcome}{'; widening the window' * (margin != MARGINS[-1])}")
    return None, seen, is_rare


def _first_pair(pairs: PairRunner) -> RunPair:
    pair = pairs.run()
    if pairs.request.versus and _may_be_a_failed_resume(pair):
        remark("B differs from its first batch on; running both in full, to see if B is a resume")
        pair = pairs.run(stop_early=False)
    a, b, compared = pair.a, pair.b, pair.summary.compared
    is_resume = b.starts_with_optimizer_state and not a.starts_with_optimizer_state
    is_unplaced = not compared.steps or (is_resume and not compared.offset)
    if is_unplaced and a.ended_by(EndKind.MAX_STEPS) and pairs.guarantee is not Guarantee.RESHARD:
        raise CommandError(
            f"side B resumes from a state that side A did not reach in {a.steps:,} steps: "
            "raise --max-steps, or start A from an earlier checkpoint of the same run"
        )
    if b.has_failed:
        show_tail(b.log)
    pairs.offset = compared.offset
    return pair


def _may_be_a_failed_resume(pair: RunPair) -> bool:
    """A resume that loaded no weights is aligned by its batches and its length."""
    first = pair.first
    return (
        first is not None
        and (first.step, pair.summary.compared.offset) == (0, 0)
        and first.phase is Phase.DATA
        and pair.b.ended_by(EndKind.DIVERGED)
        and not pair.a.ended_by(EndKind.MAX_STEPS)
    )
