"""The wording of what a checkpoint did with a piece of state, and of state that none holds."""

from .templates import Wording, WordingTable

# Each says what differs, and has a general fix that gives way to that of a row below.
_WITH_GENERAL_FIX = (
    "buffers-differ",
    "optimizer-state-differs",
    "optimizer-state-empty",
    "scaler-differs",
    "unowned-weights-differ",
    "weights-differ",
    "weights-not-updated",
)

_SAVE_LAST = "scheduler.step()\ntorch.save(checkpoint, path)  # with the state as it is now"

WORDING: WordingTable = {
    "unowned-weights-differ": Wording(
        "{records:names} {records:differ}. No module holds these, so no `state_dict()` does",
        "Save these tensors themselves, and copy them back.",
        'checkpoint["tensors"] = tensors  # when saving\n'
        'for t, saved in zip(tensors, checkpoint["tensors"]): t.data.copy_(saved)  # on resume',
    ),
    ("unowned-weights-differ", "in_optimizer"): Wording(
        snippet='tensors = [p for group in optimizer.param_groups for p in group["params"]]\n'
        "{snippet}"
    ),
    ("unowned-weights-differ", "model_dtype"): Wording(
        "{text}. The model has their shapes in {model_dtype}, as it does with master weights",
        "Save the master weights too, and copy them back: the model's are rounded.",
    ),
    ("unowned-weights-differ", "line"): Wording("{text}. {restored} fills them at {line}"),
    "attribute-differs": Wording("{model}'s attribute `{attribute}` differs"),
    ("attribute-differs", "a"): Wording(
        "{model}'s attribute `{attribute}` is {a:shown} in {original} and {b:shown} in {restored}"
    ),
    ("attribute-differs", "is_initial"): Wording(
        "{text}: {restored} began with the value that {original} had at its start"
    ),
    "attribute-is-read": Wording("{record} is given that value"),
    "attributes-not-restored": Wording(
        "No `state_dict()` holds a module's plain numbers and tensors",
        "Save the attribute in the checkpoint, or make it a buffer.",
        "checkpoint[{names[0]!r}] = {names[0]:assignable}  # when saving\n"
        "{names[0]:assignable} = checkpoint[{names[0]!r}]  # on resume",
    ),
    "state-never-saved": Wording(
        "It was never saved to the checkpoint that {restored} reads at {line}"
    ),
    ("state-never-saved", "is_by_key"): Wording(
        "It was not loaded: it is not among the keys that {restored} reads at {line}"
    ),
    "state-file-not-read": Wording(
        "It was saved and not loaded: {original} saves it as `{key}` at {line}, and no file that "
        "{restored} reads holds it",
        "Read what that line saves, and load it.",
        "saved = torch.load(path)  # the file that {line} writes",
    ),
    "state-not-loaded": Wording(
        "It was saved and not loaded: the checkpoint that {restored} reads at {line} holds it as "
        "`{key}`"
    ),
    ("state-not-loaded", "other_line"): Wording("{text}, but {other_line} loads other values"),
    ("state-not-loaded", "under"): Wording(
        fix="Load it from there.",
        snippet='{holder}.load_state_dict(checkpoint["{under}"])  # on resume',
    ),
    "state-key-differs": Wording(
        "It was saved and not loaded: `load_state_dict` at {line} is given it as `{key}`, looks "
        "for `{expected}`, and passes over both",
        "Rename the keys, and load with `strict=True`, which raises for such a key.",
        "state = {{{new!r} + k.removeprefix({old!r}) if k.startswith({old!r}) else k: v "
        "for k, v in state.items()}}\nmodel.load_state_dict(state, strict=True)",
    ),
    "state-cast": Wording(
        "It was cast on the way: {original} has it as {dtype}, and {line} loads it as {to}",
        "Load it as it was saved, with no cast.",
        "# remove the cast to {to} before {line}",
    ),
    ("state-cast", "key"): Wording(
        "It was cast on the way: {original} has it as {dtype}, and the checkpoint that {restored} "
        "reads at {line} holds `{key}` as {to}",
        "Save it as {dtype}.",
        "torch.save(checkpoint, path)  # with no cast to {to}",
    ),
    ("state-cast", "by_load"): Wording(
        "It was cast on the way: `load_state_dict` at {line} turns its {dtype} into {to}",
        "Give the model its dtype before loading it.",
        "model.to(torch.{dtype})  # before {line}",
    ),
    ("state-cast", "by_optimizer"): Wording(
        fix="An optimizer casts loaded state to its parameter's dtype, so put the saved tensors "
        "back afterwards.",
        snippet='parameters = [p for group in optimizer.param_groups for p in group["params"]]\n'
        'for at, saved in checkpoint["optimizer"]["state"].items():  # on resume\n'
        "    optimizer.state[parameters[at]].update(saved)  # on resume",
    ),
    "state-overwritten": Wording(
        "It was loaded at {loaded_at}, and overwritten afterwards",
        "Load it last, after whatever else writes to it. To find that line, record the ops.",
        "{again.snippet}",
    ),
    ("state-overwritten", "line"): Wording(
        "{text}, at {line}",
        "Run that line before the load, or only in a run that starts afresh.",
        "# move {line} above {loaded_at}",
    ),
    ("state-overwritten", "is_gone"): Wording(
        "It was loaded at {loaded_at}, but the optimizer that steps is another, or was cleared",
        "Load it after the optimizer is built for the last time.",
        'optimizer.load_state_dict(checkpoint["optimizer"])  # on resume',
    ),
    "state-saved-otherwise": Wording(
        "The checkpoint that {restored} reads at {line} already has the other values, as `{key}`",
        "Save all of the state at one moment, after the last write of a step. If it is, record the "
        "run that saves, and compare that with {original}.",
        "torch.save(checkpoint, path)  # after the optimizer, the scheduler and any average",
    ),
    "schedule-in-checkpoint": Wording(
        "The checkpoint that {restored} reads at {line} holds no scheduler's state"
    ),
    ("schedule-in-checkpoint", "key"): Wording(
        "It was saved: the checkpoint that {restored} reads at {line} holds `{key}`"
    ),
    "schedule-saved-early": Wording(
        "The checkpoint that {restored} reads at {line} already has that value, as `{key}`: it was "
        "saved before the scheduler stepped",
        "Save the checkpoint after the scheduler's step.",
        _SAVE_LAST,
    ),
    "schedule-overwritten": Wording(
        "The right value was loaded at {line}, and overwritten afterwards, as building or stepping "
        "a scheduler does",
        "Build the scheduler, then load it and the optimizer, and do not step it to catch up.",
        'scheduler.load_state_dict(checkpoint["scheduler"])  # on resume\n'
        'optimizer.load_state_dict(checkpoint["optimizer"])  # on resume',
    ),
    "schedule-one-step-off": Wording(
        "Suspect that it was saved before the scheduler stepped",
        "Save the checkpoint after the scheduler's step, and load the scheduler from it.",
        _SAVE_LAST,
    ),
    ("schedule-one-step-off", "is_ahead"): Wording(
        "Suspect that the scheduler stepped again on resume",
        "Load the scheduler, and neither step it nor pass it `last_epoch` to catch up.",
        'scheduler.load_state_dict(checkpoint["scheduler"])  # on resume',
    ),
    "generator-in-checkpoint": Wording(
        "It was never saved to the checkpoint that {restored} reads at {line}"
    ),
    ("generator-in-checkpoint", "key"): Wording(
        "The checkpoint that {restored} reads at {line} holds the right state, as `{key}`"
    ),
    ("generator-in-checkpoint", "path"): Wording(
        fix="Restore it from there, last before the first step.",
        snippet="torch.set_rng_state(checkpoint{path:subscripts})  # on resume",
    ),
    **{(code, "is_fixed_below"): Wording(fix="", snippet="") for code in _WITH_GENERAL_FIX},
}
