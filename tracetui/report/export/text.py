"""The text summary: one 80-column screen in the usual case. The UI shows its blocks in colour."""

from collections.abc import Sequence

from tracetui.comparison.result import Verdict
from tracetui.diagnose.result import Confidence, Relevance
from tracetui.trace.text import clean

from ..lines import (
    LABEL_WIDTH,
    Line,
    Span,
    Tone,
    fact_lines,
    fill,
    hanging,
    labelled,
    paragraphs,
    plain,
    words,
    wrap,
)
from ..summary import Cause, Finding, Summary
from ..verdict.rank_words import rank_ranges
from ..views.checkpoints import Outcome, checkpoints
from ..words import count
from . import wording
from .difference import difference_lines, extent, measured
from .report import Report
from .subtree import subtree_lines
from .table import side_by_side

WIDTH = 80
VERDICT_TONES = {
    Verdict.IDENTICAL: Tone.GOOD,
    Verdict.DIVERGED: Tone.BAD,
    Verdict.INCONCLUSIVE: Tone.WARNING,
}
_ROWS = 6
_SETTINGS = 8
_OUTCOMES = Outcome.FAILED, Outcome.PASSED, Outcome.NOT_EXAMINED


def render(report: Report) -> str:
    summary = report.summary
    if report.node:
        subtree = subtree_lines(report.node, summary, WIDTH)
        lines = paragraphs(_verdict(summary, WIDTH), subtree, coverage_lines(summary, WIDTH))
    else:
        lines = summary_lines(summary, WIDTH, loss=report.lead.sentence if report.lead else "")
    return "".join(f"{clean(plain(line)).rstrip()}\n" for line in lines)


def _verdict(summary: Summary, width: int) -> list[Line]:
    verdict = Span(f"{summary.verdict.value.upper()} ".ljust(LABEL_WIDTH))
    headline = wrap(summary.headline, width - len(verdict.text), Tone.STRONG, _paths(summary))
    return hanging(verdict._replace(tone=VERDICT_TONES[summary.verdict]), headline)


def summary_lines(summary: Summary, width: int, mark: str = "!", loss: str = "") -> list[Line]:
    blocks = [_verdict(summary, width)]
    for title, finding in wording.findings(summary):
        sides = wording.finding_sides(finding, summary)
        blocks += [
            _finding(title, finding, summary, width)
            + side_by_side(finding.rows, sides, width, limit=_ROWS, mark=mark),
            difference_lines(measured(finding), sides, width),
        ]
    return paragraphs(
        *blocks,
        cause_lines(summary.cause, width, _paths(summary)) if summary.cause else [],
        unstable_lines(summary, width),
        rank_lines(summary, width),
        labelled("Loss", wrap(loss, width - LABEL_WIDTH))
        + setting_lines(summary, width)
        + _checkpoint_lines(summary, width)
        + coverage_lines(summary, width),
        remark_lines(summary, width),
    )


def cause_lines(cause: Cause, width: int, whole: Sequence[str] = ()) -> list[Line]:
    room = width - LABEL_WIDTH
    doubt = Tone.MUTED if cause.confidence is Confidence.SHOWN else Tone.WARNING
    because = [
        [Span(cause.kind.value, Tone.STRONG)],
        *words(f"({wording.confidence(cause)}).", doubt),
        *words(cause.evidence, whole=whole),
    ]
    fix = wrap(cause.fix, room, whole=whole)
    fix += [[Span(f"  {line}", Tone.CODE)] for line in wording.snippet_lines(cause)]
    return labelled("Cause", fill(because, room)) + labelled("Fix", fix)


def kernel_lines(finding: Finding) -> list[Line]:
    """Names stay whole, however long, so that they can be searched for."""
    launches = wording.kernels(finding)
    lines = [[Span(name), Span(remark, Tone.MUTED)] for name, remark in launches]
    return labelled("Kernels" if lines[1:] else "Kernel", lines)


def unstable_lines(summary: Summary, width: int) -> list[Line]:
    room = width - LABEL_WIDTH
    lines: list[Line] = []
    for each in summary.unstable:
        finding = each.finding
        title = [
            [Span(finding.op or "An op", Tone.STRONG)],
            *words("disagreed with its replay in"),
            [Span(wording.how_often(each, summary), Tone.BAD)],
        ]
        place = [
            ("first at step" if name == "step" else name, value)
            for name, value in wording.place(finding, summary)
            if name not in ("model", "op", "tensor")
        ]
        about = fill(title, room) + fact_lines(place, room)
        if finding == summary.first:
            lines += labelled("Unstable", about)
        else:
            size = wrap(extent(finding.difference), room) if finding.difference else []
            lines += labelled("Unstable", about + size) + kernel_lines(finding)
    for command in wording.repro_commands(summary):
        hint = [[Span(f"`{command}`", Tone.CODE)], *words(wording.REPRO)]
        lines += labelled("Repro", fill(hint, room))
    return lines


