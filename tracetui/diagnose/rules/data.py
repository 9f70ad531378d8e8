"""The model was given other data. The refinements rank by how they bear on that data."""

from enum import Enum
from itertools import product

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.events import Value
from tracetui.trace.metadata import Setting
from tracetui.trace.records import Kind, Phase, Record, Role
from tracetui.trace.sources import LoaderSlot
from tracetui.trace.vocabulary import SlotName

from .. import generators, sources
from ..arguments import earlier_value, is_steady
from ..facts import FROM_PYTHON, Facts, History, fact, slots_of, was_written
from ..generators import TORCH, drew_differently
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Confidence, Evidence, Explanation, shown_if
from ..sources import Fetches, has_loader, has_workers
from .rng import explain_draw


class DataSuspect(str, Enum):
    POSITION = "position"
    SAMPLER = "sampler"
    GENERATOR_OBJECT = "generator-object"
    FILE_ORDER = "file-order"
    SET_ORDER = "set-order"
    CONTENT = "content"


def last_suspects(facts: Facts) -> Evidence:
    """What is left when no global generator and no setting explains the data."""
    found = fetches(facts)
    listing = None if found.has_other_samples else sources.reordered(facts)
    if named := listing or sources.unseeded(facts) or sources.seeded_otherwise(facts):
        return named
    may_be_unseen = not sources.are_all_seen(facts)
    possible = {
        DataSuspect.POSITION: facts.is_resumed,
        DataSuspect.SAMPLER: found.has_other_samples,
        DataSuspect.CONTENT: not found.has_other_samples,
        DataSuspect.GENERATOR_OBJECT: may_be_unseen or bool(sources.live_generators(facts)),
        DataSuspect.FILE_ORDER: may_be_unseen and not found.has_other_samples,
        DataSuspect.SET_ORDER: not sources.has_hash_seed(facts),
    }
    suspects = tuple(each for each in DataSuspect if possible.get(each, True))
    return Evidence("data-source-unknown", suspects=suspects, has_workers=has_workers(facts))


@fact
def fetches(facts: Facts) -> Fetches:
    return sources.fetches_of(facts, differing_input(facts))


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
    """One model may feed the next, through code whose ops were not recorded."""
    if facts.has_ops or facts.record.kind is not Kind.INPUT:
        return False
    calls = (pair.record for pair in facts.before if pair.record.kind is Kind.INPUT)
    return any(call.model != facts.record.model for call in calls)


@rule("data", Directness.INPUT, Specificity.MANY_FAULTS, is_in_data)
def data(facts: Facts) -> Explanation:
    return because(facts, last_suspects(facts))


def because(facts: Facts, *source: Evidence, is_shown: bool = True) -> Explanation:
    found = fetches(facts)
    if found.has_other_samples:
        first = (
            found.both(LoaderSlot.FIRST_SAMPLE)
            if found.differ_in(LoaderSlot.FIRST_SAMPLE)
            else None
        )
        source = Evidence("other-samples", first=first), *source
        if found.differ_in(LoaderSlot.EARLIER_EPOCHS):
            source = *source, Evidence("workers-persist-too")
    elif found.has_same_samples:
        source = Evidence("same-samples"), *source
    elif facts.is_resumed and not has_loader(facts):
        source = *source, *_drawn_ahead(facts)
    return shown_if(is_shown, CauseKind.DATA, what_differs(facts), *source)


def _drawn_ahead(facts: Facts) -> list[Evidence]:
    """A checkpoint that holds the generator lacks a batch that was drawn before it was saved."""
    entry, original = differing_input(facts), facts.original
    if entry is None or facts.step != facts.restored.first:
        return []
    if not (original.has_every_op(facts.step) and original.has_every_op(facts.step - 1)):
        is_drawn = generators.drawn_on(facts, TORCH) or generators.in_use(facts)
        return [Evidence("batch-may-be-drawn-ahead")] if is_drawn else []
    value = facts.value_in(original, next(both for both in entry.differing if is_passed(both[0])))
    is_drawn = original.drew(facts.step - 1, TORCH) or generators.in_use(facts)
    return [Evidence("batch-drawn-ahead")] if is_drawn and value and not was_written(value) else []


def what_differs(facts: Facts) -> Evidence:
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
    if facts.is_resumed and is_shuffled(facts) and batches_done(facts) == 0:
        return None  # there is no place to restore: it is the shuffle that repeats
    step = step_with_that_data(facts)
    return None if step is None else because(facts, *_why_another_order(facts, step))


@fact
def step_with_that_data(facts: Facts) -> int | None:
    if (entry := differing_input(facts)) is None or fetches(facts).has_same_samples:
        return None
    like, original = entry.record, facts.original
    wanted = inputs_in(facts.restored, facts.step, like) - inputs_in(original, facts.step, like)
    for step in [original.first, *original.around(facts.step)] if wanted else ():
        if step != facts.step and wanted & inputs_in(original, step, like):
            return step
    return None


def _why_another_order(facts: Facts, step: int) -> list[Evidence]:
    if has_loader(facts):
        return [Evidence("batch-of-another-step", step=step, has_sampler=has_epochs(facts))]
    # With no loader, the script itself chooses: by a draw, or by a counter.
    drawn = generators.in_use(facts)
    if generators.differs(facts, TORCH, facts.step) and draws_data(facts):
        drawn.append(TORCH)
    seen = Evidence("data-of-another-step", step=step, is_drawn=bool(drawn))
    return [seen, *generator_in_use(facts, drawn[0])] if drawn else [seen]


def is_shuffled(facts: Facts) -> bool:
    """Whether a sampler draws each epoch's order from a generator."""
    settings = facts.restored.trace.fingerprint.items()
    return any(key.endswith(".sampler") and "Random" in str(name) for key, name in settings)


