"""The model was given other data. The refinements rank by how they bear on that data."""

from enum import Enum

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.events import Value
from tracetui.trace.records import Kind, Level, Phase, Record, Role
from tracetui.trace.vocabulary import SlotName

from .. import generators
from ..arguments import earlier_value, is_steady
from ..facts import FROM_PYTHON, Facts, History, fact, slots_of
from ..generators import TORCH, drew_differently
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely, shown, shown_if
from .rng import explain_draw


class DataSuspect(str, Enum):
    POSITION = "position"
    PYTHON_RANDOM = "python-random"
    NUMPY_RANDOM = "numpy-random"
    GENERATOR_OBJECT = "generator-object"
    FILE_ORDER = "file-order"
    SET_ORDER = "set-order"


def unknown_source(facts: Facts) -> Evidence:
    """What is left to suspect when no generator that the traces hold explains the data."""
    seeds = (side.trace.fingerprint.get("env.PYTHONHASHSEED") for side in facts.sides)
    possible = {
        DataSuspect.POSITION: facts.is_resumed,
        DataSuspect.PYTHON_RANDOM: generators.differs(facts, SlotName.PYTHON_RNG, facts.step),
        DataSuspect.NUMPY_RANDOM: generators.differs(facts, SlotName.NUMPY_RNG, facts.step),
        DataSuspect.SET_ORDER: not all(str(seed).isdecimal() for seed in seeds),
    }
    suspects = tuple(each for each in DataSuspect if possible.get(each, True))
    return Evidence("data-source-unknown", suspects=suspects, has_workers=has_workers(facts))


def has_workers(facts: Facts) -> bool:
    return any(side.trace.fingerprint.get("loader.num_workers") for side in facts.sides)


@fact
def differing_input(facts: Facts) -> Pair | None:
    """The batch, or else the outermost call, that first differs."""
    inputs = (pair for pair in facts.onward if _is_model_input(pair.record))
    return next((pair for pair in inputs if any(is_passed(a) for a, _ in pair.differing)), None)


def is_passed(value: Value) -> bool:
    """Whether it is a tensor that the call was given, and not the module's own."""
    return value.is_tensor and value.slot.role is not Role.HELD


def _is_model_input(record: Record) -> bool:
    return record.kind is Kind.BATCH or (record.kind is Kind.INPUT and not record.nested)


def inputs_in(side: History, step: int, like: Record) -> set[tuple[int, ...]]:
    """The digests of each batch, or of each outermost call's tensors, in one step."""
    return {
        tuple(digest for slot, digest in slots_of((record, digests)) if slot.role is Role.TENSOR)
        for record, digests in side.records(step)
        if _is_model_input(record) and (record.kind, record.model) == (like.kind, like.model)
    }


@fact
def is_in_data(facts: Facts) -> bool:
    """Whether the data is at fault, and not something else that runs in the data phase."""
    if facts.place.phase is not Phase.DATA:
        return False
    return not (_is_the_ops_doing(facts) or _bypasses_inputs(facts) or _may_be_an_output(facts))


def _is_the_ops_doing(facts: Facts) -> bool:
    """Preprocessing can race, follow the thread count or use a lost counter, like any other op."""
    if not (facts.is_computed and any(slot.role is Role.TENSOR for slot in facts.record.inputs)):
        return False
    return not facts.arguments or (facts.is_resumed and not generators.in_use(facts))


def _bypasses_inputs(facts: Facts) -> bool:
    """A weight, table or mask that is made before the call, and that no argument brings in."""
    if facts.record.kind is not Kind.OP:
        return False
    entry = differing_input(facts)
    for pair in facts.onward:
        record, inputs = pair.record, pair.differing_tensors(outputs=False)
        if pair is entry or (record.kind is Kind.LOSS and pair.differing):  # or the labels
            return False
        if any(a.slot.role is Role.HELD for a, _ in inputs):
            return True
        if inputs and record.phase is Phase.FORWARD and record.module:
            return entry is None
    return False


def _may_be_an_output(facts: Facts) -> bool:
    """Step level holds no model's output, and one model may feed the next."""
    if facts.diff.level is not Level.STEP or facts.record.kind is not Kind.INPUT:
        return False
    calls = (pair.record for pair in facts.before if pair.record.kind is Kind.INPUT)
    return any(call.model != facts.record.model for call in calls)


@rule("data", Directness.INPUT, Specificity.MANY_FAULTS, is_in_data)
def data(facts: Facts) -> Explanation:
    return _because(facts, unknown_source(facts))


def _because(facts: Facts, *source: Evidence) -> Explanation:
    return shown(CauseKind.DATA, _what_differs(facts), *source)


def _what_differs(facts: Facts) -> Evidence:
    record, entry = facts.record, differing_input(facts)
    if record.kind is Kind.OP and facts.arguments:
        return Evidence("arguments-differ", record, changes=(facts.arguments[0],))
    if record.name == FROM_PYTHON:
        return Evidence("tensor-from-python", record)
    if facts.is_one_sided and not facts.is_resumed:
        return Evidence("preprocessing-in-one-run", record, side=facts.origin.side)
    if entry is None or entry.record.kind is not Kind.BATCH:
        return Evidence("input-differs", (entry or facts).record)
    differing = tuple(a.slot.name for a, _ in entry.differing if a.is_tensor)
    names = (a.slot.name for a, _ in entry.values if a and a.is_tensor)
    equal = tuple(name for name in names if name not in differing)
    return Evidence("batch-differs", entry.record, differing=differing, equal=equal)


