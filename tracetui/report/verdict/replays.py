"""What --replay found: the self-check that gives one trace alone a verdict."""

from tracetui.diagnose.hazards import STRICT_MODE, Call, Mode, advice, hazard_of, rows_for
from tracetui.diagnose.result import CauseKind, Confidence
from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import Level, Record
from tracetui.trace.replays import REPLAY_SLOT, UnstableOp

from ..summary import Cause, Cell, Finding, Row, Unstable
from ..value_rows import kept_difference
from ..words import count, type_words

MOST_STEPS_READ = 200


def disagreed(record: Record) -> bool:
    return any(slot.name == REPLAY_SLOT for slot in record.outputs)


def steps_caught(trace: RankTrace) -> list[int]:
    """The steps in which an op disagreed with its replay."""
    unstable = trace.replays.unstable if trace.replays else ()
    caught = {each.first_step for each in unstable}
    replayed = trace.index["step"][trace.index["level"] == Level.KERNEL]
    for number in replayed[:MOST_STEPS_READ].tolist() if unstable else ():
        if (step := trace.get(number)) and any(map(disagreed, step.records)):
            caught.add(number)
    return sorted(caught)


def unstable_ops(side: str, trace: Trace, offset: int = 0) -> list[Unstable]:
    found = [
        Unstable(side, _finding(each, op, rank, offset), op.calls, op.mismatches)
        for rank, each in trace.ranks.items()
        for op in (each.replays.unstable if each.replays else ())
    ]
    return sorted(found, key=lambda each: each.finding.step)


def replayed_calls(trace: Trace) -> int:
    """0 unless every rank replayed something."""
    calls = [each.replays.calls if each.replays else 0 for each in trace.ranks.values()]
    return sum(calls) if all(calls) else 0


def skipped_note(side: str, trace: Trace) -> list[str]:
    names = sorted({n for t in trace.ranks.values() if t.replays for n in t.replays.skipped})
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return [f"Not replayed in {side}: {', '.join(names[:5])}{more}."] if names else []


def proven_race(unstable: Unstable, call: Call | None = None) -> Cause:
    op, source = unstable.finding.op or "", unstable.finding.source
    evidence = (
        f"Run twice on the same inputs, {op}{f' at {source}' if source else ''} gave two results "
        f"in {unstable.mismatches:,} of {count(unstable.calls, 'call')}."
    )
    return Cause(CauseKind.NONDETERMINISTIC_OP, Confidence.SHOWN, evidence, *race_fix(op, call))


def race_fix(op: str, call: Call | None) -> tuple[str, str]:
    """For an op that was seen to race. Without the call, only its name can be looked up."""
    repro = "tracetui repro TRACE -o repro"
    if call is None:
        rows = rows_for(op)
        row = rows[0] if len({each.remedy for each in rows}) == 1 else None
    else:
        row = hazard_of(call)
    if row is not None:
        return advice(row, call.mode if call else Mode.OFF)
    if call is not None and call.mode is Mode.ON:
        return "It ran under deterministic mode: replace the op, or suspect the device.", repro
    if not op.startswith("aten.") and not rows_for(op):
        return "Deterministic mode may not reach this kernel: look for atomics in it.", repro
    return "Turn on deterministic mode before training.", STRICT_MODE


def _finding(trace: RankTrace, op: UnstableOp, rank: int, offset: int) -> Finding:
    rows: tuple[Row, ...] = ()
    if op.results is not None:
        a, b = (Cell(type_words(key.dtype, key.shape), f"{key.digest:016x}") for key in op.results)
        difference = kept_difference(trace, op.results[0], trace, op.results[1])
        rows = (Row(op.tensor, True, a, b, True, difference),)
    return Finding(
        step=op.first_step + offset,
        rank=rank,
        phase=op.phase,
        model=op.model,
        module=op.module,
        tensor=op.tensor,
        op=op.op,
        kernels=_kernels(trace, op),
        source=op.source,
        inputs_match=True,
        healed=False,
        explanation=f"{op.op} ran twice on the same inputs, and its results differ.",
        rows=rows,
    )


def _kernels(trace: RankTrace, op: UnstableOp) -> tuple[str, ...]:
    step = trace.get(op.first_step)
    for record in step.records if step else ():
        if (record.name, record.module) == (op.op, op.module) and disagreed(record):
            return tuple(kernel.name for kernel in record.kernels)
    return ()
