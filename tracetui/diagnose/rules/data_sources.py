"""What came before the first tensor: a listing, a generator object, or a loader's workers."""

from tracetui.comparison.step.origin import OriginKind
from tracetui.trace.records import Kind, Phase
from tracetui.trace.sources import LOADER_RECORD, LoaderSlot
from tracetui.trace.vocabulary import SlotName

from .. import generators, sources
from ..arguments import is_steady
from ..facts import Facts
from ..hazards import values_of
from ..loads import loads
from ..ranking import Directness, Specificity, rule
from ..result import CauseKind, Evidence, Explanation, likely
from .data import (
    batches_done,
    because,
    data,
    fetches,
    has_epochs,
    is_in_data,
    is_shuffled,
    step_with_that_data,
    what_differs,
)
from .python_values import drawn_number, python_tensor
from .rng import unrecorded_draw


@rule("listing-order", Directness.ORIGIN, Specificity.ONE_FAULT, refines=data)
def listing_order(facts: Facts) -> Explanation | None:
    """The order of files changes what an index stands for, and not the indices."""
    listing = sources.reordered(facts)
    return because(facts, listing) if listing and not fetches(facts).has_other_samples else None


@rule("epoch-order", Directness.ORIGIN, Specificity.ONE_FAULT, refines=data)
def epoch_order(facts: Facts) -> Explanation | None:
    """A run that resumes in the middle of a shuffled epoch gets other samples."""
    found, done = fetches(facts), batches_done(facts)
    if not (facts.is_resumed and facts.step == facts.restored.first and found.has_other_samples):
        return None
    if not done or not (is_shuffled(facts) or has_epochs(facts)):
        return None
    # The batches that it skips are recorded too, and the origin may be paired with any of them.
    contexts = facts.restored.records(facts.step, Kind.CONTEXT)
    loaders = (values_of(*each) for each in contexts if each[0].name == LOADER_RECORD)
    is_in_place = done in (each.get(LoaderSlot.EARLIER_BATCHES) for each in loaders)
    if not is_in_place and step_with_that_data(facts) is not None:
        return None  # the order may be right
    seen = Evidence(
        "epoch-order-lost", done=done, has_sampler=has_epochs(facts), may_start_over=not is_in_place
    )
    return likely(CauseKind.DATA, what_differs(facts), seen)


@rule("persistent-workers", Directness.STATE, Specificity.ONE_FAULT, refines=data)
def persistent_workers(facts: Facts) -> Explanation | None:
    found = fetches(facts)
    epochs = found.both(LoaderSlot.EARLIER_EPOCHS)
    if epochs is None or epochs[0] == epochs[1] or found.has_other_samples:
        return None
    stale = found.a.get(LoaderSlot.STALE) or found.b.get(LoaderSlot.STALE)
    return because(facts, Evidence("workers-persist", epochs=epochs, stale=stale))


@rule("generator-object", Directness.STATE, Specificity.MANY_FAULTS, refines=data)
def generator_object(facts: Facts) -> Explanation | None:
    found = _generator_object(facts)
    return because(facts, found) if found else None


def _generator_object(facts: Facts) -> Evidence | None:
    unseeded = sources.unseeded(facts, only_recent=True)
    return unseeded or sources.seeded_otherwise(facts) or sources.not_restored(facts)


@rule("setup-generator", Directness.SETTING, Specificity.ANY_FAULT, refines=data)
def setup_generator(facts: Facts) -> Explanation | None:
    """A global generator that was drawn on before training, as to split or shuffle the data."""
    for name in SlotName.NUMPY_RNG, SlotName.PYTHON_RNG:
        is_drawn = all(sources.was_drawn_in_setup(side, name) for side in facts.sides)
        if (
            is_drawn
            and not facts.is_resumed
            and generators.differs(facts, name, facts.sides[0].first)
        ):
            seen = Evidence("generator-drawn-in-setup", generator=name)
            return because(facts, seen, *generators.before_training(facts, name).evidence)
    return None


@rule("drawn-from-object", Directness.ARGUMENT, Specificity.FEW_FAULTS, lambda f: not is_in_data(f))
def drawn_from_object(facts: Facts) -> Explanation | None:
    """A number or a tensor from Python that goes as draws do, and a generator to draw it from."""
    guesses = (
        each.explain(facts) for each in (drawn_number, python_tensor) if each.applies_to(facts)
    )
    guess = next((g for g in guesses if g and g.kind in (CauseKind.RNG, CauseKind.STATE)), None)
    if guess is None or generators.in_use(facts) or (found := _generator_object(facts)) is None:
        return None
    return likely(guess.kind, guess.evidence[0], found)


def _may_hide_a_draw(facts: Facts) -> bool:
    """A branch, or a result of code whose ops were not recorded."""
    is_hidden = facts.origin_is(OriginKind.OBSERVED) and not facts.has_ops
    is_branch = facts.is_one_sided and not is_steady(facts)
    if facts.is_resumed and facts.record.phase in (Phase.BACKWARD, Phase.OPTIMIZER):
        return is_hidden
    return facts.record.phase is Phase.FORWARD and (is_hidden or is_branch)


@rule("object-in-step", Directness.SURROUNDINGS, Specificity.MANY_FAULTS, _may_hide_a_draw)
def object_in_step(facts: Facts) -> Explanation | None:
    """Only for a generator that is seen to be drawn on during training."""
    is_drawn = any(site.drawn_in is not None for _, site in sources.live_generators(facts))
    found = (
        _generator_object(facts) if is_drawn and facts.is_forward else sources.not_restored(facts)
    )
    if found is None:
        return None
    if unrecorded_draw.applies_to(facts) and unrecorded_draw.explain(facts):
        return None
    side = facts.origin.side if facts.is_one_sided else None
    return likely(CauseKind.RNG, Evidence("record-differs", facts.record, side=side), found)


def _starts_otherwise(facts: Facts) -> bool:
    is_weight = facts.place.phase is Phase.INIT and facts.record.kind is Kind.STATE
    is_fresh = not (facts.is_resumed or facts.rank.both_ran_before)
    values = facts.origin.pair.differing
    is_alike = values and all(a.slot[:4] == b.slot[:4] for a, b in values)
    is_drawn = generators.differs(facts, generators.TORCH, facts.step)
    return bool(is_weight and is_fresh and is_alike and not is_drawn)


@rule("object-in-setup", Directness.ORIGIN, Specificity.ONE_FAULT, _starts_otherwise)
def object_in_setup(facts: Facts) -> Explanation | None:
    is_loaded = any(loads(facts, side).read for side in facts.sides)
    found = None if is_loaded else sources.unseeded(facts, in_setup=True)
    seen = Evidence("record-differs", facts.record, is_at_start=True)
    return likely(CauseKind.INIT, seen, found) if found else None
