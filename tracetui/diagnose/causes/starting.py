"""The runs start from different state: built otherwise, or not restored whole."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.events import Value
from tracetui.report.summary import Cause
from tracetui.report.verdict.accounts import subject
from tracetui.report.words import shown, type_words
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Kind, Phase, Record

from ..result import CauseKind, Confidence
from . import generators
from .case import Case, listed

_SCALER_PARTS = ("scale", "growth_tracker")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Loss(NamedTuple):
    evidence: str
    fix: str
    snippet: str


def save_and_load(part: str) -> str:
    return (
        f'checkpoint["{part}"] = {part}.state_dict()  # when saving\n'
        f'{part}.load_state_dict(checkpoint["{part}"])  # on resume'
    )


def starting_state(case: Case) -> Cause | None:
    if case.finding.phase is not Phase.INIT:
        return None
    if case.both_ran_before:
        evidence = f"The state already differed before step {case.step}."
        snippet = f"tracetui A B --steps 0:{case.step + 1}  # with these two traces"
        return Cause(
            CauseKind.UNKNOWN, Confidence.NONE, evidence, "Compare the earlier steps.", snippet
        )
    parts: dict[Describe, list[Pair]] = defaultdict(list)
    differing = [pair for pair in case.diff.counted if pair.record.phase is Phase.INIT]
    for pair in sorted(differing or [case.origin.pair], key=lambda pair: pair.position):
        parts[_part(pair)].append(pair)
    is_loaded = case.resumed or case.guarantee is Guarantee.RESHARD or _both_loaded(case)
    if not is_loaded and set(parts) != {_optimizer}:
        return _built_otherwise(case, parts)
    losses = [describe(case, pairs) for describe, pairs in parts.items()][:3]
    evidence, fix = (" ".join(each[at] for each in losses) for at in (0, 1))
    snippet = "\n".join(dict.fromkeys(each.snippet for each in losses))
    return Cause(CauseKind.STATE, Confidence.SHOWN, evidence, fix, snippet)


Describe = Callable[[Case, list[Pair]], Loss]


def _both_loaded(case: Case) -> bool:
    """Each run was told where it continues."""
    return all(side.trace.header.first_step for side in case.sides)


def _part(pair: Pair) -> Describe:
    record, slots = pair.record, [value.slot for both in pair.values for value in both if value]
    if record.kind is Kind.OPTIMIZER_STATE:
        return _optimizer
    if record.module is None and record.name in _SCALER_PARTS:
        return _scaler
    if any(slot.text.startswith("tied to") for slot in slots):
        return _ties
    return _buffers if any("buffer" in slot.name for slot in slots) else _weights


def _names(pairs: list[Pair]) -> str:
    return listed([subject(pair.record) for pair in pairs], most=2)


def _both(pair: Pair) -> str:
    a, b = pair.values[0]
    return f"{shown(a)} in A and {shown(b)} in B"


def _scaler(case: Case, pairs: list[Pair]) -> Loss:
    changes = ", and ".join(f"its {pair.record.name} is {_both(pair)}" for pair in pairs)
    evidence = f"{pairs[0].record.model} was not restored: {changes}."
    return Loss(evidence, "Save and load the gradient scaler.", save_and_load("scaler"))


def _ties(case: Case, pairs: list[Pair]) -> Loss:
    tie = next(v for both in pairs[0].values for v in both if v and v.slot.text)
    name, side = subject(pairs[0].record), "A" if tie.event is pairs[0].a else "B"
    return Loss(
        f"{name} is {tie.slot.text} in {side} only.",
        "Tie the weights again after loading, and before building the optimizer: "
        "`load_state_dict(assign=True)` unties them.",
        f"# tie {name} {tie.slot.text.removeprefix('tied ')} again, as in:\n"
        "model.head.weight = model.embed.weight",
    )


def _optimizer(case: Case, pairs: list[Pair]) -> Loss:
    snippet = save_and_load("optimizer")
    for side in (case.restored, case.original):
        if not any(case.of(side, both) for pair in pairs for both in pair.values):
            evidence = f"{side.name}'s optimizer starts with no state for {_names(pairs)}."
            return Loss(evidence, "Load the optimizer's state, after building it.", snippet)
    if _changed_places(pairs):
        return Loss(
            f"The optimizer's state went to other parameters: {_names(pairs)}.",
            "It is matched by position, so give the optimizer its parameters in a fixed order.",
            "parameters = [p for _, p in sorted(model.named_parameters())]",
        )
    differing = [both for pair in pairs for both in pair.differing]
    slots = [value.slot.name for pair in pairs for value in pair.unshared]
    slots += [a.slot.name for a, _ in differing]
    steps = next(((a, b) for a, b in differing if a.slot.name == "step"), None)
    counts = (
        f" Its step count is {shown(steps[0])} in A and {shown(steps[1])} in B." if steps else ""
    )
    evidence = f"The optimizer's {listed(slots)} differs for {_names(pairs)}.{counts}"
    return Loss(evidence, "Save and load the optimizer's state whole, with no cast.", snippet)


def _changed_places(pairs: list[Pair]) -> bool:
    """Whether both runs hold the same values, in other tensors."""
    differing = [both for pair in pairs for both in pair.differing]
    ours, theirs = (sorted(both[at].digest for both in differing) for at in (0, 1))
    return bool(differing) and ours == theirs


def _buffers(case: Case, pairs: list[Pair]) -> Loss:
    record = pairs[0].record
    if any(slot.name.startswith("unsaved") for slot in record.outputs):
        return Loss(
            f"{_names(pairs)} differs, and with `persistent=False` no checkpoint holds it.",
            "Make the buffer persistent.",
            f"self.register_buffer({record.name!r}, value, persistent=True)",
        )
    what = "The running statistics differ" if record.name in _STATISTICS else "Buffers differ"
    return Loss(
        f"{what}: {_names(pairs)}.{_whence(case, pairs[0])}",
        "Save `state_dict()`, which holds the buffers, and run no pass in training mode "
        "between loading it and the first step.",
        save_and_load("model"),
    )


def _weights(case: Case, pairs: list[Pair]) -> Loss:
    updated = {_key(p.record) for p in case.diff.pairs if p.record.kind is Kind.GRADIENT}
    evidence = f"Weights differ: {_names(pairs)}.{_whence(case, pairs[0])}"
    if updated and not any(_key(pair.record) in updated for pair in pairs):
        evidence += " No optimizer updates them, as with an EMA, a teacher or a frozen part."
        return Loss(evidence, "Save and load these weights too.", save_and_load("ema"))
    return Loss(evidence, "Save and load the model whole, with no cast.", save_and_load("model"))


def _key(record: Record) -> tuple[str | None, str | None, str]:
    return record.model, record.module, record.name


def _whence(case: Case, pair: Pair) -> str:
    """Where else the restored run's value for this tensor was seen."""
    original, restored, name = case.original, case.restored, subject(pair.record)
    if not pair.is_shared:
        return f" Only {'A' if pair.a else 'B'} has {name}."
    value = case.of(restored, pair.differing[0]) if pair.differing else None
    if value is None:
        return ""
    if (types := _types(*pair.differing[0])) is not None:
        return f" {name} is {types}."
    for step in [original.first, *original.around(case.step)[:8]] if case.resumed else ():
        for record, digests in original.records(step):
            if record.kind is Kind.STATE and _key(record) == _key(pair.record):
                if digests[:1] != [value.digest]:
                    continue
                if record.phase is Phase.INIT:
                    return f" In {restored.name}, {name} still has its initial values."
                return f" {restored.name}'s {name} is {original.name}'s after step {step}."
    for other in case.diff.pairs if value.digest else ():
        if (
            other.record.kind is Kind.STATE
            and other.record.phase is Phase.INIT
            and other is not pair
        ):
            twin = case.of(restored, other.values[0]) if other.values else None
            if twin is not None and not twin.differs_from(value):
                return f" In {restored.name}, {name} is a copy of {_qualified(other, pair)}."
    return ""


