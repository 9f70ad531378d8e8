"""Try deterministic mode: whether it ends the divergence, and what it costs."""

from statistics import median, quantiles

from tracetui.comparison.result import Verdict
from tracetui.report.words import count, module_words
from tracetui.trace.metadata import Guarantee

from .leftovers import first_rank
from .pairs import Pair, Pairs, PickedUp, RunFailed
from .progress import is_error_line, last_lines, show_tail
from .runs import Run

NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"
OVERRULED_KEY = "overruled.torch.deterministic_algorithms"
READ_AT_START = ("PYTHONHASHSEED", "OMP_NUM_THREADS")
LEAST_TIMED_STEPS = 4


def try_deterministic(pairs: Pairs, plain: Pair, step: int, *, is_rare: bool = False) -> list[str]:
    """The result in sentences, of which the first is the answer."""
    try:
        pair = pairs.run(until=pairs.horizon(step), deterministic=True)
    except PickedUp as error:
        return ["Deterministic mode could not be judged.", str(error)]
    except RunFailed as error:
        return _failure(error)
    if pair.first is not None:
        first = pair.first
        where = "" if first.module is None else f", in {module_words(first.model, first.module)}"
        return [f"Deterministic mode does not fix it: the runs part at step {first.step}{where}."]
    compared = pair.summary.compared
    if pair.summary.verdict is not Verdict.IDENTICAL:
        return ["Deterministic mode could not be judged.", pair.summary.headline]
    if compared.last_step is None or compared.last_step < step:
        return [f"Deterministic mode could not be judged: its runs ended before step {step}."]
    proof = f"two runs are identical in {count(compared.steps, 'step')}"
    return [
        f"Deterministic mode may fix it: {proof}, but some pairs matched without it too."
        if is_rare
        else f"Deterministic mode fixes it: {proof}.",
        step_cost(plain.a.step_seconds(), pair.a.step_seconds()),
        _how_to_keep_it(plain.a, pair.a, pair.summary.guarantee),
    ]


def step_cost(plain: list[float], deterministic: list[float]) -> str:
    """From the same steps of two runs that were recorded alike."""
    steps = min(len(plain), len(deterministic))
    if steps < LEAST_TIMED_STEPS:
        return "Its cost in step time is unknown: the runs have too few steps to time."
    plain, deterministic = plain[:steps], deterministic[:steps]
    before, after = median(plain), median(deterministic)
    middles = [quantiles(each, method="inclusive") for each in (plain, deterministic)]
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


def _how_to_keep_it(plain: Run, run: Run, guarantee: Guarantee) -> str:
    rank = first_rank(run)
    line = rank.fingerprint.get(OVERRULED_KEY) if rank else None
    remove = f", and remove the call at {line} that turns it off" if line else ""
    named = "" if guarantee is Guarantee.RERUN else f'guarantee="{guarantee.value}"'
    advice = f"To keep it, call `recorder.deterministic({named})` first in the script{remove}."
    if added := _added_variables(plain, run):
        advice += f" These runs also had `{added}`, which must be set before Python starts."
    return advice


def _added_variables(plain: Run, deterministic: Run) -> str:
    """Those that `--deterministic` set, and that a call inside the script is too late for."""
    before, after = (
        rank.fingerprint if (rank := first_rank(run)) else {} for run in (plain, deterministic)
    )
    return " ".join(
        f"{name}={value}"
        for name in READ_AT_START
        if (value := after.get(f"env.{name}")) is not None and before.get(f"env.{name}") is None
    )


def _failure(error: RunFailed) -> list[str]:
    lines = last_lines(error.run.log)
    refusal = next((x for x in lines if NO_DETERMINISTIC_KERNEL in x and is_error_line(x)), None)
    if refusal is None:
        show_tail(error.run.log)
        return [f"Deterministic mode could not be judged: {error}."]
    op = refusal.partition(NO_DETERMINISTIC_KERNEL)[0].rpartition(": ")[2].strip()
    return [
        f"Deterministic mode raises: {op} {NO_DETERMINISTIC_KERNEL}.",
        f"Replace that op; {error.run.log} has the traceback.",
    ]
