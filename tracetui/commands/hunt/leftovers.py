"""Notice a run that went on from an earlier run's checkpoint instead of starting over."""

from collections.abc import Sequence

from tracetui.comparison.resume import find_resume
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.records import Kind, Phase

from .runs import Run

ADVICE = (
    "Give each run its own output folder, such as $TRACETUI_HUNT/out-$TRACETUI_RUN, "
    "or turn resuming off."
)


def picked_up(run: Run, earlier: Sequence[Run]) -> str | None:
    """What shows that it did, in a sentence. `earlier` are the runs that it should start like."""
    if not earlier:
        return None
    subject = run.name.replace("run", "Run", 1)
    if not run.steps:
        if run.code != 0:
            return None
        return (
            f"{subject} took no step, although run {earlier[0].number} took {earlier[0].steps:,}: "
            "most likely it picked up that run's last checkpoint."
        )
    for other in reversed(earlier):
        ours, theirs = first_rank(run), first_rank(other)
        if ours is None or theirs is None:
            continue
        resume = find_resume(theirs, ours)
        done = int(ours.index["step"][0]) + resume.offset - int(theirs.index["step"][0])
        if done > 0 and not resume.by_batches:
            return (
                f"{subject} picked up a checkpoint of run {other.number}: it starts from the "
                f"state that run had after step {int(theirs.index['step'][done - 1])}."
            )
    if starts_trained(run) and not starts_trained(earlier[0]):
        return (
            f"{subject} starts with optimizer state, and run {earlier[0].number} had none: "
            "most likely it picked up a checkpoint."
        )
    return None


def first_rank(run: Run) -> RankTrace | None:
    rank = run.trace.first_rank if run.trace else None
    return rank if rank is not None and len(rank.index) else None


def starts_trained(run: Run) -> bool:
    rank = first_rank(run)
    step = rank.get(int(rank.index["step"][0])) if rank else None
    records = step.records if step else ()
    starting = (record for record in records if record.phase is Phase.INIT)
    return any(record.kind is Kind.OPTIMIZER_STATE and record.outputs for record in starting)