def _qualified(pair: Pair, beside: Pair) -> str:
    name = subject(pair.record)
    return name if pair.record.model == beside.record.model else f"{pair.record.model}'s {name}"


def _types(a: Value, b: Value) -> str | None:
    ours, theirs = (type_words(value.slot.dtype, value.slot.shape) for value in (a, b))
    return None if ours == theirs else f"{ours} in A and {theirs} in B"


def _built_otherwise(case: Case, parts: dict[Describe, list[Pair]]) -> Cause:
    pairs = [pair for each in parts.values() for pair in each]
    first, name = pairs[0], subject(pairs[0].record)
    if set(parts) == {_scaler}:
        snippet = f"scaler = torch.amp.GradScaler(init_scale={shown(first.values[0][0])})"
        evidence = f"{name} starts at {_both(first)}."
        return Cause(
            CauseKind.CONFIG, Confidence.SHOWN, evidence, "Start both scalers alike.", snippet
        )
    if set(parts) == {_ties}:
        return Cause(
            CauseKind.INIT,
            Confidence.SHOWN,
            *_ties(case, pairs)._replace(fix="Tie them alike in both runs."),
        )
    for pair in parts.get(_weights, []) + parts.get(_buffers, []):
        if not pair.differing or _types(*pair.differing[0]):
            dtypes = [value.slot.dtype for both in pair.differing[:1] for value in both]
            evidence = f"The models are built differently.{_whence(case, pair)}"
            if len(set(dtypes)) > 1:
                fix, snippet = "Use one dtype in both runs.", f"model.to(torch.{dtypes[0]})"
                return Cause(CauseKind.CONFIG, Confidence.SHOWN, evidence, fix, snippet)
            fix = "Build the same modules in both runs."
            return Cause(
                CauseKind.INIT,
                Confidence.SHOWN,
                evidence,
                fix,
                "print(model)  # and compare the two",
            )

    lead = f"{_names(pairs)} {'differs' if len(pairs) == 1 else 'differ'} before any training"
    if _changed_places(pairs):
        evidence = f"{lead}. The same values went to other tensors, as when the order changes."
        fix = "Build the modules in the same order: loop over a list, and not over a set."
        return Cause(CauseKind.INIT, Confidence.SHOWN, evidence, fix, "names = sorted(names)")
    if generators.differs(case, "torch", case.step):
        story = generators.before_training(case, "torch")
        evidence = f"{lead}, and so does torch's generator. {story.evidence}"
        return Cause(CauseKind.INIT, Confidence.SHOWN, evidence, story.fix, story.snippet)
    return Cause(
        CauseKind.INIT,
        Confidence.SHOWN,
        f"{lead}, though torch's generator is equal. The values may come from "
        "Python's or NumPy's generator, the order of a set, `torch.empty` or a file.",
        "Seed every generator, build the modules in a fixed order, and fill every parameter.",
        "recorder.deterministic(seed=0)  # before building the model",
    )