def batches_done(facts: Facts) -> Setting:
    """How far into its epoch the original run is."""
    return fetches(facts)[facts.original is facts.sides[1]].get(LoaderSlot.EARLIER_BATCHES)


def has_epochs(facts: Facts) -> bool:
    """Whether a sampler shuffles by a seed and an epoch, as `DistributedSampler` does."""
    return any(key.endswith(".sampler.seed") for key in facts.restored.trace.fingerprint)


def draws_data(facts: Facts) -> bool:
    """Whether torch's generator was drawn on outside the modules, whose dropout draws too."""
    for side, step in product(facts.sides, (facts.step - 1, facts.step)):
        events = side.events(step, lambda r: r.kind in (Kind.OP, Kind.INPUT, Kind.OUTPUT))
        if side.has_every_op(step):
            if any(generators.op_draws([each for each in events if not each.record.nested])):
                return True
        elif side.drew(step, TORCH):
            states = [s.digest for each in events if (s := each.added(SlotName.RNG))]
            is_layer = any(each.record.kind is Kind.OUTPUT for each in events)
            ends = side.generator(step, TORCH), side.generator(step + 1, TORCH)
            if not (is_layer and states) or ends != (f"{states[0]:016x}", f"{states[-1]:016x}"):
                return True
    return False


def generator_in_use(facts: Facts, name: str, *, is_loaded: bool = False) -> list[Evidence]:
    seen = Evidence(
        "generator-in-use", generator=name, seeds_the_loader=name == TORCH and is_loaded
    )
    return [seen, *generators.explain(facts, name).evidence]


@rule("preprocessing-constant", Directness.ORIGIN, Specificity.MANY_FAULTS, refines=data)
def preprocessing_constant(facts: Facts) -> Explanation | None:
    if facts.record.kind is not Kind.OP or not facts.arguments or facts.is_resumed:
        return None
    steady = Evidence("argument-is-steady", facts.record, change=facts.arguments[0])
    return because(facts, steady) if is_steady(facts) else None


@rule("random-preprocessing", Directness.STATE, Specificity.FEW_FAULTS, refines=data)
def random_preprocessing(facts: Facts) -> Explanation | None:
    for pair in facts.before:
        if pair.record.phase is Phase.DATA and drew_differently(pair) and _may_matter(facts, pair):
            why = explain_draw(facts, pair)
            # Nothing links a draw to the data but their order, unless it chose the samples.
            is_linked = fetches(facts).has_other_samples
            is_shown = is_linked and why.confidence is Confidence.SHOWN
            return because(facts, *why.evidence, is_shown=is_shown)
    return None


def _may_matter(facts: Facts, draw: Pair) -> bool:
    """An iterator draws a seed even if it neither shuffles nor has workers."""
    is_seed = draw.record.name == generators.LOADER_OP
    return not (is_seed and fetches(facts).has_same_samples) or _workers_draw_otherwise(facts)


def _workers_draw_otherwise(facts: Facts) -> bool:
    return fetches(facts).differ_in(LoaderSlot.WORKER_SEED)


@rule("data-generator", Directness.STATE, Specificity.MANY_FAULTS, refines=data)
def data_generator(facts: Facts) -> Explanation | None:
    names, entry = generators.in_use(facts), differing_input(facts)
    is_loaded = entry is not None and entry.record.kind is Kind.BATCH
    are_draws_recorded = facts.has_ops and not (is_loaded and has_workers(facts))
    is_suspect = not are_draws_recorded and generators.differs_at_origin(facts)
    found = fetches(facts)
    if found.has_same_samples and found.a.get(LoaderSlot.WORKERS):
        # The workers made the difference, and they seed their generators from torch's.
        names, is_suspect = [], is_suspect and _workers_draw_otherwise(facts)
    elif found.has_same_samples or not is_loaded:
        is_suspect, is_loaded = is_suspect and draws_data(facts), False
    names += [TORCH] if is_suspect else []
    return (
        because(facts, *generator_in_use(facts, names[0], is_loaded=is_loaded)) if names else None
    )


@rule("preprocessing-counter", Directness.ARGUMENT, Specificity.FEW_FAULTS, refines=data)
def preprocessing_counter(facts: Facts) -> Explanation | None:
    earlier = earlier_value(facts, facts.record, facts.arguments[0]) if facts.arguments else None
    if earlier is None or earlier.data["slip"] is None:
        return None
    return because(facts, earlier, Evidence("counter-not-restored"))


@rule("loader-settings", Directness.SETTING, Specificity.FEW_FAULTS, refines=data)
def loader_settings(facts: Facts) -> Explanation | None:
    changed = tuple(each for each in facts.settings if each.key.startswith("loader."))
    workers = facts.setting("loader.num_workers")
    loaders = Evidence("loaders-differ", settings=changed, workers=workers)
    is_shown = any(each.key.endswith(("seed", "generator", "sampler")) for each in changed)
    is_shown &= fetches(facts).has_other_samples
    return because(facts, loaders, is_shown=is_shown) if changed else None


@rule("data-hash-seed", Directness.SETTING, Specificity.MANY_FAULTS, refines=data)
def data_hash_seed(facts: Facts) -> Explanation | None:
    seed = facts.hash_seed
    return because(facts, Evidence("hash-seed-differs", setting=seed)) if seed else None


@rule("preprocessing-code", Directness.SURROUNDINGS, Specificity.ANY_FAULT, refines=data)
def preprocessing_code(facts: Facts) -> Explanation | None:
    is_branch = facts.is_one_sided and facts.record.kind is Kind.OP and not facts.is_resumed
    return because(facts, Evidence("preprocessing-branch", facts.record)) if is_branch else None
