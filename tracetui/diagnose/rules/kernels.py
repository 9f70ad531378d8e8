"""The same code rounded differently: by its precision, kernels, settings or memory layout."""

import re
from typing import NamedTuple

from tracetui.comparison.step.align import one_side
from tracetui.trace.records import Kind, Phase, Role
from tracetui.trace.vocabulary import RecordName, SlotName

from ..facts import Facts, fact, name_of
from ..hazards import DeterminismLevel, OpCall
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, Relevance, SettingDifference, likely, shown

_MATMUL = "mm|matmul|mv|dot|linear|attention|rnn|lstm|gru|conv|einsum"
_FUSED_ATTENTION = ("scaled_dot_product", "_native_multi_head", "_transformer_encoder_layer")
_COMPILED = re.compile(rf"{RecordName.COMPILED_GRAPH}|(cpp|triton_\w{{3}})_fused")


@rule("precision", Directness.INPUT, Specificity.ONE_FAULT)
def precision(facts: Facts) -> Explanation | None:
    symptom, record = facts.symptom, facts.record
    if symptom is not None and _are_other_floats(symptom.a.slot.dtype, symptom.b.slot.dtype):
        seen = Evidence("dtypes-differ", symptom.record, a=symptom.a, b=symptom.b)
        return shown(CauseKind.CONFIG, seen)
    dtypes = [s.dtype for s in (*record.inputs, *record.outputs) if s.role is not Role.VALUE]
    is_cast = record.name == "aten._to_copy" and _are_other_floats(*dtypes[:2])
    if facts.is_one_sided and is_cast and record.phase is not Phase.DATA:
        seen = Evidence(
            "extra-cast", record, side=facts.origin.side, from_dtype=dtypes[0], to_dtype=dtypes[1]
        )
        return likely(CauseKind.CONFIG, seen)
    return None


def _are_other_floats(*dtypes: str) -> bool:
    return len(set(dtypes)) == 2 and all("float" in dtype for dtype in dtypes)


@rule("compilation", Directness.KERNEL, Specificity.ONE_FAULT, lambda f: f.is_one_sided)
def compilation(facts: Facts) -> Explanation | None:
    a, b = (
        any(_COMPILED.match(event.record.name) for event in one_side(facts.diff.pairs, side))
        for side in (0, 1)
    )
    seen = Evidence("compiled-in-one-run", side="A" if a else "B")
    return likely(CauseKind.CONFIG, seen) if a != b else None


@rule("attention-backend", Directness.KERNEL, Specificity.FEW_FAULTS, lambda f: f.is_one_sided)
def attention_backend(facts: Facts) -> Explanation | None:
    place = facts.record.module, facts.record.phase
    fused = [
        pair
        for pair in facts.diff.pairs
        if not pair.is_shared and (pair.record.module, pair.record.phase) == place
        if any(name in pair.record.name for name in _FUSED_ATTENTION)
    ]
    a, b = (next((event.record for event in one_side(fused, side)), None) for side in (0, 1))
    if facts.record.kind is not Kind.OP or (a and (a.name, a.source)) == (b and (b.name, b.source)):
        return None
    return likely(CauseKind.CONFIG, Evidence("attention-backends-differ", a=a, b=b))


@rule("kernel-choice", Directness.KERNEL, Specificity.FEW_FAULTS, lambda f: f.is_computed)
def kernel_choice(facts: Facts) -> Explanation | None:
    if any(name_of(both) != "config" for both in facts.arguments):
        return None
    if facts.origin.pair.ran_other_kernels:
        return shown(CauseKind.CONFIG, Evidence("kernels-differ", facts.record))
    if facts.arguments:
        seen = Evidence("kernels-differ", facts.record, config=facts.arguments[0])
        return shown(CauseKind.CONFIG, seen)
    return None


class SettingScope(NamedTuple):
    """The ops whose results some settings can change."""

    keys: str  # a pattern for the whole key
    device: str  # "" for any
    ops: str  # a pattern in the op's name
    snippet: str = ""  # {key} and {value}, which is A's
    picks_ops: bool = False  # it can make one run call other ops


