"""The wording of evidence about how an op computes: its kernel, its settings, and races."""

import re

from tracetui.diagnose.hazards import DeterministicMode, Hazard, Remedy, hazards_for
from tracetui.diagnose.result import Evidence, SettingDifference
from tracetui.diagnose.rules import kernels, races, settings

from ..words import change, count
from .wording import Wording, placed, setting_words

_STRICT_MODE = "torch.use_deterministic_algorithms(True)"
_MODES = dict(zip(DeterministicMode, ("off", "on with warn_only", "on"), strict=True))
_SAME_DTYPES = "Use the same autocast regions and dtypes in both runs."


def word(evidence: Evidence) -> Wording | None:
    match evidence:
        case kernels.DtypesDiffer(record, a, b):
            ours, theirs, device = a.slot.dtype, b.slot.dtype, a.slot.device.partition(":")[0]
            how = f"dtype=torch.{ours}" if "16" in ours else "enabled=False"
            text = f"{a.slot.name} of {placed(record)} is {ours} in A and {theirs} in B."
            snippet = f"with torch.autocast({device!r}, {how}):\n    ...  # in both runs"
            return Wording(text, _SAME_DTYPES, snippet)
        case kernels.ExtraCast(record, side, from_dtype, to_dtype):
            text = f"Only {side} casts from {from_dtype} to {to_dtype}, in {placed(record)}."
            return Wording(text, _SAME_DTYPES, f"# {record.source}: cast alike in both runs")
        case kernels.CompiledInOneRun(side):
            text = f"Only {side} ran compiled code, and fused kernels round differently."
            snippet = "model = torch.compile(model)  # in both runs"
            return Wording(text, "Compile both runs, or neither.", snippet)
        case kernels.AttentionBackends():
            ours, theirs = (placed(x) if x else "separate ops" for x in (evidence.a, evidence.b))
            return Wording(
                f"The attention backends differ: A ran {ours}, and B {theirs}.",
                "Pin one backend with `torch.nn.attention.sdpa_kernel`.",
                "with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):\n"
                "    ...  # the forward pass, in both runs",
            )
        case kernels.KernelsDiffer(record, config):
            text = f"{placed(record)} launched other kernels, or other launch shapes."
            text = f"The kernel's {change(config)}." if config else text
            return Wording(
                f"{text} That is autotuning or a library change, not a race.",
                "Turn off autotuning by timing, or cache its choices, and use the same library "
                "versions.",
                f"torch.backends.cudnn.benchmark = False\n{_STRICT_MODE}"
                "  # which also stops Inductor's timing",
            )
        case settings.SettingsDiffer(differing, op):
            text = f"{'; '.join(map(setting_words, differing[:3]))}."
            text += f" That can change {placed(op)}, which got equal inputs." if op else ""
            snippet = "\n".join(dict.fromkeys(map(_set_as_in_a, differing[:3])))
            return Wording(text, "Give both runs the same settings.", snippet)
        case settings.StridesDiffer(record, tensor):
            both = evidence.a, evidence.b
            ours, theirs = (f"has strides {list(x)}" if x else "is contiguous" for x in both)
            return Wording(
                f"{tensor} of {placed(record)} holds equal values, but {ours} in A and {theirs} "
                "in B. Kernels add in the order of memory.",
                "Use one memory format in both runs.",
                "model.to(memory_format=torch.contiguous_format)\ninputs = inputs.contiguous()",
            )
        case races.KnownToRace(record, hazard, mode, threads):
            where = "a GPU" if threads is None else count(threads, "thread")
            return Wording(
                f"{placed(record)} got equal tensors and arguments, and {hazard.why}. "
                f"It ran on {where}, with deterministic mode {_MODES[mode]}.",
                *race_advice(record.name, hazard, mode),
            )
        case races.ReplayDiffered(name, source, calls, mismatches):
            return Wording(
                f"Run twice on the same inputs, {name}{f' at {source}' if source else ''} gave "
                f"two results in {mismatches:,} of {count(calls, 'call')}.",
                *race_advice(name, evidence.hazard, evidence.mode),
            )
    return None


def _set_as_in_a(setting: SettingDifference) -> str:
    key, value = setting.key, setting.a
    # A trace may hold any text, and this line is meant to be pasted.
    is_plain = re.fullmatch(r"[\w.:+,-]*", f"{key}{value}", re.ASCII)
    template = settings.scopes_of(key)[0].snippet
    if key.startswith("env.") and is_plain:
        name = key.removeprefix("env.")
        return f"unset {name}" if value is None else f"export {name}={value}"
    if template and is_plain and value is not None:
        return template.format(key=key, value=repr(value), bare=value)
    return f"# {key} = {value}, in both runs"


def race_advice(op: str, row: Hazard | None, mode: DeterministicMode) -> tuple[str, str]:
    """The fix for an op that races, in words and as code."""
    repro = "tracetui repro TRACE -o repro"
    if row is None:
        if mode is DeterministicMode.ON:
            return "It ran under deterministic mode: replace the op, or suspect the device.", repro
        if not op.startswith("aten.") and not hazards_for(op):
            return "Deterministic mode may not reach this kernel: look for atomics in it.", repro
        return "Turn on deterministic mode before training.", _STRICT_MODE
    if row.remedy in (Remedy.RAISES, Remedy.NONE):
        reach = "only raises here" if row.remedy is Remedy.RAISES else "does not reach this op"
        return f"Deterministic mode {reach}: {row.instead}.", row.snippet or f"# {row.instead}"
    other = f" Or {row.instead}." if row.instead else ""
    how = "without `warn_only`" if mode is DeterministicMode.WARN_ONLY else "before training"
    snippet = f"{_STRICT_MODE}\n# or: {row.snippet}" if row.snippet else _STRICT_MODE
    return f"Turn on deterministic mode {how}.{other}", snippet
