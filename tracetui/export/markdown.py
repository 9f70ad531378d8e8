"""The Markdown summary, ready to paste into a bug report. Text from a trace stays text."""

import re
from collections.abc import Iterable, Sequence
from itertools import compress

from tracetui.diff.result import Cause, Cell, Finding, Summary

from . import wording
from .difference import bit_lines, extent, measured
from .lines import plain
from .text import WIDTH

_ROWS = 12
# An underscore inside a word is no emphasis, and escaping it would spoil most names in the source.
_INLINE_SYNTAX = re.compile(r"[\\`*\[\]<>~&$]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_SYNTAX = re.compile(r"^(?:[0-9]+(?=[.)](?: |$))|(?=[-+=#]))")


def render(summary: Summary) -> str:
    blocks = [f"## tracetui: {summary.verdict.value}", _prose(summary.headline)]
    for title, finding in wording.findings(summary):
        blocks += [f"### {title}", *_finding(finding, summary)]
    if summary.cause:
        blocks += _cause(summary.cause)
    if summary.unstable:
        blocks += _unstable(summary)
    if summary.fingerprint:
        settings = (
            (_code(each.key), _code(wording.setting(each.a)), _code(wording.setting(each.b)))
            for each in summary.fingerprint
        )
        blocks += ["### Settings that differ", _table(("Setting", "A", "B"), settings)]
    runs = (
        f"{name}: {_code(run.path)} ({_escape(wording.about_run(run))})"
        for name, run in zip("AB", summary.runs, strict=False)
    )
    blocks += ["### What was covered", _prose(summary.compared.description), _list(runs)]
    remarks = {"Problems": summary.problems, "Notes": summary.notes, "Waived": summary.waived}
    for title, texts in remarks.items():
        if texts:
            blocks += [f"### {title}", _list(map(_prose, texts))]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _finding(finding: Finding, summary: Summary) -> list[str]:
    place = wording.place(finding, summary)
    facts = [f"{name.capitalize()}: {_code(value)}" for name, value in place]
    blocks = [
        _list([*facts, *(f"Kernel: {kernel}" for kernel in _kernels(finding))]),
        _prose(finding.explanation),
        f"**Healed.** {wording.HEALED}" if finding.healed else "",
    ]
    shown, rest = wording.leading_rows(finding.rows, _ROWS)
    sides = wording.sides(finding.rows, summary)
    if shown:
        rows = (
            (
                "**differs**" if row.differs else "",
                f"{'out' if row.is_output else 'in'} {_code(row.name)}",
                *map(_cell, (row.a, row.b)[: len(sides)]),
            )
            for row in shown
        )
        blocks.append(_table(("", "Tensor or value", *sides), rows))
    blocks.append(f"... {rest}." if rest else "")
    for row in measured(finding):
        if row.difference:
            bits = (plain(line).rstrip() for line in bit_lines(row.difference, sides, WIDTH))
            blocks.append(f"**Size.** {_code(row.name)}: {_escape(extent(row.difference))}")
            blocks.append("\n".join(("```text", *bits, "```")))
    return blocks


def _kernels(finding: Finding) -> list[str]:
    return [f"{_code(name)}{count}" for name, count in wording.kernels(finding)]


def _unstable(summary: Summary) -> list[str]:
    rows = []
    for each in summary.unstable:
        finding = each.finding
        place = dict(wording.place(finding, summary))
        when = (f"{name} {place[name]}" for name in ("step", "rank", "phase") if name in place)
        rows.append(
            (
                _code(place.get("op", "")),
                wording.how_often(each, summary),
                _code(place.get("module", "")),
                _code(place.get("source", "")),
                ", ".join(when),
                _escape(extent(finding.difference)) if finding.difference else "",
                ", ".join(_kernels(finding)),
            )
        )
    heading = ("Op", "Disagreed with its replay", "Module", "Source", "First at", "Size", "Kernels")
    used = [any(column) for column in zip(*rows, strict=True)]
    heads, *cells = (list(compress(line, used)) for line in (heading, *rows))
    hints = (f"{_code(command)} {wording.REPRO}" for command in wording.repro_commands(summary))
    return ["### Unstable ops", _table(heads, cells), *hints]


def _cause(cause: Cause) -> list[str]:
    blocks = [
        "### Cause",
        f"**{cause.kind.value}** ({wording.confidence(cause)}). {_escape(cause.evidence)}",
    ]
    if cause.fix:
        # The fix is what gets copied, so its commands are set as code.
        parts = re.split(f"({wording.CODE_SPAN.pattern})", cause.fix)
        fix = (
            _code(part[1:-1]) if index % 2 else _escape(part) for index, part in enumerate(parts)
        )
        blocks += ["### Fix", _unblock("".join(fix))]
    return blocks


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return wording.ABSENT
    stats = f" ({_escape(cell.stats)})" if cell.stats else ""
    return f"{_code(cell.value)} {_code(cell.type)}{stats}"


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (heading, ["---"] * len(heading), *rows)
    # A pipe ends a cell even inside a code span.
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def _code(text: str) -> str:
    if not text:
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if text.strip() and (text[0] in "` " or text[-1] in "` ") else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def _escape(text: str) -> str:
    return _INLINE_SYNTAX.sub(r"\\\g<0>", text)


def _unblock(text: str) -> str:
    """Keep the start of a paragraph from opening a heading, a list or a code block."""
    return _BLOCK_SYNTAX.sub(r"\g<0>\\", text.strip())


def _prose(text: str) -> str:
    return _unblock(_escape(text))