def rank_lines(summary: Summary, width: int) -> list[Line]:
    room = width - LABEL_WIDTH
    lines = wrap(summary.spread, room)
    for row in summary.ranks[:_ROWS]:
        who = words(f"{rank_ranges(row.ranks, 4)} ({row.role.value}):", Tone.STRONG)
        first, *rest = fill([*who, *words(row.text)], room - 2)
        lines += [first, *hanging(Span("  "), rest)]
    if rest_of_them := sum(len(row.ranks) for row in summary.ranks[_ROWS:]):
        lines.append([Span(f"and {count(rest_of_them, 'more rank')}", Tone.MUTED)])
    return labelled("Ranks", lines)


def _checkpoint_lines(summary: Summary, width: int) -> list[Line]:
    if len(summary.runs) == 1:
        return []
    names: dict[Outcome, list[str]] = {outcome: [] for outcome in _OUTCOMES}
    for each in checkpoints(summary):
        name = f"{summary.guarantee.value} {each.name}" if each.number == 1 else each.name
        names[each.outcome].append(name)
    parts = (
        f"{key.value.capitalize()}: {', '.join(found)}." for key, found in names.items() if found
    )
    return labelled("Checks", wrap(" ".join(parts), width - LABEL_WIDTH))


def coverage_lines(summary: Summary, width: int) -> list[Line]:
    room = width - LABEL_WIDTH
    alone = len(summary.runs) == 1
    lines = labelled("Covered" if alone else "Compared", wrap(summary.compared.description, room))
    for name, run in zip(["Trace"] if alone else ["Run A", "Run B"], summary.runs, strict=True):
        about = words(f"({wording.about_run(run)})", Tone.MUTED)
        lines += labelled(name, fill([[Span(run.path)], *about], room))
    return lines


def remark_lines(summary: Summary, width: int) -> list[Line]:
    remarks = (
        ("Problem", summary.problems, Tone.WARNING),
        ("Note", summary.notes, Tone.LABEL),
        ("Waived", summary.waived, Tone.LABEL),
    )
    return [
        line
        for label, texts, tone in remarks
        for text in texts
        for line in labelled(label, wrap(text, width - LABEL_WIDTH, whole=_paths(summary)), tone)
    ]


def _finding(title: str, finding: Finding, summary: Summary, width: int) -> list[Line]:
    room = width - LABEL_WIDTH
    place = fact_lines(wording.place(finding, summary), room)
    lines = labelled(title, place + wrap(finding.explanation, room, whole=_paths(summary)))
    lines += kernel_lines(finding)
    if finding.healed:
        lines += labelled("Healed", wrap(wording.HEALED, room))
    return lines


def setting_lines(summary: Summary, width: int) -> list[Line]:
    lines: list[Line] = []
    grave = wording.grave_settings(summary)
    for each in grave[:_SETTINGS]:
        parts = [
            [Span(f"{each.key}:")],
            [Span("A ", Tone.LABEL), Span(wording.setting(each.a), Tone.WARNING), Span(",")],
            [Span("B ", Tone.LABEL), Span(wording.setting(each.b), Tone.WARNING)],
        ]
        if each.relevance is Relevance.CHANGES_BITS:
            parts.append([Span(f"({wording.RELEVANCE[each.relevance]})", Tone.BAD)])
        first, *rest = fill(parts, width - LABEL_WIDTH - 2)
        lines += [first, *hanging(Span("  "), rest)]
    more, harmless = len(grave[_SETTINGS:]), len(summary.fingerprint) - len(grave)
    folded = [f"{more:,} more"] * (more > 0)
    folded += [count(harmless, "harmless difference")] * (harmless > 0)
    if folded:
        lines.append([Span("and " * bool(grave) + ", and ".join(folded), Tone.MUTED)])
    return labelled("Settings", lines)


def _paths(summary: Summary) -> list[str]:
    """Paths that a sentence may hold. One with a space in it must not be wrapped there."""
    sources = [finding.source for _, finding in wording.findings(summary) if finding.source]
    return [run.path for run in summary.runs] + sources
