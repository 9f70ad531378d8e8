"""The wording of evidence about random draws and their generators."""

from tracetui.diagnose import generators
from tracetui.diagnose.draws import LOADER_OP, Draw
from tracetui.diagnose.facts import Facts, name_of
from tracetui.diagnose.generators import TORCH
from tracetui.diagnose.result import Evidence
from tracetui.diagnose.rules import rng
from tracetui.trace.vocabulary import SlotName

from ..words import module_words, shown, steps_words
from .record_again import closer_look
from .wording import Wording, placed, setting_words

PYTHON, NUMPY = SlotName.PYTHON_RNG, SlotName.NUMPY_RNG
NAMES = {TORCH: "torch's generator", PYTHON: "Python's `random`", NUMPY: "`numpy.random`"}
SEEDING = {TORCH: "torch.manual_seed(0)", PYTHON: "random.seed(0)", NUMPY: "np.random.seed(0)"}
OWN_LOADER = "loader = DataLoader(dataset, generator=torch.Generator().manual_seed(0))"
SAVE_GENERATORS = """\
checkpoint["rng"] = recorder.rng_state()  # when saving
recorder.set_rng_state(checkpoint["rng"])  # on resume"""
_RESTORE = f"{SAVE_GENERATORS}, last before the first step"
_SAVE_OWN = """\
checkpoint["rng"] = recorder.rng_state({"own": generator})  # when saving
recorder.set_rng_state(checkpoint["rng"], {"own": generator})  # on resume"""
_SEED_OWN = "generator = torch.Generator().manual_seed(0)"
_FORK = "with torch.random.fork_rng():\n    "
_FROM_TORCH = "drew from torch's generator, whose state differs."


def word_draw(evidence: Evidence, facts: Facts) -> Wording | None:
    match evidence:
        case rng.OpDrew(record, is_before_origin, has_own_generator, is_recomputed):
            own = "drew from a `torch.Generator` whose state differs."
            drew = (
                "drew other numbers."
                if is_recomputed
                else own
                if has_own_generator
                else _FROM_TORCH
            )
            return Wording(f"{'Before that, ' if is_before_origin else ''}{placed(record)} {drew}")
        case rng.ModuleDrew(model, module):
            return Wording(f"{module_words(model, module)} {_FROM_TORCH}")
        case rng.StepDrew():
            return Wording(f"The step {_FROM_TORCH}")
        case rng.FollowsADraw(record, side, argument, generator):
            if side:
                what = f"Only {side} ran {placed(record)}"
            elif generator is None:
                what = f"An argument differs in {placed(record)}"
            elif argument:
                got = " and ".join(map(shown, argument))
                what = f"{placed(record)} got {got} as {name_of(argument)}"
            else:
                what = f"{placed(record)} gave another result"
            if generator is not None:
                what += f", and the step drew from {NAMES[generator]}, whose state differs"
            return Wording(f"{what}.")
        case rng.RecomputationDrew():
            return Wording(
                "The forward passes drew alike, and their recomputation in backward did not.",
                "Let activation checkpointing rewind the generator in both runs.",
                "checkpoint(block, x, use_reentrant=False, preserve_rng_state=True)",
            )
        case rng.GeneratorPassedByOne(side):
            text = f"Only {side} passes one; the other uses the default generator."
            return Wording(text, "Pass the same generator in both runs.", _SEED_OWN)
        case rng.OwnSeedsDiffer(a, b):
            text = f"Its seed is {shown(a)} in A and {shown(b)} in B."
            if facts.is_resumed:
                fix = "Restore the generator, or whatever its seed is made from, such as the epoch."
                return Wording(text, fix, _SAVE_OWN)
            fix = "Seed it from constants: not from the time, a process id or `hash()` of a string."
            return Wording(text, fix, _SEED_OWN)
        case rng.OwnGeneratorAdvanced(side, Draw() as draw):
            text = f"The seeds are equal, and only {side} drew from it in {_draw_words(draw)}."
            return Wording(text, "Give that code a generator of its own.", _SEED_OWN)
        case rng.OwnGeneratorAdvanced() if facts.is_resumed:
            text = f"The seeds are equal, so {facts.restored.name} did not restore its state."
            return Wording(text, "Save the generator in the checkpoint.", _SAVE_OWN)
        case rng.OwnGeneratorAdvanced():
            text = "The seeds are equal, so one run drew more from it earlier."
            return Wording(text, "Give each use a generator of its own.", _SEED_OWN)
    return None


