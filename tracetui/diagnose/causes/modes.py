"""The same code in another mode: eval, precision, an attention backend, other kernels."""

import re

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.judgement import full_name
from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause
from tracetui.report.words import change, module_words
from tracetui.trace.records import Kind, Level, Phase, Role

from ..result import CauseKind, Confidence
from .case import Case, name_of, placed
from .draws import is_on

_ATTENTION = """\
with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
    ...  # the forward pass, in both runs"""
_FUSED_ATTENTION = ("scaled_dot_product", "_native_multi_head", "_transformer_encoder_layer")
_COMPILED = re.compile(r"compiled graph|(cpp|triton_\w{3})_fused")


def train_or_eval(case: Case) -> Cause | None:
    record, birth = case.record, case.origin.birth
    if record.phase is not Phase.FORWARD or birth not in (
        OriginKind.COMPUTED,
        OriginKind.ONE_SIDED,
        OriginKind.OBSERVED,
    ):
        return None
    if birth is OriginKind.COMPUTED and not case.arguments():
        return None
    call = _call_around(case)
    flags = [a for a, _ in call.differing if a.slot.name == "training"] if call else []
    if call is None or not flags:
        return None
    ours, theirs = ("training", "eval") if flags[0].digest else ("eval", "training")
    module = module_words(call.record.model, call.record.module)
    minds = record.kind is Kind.OP or any(n in call.record.name for n in ("Dropout", "BatchNorm"))
    evidence = f"{module} ran in {ours} mode in A and in {theirs} mode in B."
    fix = "Switch to eval mode for every validation pass, and back after it."
    snippet = "model.eval()\n...  # validate\nmodel.train()"
    head = next((p for p in case.diff.pairs[call.position :: -1] if not p.record.nested), call)
    if head.record.kind is Kind.INPUT and not any(is_on(e, "training") for e in (head.a, head.b)):
        evidence += f" {placed(head.record)} was in eval mode in both."
        fix, snippet = stray_mode_fix(module, head.record.source)
    sure = Confidence.SHOWN if minds else Confidence.LIKELY
    return Cause(CauseKind.CONFIG, sure, evidence, fix, snippet)


def stray_mode_fix(module: str, source: str | None) -> tuple[str, str]:
    """The fix and the snippet for a module that trains inside a model in eval mode."""
    return (
        f"Switch {module} to eval mode too for that pass: look for a `train()` call after "
        "`model.eval()`, an override of `train`, or a module that the model does not register.",
        "model.eval()\nassert not any(module.training for module in model.modules())\n"
        f"...  # {source or 'validate'}\nmodel.train()",
    )


def _call_around(case: Case) -> Pair | None:
    """The call of the origin's module; without modules, the last outermost call."""
    calls = (pair for pair in reversed(case.before) if pair.record.kind is Kind.INPUT)
    if case.diff.level is Level.STEP:
        return next(calls, None)
    place = case.finding.model, case.finding.module
    return next((pair for pair in calls if (pair.record.model, pair.record.module) == place), None)


def precision(case: Case) -> Cause | None:
    symptom, record = case.symptom, case.record
    fix = "Use the same autocast regions and dtypes in both runs."
    if symptom is not None and _are_other_floats(symptom.a.slot.dtype, symptom.b.slot.dtype):
        ours, theirs = symptom.a.slot.dtype, symptom.b.slot.dtype
        what = f"{symptom.a.slot.name} of {placed(symptom.record)}"
        device = symptom.a.slot.device.partition(":")[0]
        how = f"dtype=torch.{ours}" if "16" in ours else "enabled=False"
        snippet = f"with torch.autocast({device!r}, {how}):\n    ...  # in both runs"
        evidence = f"{what} is {ours} in A and {theirs} in B."
        return Cause(CauseKind.CONFIG, Confidence.SHOWN, evidence, fix, snippet)
    dtypes = [s.dtype for s in (*record.inputs, *record.outputs) if s.role is not Role.VALUE]
    is_cast = record.name == "aten._to_copy" and _are_other_floats(*dtypes[:2])
    if case.origin.birth is OriginKind.ONE_SIDED and is_cast and record.phase is not Phase.DATA:
        evidence = (
            f"Only {case.origin.side} casts from {dtypes[0]} to {dtypes[1]}, in {placed(record)}."
        )
        snippet = f"# {record.source}: cast alike in both runs"
        return Cause(CauseKind.CONFIG, Confidence.LIKELY, evidence, fix, snippet)
    return None


def _are_other_floats(*dtypes: str) -> bool:
    return len(set(dtypes)) == 2 and all("float" in dtype for dtype in dtypes)


def attention_backend(case: Case) -> Cause | None:
    if case.origin.birth is not OriginKind.ONE_SIDED or case.record.kind is not Kind.OP:
        return None
    place = case.record.module, case.record.phase
    fused = [
        pair
        for pair in case.diff.pairs
        if not pair.is_shared and (pair.record.module, pair.record.phase) == place
        if any(name in pair.record.name for name in _FUSED_ATTENTION)
    ]
    if not fused:
        return None
    ours, theirs = (
        next((placed(p.record) for p in fused if (p.a, p.b)[side]), "separate ops")
        for side in (0, 1)
    )
    if ours == theirs:
        return None
    evidence = f"The attention backends differ: A ran {ours}, and B {theirs}."
    fix = "Pin one backend with `torch.nn.attention.sdpa_kernel`."
    return Cause(CauseKind.CONFIG, Confidence.LIKELY, evidence, fix, _ATTENTION)


def compiled(case: Case) -> Cause | None:
    if case.origin.birth is not OriginKind.ONE_SIDED:
        return None
    a, b = (
        any(event and _COMPILED.match(event.record.name) for event in events)
        for events in zip(*((pair.a, pair.b) for pair in case.diff.pairs), strict=True)
    )
    if a == b:
        return None
    return Cause(
        CauseKind.CONFIG,
        Confidence.LIKELY,
        f"Only {'A' if a else 'B'} ran compiled code, and fused kernels round differently.",
        "Compile both runs, or neither.",
        "model = torch.compile(model)  # in both runs",
    )


def other_kernels(case: Case) -> Cause | None:
    arguments = case.arguments()
    configs = [both for both in arguments if name_of(both) == "config"]
    if case.origin.birth is not OriginKind.COMPUTED or len(arguments) > len(configs):
        return None
    if case.origin.pair.ran_other_kernels:
        evidence = f"{placed(case.record)} launched other kernels, or other launch shapes."
    elif configs:
        evidence = f"The kernel's {change(configs[0])}."
    else:
        return None
    return Cause(
        CauseKind.CONFIG,
        Confidence.SHOWN,
        f"{evidence} That is autotuning or a library change, not a race.",
        "Turn off autotuning by timing, or cache its choices, and use the same library versions.",
        "torch.backends.cudnn.benchmark = False\n"
        "torch.use_deterministic_algorithms(True)  # which also stops Inductor's timing",
    )


def frozen(case: Case) -> Cause | None:
    if case.origin.birth is not OriginKind.ONE_SIDED or case.record.kind is not Kind.GRADIENT:
        return None
    name = full_name(case.record)
    return Cause(
        CauseKind.STATE if case.resumed else CauseKind.CONFIG,
        Confidence.LIKELY,
        f"Only {case.origin.side} updates {name}: in the other run it is frozen, unused, "
        "or not among the optimizer's parameters.",
        "Freeze the same parameters in both runs; no checkpoint holds `requires_grad`. "
        "Build the optimizer after anything that replaces parameters.",
        f"model.get_parameter({name!r}).requires_grad_(True)",
    )
