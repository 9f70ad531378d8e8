"""Words a result under the `equivalent` guarantee: its headline, its origin and its sensitivity."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from tracetui.comparison.equivalence.result import (
    Equivalence,
    Grade,
    Pattern,
    Quantity,
    Sensitivity,
)
from tracetui.comparison.result import Verdict
from tracetui.comparison.verdict.result import ComparisonResult
from tracetui.diagnose.diagnosis import diagnose

from ..summary import ComparisonSummary, EquivalenceSummary, Finding, Message
from ..verdict.messages import short_form
from ..verdict.summary import place_words, summarise
from ..words import count, span_words
from . import doubts, patterns
from .words import amount, how_far, sentence, subject


def summarise_rounding(result: ComparisonResult, compared_with: str) -> ComparisonSummary:
    found = result.equivalence
    assert found is not None
    unplaced = replace(result, place=None)
    plain = summarise(unplaced, None, diagnose(unplaced).settings, compared_with)
    difference = found.difference
    problems = (
        *(doubts.message(each, found, plain.runs) for each in found.doubts),
        *plain.problem_details,
    )
    first = None
    if difference is not None:
        first = Finding(
            **vars(difference.place),
            explanation=patterns.explanation(difference),
            rows=(),
            distance=difference.first.distance,
            floor=difference.first.floor,
            scale=difference.scale,
        )
    flags = [word for _, path in found.noise for word in ("--noise", path)]
    flags += [word for text in found.maps for word in ("--map", text)]
    is_equivalent = result.verdict is Verdict.EQUIVALENT
    words = EquivalenceSummary(
        found,
        _furthest_words(found) if difference is None else "",
        _sensitivity_words(found) if is_equivalent else "",
    )
    return replace(
        plain,
        headline=_headline(result, found, plain),
        first=first,
        cause=patterns.cause_of(difference) if difference else None,
        compared=replace(
            plain.compared, description=_coverage_words(result, found), tensors_description=""
        ),
        problems=tuple(each.text for each in problems),
        problem_details=problems,
        problem_in_headline="",
        compared_with=f"{compared_with} {shlex.join(flags)}".strip(),
        equivalence=words,
    ).with_notes(list(_notes(found)))


def _headline(result: ComparisonResult, found: Equivalence, plain: ComparisonSummary) -> str:
    if difference := found.difference:
        place = difference.place
        place = replace(place, module=None) if difference.is_everywhere else place
        scale = f" {patterns.scale_words(difference)}" if difference.scale is not None else ""
        where = ", in the loss" if difference.pattern is Pattern.LOSS else place_words(place)
        return f"The runs differ beyond rounding at step {place.step}{where}.{scale}"
    if result.reason is not None:
        return f"The comparison is inconclusive: {short_form(result.reason, result)}."
    if found.doubts:
        return (
            f"The comparison is inconclusive: {doubts.reason(found.doubts[0], found, plain.runs)}."
        )
    apart = ", apart from what --ignore waived" if found.waived else ""
    text = f"The runs are equivalent in {span_words(found.steps[0], found.steps[-1])}"
    text += f": they differ within rounding{apart}."
    for each in found.sensitivity[:1]:
        text += f" A difference of {_typical(each)} would have shown."
    return text


def _typical(each: Sensitivity) -> str:
    return f"{amount(each.typical)} in a typical {each.quantity.value}"


def _furthest_words(found: Equivalence) -> str:
    if (each := found.furthest) is None:
        return ""
    return sentence(f"furthest apart is {subject(each)} in step {each.step}: it {how_far(each)}")


def _sensitivity_words(found: Equivalence) -> str:
    if not found.sensitivity:
        return ""
    first = found.sensitivity[0]
    sizes = map(_typical, found.sensitivity)
    text = f"A difference of {', or of '.join(sizes)}, would have shown in step {found.steps[0]}."
    if first.worst > 2 * first.typical:
        least = f"that of {first.worst_name}, at {amount(first.worst)}"
        text += f" The least sensitive {first.quantity.value} is {least}."
    if found.precision not in ("float32", "float64"):
        text += f" Rounding in {found.precision} hides smaller bugs:"
        text += " a float32 run of both sides would show them."
    return text


def _coverage_words(result: ComparisonResult, found: Equivalence) -> str:
    if not found.steps:
        return "No step was measured."
    steps = span_words(found.steps[0], found.steps[-1], len(found.steps)).capitalize()
    measured = {each.quantity for each in found.measurements}
    trains = not measured.isdisjoint((Quantity.GRADIENT, Quantity.UPDATE))
    what = "starting values" + ", gradients" * (Quantity.GRADIENT in measured)
    what += " and updates" * trains
    text = f"{steps}: the {what} of {count(found.matched, 'parameter')}"
    text += "." if trains else ", and the outputs."
    sides = [side for side, _ in found.noise]
    noise = [f"{count(sides.count(each), 'noise run')} of {each}" for each in dict.fromkeys(sides)]
    return text + (f" The floors are from {' and '.join(noise)}." if noise else "")


def _notes(found: Equivalence) -> Iterator[Message]:
    for text in found.unused_maps:
        said = f"--map {text} paired nothing: it matches no parameters of equal size."
        yield Message("map-unused", said, {"map": text})
    apart = (e for e in found.measurements if e.grade is Grade.BEYOND and not e.is_dismissed)
    if not (found.difference or found.doubts) and (each := next(apart, None)):
        said = (
            f"in step {each.step}, {subject(each)} {how_far(each)}, but nothing that decides does"
        )
        yield Message(
            "boundary-differs", sentence(said), {"step": each.step, "module": each.module}
        )
    if found.is_floor_scaled:
        said = (
            f"The floors are estimates: noise cannot reach where {found.precision} is computed, so "
            "it was measured in a higher precision and scaled."
        )
        yield Message("floor-scaled", said, {"precision": found.precision})
