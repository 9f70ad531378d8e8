"""The wording of evidence about numbers: hyperparameters, gradients and an op's arguments."""

from tracetui.comparison.step.judgement import full_name
from tracetui.diagnose import arguments
from tracetui.diagnose.arguments import Slip
from tracetui.diagnose.facts import Facts, name_of
from tracetui.diagnose.result import Evidence
from tracetui.diagnose.rules import optimizer, python_values
from tracetui.diagnose.rules.python_values import Variation
from tracetui.trace.vocabulary import split_name, without_ordinal

from ..words import shown, subject
from .wording import Wording, changes_words, placed, save_and_load, setting_words

_SAME_VALUE = "Give both runs the same value."
_SAME_OR_SEEDED = "Give both runs the same constants, and every generator object a seed."
_SUSPECTS = "a generator object or a clock"
_SEEDING = "rng = np.random.default_rng(0)  # or random.Random(0)"
_SLIPS = {
    Slip.STARTED_OVER: "started over",
    Slip.AHEAD: "stepped once too often",
    Slip.BEHIND: "missed a step",
}
_VARIATIONS = {
    Variation.IRREGULAR: "It changes irregularly from step to step",
    Variation.TOO_FEW_STEPS: "It is new in each step (too few are recorded to rule out a schedule)",
    Variation.NEW_TENSOR: "It does so from the first step on, and is new in each step",
}


def word_optimizer(evidence: Evidence) -> Wording | None:
    match evidence:
        case optimizer.HyperparametersDiffer(record, changes):
            return Wording(f"In {record.name}, {changes_words(changes)}.")
        case optimizer.HyperparameterSetApart(group, change, picks_implementation):
            name, value = name_of(change), shown(change[0])
            snippet = f"optimizer.param_groups[{group}][{name!r}] = {value}"
            if split_name(name).path:
                snippet = f"# give {name} the value {value} in both runs"
            text = "The implementations round differently." if picks_implementation else ""
            return Wording(text, _SAME_VALUE, snippet)
        case optimizer.ScheduleNotRestored(may_be_rebuilt):
            other = ", or was built with other settings, such as its length" * may_be_rebuilt
            return Wording(
                f"The schedule was not restored{other}.",
                "Restore the scheduler: build it, then load it, and load the optimizer after that.",
                f'{save_and_load("scheduler")}\noptimizer.load_state_dict(checkpoint["optimizer"])',
            )
        case optimizer.GroupsNotRestored():
            fix = (
                "Restore the optimizer's groups, and whatever sets this value, such as a scheduler."
            )
            return Wording("", fix, save_and_load("optimizer"))
        case optimizer.OptimizersDiffer(a, b):
            snippet = f"optimizer = torch.optim.{without_ordinal(a)}(model.parameters())"
            return Wording(f"A steps {a}, and B {b}.", "Use one optimizer.", snippet)
        case optimizer.GroupingDiffers(setting):
            return Wording(
                f"The parameters are grouped differently: {setting_words(setting)}.",
                "Put each parameter in the same group in both runs, as for weight decay.",
                'print([len(group["params"]) for group in optimizer.param_groups])'
                "  # and compare the two",
            )
        case optimizer.OneSidedGradient(record, side):
            return Wording(
                f"Only {side} updates {full_name(record)}: in the other run it is frozen, unused, "
                "or not among the optimizer's parameters.",
                "Freeze the same parameters in both runs; no checkpoint holds `requires_grad`. "
                "Build the optimizer after anything that replaces parameters.",
                f"model.get_parameter({full_name(record)!r}).requires_grad_(True)",
            )
        case optimizer.ZeroGradient(record, side):
            return Wording(
                f"{full_name(record)} has a gradient of zeros in {side}, and none in the other "
                "run. Momentum and weight decay move it only where it has one.",
                "Clear the gradients in the same way in both runs.",
                "optimizer.zero_grad(set_to_none=True)",
            )
        case optimizer.StaleGradient(record, side, is_from_before_checkpoint):
            text = f"Only {side} added to an earlier gradient of {full_name(record)}."
            if is_from_before_checkpoint:
                snippet = "optimizer.step()\noptimizer.zero_grad()\ntorch.save(checkpoint, path)"
                fix = "Save the checkpoint where no gradient has been accumulated."
                return Wording(text, fix, snippet)
            fix = "Clear the gradients at the same point in both runs."
            return Wording(text, fix, "optimizer.zero_grad()")
        case optimizer.NoForwardPass(side):
            text = f"{side} ran no forward pass in this step, as when its batches have run out."
            fix = "Give each rank the same number of batches in both runs."
            return Wording(text, fix, "print(len(loader))")
    return None


def word_number(evidence: Evidence, facts: Facts) -> Wording | None:
    original, restored = facts.original.name, facts.restored.name
    match evidence:
        case arguments.ArgumentsDiffer(record, changes):
            return Wording(f"In {placed(record)}, {changes_words(changes)}.")
        case arguments.MadeInPython(record):
            return Wording(f"A tensor made from Python or NumPy values at {record.source} differs.")
        case arguments.EarlierValue(step, slip):
            if slip is None:
                return Wording(f"In {original} it has changed since step {step}.")
            had = f"the value that {original} had at step {step}"
            return Wording(f"{restored} has {had}, as if it had {_SLIPS[slip]}.")
        case arguments.CounterNotRestored():
            return Wording(
                "",
                "Restore the Python value that this comes from, such as a step counter or a "
                "schedule.",
                'checkpoint["counter"] = counter  # when saving\n'
                'counter = checkpoint["counter"]  # on resume',
            )
        case python_values.ArgumentSetApart(record, change, may_be_drawn):
            where = record.source or subject(record)
            snippet = f"# {where}: {name_of(change)} = {shown(change[0])}, in both runs"
            if not may_be_drawn:
                return Wording("", _SAME_VALUE, snippet)
            text = (
                f"No other step holds this call, so it may be a constant, or come from {_SUSPECTS}."
            )
            fix = f"{_SAME_OR_SEEDED} To tell which, record several steps at this level."
            return Wording(text, fix, snippet)
        case python_values.MayFollowATensor(record, change, read_by):
            return Wording(
                "It changes from step to step. It may be computed, with a constant that differs, "
                f"from the number that was read at {read_by.source}, or come from {_SUSPECTS}.",
                _SAME_OR_SEEDED,
                f"# {record.source}: compute {name_of(change)} alike in both runs\n{_SEEDING}",
            )
        case python_values.NewInEachStep(variation, equal_before=None):
            text = f"{_VARIATIONS[variation]}, so suspect {_SUSPECTS}. Those are not recorded."
            fix = "Give every generator object a seed, and compute nothing from the time."
            return Wording(text, fix, _SEEDING)
        case python_values.NewInEachStep(variation, step):
            return Wording(
                f"{_VARIATIONS[variation]}, and was equal before step {step}. Suspect a generator "
                "object that one run drew more from. Those are not recorded.",
                "Give each use a generator of its own.",
                _SEEDING,
            )
        case python_values.ObjectNotRestored():
            return Wording(
                "It differs from the resume on, so suspect an object that was not restored.",
                "Save whatever these values come from, such as a list or a NumPy generator.",
                'checkpoint["numpy"] = rng.bit_generator.state  # when saving\n'
                'rng.bit_generator.state = checkpoint["numpy"]  # on resume',
            )
    return None
