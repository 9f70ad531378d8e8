"""The wording of evidence about what a run ends with and what it saves."""

from .templates import Wording, WordingTable

_MARK = "To find the step in which it begins to differ, mark it in every step."

WORDING: WordingTable = {
    "final-tensor-in-one-run": Wording(
        "Only in {side} does {record.model} end with {record:name}",
        "Add or replace the same modules in both runs.",
        "print(model)  # at the end, and compare the two",
    ),
    "final-state-loaded": Wording(
        "In {side}, {record:name} ends as `load_state_dict` at {line} left it"
    ),
    "bits-of-a-step": Wording("{side}'s bits are those that {record:name} starts with"),
    ("bits-of-a-step", "step"): Wording(
        "{side}'s bits are those of {record:name} after step {step}"
    ),
    "other-checkpoint": Wording(
        fix="Make both runs choose the same state. Look at what chooses it, such as a validation "
        "score, a tie between two, the clock, or a file that an earlier run left.",
        snippet='run.mark("score", score)  # where the best so far is chosen',
    ),
    "extra-state-differs": Wording(
        "What `get_extra_state` gives differs. It is read only at the end, so it may have differed "
        "since any step",
        _MARK + " If it holds a time or the like, waive it with --ignore.",
        'run.mark("extra state", module.get_extra_state())',
    ),
    "changed-after-last-read": Wording(
        "{record:name} was equal when a step last read it, and the script changed it afterwards",
        "Look at what follows training, such as averaging, pruning, a cast or a pass in training "
        "mode, and give it the same inputs and seed in both runs.",
        'run.mark("before", model)  # between those lines, to find the one',
    ),
    "unfollowed-module-differs": Wording(
        "The script changed or copied the tensors of {record.model} where no step reads them",
        "Look at the code that writes to it, such as an average's, or that chooses when to copy. "
        + _MARK,
        'run.mark("module", module)',
    ),
    ("unfollowed-module-differs", "line"): Wording(
        "The script built or copied {record.model} at {line}, and never called it"
    ),
    "saved-tensor-differs": Wording("The runs part in {record}"),
    "tensor-outside-modules": Wording(
        "No module or optimizer differs, so the script computes it apart from them",
        "Look at the code that writes to it, such as an average's. " + _MARK,
        "run.mark({record.name!r}, tensor)",
    ),
}
