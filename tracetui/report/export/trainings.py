"""The section of a summary that lists the trainings of a command that has several."""

from tracetui.comparison.result import Verdict

from ..lines import Tone
from ..summary import ComparisonSummary, TrainingRow
from ..words import count
from .model import Block, Phrase, Section, Table, literal, paragraph

_COMPACT_ROWS = 8
_TONES = {Verdict.DIVERGED: Tone.BAD, Verdict.INCONCLUSIVE: Tone.WARNING, None: Tone.WARNING}


def trainings(summary: ComparisonSummary) -> Section:
    rows = []
    compact: list[Block] = []
    for row in summary.trainings:
        outcome = Phrase(_outcome(row), _TONES.get(row.verdict, Tone.GOOD))
        program, paths = literal(row.program), literal(" ".join(filter(None, (row.a, row.b))))
        rows.append([paragraph(each) for each in (str(row.number), outcome, program, paths)])
        number = Phrase(f"{row.number}. ", Tone.STRONG)
        line = paragraph(number, outcome, ": ", program, " (", paths, ")", hang=2)
        if len(compact) < _COMPACT_ROWS or row.number == summary.training:
            compact.append(line)
    if rest := len(rows) - len(compact):
        compact.append(paragraph(Phrase(f"and {rest:,} more", Tone.MUTED)))
    table = Table(("Training", "Result", "Program", "Traces"), rows, compact)
    return Section("Trainings", [table], "Trainings")


def _outcome(row: TrainingRow) -> str:
    if row.verdict is None:
        return "not compared" if row.a and row.b else f"only in {'A' if row.a else 'B'}"
    if row.step is not None:
        return f"{row.verdict.value} at step {row.step}"
    return f"{row.verdict.value} in {count(row.steps, 'step')}"
