import shlex
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tracetui.comparison.tensors import tensor_difference
from tracetui.report.export import render
from tracetui.report.summary import Cell, Row, SettingRow, Unstable

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def parse(summary):
    """The document's structure, and the text that a reader sees."""
    structure, shown = [], []
    for block in PARSER.parse(render(summary, "md")):
        structure.append(block.type)
        for token in block.children or ():
            shown.append(token.content)
            if token.type != "text":
                structure.append(token.type)
    return structure, "".join(shown)


def with_text_everywhere(summary, text):
    cell = Cell(text, text, text)
    names = dict.fromkeys(("model", "module", "tensor", "op", "source", "explanation"), text)
    row = Row(text, True, cell, cell, True, tensor_difference(b"a", b"b", "int8", (1,)))
    finding = replace(summary.first, kernels=(text,), rows=(row,), **names)
    return replace(
        summary,
        headline=text,
        first=finding,
        unstable=(Unstable("A", finding, 2, 1),),
        cause=replace(summary.cause, evidence=text),
        fingerprint=(SettingRow(text, text, text),),
        compared=replace(summary.compared, description=text),
        runs=tuple(replace(run, path=text, ending=text) for run in summary.runs),
        problems=(text,),
        notes=(text,),
        waived=(text,),
    )


def assert_stays_text(summary, text):
    structure, shown = parse(with_text_everywhere(summary, "NAME"))
    shown = shown.replace("repro NAME", f"repro {shlex.quote(text)}").replace("NAME", text)
    assert parse(with_text_everywhere(summary, text)) == (structure, shown)


def test_the_report_holds_what_a_bug_report_needs(diverged):
    report = render(replace(diverged, problems=("B is cut short.",)), "md")
    assert [line for line in report.splitlines() if line.startswith("#")] == [
        "## tracetui: diverged",
        "### Origin",
        "### Cause",
        "### Fix",
        "### Settings that differ",
        "### What was covered",
        "### Problems",
        "### To reproduce",
    ]
    assert "- Module: `blocks.1.attn`" in report
    assert "| **differs** | out `output 0` | `0123456789abcdef` " in report
    assert "a guess" in report
    assert "call `torch.use_deterministic_algorithms(True)`." in report


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        "a|b",
        "a\\|b",
        "`x` and ``y",
        "[x](y) ![x](y)",
        "*x* __init__ ~~x~~",
        "blocks[i].attn",
        "&amp;",
        "# x",
        "1. x",
        "- x",
        "---",
        "x\\",
    ],
)
def test_text_from_a_trace_stays_text(diverged, text):
    assert_stays_text(diverged, text)


@settings(max_examples=60, deadline=None)
@given(st.text("a1 \\`*_[]()<>|~&#!-+=.:;$", min_size=1, max_size=8).map(str.strip).filter(bool))
def test_any_punctuation_stays_text(diverged, text):
    assert_stays_text(diverged, text)


def test_a_fix_sets_its_commands_as_code_and_nothing_else_as_markup(diverged):
    cause = replace(diverged.cause, fix="# Pass `--only '<b>*'` for <i>*x*</i> and a lone `")
    html = PARSER.render(render(replace(diverged, cause=cause), "md"))
    assert (
        "<p># Pass <code>--only '&lt;b&gt;*'</code> for &lt;i&gt;*x*&lt;/i&gt; and a lone `</p>"
        in html
    )