# fmt: off
_SCOPES = (
    SettingScope("torch.num_threads", "cpu", "", "torch.set_num_threads({value})"),
    SettingScope(r"env\.(OMP|MKL)_.*|env.*(CPU|FPMATH).*|cpu\..*", "cpu", ""),
    SettingScope(
        "torch.deterministic_(algorithms|warn_only)", "cuda", "",
        "torch.use_deterministic_algorithms(True)", picks_ops=True,
    ),
    SettingScope(
        "torch.deterministic_algorithms", "cpu", "index|put|scatter|lstsq|empty",
        "torch.use_deterministic_algorithms(True)",
    ),
    SettingScope("torch.default_dtype", "", "", "torch.set_default_dtype({bare})", picks_ops=True),
    SettingScope(
        "torch.float32_matmul_precision", "", _MATMUL,
        "torch.set_float32_matmul_precision({value})"
    ),
    SettingScope("cuda.matmul.fp32_precision", "cuda", _MATMUL, "torch.backends.{key} = {value}"),
    SettingScope(r"cuda\..*|.*(TF32|CUBLAS).*", "cuda", f"{_MATMUL}|linalg"),
    SettingScope("torch.flush_denormal", "cpu", "", "torch.set_flush_denormal({value})"),
    SettingScope(
        r"cudnn\..*", "cuda", "conv|cudnn|batch_norm|rnn|lstm|gru|ctc",
        "torch.backends.{key} = {value}", picks_ops=True,
    ),
    SettingScope(
        r"mkldnn\..*", "cpu", f"{_MATMUL}|mkldnn|gelu|sigmoid|tanh",
        "torch.backends.{key} = {value}", picks_ops=True,
    ),
    SettingScope(r"attention\..*", "", "attention|softmax|bmm", picks_ops=True),
    SettingScope(r"gpu\..*|version\.(cuda|cudnn|driver|triton)", "cuda", ""),
    SettingScope(r"env\.NCCL_.*|version\.nccl|layout\..*", "", "c10d"),
    SettingScope(r"version\.torch", "", "", "pip install torch=={bare}", picks_ops=True),
    SettingScope(r"(inductor|autocast)\..*", "", "", picks_ops=True),
)
# fmt: on


@rule("setting", Directness.SETTING, Specificity.MANY_FAULTS)
def setting(facts: Facts) -> Explanation | None:
    is_extra_module = facts.is_one_sided and facts.record.kind is Kind.OUTPUT
    if facts.place.inputs_match is False or is_extra_module:
        return None
    blamed = tuple(each for each in _changes(facts) if _is_in_scope(facts, each.key))
    op = facts.record if facts.record.kind is Kind.OP and not facts.is_one_sided else None
    differ = Evidence("settings-differ", settings=blamed, op=op)
    return likely(CauseKind.CONFIG, differ) if blamed else None


def _changes(facts: Facts) -> list[SettingDifference]:
    """The settings that differ as this step began, and then the rest of the fingerprint's."""
    ours, theirs = (side.context(facts.step, RecordName.SETTINGS) for side in facts.sides)
    shared = [key for key in ours if key in theirs]
    found = [SettingDifference(k, ours[k], theirs[k]) for k in shared if ours[k] != theirs[k]]
    for a, b in facts.origin.pair.differing:
        is_mode = a.slot.name == SlotName.DETERMINISTIC_MODE
        if is_mode and not any("deterministic_" in each.key for each in found):
            on_a, on_b = (value.digest != DeterminismLevel.OFF for value in (a, b))
            key = "algorithms" if on_a != on_b else "warn_only"
            values = (on_a, on_b) if on_a != on_b else (a.digest < b.digest, b.digest < a.digest)
            found.append(SettingDifference(f"torch.deterministic_{key}", *values))
    rest = (each for each in facts.settings if each.key not in shared)
    return found + [each for each in rest if each.relevance is Relevance.CHANGES_BITS]


def scopes_of(key: str) -> list[SettingScope]:
    """A setting that the table lacks may change any op."""
    return [row for row in _SCOPES if re.fullmatch(row.keys, key)] or [SettingScope(key, "", "")]


def _is_in_scope(facts: Facts, key: str) -> bool:
    device, ops = OpCall(facts.record, {}, {}).device, _ops_at_origin(facts)
    return any(
        row.device in ("", device)
        and (row.picks_ops or not facts.is_one_sided)
        and (not ops or any(re.search(row.ops, op) for op in ops))
        for row in scopes_of(key)
    )


@fact
def _ops_at_origin(facts: Facts) -> set[str]:
    """The origin's ATen op. Where one run alone has it, the module's other one-sided ops too."""
    record = facts.record
    if record.kind is not Kind.OP or not record.name.startswith("aten."):
        return set()
    others = (pair.record for pair in facts.diff.pairs if facts.is_one_sided and not pair.is_shared)
    ops = (each.name for each in others if (each.kind, each.module) == (Kind.OP, record.module))
    return {record.name, *ops}


@rule("memory-layout", Directness.SETTING, Specificity.FEW_FAULTS, lambda f: f.place.inputs_match)
def memory_layout(facts: Facts) -> Explanation | None:
    """Digests are blind to strides, and kernels are not."""
    for a, b in facts.entry.values if facts.entry else ():
        is_input = a and not a.is_output and a.slot.role is not Role.VALUE
        if a and b and is_input and a.slot.strides != b.slot.strides:
            tensor, ours, theirs = a.slot.name, a.slot.strides, b.slot.strides
            seen = Evidence("strides-differ", facts.call.record, tensor=tensor, a=ours, b=theirs)
            return likely(CauseKind.CONFIG, seen)
    return None
