"""What `--against` says while the run trains. The recorder imports this.

One rank's live check cannot tell an origin, so it names the first record that differs.
"""

from tracetui.comparison.live import LiveDifference, Obstacle
from tracetui.trace.records import Kind, Phase

from .words import module_words, subject

# Where a record's `subject` alone would not say which of its tensors differs.
_TENSORS = {
    Kind.OPTIMIZER_STATE: "the optimizer's state of {subject}",
    Kind.BATCH: "the batch",
    Kind.INPUT: "an input of {subject}",
    Kind.OUTPUT: "an output of {subject}",
    Kind.GRAD_OUTPUT: "the gradient that enters {subject}",
    Kind.GRAD_INPUT: "the gradient that leaves {subject}",
    Kind.GRAD_PARAMETER: "the gradient of {subject}",
    Kind.GRADIENT: "the gradient of {subject}",
    Kind.UPDATE: "the update of {subject}",
    Kind.FINAL: "the final state of {subject}",
    Kind.OP: "an input of {subject} in {module}",
}
# "It" is the golden trace.
OBSTACLES = {
    Obstacle.DAMAGED_START: "it is damaged where this run may start",
    Obstacle.UNKNOWN_START: "this run resumes from a state that is not in it; give --first-step",
    Obstacle.NO_SHARED_STEPS: "no step is in both",
    Obstacle.RESHARD: "under `reshard`, only the finished traces can be compared",
    Obstacle.RANK_MISSING: "it holds no step of rank {rank}",
    Obstacle.WORLD_SIZES_DIFFER: "its world size is {theirs}, and this run's {ours}",
    Obstacle.CHILD_NOT_RECORDED: "its release may not have recorded this child process",
}


def difference_words(found: LiveDifference, golden: str, *, stops: bool) -> str:
    record = found.record
    tensor = _TENSORS.get(record.kind, "{subject}").format(
        subject=subject(record), module=module_words(record.model, record.module)
    )
    theirs = "" if found.golden_step == found.step else f"step {found.golden_step} of "
    text = f"step {found.step} differs from {theirs}{golden}, first in {tensor}"
    if record.phase is Phase.INIT:
        text += " as the run starts"
    if found.unread_steps:
        text += f"; it may have begun from step {found.step - found.unread_steps} on"
    return text + "; stopping" * stops


def obstacle_words(obstacle: Obstacle, **data: int) -> str:
    return OBSTACLES[obstacle].format(**data)