def word_generator(evidence: Evidence, facts: Facts) -> Wording | None:
    original, restored = facts.original, facts.restored.name
    match evidence:
        case generators.DrawnMore(name, equal_at):
            text = (
                f"{_was_equal(equal_at)}, and one run then drew more from it, or seeded it again."
            )
            if name != TORCH:
                own = "random.Random(0)" if name == PYTHON else "np.random.default_rng(0)"
                return Wording(text, "Give that code a generator of its own.", f"own = {own}")
            again = closer_look(facts, since=equal_at)
            fix = f"Keep other code off this generator. To find the line: {again.sentence}"
            return Wording(text, fix, again.snippet, True)
        case generators.ExtraDraw():
            return _extra_draw(evidence)
        case generators.Reseeded(steps):
            return Wording(
                f"{_was_equal(steps[0])}, and both runs ran the same random ops in "
                f"{steps_words(steps)}: one run seeded or set it, or another thread drew from it.",
                "Seed once, alike in both runs. Code that must seed again can fork the generator.",
                f"{_FORK}torch.manual_seed(0)\n    ...",
            )
        case generators.NotSeededAlike(name, unseeded, seeds):
            text = "It was never seeded, or not alike: the runs began with different states."
            if unseeded:
                text = f"It was never seeded in {' or '.join(unseeded)}."
            elif seeds:
                text = f"The seeds differ: {setting_words(seeds)}."
            snippet = f"{SEEDING[name]}  # or recorder.deterministic(seed=0), which seeds them all"
            return Wording(text, "Seed it alike in both runs, before anything is built.", snippet)
        case generators.DrawnOnInSetup():
            return Wording(
                "The seeds are equal, so one run drew more from it before the first step.",
                "Build the same things in the same order, or fork the generator around the extra "
                "ones.",
                f"{_FORK}...",
            )
        case generators.DrawAfterRestore(draw):
            text = f"{restored} restored it, and then drew from it in {_draw_words(draw)}."
            if draw.op == LOADER_OP:
                fix = "Give the DataLoader a generator of its own, or restore after `iter(loader)`."
                return Wording(text, fix, OWN_LOADER)
            return Wording(text, f"Restore the generators after {draw.source}.", _RESTORE)
        case generators.GeneratorNotRestored(step, may_have_drawn):
            text = f"It differs from {restored}'s first step on: it was not restored"
            if may_have_drawn:
                text += ", or was drawn on afterwards, as a new DataLoader iterator does"
            if step is not None:
                why = "not restored" if step == original.first else "saved at another moment"
                had = f"the state that {original.name} had at step {step}"
                text = f"It was {why}: {restored} starts from {had}"
            fix = "Save every generator in the checkpoint, and restore them just before the loop."
            return Wording(f"{text}.", fix, _RESTORE)
    return None


def _was_equal(step: int) -> str:
    return f"It was equal as step {step} began"


def _draw_words(draw: Draw) -> str:
    what = (
        f"{module_words(*draw.module)}, in the pass" if draw.module else draw.op or "the DataLoader"
    )
    if draw.op == LOADER_OP and draw.source:
        return f"{what} at {draw.source}, as each new DataLoader iterator does for its seed"
    return f"{what} at {draw.source}" if draw.source else what


def _extra_draw(found: generators.ExtraDraw) -> Wording:
    a, b, draw = found.a, found.b, found.b or found.a
    assert draw is not None
    text = (
        "Before the first step,"
        if found.equal_at is None
        else f"{_was_equal(found.equal_at)}. Then"
    )
    if a and b:
        ours, theirs = _draw_words(a), _draw_words(b)
        other = "another amount there" if ours == theirs else f"in {theirs}"
        text += f" A drew from it in {ours}, and B {other}"
    else:
        text += f" only {'A' if a else 'B'} drew from it, in {_draw_words(draw)}"
    if draw.op == LOADER_OP or draw.is_assumed:
        text += ": each new iterator takes a seed from it." if draw.is_assumed else "."
        return Wording(text, "Give that DataLoader a generator of its own.", OWN_LOADER)
    if draw.training_dropout is not None and not (a and b):
        module = module_words(*draw.training_dropout)
        return Wording(
            f"{text}. {module} was in training mode in that pass.",
            f"Switch to eval mode for that pass, {module} included. If it is meant to draw, "
            "fork the generator around the pass with `torch.random.fork_rng()`.",
            "model.eval()\n...  # that pass\nmodel.train()",
        )
    line = f"the code at {draw.source}" if draw.source else "that code"
    fix = f"Fork the generator around {line}, or give it a `torch.Generator` of its own."
    return Wording(f"{text}.", fix, f"{_FORK}...  # {line}")
