"""The distances of a comparison within rounding, as blocks of a document and as JSON."""

from functools import partial
from typing import Any

from tracetui.comparison.equivalence.result import THRESHOLD, Equivalence, Grade, Measurement

from ..equivalence.words import amount, subject, times
from ..lines import Tone
from ..prefixes import without
from ..summary import ComparisonSummary
from .model import Field, Phrase, Section, Table, literal, paragraph

BRIEF_ROWS, FULL_ROWS = 5, 16
MOST_MEASUREMENTS = 5000
_TONES = {Grade.WITHIN: Tone.GOOD, Grade.NEAR: Tone.WARNING, Grade.BEYOND: Tone.BAD}
_LEGEND = (
    "A distance is relative to the tensor's norm. Its floor is how far rounding-sized noise moves "
    f"it, and {THRESHOLD:g} floors are beyond rounding."
)


def distances(summary: ComparisonSummary, *, is_brief: bool) -> Section:
    if (words := summary.equivalence) is None:
        return Section("", [])
    rows, compact = [], []
    prefix = summary.prefix if is_brief else ""
    for each in _leading(words.found, BRIEF_ROWS if is_brief else FULL_ROWS):
        tone = Tone.MUTED if each.is_dismissed else _TONES.get(each.grade, Tone.PLAIN)
        floor = "" if each.floor is None else amount(each.floor)
        ratio = "" if each.ratio is None else f"{times(each.ratio)}x"
        name = literal(without(prefix, subject(each, article="")))
        cells = str(each.step), name, amount(each.distance), floor, Phrase(ratio, tone)
        rows.append([paragraph(cell) for cell in cells])
        against = [Phrase(", "), Phrase(f"{ratio} its floor", tone, wraps=False)] if ratio else []
        compact.append(paragraph(name, f": {amount(each.distance)}", *against, hang=2))
    table = Table(("Step", "Tensor", "Distance", "Floor", "Over the floor"), rows, compact)
    sensitivity = [Field("Detects", [paragraph(words.sensitivity)])] if words.sensitivity else []
    legend = paragraph(Phrase(_LEGEND if rows else "", Tone.MUTED))
    listing = Section("Distances", [paragraph(words.furthest), table, legend], "Distance")
    return Section("", [*sensitivity, listing])


def _leading(found: Equivalence, most: int) -> list[Measurement]:
    """Those around the first place beyond rounding, or else the furthest of those that decide."""
    if found.difference is None:
        return found.ranked()[:most]
    first = found.difference.first
    step = [each for each in found.of_step(first.step) if not each.is_dismissed]
    start = max(0, step.index(first) - most // 2)
    return step[start : start + most]


def json_of(summary: ComparisonSummary) -> dict[str, Any] | None:
    """Its values are still Python's."""
    if summary.equivalence is None:
        return None
    found = summary.equivalence.found
    difference = found.difference
    deciding = difference.deciding if difference else found.furthest
    listed = found.of_step(deciding.step)[:MOST_MEASUREMENTS] if deciding else ()
    return {
        "pattern": difference.pattern if difference else None,
        "deciding": _measurement(deciding) if deciding else None,
        "sensitivity": [each._asdict() for each in found.sensitivity],
        "precision": found.precision or None,
        "matched_parameters": found.matched,
        "noise": [{"side": side, "path": path} for side, path in found.noise],
        "measurements": list(map(_measurement, listed)),
    }


def _measurement(each: Measurement) -> dict[str, Any]:
    names = "step phase quantity model module tensor distance floor scale grade decides"
    value = partial(getattr, each)
    return {name: value(name) for name in names.split()} | {"dismissed": each.is_dismissed}
