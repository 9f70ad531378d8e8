"""A setting that differs between the runs, and that can bear on the origin."""

import re
from typing import NamedTuple

from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause, SettingDifference
from tracetui.trace.records import Kind, Role

from ..hazards.call import MODE_SLOT, Call, Mode
from ..result import CauseKind, Confidence, Relevance
from .case import Case, both_ways, placed

_MATMUL = "mm|matmul|mv|dot|linear|attention|rnn|lstm|gru|conv|einsum"


class Bearing(NamedTuple):
    keys: str  # a pattern for the whole key
    device: str  # "" for any
    ops: str  # a pattern in the op's name
    snippet: str = ""  # {key} and {value}, which is A's
    picks_ops: bool = False  # it can make one run call other ops


# fmt: off
_BEARINGS = (
    Bearing("torch.num_threads", "cpu", "", "torch.set_num_threads({value})"),
    Bearing(r"env\.(OMP|MKL)_.*|env.*(CPU|FPMATH).*|cpu\..*", "cpu", ""),
    Bearing(
        "torch.deterministic_(algorithms|warn_only)", "cuda", "",
        "torch.use_deterministic_algorithms(True)", picks_ops=True,
    ),
    Bearing(
        "torch.deterministic_algorithms", "cpu", "index|put|scatter|lstsq|empty",
        "torch.use_deterministic_algorithms(True)",
    ),
    Bearing("torch.default_dtype", "", "", "torch.set_default_dtype({bare})", picks_ops=True),
    Bearing(
        "torch.float32_matmul_precision", "", _MATMUL, "torch.set_float32_matmul_precision({value})"
    ),
    Bearing("cuda.matmul.fp32_precision", "cuda", _MATMUL, "torch.backends.{key} = {value}"),
    Bearing(r"cuda\..*|.*(TF32|CUBLAS).*", "cuda", f"{_MATMUL}|linalg"),
    Bearing("torch.flush_denormal", "cpu", "", "torch.set_flush_denormal({value})"),
    Bearing(
        r"cudnn\..*", "cuda", "conv|cudnn|batch_norm|rnn|lstm|gru|ctc",
        "torch.backends.{key} = {value}", picks_ops=True,
    ),
    Bearing(
        r"mkldnn\..*", "cpu", f"{_MATMUL}|mkldnn|gelu|sigmoid|tanh",
        "torch.backends.{key} = {value}", picks_ops=True,
    ),
    Bearing(r"attention\..*", "", "attention|softmax|bmm", picks_ops=True),
    Bearing(r"gpu\..*|version\.(cuda|cudnn|driver|triton)", "cuda", ""),
    Bearing(r"env\.NCCL_.*|version\.nccl|layout\..*", "", "c10d"),
    Bearing(r"version\.torch", "", "", "pip install torch=={bare}", picks_ops=True),
    Bearing(r"(inductor|autocast)\..*", "", "", picks_ops=True),
)
# fmt: on


def changed_setting(case: Case) -> Cause | None:
    is_lone = case.origin.birth is OriginKind.ONE_SIDED
    if case.finding.inputs_match is False or (is_lone and case.record.kind is Kind.OUTPUT):
        return None
    blamed = [each for each in _changes(case) if _bears(case, each.key, is_lone=is_lone)]
    if not blamed:
        return None
    record = case.record
    evidence = f"{'; '.join(map(both_ways, blamed[:3]))}."
    if record.kind is Kind.OP and not is_lone:
        evidence += f" That can change {placed(record)}, which got equal inputs."
    snippet = "\n".join(dict.fromkeys(_snippet(each) for each in blamed[:3]))
    fix = "Give both runs the same settings."
    return Cause(CauseKind.CONFIG, Confidence.LIKELY, evidence, fix, snippet)


def _changes(case: Case) -> list[SettingDifference]:
    """As this step began, and then the rest of the fingerprint."""
    ours, theirs = (side.context(case.step, "settings") for side in case.sides)
    shared = [key for key in ours if key in theirs]
    found = [SettingDifference(k, ours[k], theirs[k]) for k in shared if ours[k] != theirs[k]]
    for a, b in case.origin.pair.differing:
        if a.slot.name == MODE_SLOT and not any("deterministic_" in each.key for each in found):
            on_a, on_b = (value.digest != Mode.OFF for value in (a, b))
            key = "algorithms" if on_a != on_b else "warn_only"
            values = (on_a, on_b) if on_a != on_b else (a.digest < b.digest, b.digest < a.digest)
            found.append(SettingDifference(f"torch.deterministic_{key}", *values))
    return found + [
        each
        for each in case.fingerprint
        if each.relevance is Relevance.CHANGES_BITS and each.key not in shared
    ]


def _bearings(key: str) -> list[Bearing]:
    return [row for row in _BEARINGS if re.fullmatch(row.keys, key)]


def _bears(case: Case, key: str, *, is_lone: bool) -> bool:
    record = case.record
    device = Call(record, {}, {}).device
    op = record.name if record.kind is Kind.OP and record.name.startswith("aten.") else None
    rows = _bearings(key) or [Bearing(key, "", "")]
    return any(
        row.device in ("", device)
        and (row.picks_ops or not is_lone)
        and (op is None or re.search(row.ops, op) or (is_lone and _lone_ops_match(case, row.ops)))
        for row in rows
    )


def _lone_ops_match(case: Case, pattern: str) -> bool:
    lone = (pair.record for pair in case.diff.pairs if not pair.is_shared)
    return any(
        record.kind is Kind.OP
        and record.module == case.record.module
        and re.search(pattern, record.name)
        for record in lone
    )


def _snippet(setting: SettingDifference) -> str:
    key, value = setting.key, setting.a
    is_plain = re.fullmatch(r"[\w.:+,-]*", f"{key}{value}", re.ASCII)
    template = next((row.snippet for row in _bearings(key)), "")
    if key.startswith("env.") and is_plain:
        name = key.removeprefix("env.")
        return f"unset {name}" if value is None else f"export {name}={value}"
    if template and is_plain and value is not None:
        return template.format(key=key, value=repr(value), bare=value)
    return f"# {key} = {value}, in both runs"


def other_layout(case: Case) -> Cause | None:
    """Digests are blind to strides, and kernels are not."""
    entry = case.entry
    if entry is None or case.finding.inputs_match is not True:
        return None
    for a, b in entry.values:
        if a and b and a.slot.role is not Role.VALUE and not a.is_output:
            if a.slot.strides == b.slot.strides:
                continue
            ours, theirs = (
                f"has strides {list(v.slot.strides)}" if v.slot.strides else "is contiguous"
                for v in (a, b)
            )
            return Cause(
                CauseKind.CONFIG,
                Confidence.LIKELY,
                f"{a.slot.name} of {placed(entry.record)} holds equal values, but {ours} in A and "
                f"{theirs} in B. Kernels add in the order of memory.",
                "Use one memory format in both runs.",
                "model.to(memory_format=torch.contiguous_format)\ninputs = inputs.contiguous()",
            )
    return None


def other_differences(case: Case) -> str:
    """What may matter and is not blamed, as a sentence that follows another."""
    keys = [
        each.key
        for each in case.fingerprint
        if each.relevance is not Relevance.HARMLESS and each.key != "command"
    ]
    more = f" and {len(keys) - 3:,} more" if len(keys) > 3 else ""
    return f" These differ too, and may change bits: {', '.join(keys[:3])}{more}." if keys else ""
