"""The Markdown summary, ready to paste into a bug report."""

import re
from collections.abc import Sequence
from itertools import compress

from tracetui.comparison.result import Status
from tracetui.diagnose.result import Relevance

from ..lines import plain
from ..summary import Cause, Cell, Finding, SettingDifference, Summary
from ..verdict.rank_words import rank_ranges
from ..views.checkpoints import Outcome, checkpoints
from ..words import count
from . import wording
from .difference import bit_lines, extent, measured
from .markdown_syntax import bullets, code, escape, fenced, prose, table, unblock
from .report import Report
from .subtree import path_lines, subtree_lines
from .text import WIDTH

_ROWS = 12
_LISTED = 40  # rows of settings or ranks: an issue's text has a size limit


def render(report: Report) -> str:
    summary = report.summary
    blocks = [f"## tracetui: {summary.verdict.value}", prose(summary.headline)]
    if report.node:
        subtree = fenced(map(plain, subtree_lines(report.node, summary, WIDTH)))
        blocks += ["### Subtree", subtree, *_coverage(summary)]
    else:
        blocks += _whole(report)
    return "\n\n".join(block for block in blocks if block) + "\n"


def _whole(report: Report) -> list[str]:
    summary = report.summary
    blocks = [_checkpoints(summary)]
    for title, finding in wording.findings(summary):
        blocks += [f"### {title}", *_finding(finding, summary)]
        if finding is summary.first:
            blocks += [report.lead.sentence if report.lead else "", *_path(report)]
    blocks += _cause(summary.cause) if summary.cause else []
    blocks += _unstable(summary) if summary.unstable else []
    blocks += _ranks(summary) if summary.ranks or summary.spread else []
    blocks += _settings(summary) if summary.fingerprint else []
    blocks += _coverage(summary)
    remarks = {"Problems": summary.problems, "Notes": summary.notes, "Waived": summary.waived}
    for title, texts in remarks.items():
        if texts:
            blocks += [f"### {title}", bullets(map(_with_code, texts))]
    return [*blocks, "### To reproduce", fenced(wording.reproduction(summary), "sh")]


def _checkpoints(summary: Summary) -> str:
    rows = (
        (
            f"{each.number}. {each.title}",
            "**failed**" if each.outcome is Outcome.FAILED else each.outcome.value,
            escape(each.detail),
        )
        for each in checkpoints(summary)
    )
    return table(("Checkpoint", "Result", "Detail"), rows)


def _path(report: Report) -> list[str]:
    tree = report.traces.tree if report.traces else None
    if tree is None or tree.status is not Status.ORIGIN:
        return []
    return ["### Path to the origin", fenced(map(plain, path_lines(tree)))]


def _ranks(summary: Summary) -> list[str]:
    rows = [
        (
            rank_ranges(row.ranks),
            row.role.value,
            escape(wording.hosts_words(row.hosts)),
            escape(row.text),
        )
        for row in summary.ranks
    ]
    heading = "Ranks", "Role", "Hosts", "What they show"
    return ["### Ranks", prose(summary.spread), *_capped_table(heading, rows)]


def _settings(summary: Summary) -> list[str]:
    def listed(settings: Sequence[SettingDifference]) -> list[str]:
        rows = [
            (
                *map(code, wording.setting_texts(each)),
                ": ".join(filter(None, (wording.RELEVANCE[each.relevance], escape(each.why)))),
            )
            for each in settings
        ]
        return _capped_table(("Setting", "A", "B", "Relevance"), rows)

    blocks = ["### Settings that differ", *listed(wording.grave_settings(summary))]
    if harmless := wording.ranked_settings(summary).get(Relevance.HARMLESS):
        title = count(len(harmless), "harmless difference")
        blocks += [f"<details><summary>{title}</summary>", *listed(harmless), "</details>"]
    return blocks


def _coverage(summary: Summary) -> list[str]:
    runs = (
        f"{name}: {code(run.path)} ({escape(wording.about_run(run))})"
        for name, run in zip(wording.RUNS, summary.runs, strict=False)
    )
    return ["### What was covered", prose(summary.compared.description), bullets(runs)]


def _capped_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    rest = f"... and {len(rows) - _LISTED:,} more." if rows[_LISTED:] else ""
    return [table(heading, rows[:_LISTED]), rest] if rows else []


def _finding(finding: Finding, summary: Summary) -> list[str]:
    place = wording.place(finding, summary)
    facts = [f"{name.capitalize()}: {code(value)}" for name, value in place]
    blocks = [
        bullets([*facts, *(f"Kernel: {kernel}" for kernel in _kernels(finding))]),
        prose(finding.explanation),
        f"**Healed.** {wording.HEALED}" if finding.healed else "",
    ]
    shown, rest = wording.leading_rows(finding.rows, _ROWS)
    sides = wording.finding_sides(finding, summary)
    if shown:
        rows = (
            (
                "**differs**" if row.differs else "",
                f"{'out' if row.is_output else 'in'} {code(row.name)}",
                *map(_cell, (row.a, row.b)[: len(sides)]),
            )
            for row in shown
        )
        blocks.append(table(("", "Tensor or value", *sides), rows))
    blocks.append(f"... {rest}." if rest else "")
    for row in measured(finding):
        if row.difference:
            bits = map(plain, bit_lines(row.difference, sides, WIDTH))
            blocks.append(f"**Size.** {code(row.name)}: {escape(extent(row.difference))}")
            blocks.append(fenced(bits))
    return blocks


def _kernels(finding: Finding) -> list[str]:
    return [f"{code(name)}{remark}" for name, remark in wording.kernels(finding)]


def _unstable(summary: Summary) -> list[str]:
    rows = []
    for each in summary.unstable:
        finding = each.finding
        place = dict(wording.place(finding, summary))
        when = (f"{name} {place[name]}" for name in ("step", "rank", "phase") if name in place)
        rows.append(
            (
                code(place.get("op", "")),
                wording.how_often(each, summary),
                code(place.get("module", "")),
                code(place.get("source", "")),
                ", ".join(when),
                escape(extent(finding.difference)) if finding.difference else "",
                ", ".join(_kernels(finding)),
            )
        )
    heading = ("Op", "Disagreed with its replay", "Module", "Source", "First at", "Size", "Kernels")
    used = [any(column) for column in zip(*rows, strict=True)]
    heads, *cells = (list(compress(line, used)) for line in (heading, *rows))
    hints = (f"{code(command)} {wording.REPRO}" for command in wording.repro_commands(summary))
    return ["### Unstable ops", table(heads, cells), *hints]


def _cause(cause: Cause) -> list[str]:
    blocks = [
        "### Cause",
        f"**{cause.kind.value}** ({wording.confidence(cause)}). {escape(cause.evidence)}",
    ]
    if cause.fix:
        blocks += ["### Fix", _with_code(cause.fix, wording.CODE_SPAN)]
    if cause.snippet:
        blocks.append(fenced(wording.snippet_lines(cause), language=""))
    return blocks


def _with_code(text: str, span: re.Pattern[str] = wording.COMMAND_SPAN) -> str:
    parts = wording.split_code(text, span)
    return unblock("".join(code(part) if is_code else escape(part) for part, is_code in parts))


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return wording.ABSENT
    stats = f" ({escape(cell.stats)})" if cell.stats else ""
    return f"{code(cell.value)} {code(cell.type)}{stats}"
