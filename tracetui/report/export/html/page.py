"""One page that needs no network and no script, and stays small however large the traces."""

from collections.abc import Iterator, Sequence

from tracetui.diagnose.result import Confidence, Relevance
from tracetui.trace.version import VERSION

from ...summary import Finding, SettingDifference, Summary
from ...verdict.rank_words import rank_ranges
from ...views.checkpoints import Outcome, checkpoints
from ...words import count
from .. import wording
from ..report import Report, Traces
from .maps import layer_map, rank_map
from .markup import Child, Markup, block, joined, row, table, tag
from .plots import COLUMNS, timeline
from .style import STYLE
from .tree import tree
from .values import facts, prose, side_by_side

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MARKS = {Outcome.PASSED: "✓", Outcome.FAILED: "✗", Outcome.NOT_EXAMINED: "○"}
_ROWS = 12
_LISTED = 100  # rows of any one table
_CLOSE_UP = 20, 60  # steps before and after the origin

Section = tuple[str, Sequence[Child]]


def render(report: Report) -> str:
    summary = report.summary
    verdict = summary.verdict.value
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"tracetui: {summary.headline}"),
        tag("style", Markup(STYLE)),
    )
    header = [tag("span", verdict, class_=f"badge {verdict}"), tag("h1", summary.headline)]
    if report.node:
        sections = [("Subtree", [tree(report.node, summary)]), _coverage(summary)]
    else:
        header.append(_checkpoints(summary))
        sections = list(_sections(report))
    body = tag(
        "body",
        tag("header", *header),
        *(tag("section", tag("h2", title), *parts) for title, parts in sections if any(parts)),
        tag("footer", f"Written by tracetui {VERSION}"),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en').source}\n"


def _sections(report: Report) -> Iterator[Section]:
    summary, traces = report.summary, report.traces
    yield "Problems", [_list(summary.problems)]
    for title, finding in wording.findings(summary):
        yield title, _finding(finding, summary)
    yield "Cause", _cause(summary)
    yield "Unstable ops", _unstable(summary)
    if traces and traces.steps.span:
        yield f"Timeline{_of_rank(traces)}", _timeline(report, traces)
    yield "Ranks", _ranks(report)
    if traces and summary.first and len(summary.runs) > 1:
        yield f"How it spreads{_of_rank(traces)}", [layer_map(traces)]
    if traces and traces.tree:
        yield f"Step {traces.step}{_of_rank(traces)}", [tree(traces.tree, summary)]
    yield "Settings that differ", _settings(summary)
    yield _coverage(summary)
    yield "Notes", [_list(summary.notes)]
    yield "Waived", [_list(summary.waived)]
    yield "To reproduce", [block(wording.reproduction(summary))]


def _of_rank(traces: Traces) -> str:
    return f" on rank {traces.rank}" if len(traces.comparison.ranks) > 1 else ""


def _checkpoints(summary: Summary) -> Markup:
    items = (
        tag(
            "li",
            tag("small", f"{each.number}. {each.name.capitalize()}", class_="muted"),
            tag("b", f"{_MARKS[each.outcome]} {each.outcome.value}"),
            tag("span", each.detail),
            class_=each.outcome.value.replace(" ", "-"),
            title=each.title,
        )
        for each in checkpoints(summary)
    )
    return tag("ol", *items, class_="checkpoints")


def _finding(finding: Finding, summary: Summary) -> list[Child]:
    kernels = [("kernel", name + remark) for name, remark in wording.kernels(finding)[:_ROWS]]
    return [
        facts([*wording.place(finding, summary), *kernels]),
        tag("p", finding.explanation),
        tag("p", tag("b", "Healed. ", class_="healed"), wording.HEALED) if finding.healed else None,
        side_by_side(finding.rows, wording.finding_sides(finding, summary), _ROWS),
    ]


def _cause(summary: Summary) -> list[Child]:
    if (cause := summary.cause) is None:
        return []
    doubt = "muted" if cause.confidence is Confidence.SHOWN else "guess"
    confidence = tag("span", f" ({wording.confidence(cause)}). ", class_=doubt)
    return [
        tag("p", tag("b", cause.kind.value), confidence, cause.evidence),
        joined([tag("h3", "Fix"), tag("p", prose(cause.fix, wording.CODE_SPAN))])
        if cause.fix
        else None,
        block(wording.snippet_lines(cause)) if cause.snippet else None,
    ]


def _unstable(summary: Summary) -> list[Child]:
    rows = [
        row(
            tag("code", each.finding.op),
            wording.how_often(each, summary),
            tag("code", dict(wording.place(each.finding, summary)).get("module")),
            tag("code", each.finding.source),
            f"step {each.finding.step}",
        )
        for each in summary.unstable
    ]
    hints = (
        tag("p", tag("code", each), f" {wording.REPRO}") for each in wording.repro_commands(summary)
    )
    return [
        _table(("Op", "Disagreed with its replay", "Module", "Source", "First at"), rows),
        *hints,
    ]


def _timeline(report: Report, traces: Traces) -> list[Child]:
    span = traces.steps.span
    parts = [tag("p", report.lead.sentence) if report.lead else None, timeline(traces, span)]
    if report.summary.first and span.stop - span.start > COLUMNS:
        before, after = _CLOSE_UP
        near = range(max(span.start, traces.step - before), min(span.stop, traces.step + after))
        parts += [tag("h3", "Around the origin"), timeline(traces, near)]
    return list(parts)


def _ranks(report: Report) -> list[Child]:
    summary, traces = report.summary, report.traces
    rows = [
        row(
            rank_ranges(each.ranks),
            tag("b", each.role.value, class_=each.role.value),
            wording.hosts_words(each.hosts),
            each.text,
        )
        for each in summary.ranks
    ]
    return [
        tag("p", summary.spread) if summary.spread else None,
        _table(("Ranks", "Role", "Hosts", "What they show"), rows),
        rank_map(traces) if traces and len(traces.comparison.ranks) > 1 else None,
    ]


def _settings(summary: Summary) -> list[Child]:
    def listed(settings: Sequence[SettingDifference]) -> Markup | None:
        rows = [
            row(
                *(tag("code", text) for text in wording.setting_texts(each)),
                joined(
                    [
                        tag("span", wording.RELEVANCE[each.relevance], class_=each.relevance.value),
                        tag("div", tag("small", each.why), class_="muted") if each.why else None,
                    ]
                ),
            )
            for each in settings
        ]
        found = _table(("Setting", "A", "B", "Relevance"), rows)
        return found and tag("div", found, class_="settings")

    harmless = wording.ranked_settings(summary).get(Relevance.HARMLESS, [])
    title = tag("summary", count(len(harmless), "harmless difference"), class_="muted")
    folded = tag("details", title, listed(harmless)) if harmless else None
    return [listed(wording.grave_settings(summary)), folded]


def _coverage(summary: Summary) -> Section:
    runs = (
        tag("li", f"{name}: ", tag("code", run.path), f" ({wording.about_run(run)})")
        for name, run in zip(wording.RUNS, summary.runs, strict=False)
    )
    return "What was covered", [tag("p", summary.compared.description), tag("ul", *runs)]


def _list(texts: Sequence[str]) -> Markup | None:
    return tag("ul", *(tag("li", prose(text)) for text in texts)) if texts else None


def _table(heading: Sequence[str], rows: Sequence[Markup]) -> Markup | None:
    rest = tag("p", f"... and {len(rows) - _LISTED:,} more.") if rows[_LISTED:] else None
    return joined([table(heading, rows[:_LISTED]), rest]) if rows else None
