"""What stands between "no difference was found" and `identical`."""

from collections.abc import Iterator

import numpy as np

from tracetui.comparison.rank import RankDiff
from tracetui.comparison.shared_steps import broke_off
from tracetui.comparison.step.align import align
from tracetui.comparison.step.events import as_starting_state
from tracetui.job.traces import Trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import CaveatKind, EndKind
from tracetui.trace.records import Kind, Step
from tracetui.trace.window import Window

from ..words import count, span_words
from .rank_words import ranks_words


def ending_words(trace: RankTrace) -> str:
    ending = trace.ending
    if ending is None:
        return "cut short"
    return {
        EndKind.FINISHED: f"finished with {ending.detail}" if ending.detail else "finished",
        EndKind.MAX_STEPS: "stopped by --max-steps",
        EndKind.DIVERGED: "stopped by --stop-on-divergence",
        EndKind.SIGNAL: f"was ended by {ending.detail}",
        EndKind.EXCEPTION: f"raised {ending.detail}",
        EndKind.RECORDER_FAILED: "recording failed",
    }[ending.kind]


def missing_ranks(side: str, trace: Trace) -> Iterator[str]:
    for text in trace.damage:
        yield f"{side}: {text}"
    if absent := [rank for rank in range(trace.world_size) if rank not in trace.ranks]:
        yield f"{side} has no trace of {ranks_words(absent)}."


def losses(side: str, trace: RankTrace) -> Iterator[str]:
    """What is missing from one rank's file."""
    for text in trace.damage:
        yield f"{side} is damaged: {text[:1].lower()}{text[1:].rstrip('.')}."
    last = trace.last_step
    after = "before any step was written" if last is None else f"after step {last}"
    if trace.ending is None:
        yield f"{side} is cut short {after}: it was killed, or is still running."
    elif trace.ending.kind is EndKind.RECORDER_FAILED:
        yield f"The recording of {side} stopped {after}: {trace.ending.detail}."


def caveats(side: str, trace: RankTrace, kind: CaveatKind) -> Iterator[str]:
    lead = {
        CaveatKind.UNSEEN: f"Not seen in {side}:",
        CaveatKind.UNREAD: f"In {side},",
        CaveatKind.PERTURBED: f"{side} may be perturbed by the recording:",
    }[kind]
    return (f"{lead} {caveat.text}." for caveat in trace.caveats if caveat.kind is kind)


def holds_whole(diff: RankDiff, window: Window | None) -> bool:
    """Whether --steps names a range that both sides hold, so that nothing outside it matters."""
    if window is None or window[1] is None:
        return False
    return len(diff.compared) == window[1] - window[0]


def gaps(diff: RankDiff, a: str, b: str, window: Window | None) -> Iterator[str]:
    """Steps that a proof needs, and that one side lacks."""
    steps_a, steps_b = diff.shared.a.complete_steps, diff.shared.b.complete_steps
    if not len(steps_a) or not len(steps_b):
        empty = [side for side, steps in ((a, steps_a), (b, steps_b)) if not len(steps)]
        inside = "" if window is None else " inside --steps"
        yield f"{' and '.join(empty)} {'holds' if len(empty) == 1 else 'hold'} no step{inside}."
        return
    start, stop = max(steps_a[0], steps_b[0]), min(steps_a[-1], steps_b[-1]) + 1
    if start >= stop:
        yield (
            f"No step is in both: {a} holds {span_words(steps_a[0], steps_a[-1], len(steps_a))}, "
            f"and {b} {span_words(steps_b[0], steps_b[-1], len(steps_b))}."
        )
        return
    if steps_a[-1] != steps_b[-1]:
        yield (
            f"{a} ends at step {steps_a[-1]} and {b} at step {steps_b[-1]}; "
            f"`--steps {start}:{stop}` compares what both hold."
        )
    else:
        yield from _loose_ends(diff, a, b, window, f"{start}:{stop}")
    lost = int(stop - start) - int(np.count_nonzero(diff.compared < stop))
    if lost:
        yield f"{count(lost, 'step')} of {a} or {b} could not be compared."
    if not diff.has_proof and not lost:
        yield f"{a} and {b} have no tensor in common."


def _loose_ends(diff: RankDiff, a: str, b: str, window: Window | None, held: str) -> Iterator[str]:
    """After the last update, an eval pass on one side is a note. Anything more is unmatched."""
    if (
        window is not None
        and window[1] is not None
        and window[1] <= diff.compared.max(initial=0) + 1
    ):
        return
    sides = (a, diff.a), (b, diff.b)
    passes = [_backward_passes_left(trace) for _, trace in sides]
    for at, (side, trace) in enumerate(sides):
        other = sides[1 - at][1]
        has_raised = trace.ending is not None and broke_off(trace)
        if has_raised:
            yield (
                f"{side} {ending_words(trace)} after the last step that both finished; "
                f"`--steps {held}` compares what both hold."
            )
        elif passes[at] > passes[1 - at]:
            yield f"{side} went on training after the last step that both finished."
        elif other.index["complete"][-1] and _changed_state_after_its_steps(trace):
            yield f"{side} changed its state after the last step that both finished."


def _last_part(trace: RankTrace, back: int = 1) -> Step | None:
    if trace.index["complete"][-1] or len(trace.index) < back:
        return None
    return trace.get(int(trace.index["step"][-back]))


def _backward_passes_left(trace: RankTrace) -> int:
    step = _last_part(trace)
    return sum(record.kind is Kind.LOSS for record in step.records) if step else 0


def _changed_state_after_its_steps(trace: RankTrace) -> bool:
    after, before = _last_part(trace), _last_part(trace, back=2)
    if after is None or before is None:
        return False
    pairs = align(as_starting_state(trace, before), as_starting_state(trace, after))
    return any(a.slot.name != "unsaved buffer" for pair in pairs for a, _ in pair.differing)
