"""The wording of evidence about what ran and in which mode, and of an unexplained origin."""

from tracetui.diagnose.facts import Facts
from tracetui.diagnose.result import Evidence
from tracetui.diagnose.rules import control_flow, modes, unknown
from tracetui.trace.records import Kind, Record, Role

from ..words import module_words, subject, type_words
from .record_again import closer_look
from .wording import SORT_SETS, Wording, listed, placed, setting_words

_FORMULAS = "Run the same code: formulas that are equal on paper round differently."
_BUFFERS = {True: "running statistics", False: "buffers"}


def word_mode(evidence: Evidence) -> Wording | None:
    match evidence:
        case modes.ModesDiffer(record, a_is_training, eval_pass):
            ours, theirs = ("training", "eval") if a_is_training else ("eval", "training")
            text = f"{subject(record)} ran in {ours} mode in A and in {theirs} mode in B."
            if eval_pass:
                text += f" {placed(eval_pass)} was in eval mode in both."
                return _left_training(text, subject(record), eval_pass)
            fix = "Switch to eval mode for every validation pass, and back after it."
            return Wording(text, fix, "model.eval()\n...  # validate\nmodel.train()")
        case modes.ExtraPass(record, side, are_statistics, inner):
            mode = f"in eval mode, but {subject(inner)} was in training" if inner else "in training"
            text = (
                f"Only {side} ran {placed(record)}. It was {mode} mode, so the pass updated "
                f"{_BUFFERS[are_statistics]}, even under `no_grad`."
            )
            if inner:
                return _left_training(text, subject(inner), record)
            snippet = f"model.eval()\n...  # {record.source}\nmodel.train()"
            return Wording(text, "Switch to eval mode for that pass.", snippet)
        case modes.ExtraEvalPass(record, side, module):
            text = (
                f"Only {side} ran {placed(record)}. It was in eval mode, but the running "
                f"statistics of {module} differ, so suspect that this module was left in training "
                "mode."
            )
            return _left_training(text, module, record)
        case modes.ExtraRecomputation(record, side, are_statistics):
            module = subject(record)
            return Wording(
                f"Only {side} ran {module} again in backward, as activation checkpointing does. "
                f"It was in training mode, so it updated its {_BUFFERS[are_statistics]} twice.",
                f"Checkpoint the same modules in both runs, or keep {module} out of the "
                "checkpointed part.",
                "checkpoint(block, x, use_reentrant=False)  # in both runs, or in neither",
            )
    return None


def _left_training(text: str, module: str, eval_pass: Record) -> Wording:
    """With the advice for a module that trains inside a model in eval mode."""
    return Wording(
        text,
        f"Switch {module} to eval mode too for that pass: look for a `train()` call after "
        "`model.eval()`, an override of `train`, or a module that the model does not register.",
        "model.eval()\nassert not any(module.training for module in model.modules())\n"
        f"...  # {eval_pass.source or 'validate'}\nmodel.train()",
    )


def word_path(evidence: Evidence, facts: Facts) -> Wording | None:
    match evidence:
        case control_flow.InputsReordered(record, seed):
            text = f"{placed(record)} got the same tensors in another order, and sums follow "
            text += "the order."
            fix = "Loop over a list, and not over a set: its order changes with the process."
            return Wording(f"{text} {setting_words(seed)}." if seed else text, fix, SORT_SETS)
        case control_flow.ExtraReduction(record, side):
            return Wording(
                f"Only {side} has {placed(record)} here, so the sums take another order.",
                "Reduce after the same microbatches in both runs.",
                "with model.no_sync():\n    ...  # each microbatch but the last",
            )
        case control_flow.PathsDiffer():
            return _paths(evidence, facts)
        case control_flow.WritersDiffer(record, tensor):
            a, b = placed(evidence.a), placed(evidence.b)
            makers = f"another result of {a}" if a == b else f"{a} in A, and {b} in B"
            snippet = f"# {record.source}: pass the same tensors, in the same order, in both runs"
            return Wording(f"{tensor} of {placed(record)} comes from {makers}.", _FORMULAS, snippet)
    return None


def _paths(found: control_flow.PathsDiffer, facts: Facts) -> Wording:
    record, other, fix = found.record, found.counterpart, _FORMULAS
    text = f"Only {found.side} ran {placed(record)}"
    if record.kind is Kind.GRAD_INPUT:
        module = module_words(record.model, record.module)
        text = f"The backward graphs of {module} differ, though its results are equal."
    elif other is None:
        text, fix = f"{text}.", "Run that code in both runs, or in neither."
    elif placed(other) == placed(record):
        text += f" on {_tensors(record)}; the other ran it on {_tensors(other)}."
    else:
        text += f"; the other ran {placed(other)}."
    snippet = f"# {record.source or facts.place.module}: take the same branch in both runs"
    commit = facts.setting("git.commit")
    if commit and all(each and str(each).isalnum() for each in (commit.a, commit.b)):
        snippet = f"git diff {commit.a} {commit.b}"
    if found.code_settings:
        text += f" The code differs ({', '.join(each.key for each in found.code_settings)})."
    elif found.hash_seed:
        text += f" {setting_words(found.hash_seed)}, which changes the order of a set."
    ours, theirs = found.backward_passes
    if ours != theirs:
        text += f" In this step A ran {ours} and B {theirs} backward passes."
        fix = "Step at the same points: look for a skipped step, or other accumulation."
    if found.may_be_lost_state:
        text += f" The branch may rest on a counter or flag that {facts.restored.name} lost."
        fix = "Restore whatever the branch tests, such as the step or the epoch."
        snippet = 'step = checkpoint["step"]  # on resume'
    return Wording(text, fix, snippet)


def _tensors(record: Record) -> str:
    slots = [slot for slot in record.inputs if slot.role is not Role.VALUE] or record.outputs
    return listed(type_words(slot.dtype, slot.shape) for slot in slots)


def word_unknown(evidence: Evidence, facts: Facts) -> Wording | None:
    match evidence:
        case unknown.OpsNotRecorded(is_in_loss):
            text = "The ops here were not recorded in both runs."
            text += " Suspect the labels, or the code that computes the loss." * is_in_loss
            again = closer_look(facts)
            return Wording(text, again.sentence, again.snippet, True)
        case unknown.OlderInput(record):
            text = f"An input of {placed(record)} is older than this step, and differs."
            fix = "Mark that tensor, so that it is compared where it is made."
            return Wording(text, fix, 'run.mark("suspect", tensor)  # in every step')
        case unknown.UntracedPythonValues(record):
            return Wording(
                f"A tensor made from Python or NumPy values at {record.source} differs.",
                "Code outside torch is not recorded. Mark what goes into it, to compare that too.",
                'run.mark("suspect", value)',
            )
        case unknown.ResultDiffers(record):
            text = f"The traces show that {placed(record)} differs, but not why."
            fix = "Replay this step: an op that differs from its own replay is not deterministic."
            return Wording(text, fix, closer_look(facts, replay=True).snippet, True)
        case unknown.NotARace(is_deterministic=True):
            return Wording("It ran under deterministic mode, so no race is assumed.")
        case unknown.NotARace():
            return Wording("It is not known to race on this device, at this size and thread count.")
        case unknown.OtherSettings(keys):
            more = f" and {len(keys) - 3:,} more" if len(keys) > 3 else ""
            return Wording(f"These differ too, and may change bits: {', '.join(keys[:3])}{more}.")
    return None
