"""Try deterministic mode: whether it ends the divergence, and what it costs."""

from statistics import median, quantiles

from tracetui.comparison.result import Verdict
from tracetui.report.summary import Message
from tracetui.report.words import count, module_words
from tracetui.trace.metadata import Guarantee

from .process import is_error_line, last_lines, show_tail
from .runs import CheckpointReused, HuntNote, HuntRun, PairRunner, RunFailed, RunPair

NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"
OVERRULED_KEY = "overruled.torch.deterministic_algorithms"
READ_AT_START = ("PYTHONHASHSEED", "OMP_NUM_THREADS")
LEAST_TIMED_STEPS = 4
_NOT_JUDGED = "Deterministic mode could not be judged"


def try_deterministic(
    pairs: PairRunner, plain: RunPair, step: int, *, is_rare: bool = False
) -> list[Message]:
    """The result as notes, of which the first is the answer."""
    not_judged = HuntNote.NOT_JUDGED.message
    try:
        pair = pairs.run(until=pairs.well_past(step), deterministic=True)
    except CheckpointReused as error:
        return [not_judged(f"{_NOT_JUDGED}."), error.note()]
    except RunFailed as error:
        return _failure(error)
    summary, compared = pair.summary, pair.summary.compared
    if first := pair.first:
        where = "" if first.module is None else f", in {module_words(first.model, first.module)}"
        text = f"Deterministic mode does not fix it: the runs part at step {first.step}{where}."
        return [HuntNote.NOT_FIXED.message(text, step=first.step, module=first.module)]
    if summary.verdict is not Verdict.IDENTICAL:
        codes = [problem.code for problem in summary.problem_details]
        why = HuntNote.PAIR_INCONCLUSIVE.message(summary.headline, problems=codes)
        return [not_judged(f"{_NOT_JUDGED}."), why]
    if compared.last_step is None or compared.last_step < step:
        return [not_judged(f"{_NOT_JUDGED}: its runs ended before step {step}.", step=step)]
    proof = f"two runs are identical in {count(compared.steps, 'step')}"
    code, text = HuntNote.FIXED, f"fixes it: {proof}"
    if is_rare:
        code = HuntNote.MAYBE_FIXED
        text = f"may fix it: {proof}, but some pairs matched without it too"
    times = plain.a.step_seconds(), pair.a.step_seconds()
    before, after = _medians(*times) or (None, None)
    return [
        code.message(f"Deterministic mode {text}.", steps=compared.steps),
        HuntNote.COST.message(step_cost(*times), seconds_with=after, seconds_without=before),
        _how_to_keep_it(plain.a, pair.a, summary.guarantee),
    ]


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


def _how_to_keep_it(plain: HuntRun, deterministic: HuntRun, guarantee: Guarantee) -> Message:
    ranks = plain.first_rank, deterministic.first_rank
    before, after = (rank.fingerprint if rank else {} for rank in ranks)
    line = after.get(OVERRULED_KEY)
    remove = f", and remove the call at {line} that turns it off" if line else ""
    named = "" if guarantee is Guarantee.RERUN else f'guarantee="{guarantee.value}"'
    advice = f"To keep it, call `recorder.deterministic({named})` first in the script{remove}."
    # `--deterministic` set these, and a call inside the script is too late for them.
    added = {
        name: value
        for name in READ_AT_START
        if (value := after.get(f"env.{name}")) is not None and before.get(f"env.{name}") is None
    }
    if variables := " ".join(f"{name}={value}" for name, value in added.items()):
        advice += f" These runs also had `{variables}`, which must be set before Python starts."
    return HuntNote.HOW_TO_KEEP.message(advice, overruled_at=line, environment=added)


def _failure(error: RunFailed) -> list[Message]:
    """PyTorch's refusal to run an op reaches the hunt only as text in the run's log."""
    log = error.run.log
    refusals = (x for x in last_lines(log) if NO_DETERMINISTIC_KERNEL in x and is_error_line(x))
    if (refusal := next(refusals, None)) is None:
        show_tail(log)
        return [HuntNote.NOT_JUDGED.message(f"{_NOT_JUDGED}: {error}.", **error.data)]
    op = refusal.partition(NO_DETERMINISTIC_KERNEL)[0].rpartition(": ")[2].strip()
    raises = f"Deterministic mode raises: {op} {NO_DETERMINISTIC_KERNEL}."
    advice = f"Replace that op; {log} has the traceback."
    replace = HuntNote.REPLACE_OP.message(advice, op=op, log=str(log))
    return [HuntNote.RAISES.message(raises, op=op), replace]
