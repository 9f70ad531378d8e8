"""The wording of evidence about state: starting weights, memory, optimizers, counters, replicas."""

from . import checkpoint
from .templates import Wording, WordingTable


def _save_and_load(part: str) -> str:
    return (
        f'checkpoint["{part}"] = {part}.state_dict()  # when saving\n'
        f'{part}.load_state_dict(checkpoint["{part}"])  # on resume'
    )


_OR_HARDWARE = (
    "If there is none, rerun on the same device and then on another: a fault that moves is the "
    "hardware's."
)
_AT_START = "{records:names} {records:differ} before any training"

WORDING: WordingTable = {
    "differed-before-the-window": Wording(
        "The state already differed before step {step}",
        "Compare the earlier steps.",
        "tracetui A B --steps 0:{step:next}  # with these two traces",
    ),
    "scaler-differs": Wording(
        "{records[0]:name} starts at {values[0]:both}",
        "Start both scalers alike.",
        "scaler = torch.amp.GradScaler(init_scale={values[0][0]:shown})",
    ),
    ("scaler-differs", "was_loaded"): Wording(
        "{records[0].model} was not restored: {values:scaler}",
        "Save and load the gradient scaler.",
        _save_and_load("scaler"),
    ),
    "tied-in-one-run": Wording(
        "{record:name} is tied to {tied_to} in {side} only",
        "Tie them alike in both runs.",
        "# tie {record:name} to {tied_to} again, as in:\n{record:assignable} = "
        "{tied_to:assignable}",
    ),
    ("tied-in-one-run", "was_loaded"): Wording(
        fix="Tie the weights again after loading, and before building the optimizer: "
        "`load_state_dict(assign=True)` unties them."
    ),
    "optimizer-state-empty": Wording(
        "{side}'s optimizer starts with no state for {records:names}",
        "Load the optimizer's state, after building it.",
        _save_and_load("optimizer"),
    ),
    "optimizer-state-in-one-run": Wording(
        "Only {side}'s optimizer starts with state, for {records:names}",
        "Start both runs with a new optimizer of the same class: one that has stepped, as in a "
        "warm-up or a search for the learning rate, keeps its state.",
        "optimizer.state.clear()  # in {side}, before training",
    ),
    ("optimizer-state-in-one-run", "line"): Wording(
        "{text}. It loads that at {line}", "Leave that load out of a run that is to start afresh."
    ),
    ("optimizer-state-in-one-run", "may_resume"): Wording(
        fix="{fix} If both runs are to resume, load the optimizer in both."
    ),
    "optimizers-start-apart": Wording(
        "The optimizer's {slots:listed} differs for {records:names}, and neither run loaded it",
        "Build the optimizers with the same arguments, and step neither before training.",
        "print(optimizer)  # and compare the two",
    ),
    "weights-from-a-file": Wording("{side} reads {record:name} from a file at {line}"),
    "load-alike": Wording(
        fix="Start both runs from the same file.",
        snippet="model.load_state_dict(torch.load(path))  # with one path in both runs",
    ),
    "optimizer-state-swapped": Wording(
        "The optimizer's state went to other parameters: {records:names}",
        "It is matched by position, so give the optimizer its parameters in a fixed order.",
        "parameters = [p for _, p in sorted(model.named_parameters())]",
    ),
    "optimizer-state-differs": Wording(
        "The optimizer's {slots:listed} differs for {records:names}",
        "Save and load the optimizer's state whole, with no cast.",
        _save_and_load("optimizer"),
    ),
    ("optimizer-state-differs", "step_counts"): Wording(
        "{text}. Its step count is {step_counts:both}"
    ),
    "unsaved-buffers-differ": Wording(
        "{records:names} differs, and with `persistent=False` no checkpoint holds it",
        "Make the buffer persistent.",
        "self.register_buffer({records[0].name!r}, value, persistent=True)",
    ),
    "buffers-differ": Wording(
        "Buffers differ: {records:names}",
        "Save `state_dict()`, which holds the buffers, and run no pass in training mode between "
        "loading it and the first step.",
        _save_and_load("model"),
    ),
    ("buffers-differ", "are_statistics"): Wording("The running statistics differ: {records:names}"),
    "weights-differ": Wording("Weights differ: {records:names}"),
    ("weights-differ", "are_updated"): Wording(
        fix="Save and load the model whole, with no cast.", snippet=_save_and_load("model")
    ),
    "weights-not-updated": Wording(
        "No optimizer updates them, as with an EMA, a teacher or a frozen part",
        "Save and load these weights too.",
        _save_and_load("ema"),
    ),
    "tensor-in-one-run": Wording("Only {side} has {record:name}"),
    "tensor-types-differ": Wording("{record:name} is {a:type} in A and {b:type} in B"),
    "values-of-another-step": Wording("In {restored}, {record:name} still has its initial values"),
    ("values-of-another-step", "step"): Wording(
        "{restored}'s {record:name} is {original}'s after step {step}"
    ),
    "tensor-is-a-copy": Wording("In {restored}, {record:name} is a copy of {other:name}"),
    ("tensor-is-a-copy", "model"): Wording(
        "In {restored}, {record:name} is a copy of {model}'s {other:name}"
    ),
    "models-differ": Wording(
        "The models are built differently",
        "Build the same modules in both runs.",
        "print(model)  # and compare the two",
    ),
    ("models-differ", "dtype"): Wording(
        fix="Use one dtype in both runs.", snippet="model.to(torch.{dtype})"
    ),
    "initial-weights-swapped": Wording(
        _AT_START + ". The same values went to other tensors, as when the order changes",
        "Build the modules in the same order: loop over a list, and not over a set.",
        "names = sorted(names)",
    ),
    "initial-weights-differ": Wording(_AT_START),
    ("initial-weights-differ", "suspects"): Wording(
        _AT_START + ", though torch's generator is equal. Suspect {suspects:suspects}",
        "{suspects:remedies}",
        "{suspects:remedy_lines}",
    ),
    ("initial-weights-differ", "generator_differs"): Wording(
        _AT_START + ", and so does torch's generator", "", ""
    ),
    "unrecorded-write": Wording(
        "{tensor} of {record} was equal when last seen, and has changed",
        "Look for a write through NumPy or an extension. " + _OR_HARDWARE,
        "array = tensor.detach().numpy().copy()  # without copy(), NumPy writes into the tensor",
    ),
    ("unrecorded-write", "has_streams"): Wording(
        fix="Look for a missing stream sync, or a write by an extension. " + _OR_HARDWARE,
        snippet="torch.cuda.current_stream().wait_stream(side_stream)  # before using a side "
        "stream's result",
    ),
    ("unrecorded-write", "is_state"): Wording("{record} was equal when last seen, and has changed"),
    ("unrecorded-write", "reader"): Wording(
        "{tensor} of {record} was equal, and changed before {reader:use}"
    ),
    ("unrecorded-write", "has_ops"): Wording("{text}. No op wrote it"),
    ("unrecorded-write", "lacks_ops"): Wording(
        "{text}. No recorded module wrote it, but the ops were not recorded",
        "{again.sentence} {fix}",
        "{again.snippet}",
    ),
    "unfilled-memory-read": Wording(
        "{reader:name} read memory from {record} that no recorded op had filled",
        "Fill the tensor. If a custom kernel does, mark that kernel so that it is recorded.",
        "buffer = torch.zeros(shape)  # in place of torch.empty",
    ),
    "carried-tensor-differs": Wording(
        "{tensor} of {record} differs. It is older than this step, and in no module's "
        "`state_dict()`",
        "Save it in the checkpoint: `state_dict()` holds no plain tensor.",
        'self.register_buffer("carried", value)  # in a module, or else:\n'
        'checkpoint["carried"] = carried  # when saving, and read it back on resume',
    ),
    ("carried-tensor-differs", "made_by"): Wording(
        "{tensor} of {record} differs. {original} carried it over from {made_by} in step "
        "{previous_step}, and {restored} did not restore it"
    ),
    ("carried-tensor-differs", "rebuilt_by"): Wording(
        "{tensor} of {record} differs. {restored} built it anew, with {rebuilt_by}"
    ),
    "module-tensor-differs": Wording(
        "{tensor} of {record} differs, as {restored}'s first step begins",
        "Save and load the `state_dict()` of that whole module, wrapper included.",
        _save_and_load("module"),
    ),
    "hyperparameters-differ": Wording("In {record.name}, {changes:changes}"),
    "hyperparameter-set-differently": Wording(
        fix="Give both runs the same value.",
        snippet="optimizer.param_groups[{group}]['{change:slot}'] = {change[0]:shown}",
    ),
    ("hyperparameter-set-differently", "is_item"): Wording(
        snippet="# give {change:slot} the value {change[0]:shown} in both runs"
    ),
    ("hyperparameter-set-differently", "picks_implementation"): Wording(
        "The implementations round differently"
    ),
    "schedule-not-restored": Wording(
        "The schedule was not restored",
        "Restore the scheduler: build it, then load it, and load the optimizer after that.",
        _save_and_load("scheduler") + '\noptimizer.load_state_dict(checkpoint["optimizer"])',
    ),
    ("schedule-not-restored", "may_be_rebuilt"): Wording(
        "{text}, or was built with other settings, such as its length"
    ),
    "groups-not-restored": Wording(
        fix="Restore the optimizer's groups, and whatever sets this value, such as a scheduler.",
        snippet=_save_and_load("optimizer"),
    ),
    "optimizers-differ": Wording(
        "A steps {a}, and B {b}",
        "Use one optimizer.",
        "optimizer = torch.optim.{a:class}(model.parameters())",
    ),
    "grouping-differs": Wording(
        "The parameters are grouped differently: {setting}",
        "Put each parameter in the same group in both runs, as for weight decay.",
        'print([len(group["params"]) for group in optimizer.param_groups])  # and compare the two',
    ),
    "gradient-in-one-run": Wording(
        "Only {side} updates {record:full_name}: in the other run it is frozen, unused, or not "
        "among the optimizer's parameters",
        "Freeze the same parameters in both runs; no checkpoint holds `requires_grad`. Build the "
        "optimizer after anything that replaces parameters.",
        "model.get_parameter({record:quoted_name}).requires_grad_(True)",
    ),
    "zero-gradient-in-one-run": Wording(
        "{record:full_name} has a gradient of zeros in {side}, and none in the other run. Momentum "
        "and weight decay move it only where it has one",
        "Clear the gradients in the same way in both runs.",
        "optimizer.zero_grad(set_to_none=True)",
    ),
    "gradient-not-cleared": Wording(
        "Only {side} added to an earlier gradient of {record:full_name}",
        "Clear the gradients at the same point in both runs.",
        "optimizer.zero_grad()",
    ),
    ("gradient-not-cleared", "is_from_before_checkpoint"): Wording(
        fix="Save the checkpoint where no gradient has been accumulated.",
        snippet="optimizer.step()\noptimizer.zero_grad()\ntorch.save(checkpoint, path)",
    ),
    "value-over-time": Wording("In {original} it has changed since step {step}"),
    ("value-over-time", "slip"): Wording(
        "{restored} has the value that {original} had at step {step}, as if it had {slip:phrase}"
    ),
    "counter-not-restored": Wording(
        fix="Restore the Python value that this comes from, such as a step counter or a schedule.",
        snippet='checkpoint["counter"] = counter  # when saving\n'
        'counter = checkpoint["counter"]  # on resume',
    ),
    "object-not-restored": Wording(
        "It differs from the resume on, so suspect an object that was not restored",
        "Save whatever these values come from, such as a list or a NumPy generator.",
        'checkpoint["numpy"] = rng.bit_generator.state  # when saving\n'
        'rng.bit_generator.state = checkpoint["numpy"]  # on resume',
    ),
    "replicas-start-apart": Wording(
        "The ranks start from different copies",
        "Load the checkpoint on every rank, and change no weight on one rank alone.",
    ),
    "one-replica-changed": Wording(
        "One tensor changed on {ranks:ranks}, and the other ranks agree",
        "Look for a write that only this rank makes. If there is none, swap its device.",
    ),
    "eval-on-some-ranks": Wording(
        "Only some ranks ran an eval pass next. They may have loaded other weights for it, such as "
        "an EMA's or the best checkpoint's",
        "If they did, evaluate a copy of the model, or leave this step out with --steps.",
    ),
    "gradients-not-reduced": Wording(
        "DDP did not reduce the gradients that step {step} updated from, so each rank trained its "
        "copy on its own data",
        "Call the DDP wrapper, not `ddp.module`, and run each step's last forward and backward "
        "pass outside `no_sync()`.",
    ),
    "replicas-updated-apart": Wording(
        "The ranks updated their copies differently: a failing device, a gradient that was not "
        "reduced, or a learning rate or clipping factor that depends on the rank",
        "Compare with a second run at step {step}; a failing device will not repeat itself.",
    ),
    "resharded-state-differs": Wording(
        "Put together from their shards, {differing:,} of {records:state_records} "
        "{differing:differ}",
        "Load the checkpoint whole, without casting, and let nothing change it before training. "
        "If all differ, check that both runs load the same checkpoint.",
    ),
    **checkpoint.WORDING,  # last, since some of its rows are variants of these
}
