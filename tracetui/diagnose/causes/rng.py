"""A random draw gave other numbers."""

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause
from tracetui.report.words import module_words, shown
from tracetui.trace.records import Kind, Level, Phase

from ..result import CauseKind, Confidence
from . import draws, generators
from .arguments import is_an_option
from .case import SEED_SLOT, STATE_SLOT, Case, name_of, placed
from .generators import Story
from .over_time import is_steady

_SAVE_OWN = """\
checkpoint["rng"] = recorder.rng_state({"own": generator})  # when saving
recorder.set_rng_state(checkpoint["rng"], {"own": generator})  # on resume"""


def random_op(case: Case) -> Cause | None:
    pair = case.origin.pair
    if case.origin.birth is not OriginKind.COMPUTED or not drew_apart(pair):
        return None
    return _cause(Confidence.SHOWN, *story_of_op(case, pair))


def drew_apart(pair: Pair) -> bool:
    return draws.really_draws(pair.event) and _state_differs(pair)


def _state_differs(pair: Pair) -> bool:
    return any(a.slot.name == STATE_SLOT for a, _ in pair.differing)


def story_of_op(case: Case, pair: Pair) -> tuple[str, Story]:
    """What the op did, and how its generator came to differ."""
    if pair.record.phase is Phase.BACKWARD and (recomputed := _recomputed(case)) is not None:
        return f"{placed(pair.record)} drew other numbers.", recomputed
    if draws.slot_of(pair.a, SEED_SLOT) or draws.slot_of(pair.b, SEED_SLOT):
        lead = f"{placed(pair.record)} drew from a `torch.Generator` whose state differs."
        return lead, _own_generator(case, pair)
    lead = f"{placed(pair.record)} drew from torch's generator, whose state differs."
    return lead, generators.story(case, "torch")


def random_module(case: Case) -> Cause | None:
    """Without ops: the generator differed, and moved on the way to the origin."""
    pair = case.origin.pair
    if case.origin.birth is not OriginKind.OBSERVED or case.sees_ops or not _state_differs(pair):
        return None
    earlier = (each for each in reversed(case.before) if each.is_shared)
    last = next((each for each in earlier if draws.slot_of(each.a, STATE_SLOT)), None)
    if last is None or not pair.record.nested or not _state_differs(last):
        return None
    states = [draws.slot_of(each.a, STATE_SLOT) for each in (last, pair)]
    if len({state.digest for state in states if state}) < 2:
        return None
    module = module_words(case.finding.model, case.finding.module)
    lead = f"{module} drew from torch's generator, whose state differs."
    recomputed = _recomputed(case) if pair.record.phase is Phase.BACKWARD else None
    return _cause(Confidence.SHOWN, lead, recomputed or generators.story(case, "torch"))


def _recomputed(case: Case) -> Story | None:
    forward = [
        pair
        for pair in case.before
        if pair.record.phase is Phase.FORWARD and draws.slot_of(pair.a, STATE_SLOT)
    ]
    is_recomputing = any(
        pair.record.kind is Kind.INPUT and pair.record.phase is Phase.BACKWARD
        for pair in case.before
    )
    if not is_recomputing or any(map(_state_differs, forward)):
        return None
    return Story(
        "The forward passes drew alike, and their recomputation in backward did not.",
        "Let activation checkpointing rewind the generator in both runs.",
        "checkpoint(block, x, use_reentrant=False, preserve_rng_state=True)",
    )


def _own_generator(case: Case, pair: Pair) -> Story:
    a, b = (draws.slot_of(event, SEED_SLOT) for event in (pair.a, pair.b))
    seeding = "generator = torch.Generator().manual_seed(0)"
    if a is None or b is None:
        evidence = f"Only {'A' if a else 'B'} passes one; the other uses the default generator."
        return Story(evidence, "Pass the same generator in both runs.", seeding)
    if a.differs_from(b):
        evidence = f"Its seed is {shown(a)} in A and {shown(b)} in B."
        if case.resumed:
            fix = "Restore the generator, or whatever its seed is made from, such as the epoch."
            return Story(evidence, fix, _SAVE_OWN)
        fix = "Seed it from constants: not from the time, a process id or `hash()` of a string."
        return Story(evidence, fix, seeding)
    for step in range(case.step, max(case.restored.first, case.step - 20) - 1, -1):
        if not all(side.has_every_op(step) for side in case.sides):
            break
        events = (side.events(step, lambda record: record.kind is Kind.OP) for side in case.sides)
        ours, theirs = (list(draws.op_draws(each, a.digest)) for each in events)
        for name, draw in ("B", draws.surplus(theirs, ours)), ("A", draws.surplus(ours, theirs)):
            if draw is not None and not (case.resumed and step == case.restored.first):
                evidence = f"The seeds are equal, and only {name} drew from it in {draw.words}."
                return Story(evidence, "Give that code a generator of its own.", seeding)
    if case.resumed:
        evidence = f"The seeds are equal, so {case.restored.name} did not restore its state."
        return Story(evidence, "Save the generator in the checkpoint.", _SAVE_OWN, is_shown=False)
    evidence = "The seeds are equal, so one run drew more from it earlier."
    return Story(evidence, "Give each use a generator of its own.", seeding, is_shown=False)


