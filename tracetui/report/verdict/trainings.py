"""Words a result that covers several trainings, or a trace that was compared with itself."""

import re
from bisect import bisect_right
from dataclasses import replace

from tracetui.comparison.result import RemarkCode, Verdict
from tracetui.comparison.trainings import CommandResult, Training
from tracetui.comparison.verdict.result import ComparisonResult
from tracetui.job.traces import Trace
from tracetui.job.trainings import launch_of
from tracetui.trace.vocabulary import FOLDS_KEY

from ..summary import ComparisonSummary, CoverageSummary, Message, TrainingRow
from ..words import count
from .coverage import tensors_words
from .messages import message

LONGEST_PROGRAM = 60
MOST_OTHER_REMARKS = 12
_SAME_TRACE = "A and B are one recording: a trace compared with itself, or a copy, proves nothing."


def with_trainings(summary: ComparisonSummary, whole: CommandResult) -> ComparisonSummary:
    """`summary` is of the one training that the result shows."""
    result = whole.result
    summary = _with_fold(summary, result)
    if whole.trainings:
        summary = _with_the_others(summary, whole)
    is_same = any(note.code is RemarkCode.SAME_TRACE for note in result.notes)
    if is_same and result.verdict is Verdict.IDENTICAL:
        return replace(summary, headline=f"{summary.headline} {_SAME_TRACE}")
    return summary


def _with_fold(summary: ComparisonSummary, result: ComparisonResult) -> ComparisonSummary:
    """The folds of one process share its steps, so the step says in which one the runs part."""
    if (place := result.place) is None:
        return summary
    rank = result.a.ranks.get(place.rank or 0, result.a.first_rank)
    starts = [
        int(each) for each in re.findall(r"[0-9]{1,18}", str(rank.fingerprint.get(FOLDS_KEY)))
    ]
    if not starts:
        return summary
    number = max(bisect_right(starts, place.step), 1)
    fold = f"training {number} of the {len(starts)} in this process"
    headline = f"{summary.headline} That is in {fold}, which begins at step {starts[number - 1]}."
    return replace(summary, headline=headline, training=number)


def name_training(trace: Trace, number: int, total: int) -> str:
    program = _program(trace)
    if len(program) > LONGEST_PROGRAM:
        program = f"{program[: LONGEST_PROGRAM - 3]}..."
    return f"training {number} of {total}{f' ({program})' if program else ''}"


def _with_the_others(summary: ComparisonSummary, whole: CommandResult) -> ComparisonSummary:
    rows = tuple(map(_row, whole.trainings))
    problems = (*summary.problem_details, *_of_the_others(whole, "problems"))
    notes = (*summary.note_details, *_of_the_others(whole, "notes"))
    waived = (*summary.waived_details, *_of_the_others(whole, "waived"))
    return replace(
        summary,
        headline=_headline(summary, whole, rows),
        training=whole.number,
        trainings=rows,
        compared=_compared_in_all(summary.compared, whole),
        problems=tuple(each.text for each in problems),
        problem_details=problems,
        notes=tuple(each.text for each in notes),
        note_details=notes,
        waived=tuple(each.text for each in waived),
        waived_details=waived,
    )


def _compared_in_all(shown: CoverageSummary, whole: CommandResult) -> CoverageSummary:
    """The counts are of all trainings. The step numbers stay those of the one that is shown."""
    own = f"Training {whole.number}: {_lower(shown.description)}"
    coverages = [each.result.coverage for each in whole.trainings if each.result]
    tensors, steps = whole.tensors, sum(each.steps for each in coverages)
    if whole.result.b is None or len(coverages) == 1:
        return replace(shown, description=own, tensors=tensors)
    with_outputs = not all(each.tensors.trained_weights for each in coverages)
    words = tensors_words(tensors, with_outputs=with_outputs)
    return replace(
        shown,
        steps=steps,
        ranks=max(each.ranks for each in coverages),
        tensors=tensors,
        description=f"{count(steps, 'step')} of {len(coverages):,} trainings. {own}",
        tensors_description=f"In all: {_lower(words)}",
    )


def _headline(
    summary: ComparisonSummary, whole: CommandResult, rows: tuple[TrainingRow, ...]
) -> str:
    result = whole.result
    if result.reason and result.reason.code is RemarkCode.TRAININGS_DIFFER:
        return summary.headline
    compared = [each.result for each in whole.trainings if each.result]
    if result.b and result.verdict not in (Verdict.DIVERGED, Verdict.INCONCLUSIVE):
        if len(compared) == 1:
            return summary.headline
        waivers = (each for found in compared for each in found.waived)
        has_waived = any(each.code is RemarkCode.WAIVED for each in waivers)
        apart = ", apart from what --ignore waived" if has_waived else ""
        steps = count(sum(row.steps for row in rows), "step")
        what = "in their starting state" if result.resharding else f"{steps} in all"
        trainings = f"each of {len(compared):,} trainings"
        return f"The runs are {result.verdict.value} in {trainings}, {what}{apart}."
    name = name_training(result.a, whole.number or 1, len(rows))
    return f"In {name}: {_lower(summary.headline)}"


def _lower(sentence: str) -> str:
    """Its first word in lower case, unless that is a name."""
    word = sentence.partition(" ")[0]
    return sentence[0].lower() + sentence[1:] if word[1:] and word.istitle() else sentence


def _of_the_others(whole: CommandResult, field: str) -> list[Message]:
    """Their problems, notes or waivers, less those that say what the shown training's do."""
    said = {message(remark, whole.result).text for remark in getattr(whole.result, field)}
    found = []
    for training in whole.trainings:
        if (other := training.result) is None or training.number == whole.number:
            continue
        for each in (message(remark, other) for remark in getattr(other, field)):
            if each.text not in said:
                said.add(each.text)
                text = f"Training {training.number}: {each.text}"
                found.append(Message(each.code, text, {**each.data, "training": training.number}))
    return found[:MOST_OTHER_REMARKS]


def _program(trace: Trace | None) -> str:
    launch = launch_of(trace) if trace else None
    return launch.program if launch else ""


def _row(training: Training) -> TrainingRow:
    a, b, result = training.a, training.b, training.result
    return TrainingRow(
        training.number,
        _program(a) or _program(b),
        a.path if a else None,
        b.path if b else None,
        result.verdict if result else None,
        result.coverage.steps if result else 0,
        result.place.step if result and result.place else None,
        result.coverage.tensors if result else None,
    )
