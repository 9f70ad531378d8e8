"""The search through the five checkpoints, and the trial of deterministic mode that ends it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from tracetui.comparison.result import Verdict
from tracetui.report import hunt as words
from tracetui.report.audit import audit_checklist
from tracetui.report.comparison import Comparison
from tracetui.report.summary import ComparisonSummary, Message, Proof
from tracetui.report.views.checkpoints import checkpoints
from tracetui.trace.metadata import EndKind, Guarantee
from tracetui.trace.records import Phase

from ..console import CommandError, Exit, say
from .experiments import try_suspects
from .process import is_error_line, last_lines, remark, show_tail
from .runs import CheckpointReused, HuntRun, PairRunner, RunFailed, RunPair

# How many steps each attempt records at kernel level, around those where the runs have diverged.
MARGINS = (1, 10, 50)
MOST_WINDOW_STEPS = 400


@dataclass(frozen=True)
class HuntResult:
    code: Exit
    comparison: Comparison  # at the closest level that caught the divergence
    notes: Sequence[Message] = ()  # what the hunt adds to the summary
    proof: Proof | None = None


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
        return HuntResult(Exit.INCONCLUSIVE, pair.comparison, [error.note(was_seen=True)])
    except RunFailed as error:
        show_tail(error.run.log)
        note = words.run_failed("restart" if at_start else "closer-look", str(error), error.data)
        return HuntResult(Exit.ERROR, pair.comparison, [note])


def _start_again(pairs: PairRunner, pair: RunPair, step: int) -> HuntResult:
    """Two more starts come first, or deterministic mode gets the credit for a cache now filled."""
    again = pair if pairs.request.versus else pairs.run(until=step + 1)
    if again.first is None:
        return HuntResult(Exit.INCONCLUSIVE, pair.comparison, [words.start_not_reproduced(step)])
    remark("trying deterministic mode")
    proof, notes = _try_fixes(pairs, pair, pair.summary, step)
    return HuntResult(Exit.DIVERGED, pair.comparison, notes, proof)


def _find_kernel(pairs: PairRunner, pair: RunPair, step: int) -> HuntResult:
    caught, steps, is_rare = _catch_again(pairs, step)
    if caught is None and len(steps) == 1:
        note = words.not_reproduced(step, len(MARGINS))
        return HuntResult(Exit.INCONCLUSIVE, pair.comparison, [note])
    notes = []
    if caught is None or len(set(steps)) > 1:
        notes.append(words.divergence_moves(steps, caught=bool(caught)))
    closest = caught or pair.comparison
    remark(f"found: {checkpoints(closest.summary)[-1].detail}; trying deterministic mode")
    proof, tried = _try_fixes(pairs, pair, closest.summary, max(steps), is_rare=is_rare)
    return HuntResult(Exit.DIVERGED, closest, notes + tried, proof)


def _try_fixes(
    pairs: PairRunner,
    plain: RunPair,
    closest: ComparisonSummary,
    step: int,
    *,
    is_rare: bool = False,
) -> tuple[Proof | None, list[Message]]:
    """Deterministic mode as a whole, and then one suspect at a time."""
    notes = try_deterministic(pairs, plain, step, is_rare=is_rare)
    helps = notes[0].code == words.HuntNote.FIXED.value
    proof, why_not = try_suspects(pairs, plain, closest, step, is_rare=is_rare, mode_helps=helps)
    return proof, notes + why_not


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


NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"
OVERRULED_KEY = "overruled.torch.deterministic_algorithms"
READ_AT_START = ("PYTHONHASHSEED", "OMP_NUM_THREADS")


def try_deterministic(
    pairs: PairRunner, plain: RunPair, step: int, *, is_rare: bool = False
) -> list[Message]:
    """The result as notes, of which the first is the answer."""
    try:
        pair = pairs.run(until=pairs.well_past(step), deterministic=True)
    except CheckpointReused as error:
        return [words.mode_not_judged(), error.note()]
    except RunFailed as error:
        return _failure(error)
    summary, compared = pair.summary, pair.summary.compared
    if pair.first is not None:
        return [words.mode_does_not_fix(pair.first)]
    if summary.verdict is not Verdict.IDENTICAL:
        return [words.mode_not_judged(), words.pair_inconclusive(summary)]
    if compared.last_step is None or compared.last_step < step:
        return [words.mode_ended_early(step)]
    return [
        words.mode_fixes(compared.steps, is_rare=is_rare),
        words.mode_cost(plain.a.step_seconds(), pair.a.step_seconds()),
        _how_to_keep_it(plain.a, pair.a, summary.guarantee),
    ]


def _how_to_keep_it(plain: HuntRun, deterministic: HuntRun, guarantee: Guarantee) -> Message:
    ranks = plain.first_rank, deterministic.first_rank
    before, after = (rank.fingerprint if rank else {} for rank in ranks)
    # `--deterministic` set these, and a call inside the script is too late for them.
    added = {
        name: value
        for name in READ_AT_START
        if (value := after.get(f"env.{name}")) is not None and before.get(f"env.{name}") is None
    }
    return words.how_to_keep_mode(guarantee, after.get(OVERRULED_KEY), added)


def _failure(error: RunFailed) -> list[Message]:
    """PyTorch's refusal to run an op reaches the hunt only as text in the run's log."""
    log = error.run.log
    refusals = (x for x in last_lines(log) if NO_DETERMINISTIC_KERNEL in x and is_error_line(x))
    if (refusal := next(refusals, None)) is None:
        show_tail(log)
        return [words.mode_not_judged(str(error), **error.data)]
    op = refusal.partition(NO_DETERMINISTIC_KERNEL)[0].rpartition(": ")[2].strip()
    return words.mode_raises(op, str(log))