def random_choice(case: Case) -> Cause | None:
    """A draw that went through Python, as in `if torch.rand(()) < p`, leaves no link."""
    record, is_lone = case.record, case.origin.birth is OriginKind.ONE_SIDED
    if not is_lone and all(is_an_option(name_of(both)) for both in case.arguments()):
        return None
    for pair in reversed(case.before):
        if drew_apart(pair) and pair.record.name != draws.LOADER_DRAW:
            if is_steady(case):
                return None
            lead, story = story_of_op(case, pair)
            what = f"Only {case.origin.side} ran" if is_lone else "An argument differs in"
            return _cause(Confidence.LIKELY, f"{what} {placed(record)}. Before that, {lead}", story)
    return None


def python_or_numpy(case: Case) -> Cause | None:
    """Their draws are no ops. They show as a branch, a scalar or a new tensor."""
    record, birth = case.record, case.origin.birth
    arguments = case.arguments()
    if not case.is_forward or any(is_an_option(name_of(both)) for both in arguments):
        return None
    is_new = birth is OriginKind.COMPUTED and record.name == "aten.lift_fresh"
    return (
        _blame_python_or_numpy(case)
        if arguments or is_new or birth is OriginKind.ONE_SIDED
        else None
    )


def _blame_python_or_numpy(case: Case) -> Cause | None:
    record, birth, arguments = case.record, case.origin.birth, case.arguments()
    for name in generators.in_play(case):
        if is_steady(case):
            return None
        if birth is OriginKind.ONE_SIDED:
            what = f"Only {case.origin.side} ran {placed(record)}"
        elif arguments:
            values = " and ".join(map(shown, arguments[0]))
            what = f"{placed(record)} got {values} as {name_of(arguments[0])}"
        else:
            what = f"{placed(record)} gave another result"
        lead = f"{what}, and the step drew from {generators.NAMES[name]}, whose state differs."
        return _cause(Confidence.LIKELY, lead, generators.story(case, name))
    return None


def unseen_draw(case: Case) -> Cause | None:
    """A generator differs, and moved in code that was not looked into."""
    if case.sees_ops or not case.is_forward or case.origin.birth is not OriginKind.OBSERVED:
        return None
    return _unseen_torch_draw(case) or _blame_python_or_numpy(case)


def _unseen_torch_draw(case: Case) -> Cause | None:
    if case.record.kind not in (Kind.LOSS, Kind.OUTPUT):
        return None
    if case.diff.level > Level.STEP and case.record.kind is Kind.OUTPUT and case.entry:
        return None
    step = case.step
    # Trainers restore the generator, or draw on it, between a step's start and its forward pass.
    calls = [
        pair
        for pair in case.before
        if pair.is_shared and pair.record.kind is Kind.INPUT and draws.slot_of(pair.a, STATE_SLOT)
    ]
    if not (_state_differs(calls[-1]) if calls else generators.differs(case, "torch", step)):
        return None
    # The last step has no next one to compare with.
    at = step if case.sides[0].generator(step + 1, "torch") is not None else step - 1
    if not all(side.moved(at, "torch") for side in case.sides):
        return None
    lead = "The step drew from torch's generator, whose state differs."
    return _cause(Confidence.LIKELY, lead, generators.story(case, "torch"))


def _cause(sure: Confidence, lead: str, story: Story) -> Cause:
    sure = sure if story.is_shown else Confidence.LIKELY
    return Cause(CauseKind.RNG, sure, f"{lead} {story.evidence}", story.fix, story.snippet)
