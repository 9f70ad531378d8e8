"""The wording of evidence about state: at the start of a run, in memory, and across steps."""

from collections.abc import Sequence

from tracetui.comparison.step.align import Values
from tracetui.diagnose.facts import Facts
from tracetui.diagnose.result import Evidence
from tracetui.diagnose.rules import memory, starting
from tracetui.trace.records import STATE_KINDS, Kind, Record

from ..words import shown, subject, type_words
from .record_again import closer_look
from .wording import Wording, listed, placed, save_and_load

_FIND_THE_WRITE = (
    "Look for a write through NumPy or an extension, or a missing stream sync. If there is none, "
    "rerun on the same device and then on another: a fault that moves is the hardware's."
)
_COPY_AND_WAIT = """\
array = tensor.detach().numpy().copy()  # without copy(), NumPy writes into the tensor
torch.cuda.current_stream().wait_stream(side_stream)  # before using a side stream's result"""
_SAVE_CARRIED = """\
self.register_buffer("carried", value)  # in a module, or else:
checkpoint["carried"] = carried  # when saving, and read it back on resume"""


def word_start(evidence: Evidence, facts: Facts) -> Wording | None:
    return _not_restored(evidence) or _source_of_value(evidence, facts) or _built(evidence)


def _not_restored(evidence: Evidence) -> Wording | None:
    optimizer = save_and_load("optimizer")
    match evidence:
        case starting.DifferedEarlier(step):
            text = f"The state already differed before step {step}."
            snippet = f"tracetui A B --steps 0:{step + 1}  # with these two traces"
            return Wording(text, "Compare the earlier steps.", snippet)
        case starting.ScalerDiffers(records, values, was_loaded=True):
            changes = (f"its {r.name} is {_both(v)}" for r, v in zip(records, values, strict=True))
            text = f"{records[0].model} was not restored: {', and '.join(changes)}."
            return Wording(text, "Save and load the gradient scaler.", save_and_load("scaler"))
        case starting.TiedInOneRun(record, side, target, was_loaded):
            name = subject(record)
            after_loading = (
                "Tie the weights again after loading, and before building the optimizer: "
                "`load_state_dict(assign=True)` unties them."
            )
            return Wording(
                f"{name} is tied to {target} in {side} only.",
                after_loading if was_loaded else "Tie them alike in both runs.",
                f"# tie {name} to {target} again, as in:\n{_code(name)} = {_code(target)}",
            )
        case starting.OptimizerStateEmpty(records, side):
            text = f"{side}'s optimizer starts with no state for {_names(records)}."
            return Wording(text, "Load the optimizer's state, after building it.", optimizer)
        case starting.OptimizerStateSwapped(records):
            return Wording(
                f"The optimizer's state went to other parameters: {_names(records)}.",
                "It is matched by position, so give the optimizer its parameters in a fixed order.",
                "parameters = [p for _, p in sorted(model.named_parameters())]",
            )
        case starting.OptimizerStateDiffers(records, slots, counts):
            text = f"The optimizer's {listed(slots)} differs for {_names(records)}."
            text += f" Its step count is {_both(counts)}." if counts else ""
            fix = "Save and load the optimizer's state whole, with no cast."
            return Wording(text, fix, optimizer)
        case starting.UnsavedBuffers(records):
            return Wording(
                f"{_names(records)} differs, and with `persistent=False` no checkpoint holds it.",
                "Make the buffer persistent.",
                f"self.register_buffer({records[0].name!r}, value, persistent=True)",
            )
        case starting.BuffersDiffer(records, are_statistics):
            what = "The running statistics" if are_statistics else "Buffers"
            return Wording(
                f"{what} differ: {_names(records)}.",
                "Save `state_dict()`, which holds the buffers, and run no pass in training mode "
                "between loading it and the first step.",
                save_and_load("model"),
            )
        case starting.WeightsDiffer(records, are_updated):
            advice = "Save and load the model whole, with no cast.", save_and_load("model")
            text = f"Weights differ: {_names(records)}."
            return Wording(text, *advice) if are_updated else Wording(text)
        case starting.NotUpdated():
            text = "No optimizer updates them, as with an EMA, a teacher or a frozen part."
            return Wording(text, "Save and load these weights too.", save_and_load("ema"))
    return None


def _source_of_value(evidence: Evidence, facts: Facts) -> Wording | None:
    original, restored = facts.original.name, facts.restored.name
    match evidence:
        case starting.InOneRun(record, side):
            return Wording(f"Only {side} has {subject(record)}.")
        case starting.TypesDiffer(record, a, b):
            ours, theirs = (type_words(value.slot.dtype, value.slot.shape) for value in (a, b))
            return Wording(f"{subject(record)} is {ours} in A and {theirs} in B.")
        case starting.ValuesOfStep(record, step=None):
            return Wording(f"In {restored}, {subject(record)} still has its initial values.")
        case starting.ValuesOfStep(record, step):
            return Wording(f"{restored}'s {subject(record)} is {original}'s after step {step}.")
        case starting.CopyOf(record, other):
            whose = "" if other.model == record.model else f"{other.model}'s "
            copy = f"a copy of {whose}{subject(other)}"
            return Wording(f"In {restored}, {subject(record)} is {copy}.")
    return None


