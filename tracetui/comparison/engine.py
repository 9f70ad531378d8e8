"""The entry point: traces in, one result out, and the status of every step in it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from tracetui.job.traces import Trace
from tracetui.store.progress import Progress, share, silent
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Level
from tracetui.trace.selections import Window

from .equivalence.request import EquivalenceRequest
from .replays import disagreed, steps_with_mismatches
from .result import RankRole, Status, Stretch, Verdict, status_code, stretches_of
from .shared_steps import held_by
from .step.align import Pair, align
from .step.events import events_of
from .step.joined import with_steps_joined
from .step.unplaced import has_master_weights, older_side
from .verdict.one_run import check_run
from .verdict.result import ComparisonResult
from .verdict.rounding import judge_rounding
from .verdict.two_runs import compare_runs, compare_starting_states

_TENSOR = attrgetter("kind", "phase", "module", "name")
_STATUS_OF_START = {
    Verdict.IDENTICAL: Status.EQUAL,
    Verdict.DIVERGED: Status.ORIGIN,
    Verdict.INCONCLUSIVE: Status.UNREADABLE,
}


def compare_traces(
    a: Trace,
    b: Trace | None = None,
    *,
    steps: Window | None = None,
    ignore: Sequence[str] = (),
    verify: bool = False,
    guarantee: Guarantee | None = None,
    noise: Sequence[Trace] = (),
    maps: Sequence[str] = (),
    progress: Progress = silent,
) -> ComparisonResult:
    files = [*a.ranks.values(), *(b.ranks.values() if b else ())]
    for at, trace in enumerate(files if verify else ()):
        trace.verify(share(progress, at, len(files)))
    recorded = (each.header.guarantee for each in reversed(files))
    guarantee = guarantee or next(filter(None, recorded), None)
    is_bitwise = guarantee is not Guarantee.EQUIVALENT
    if (noise or maps) and (is_bitwise or b is None):
        option = "--noise" if noise else "--map"
        raise TraceError(f"{option} is for two traces under --guarantee equivalent")
    if b is None:
        return check_run(a, steps)
    for side in (a, b) if is_bitwise else ():
        if any(each.header.jitter is not None for each in side.ranks.values()):
            raise TraceError(
                f"{side.path} cannot be compared bit for bit: --jitter changed the bits of its "
                "run. It is for --noise, under --guarantee equivalent"
            )
    if guarantee is Guarantee.RESHARD:
        return compare_starting_states(a, b, ignore)
    a, b = _in_steps_of(a, b), _in_steps_of(b, a)
    result = compare_runs(a, b, steps, ignore, guarantee, progress)
    if is_bitwise or result.verdict is Verdict.IDENTICAL:
        return result
    return judge_rounding(result, EquivalenceRequest(noise, maps, steps, ignore), progress)


def _in_steps_of(trace: Trace, other: Trace) -> Trace:
    """A trace of the first release, with the steps that a later one counts."""
    later = other.first_rank
    if older_side(trace.first_rank, later) != "A" or not len(later.index):
        return trace
    if (step := later.get(int(later.index["step"][0]))) is None or not has_master_weights(step):
        return trace
    return replace(trace, ranks={at: with_steps_joined(each) for at, each in trace.ranks.items()})


def stretches(result: ComparisonResult, rank: int) -> tuple[Stretch, ...]:
    """Every step of either run, in order, with consecutive steps of one status folded."""
    if result.resharding is not None:
        step = result.resharding.diff.number
        return (Stretch(step, step + 1, _STATUS_OF_START[result.verdict]),)
    if rank in result.rank_diffs:
        return result.rank_diffs[rank].stretches()
    status = Status.ONLY_A if rank in result.a.ranks else Status.ONLY_B
    trace, offset = _side(result, rank, status)
    steps = held_by(trace, result.window, offset).steps
    if result.b is not None:
        return stretches_of(steps, np.full(len(steps), status_code(status)))
    failed = steps_with_mismatches(trace)
    origins = (group for group in result.rank_groups if group.role is RankRole.ORIGIN)
    if result.place and any(rank in group.ranks for group in origins):
        failed.append(result.place.step)
    if result.recomputation and result.recomputation.place.rank == rank:
        failed.append(result.recomputation.place.step)
    codes = status_code(Status.ORIGIN), status_code(Status.RECORDED)
    return stretches_of(steps, np.where(np.isin(steps, failed), *codes))


def one_sided_step(
    result: ComparisonResult, number: int, rank: int, status: Status
) -> tuple[Level, list[Pair], Callable[[Pair], Status]]:
    """A step that only one run has, and the status of its records. Raises DamagedStep."""
    trace, offset = _side(result, rank, status)
    step, mismatch = trace.read(number - offset), result.replica_mismatch
    events = events_of(trace, step)

    def status_of(pair: Pair) -> Status:
        if mismatch is not None and number == mismatch.step:
            failed = _TENSOR(pair.record) == _TENSOR(mismatch.record)
        elif result.recomputation and number == result.recomputation.place.step:
            failed = pair.record == result.recomputation.values[1].event.record
        else:
            failed = disagreed(pair.record)
        return Status.RECORDED if status is Status.ORIGIN and not failed else status

    pairs = align([], events) if status is Status.ONLY_B else align(events, [])
    return step.level, pairs, status_of


def _side(result: ComparisonResult, rank: int, status: Status) -> tuple[RankTrace, int]:
    if status is Status.ONLY_B and result.b is not None:
        return result.b.ranks[rank], result.coverage.offset
    return result.a.ranks[rank], 0
