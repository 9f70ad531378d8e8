"""The notes that a hunt adds to its summary. `failure` is the error of a run that failed."""

from collections.abc import Mapping, Sequence
from enum import Enum
from statistics import median, quantiles
from typing import Literal

from tracetui.trace.changes import Change
from tracetui.trace.metadata import Guarantee, Setting

from .changes import change_message, changes_words
from .summary import ComparisonSummary, Finding, Message
from .words import count, module_words

LEAST_TIMED_STEPS = 4
Stage = Literal["restart", "closer-look", "noise"]
_STAGES: dict[Stage, str] = {
    "restart": "Starting again",
    "closer-look": "The closer look",
    "noise": "A noise run",
}
_NOT_JUDGED = "Deterministic mode could not be judged"
_NOT_PROVEN = "Nothing is proven by experiment"
# By the fields of that note's data.
_SUSPECTS = {
    "moved": "The difference came later after",
    "failed": "The runs still differed after",
    "not_judged": "Not judged",
    "untried": "Not tried",
}


class HuntNote(str, Enum):
    """The codes of the notes that a hunt adds to its summary."""

    RUN_FAILED = "hunt-run-failed"
    CHECKPOINT_REUSED = "hunt-checkpoint-reused"  # a run resumed from an earlier run
    NOT_REPRODUCED = "hunt-not-reproduced"
    DIVERGENCE_MOVES = "hunt-divergence-moves"
    PAIR_INCONCLUSIVE = "hunt-pair-inconclusive"
    FIXED = "hunt-deterministic-fixes"
    MAYBE_FIXED = "hunt-deterministic-may-fix"
    NOT_FIXED = "hunt-deterministic-does-not-fix"
    NOT_JUDGED = "hunt-deterministic-not-judged"
    RAISES = "hunt-deterministic-raises"
    COST = "hunt-deterministic-cost"
    HOW_TO_KEEP = "hunt-deterministic-how-to-keep"
    REPLACE_OP = "hunt-replace-op"
    NOT_PROVEN = "hunt-not-proven"
    AGREED_BY_LUCK = "hunt-agreed-by-luck"

    def message(self, text: str, **data: object) -> Message:
        return Message(self.value, text, data)


def run_failed(stage: Stage, failure: str, data: Mapping[str, object]) -> Message:
    return HuntNote.RUN_FAILED.message(f"{_STAGES[stage]} failed: {failure}.", **data)


def checkpoint_reused(failure: str, run: int, *, was_seen: bool) -> Message:
    return HuntNote.CHECKPOINT_REUSED.message("Not reproduced. " * was_seen + failure, run=run)


def start_not_reproduced(step: int) -> Message:
    text = (
        "Seen once, and not reproduced: two more runs started alike. That fits something that "
        "only a first run does, such as drawing random numbers while it fills a cache."
    )
    return HuntNote.NOT_REPRODUCED.message(text, step=step, pairs=1)


def not_reproduced(step: int, pairs: int) -> Message:
    text = (
        f"Seen once, at step {step}, and not reproduced in {pairs} more pairs of runs. That fits a "
        "rare race, a hardware fault, or something that only a first run does, such as filling a "
        "cache. Hunt again, or keep `tracetui record --against` on to catch the next one."
    )
    return HuntNote.NOT_REPRODUCED.message(text, step=step, pairs=pairs)


def divergence_moves(steps: list[int], *, caught: bool) -> Message:
    listed = ", ".join(map(str, steps))
    text = f"The divergence moves between runs: the pairs parted at steps {listed}."
    text += "" if caught else " None did so inside the steps recorded at kernel level."
    return HuntNote.DIVERGENCE_MOVES.message(text, steps=steps, caught=caught)


def pair_inconclusive(summary: ComparisonSummary) -> Message:
    codes = [problem.code for problem in summary.problem_details]
    return HuntNote.PAIR_INCONCLUSIVE.message(summary.headline, problems=codes)


def mode_not_judged(failure: str = "", **data: object) -> Message:
    return HuntNote.NOT_JUDGED.message(f"{_NOT_JUDGED}{failure and ': '}{failure}.", **data)


def mode_ended_early(step: int) -> Message:
    return mode_not_judged(f"its runs ended before step {step}", step=step)