@rule("batch-size", Directness.ORIGIN, Specificity.ONE_FAULT, refines=data)
def batch_size(facts: Facts) -> Explanation | None:
    """Samples of uneven length differ in size too, so a setting or a whole ratio is needed."""
    if (entry := differing_input(facts)) is None:
        return None
    a, b = next(both for both in entry.differing if is_passed(both[0]))
    sizes = sorted({*a.slot.shape[:1], *b.slot.shape[:1]})
    if len(sizes) != 2:
        return None
    is_set = any(facts.setting(f"loader.{name}") for name in ("batch_size", "drop_last"))
    is_split = facts.step == facts.original.first and sizes[0] and not sizes[1] % sizes[0]
    seen = Evidence("batch-sizes-differ", entry.record, a=a, b=b)
    return shown_if(is_set, CauseKind.CONFIG, seen) if is_set or is_split else None


@rule("batch-order", Directness.ORIGIN, Specificity.FEW_FAULTS, refines=data)
def batch_order(facts: Facts) -> Explanation | None:
    """One run's batch is the other's of another step."""
    if (entry := differing_input(facts)) is None:
        return None
    like, original = entry.record, facts.original
    wanted = inputs_in(facts.restored, facts.step, like) - inputs_in(original, facts.step, like)
    for step in [original.first, *original.around(facts.step)] if wanted else ():
        if step != facts.step and wanted & inputs_in(original, step, like):
            return _because(facts, Evidence("batch-of-another-step", step=step))
    return None


@rule("preprocessing-constant", Directness.ORIGIN, Specificity.MANY_FAULTS, refines=data)
def preprocessing_constant(facts: Facts) -> Explanation | None:
    if facts.record.kind is not Kind.OP or not facts.arguments or facts.is_resumed:
        return None
    steady = Evidence("argument-is-steady", facts.record, change=facts.arguments[0])
    return _because(facts, steady) if is_steady(facts) else None


@rule("random-preprocessing", Directness.STATE, Specificity.FEW_FAULTS, refines=data)
def random_preprocessing(facts: Facts) -> Explanation | None:
    for pair in facts.before:
        if pair.record.phase is Phase.DATA and drew_differently(pair):
            return _because(facts, *explain_draw(facts, pair).evidence)
    return None


@rule("data-generator", Directness.STATE, Specificity.MANY_FAULTS, refines=data)
def data_generator(facts: Facts) -> Explanation | None:
    names, entry = generators.in_use(facts), differing_input(facts)
    is_loaded = entry is not None and entry.record.kind is Kind.BATCH
    are_draws_recorded = facts.has_ops and not (is_loaded and has_workers(facts))
    is_suspect = not are_draws_recorded and generators.differs(facts, TORCH, facts.step)
    if is_suspect and (is_loaded or generators.drawn_on(facts, TORCH)):
        names.append(TORCH)
    if not names:
        return None
    seeds_the_loader = names[0] == TORCH and is_loaded
    in_use = Evidence("generator-in-use", generator=names[0], seeds_the_loader=seeds_the_loader)
    return _because(facts, in_use, *generators.explain(facts, names[0]).evidence)


@rule("preprocessing-counter", Directness.ARGUMENT, Specificity.FEW_FAULTS, refines=data)
def preprocessing_counter(facts: Facts) -> Explanation | None:
    earlier = earlier_value(facts, facts.record, facts.arguments[0]) if facts.arguments else None
    if earlier is None or earlier.data["slip"] is None:
        return None
    return _because(facts, earlier, Evidence("counter-not-restored"))


@rule("loader-settings", Directness.SETTING, Specificity.FEW_FAULTS, refines=data)
def loader_settings(facts: Facts) -> Explanation | None:
    changed = tuple(each for each in facts.settings if each.key.startswith("loader."))
    workers = facts.setting("loader.num_workers")
    loaders = Evidence("loaders-differ", settings=changed, workers=workers)
    return _because(facts, loaders) if changed else None


@rule("data-hash-seed", Directness.SETTING, Specificity.MANY_FAULTS, refines=data)
def data_hash_seed(facts: Facts) -> Explanation | None:
    seed = facts.hash_seed
    return _because(facts, Evidence("hash-seed-differs", setting=seed)) if seed else None


@rule("preprocessing-code", Directness.SURROUNDINGS, Specificity.ANY_FAULT, refines=data)
def preprocessing_code(facts: Facts) -> Explanation | None:
    is_branch = facts.is_one_sided and facts.record.kind is Kind.OP and not facts.is_resumed
    return _because(facts, Evidence("preprocessing-branch", facts.record)) if is_branch else None


@rule("labels", Directness.SURROUNDINGS, Specificity.FEW_FAULTS)
def labels(facts: Facts) -> Explanation | None:
    """Tensors that go to the loss and to no module."""
    seed = Evidence("hash-seed-differs", setting=facts.hash_seed) if facts.hash_seed else None
    if facts.symptom and facts.is_in_labels and facts.place.inputs_match is not True:
        target = Evidence("labels-differ", facts.symptom.record)
        return shown(CauseKind.DATA, target, seed or unknown_source(facts))
    if seed is None or facts.record.kind is not Kind.LOSS or facts.has_ops:
        return None
    if facts.diff.level is Level.STEP or any(p.record.kind is Kind.BATCH for p in facts.before):
        return None
    return likely(CauseKind.DATA, Evidence("outputs-equal"), seed)