def _built(evidence: Evidence) -> Wording | None:
    match evidence:
        case starting.ScalerDiffers(records, values):
            text = f"{subject(records[0])} starts at {_both(values[0])}."
            snippet = f"scaler = torch.amp.GradScaler(init_scale={shown(values[0][0])})"
            return Wording(text, "Start both scalers alike.", snippet)
        case starting.ModelsDiffer(dtype):
            text = "The models are built differently."
            if dtype is not None:
                return Wording(text, "Use one dtype in both runs.", f"model.to(torch.{dtype})")
            fix = "Build the same modules in both runs."
            return Wording(text, fix, "print(model)  # and compare the two")
        case starting.WeightsSwapped(records):
            return Wording(
                f"{_differ_at_start(records)}. The same values went to other tensors, as when the "
                "order changes.",
                "Build the modules in the same order: loop over a list, and not over a set.",
                "names = sorted(names)",
            )
        case starting.InitialWeightsDiffer(records, generator_differs=True):
            return Wording(f"{_differ_at_start(records)}, and so does torch's generator.")
        case starting.InitialWeightsDiffer(records):
            return Wording(
                f"{_differ_at_start(records)}, though torch's generator is equal. The values may "
                "come from Python's or NumPy's generator, the order of a set, `torch.empty` or a "
                "file.",
                "Seed every generator, build the modules in a fixed order, and fill every "
                "parameter.",
                "recorder.deterministic(seed=0)  # before building the model",
            )
    return None


def _names(records: Sequence[Record]) -> str:
    return listed(map(subject, records), most=2)


def _differ_at_start(records: Sequence[Record]) -> str:
    return f"{_names(records)} {'differs' if len(records) == 1 else 'differ'} before any training"


def _both(values: Values) -> str:
    return f"{shown(values[0])} in A and {shown(values[1])} in B"


def _code(parameter: str) -> str:
    """A parameter's dotted name as an expression that can be assigned to."""
    module, _, own = parameter.rpartition(".")
    if all(part.isidentifier() for part in parameter.split(".")):
        return f"model.{parameter}"
    owner = f"model.get_submodule({module!r})"
    return (
        f"{owner}.{own}"
        if own.isidentifier()
        else f"{owner}[{own if own.isdecimal() else repr(own)}]"
    )


def word_memory(evidence: Evidence, facts: Facts) -> Wording | None:
    original, restored = facts.original.name, facts.restored.name
    match evidence:
        case memory.UnrecordedWrite(record, tensor, reader):
            what = f"{tensor or 'the tensor'} of {placed(record)}"
            if reader is None:
                what = placed(record) if record.kind in STATE_KINDS else what
                text = f"{what} was equal when last seen, and has changed."
            else:
                use = placed(reader) if reader.kind is Kind.OP else "its next use"
                text = f"{what} was equal, and changed before {use}."
            if facts.has_ops:
                return Wording(f"{text} No op wrote it.", _FIND_THE_WRITE, _COPY_AND_WAIT)
            text += " No recorded module wrote it, but the ops were not recorded."
            again = closer_look(facts)
            return Wording(text, f"{again.sentence} {_FIND_THE_WRITE}", again.snippet, True)
        case memory.UnfilledRead(record, reader):
            return Wording(
                f"{subject(reader)} read memory from {placed(record)} that no recorded op had "
                "filled.",
                "Fill the tensor. If a custom kernel does, mark that kernel so that it is "
                "recorded.",
                "buffer = torch.zeros(shape)  # in place of torch.empty",
            )
        case memory.CarriedTensor(record, tensor, made_by, rebuilt_by):
            how = "It is older than this step, and in no module's `state_dict()`."
            if made_by:
                how = f"{original} carried it over from {placed(made_by)} in step {facts.step - 1}"
                how += f", and {restored} did not restore it."
            elif rebuilt_by:
                how = f"{restored} built it anew, with {placed(rebuilt_by)}."
            fix = "Save it in the checkpoint: `state_dict()` holds no plain tensor."
            return Wording(f"{tensor} of {placed(record)} differs. {how}", fix, _SAVE_CARRIED)
        case memory.ModuleTensorDiffers(record, tensor):
            text = f"{tensor} of {placed(record)} differs, as {restored}'s first step begins."
            fix = "Save and load the `state_dict()` of that whole module, wrapper included."
            return Wording(text, fix, save_and_load("module"))
    return None