def mode_does_not_fix(first: Finding) -> Message:
    where = "" if first.module is None else f", in {module_words(first.model, first.module)}"
    text = f"Deterministic mode does not fix it: the runs part at step {first.step}{where}."
    return HuntNote.NOT_FIXED.message(text, step=first.step, module=first.module)


def mode_fixes(steps: int, *, is_rare: bool) -> Message:
    proof = f"two runs are identical in {count(steps, 'step')}"
    if is_rare:
        text = f"Deterministic mode may fix it: {proof}, but some pairs matched without it too."
        return HuntNote.MAYBE_FIXED.message(text, steps=steps)
    return HuntNote.FIXED.message(f"Deterministic mode fixes it: {proof}.", steps=steps)


def mode_raises(op: str, log: str) -> list[Message]:
    raises = f"Deterministic mode raises: {op} does not have a deterministic implementation."
    advice = f"Replace that op; {log} has the traceback."
    return [
        HuntNote.RAISES.message(raises, op=op),
        HuntNote.REPLACE_OP.message(advice, op=op, log=log),
    ]


def mode_cost(plain: list[float], deterministic: list[float]) -> Message:
    before, after = _medians(plain, deterministic) or (None, None)
    text = step_cost(plain, deterministic)
    return HuntNote.COST.message(text, seconds_with=after, seconds_without=before)


def _medians(*times: list[float]) -> list[float]:
    """Of the steps that all runs timed. Empty if those are too few."""
    steps = min(map(len, times))
    return [median(each[:steps]) for each in times] if steps >= LEAST_TIMED_STEPS else []


def step_cost(plain: list[float], deterministic: list[float]) -> str:
    """The cost in a sentence, from the step times of two runs that were recorded alike."""
    if not (medians := _medians(plain, deterministic)):
        return "Its cost in step time is unknown: the runs have too few steps to time."
    (before, after), steps = medians, min(len(plain), len(deterministic))
    middles = [quantiles(each[:steps], method="inclusive") for each in (plain, deterministic)]
    overlap = max(low for low, _, _ in middles) <= min(high for _, _, high in middles)
    if after <= before:  # a busy machine can slow either run, so no speed-up is claimed
        cost = "Its cost in step time is too small to see"
    else:
        doubt = ", which is within the noise" if overlap else ""
        cost = f"Its cost in step time is {after / before - 1:+.0%}{doubt}"
    return (
        f"{cost}: {_duration(after)} with it and {_duration(before)} without "
        f"(medians of {steps:,} steps, one run each, at layer level)."
    )


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def how_to_keep_mode(guarantee: Guarantee, line: Setting, added: Mapping[str, Setting]) -> Message:
    """`line` turns the mode off, and `added` are the variables that the script cannot set."""
    remove = f", and remove the call at {line} that turns it off" if line else ""
    named = "" if guarantee is Guarantee.RERUN else f'guarantee="{guarantee.value}"'
    advice = f"To keep it, call `recorder.deterministic({named})` first in the script{remove}."
    if variables := " ".join(f"{name}={value}" for name, value in added.items()):
        advice += f" These runs also had `{variables}`, which must be set before Python starts."
    return HuntNote.HOW_TO_KEEP.message(advice, overruled_at=line, environment=added)


def agreed_by_luck(*, is_later: bool) -> Message:
    pairs = "a later pair" if is_later else "some pairs"
    text = f"{pairs} agreed with nothing changed, so agreeing after a change may be luck"
    return HuntNote.AGREED_BY_LUCK.message(f"{_NOT_PROVEN}: {text}.")


def not_proven(
    suspects: Mapping[str, Sequence[Change]], pairs: int, *, is_out_of_budget: bool
) -> Message:
    text = _NOT_PROVEN
    if is_out_of_budget:
        text += f" in {count(2 * pairs, 'run')}; `--experiments` allows more."
    else:
        text += "." if pairs else ": the traces name nothing to change from outside."
    for name, changes in suspects.items():
        text += f" {_SUSPECTS[name]}: {changes_words(changes, '; ')}." if changes else ""
    data = {name: [*map(change_message, changes)] for name, changes in suspects.items()}
    return HuntNote.NOT_PROVEN.message(text, out_of_budget=is_out_of_budget, **data)
