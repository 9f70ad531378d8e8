"""What the text and the Markdown add for a bug report, and a subtree in every format."""

import json
import shlex
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from tracetui.comparison.result import Status
from tracetui.report.export import FORMATS, json_summary, render
from tracetui.report.summary import Node, NodeKind
from tracetui.trace.metadata import Guarantee

PARSER = MarkdownIt("commonmark").enable("table")


def fenced(markdown):
    return [token.content for token in PARSER.parse(markdown) if token.type == "fence"]


def test_markdown_leads_down_to_the_origin_and_says_what_the_loss_showed(bit_flip):
    report = render(bit_flip.summary, "md", comparison=bit_flip)
    path = [line.strip() for line in fenced(report)[0].splitlines()]
    marked = [line[2:] for line in path[:-1] if line.startswith("*")]
    assert marked[:2] + marked[-2:] == ["step 3", "forward", "blocks.1.attn.proj", "aten.addmm"]
    assert len(path) < 40
    assert "The loss first differs 4 steps after the origin, at step 7." in report
    assert "| 3. First step to differ | **found** | step 3 |" in report


def test_the_snippet_and_the_commands_can_be_pasted(full):
    summary = replace(full, guarantee=Guarantee.CLUSTER, compared_with="--steps 0:9")
    snippet, commands = fenced(render(summary, "md"))
    assert snippet == full.cause.snippet + "\n"
    assert commands.splitlines() == [
        "tracetui record -o a.trace --level kernel -- python train.py --name 'x y'",
        "tracetui record -o b.trace --level kernel -- python train.py --name 'x y'",
        "tracetui a.trace b.trace --guarantee cluster --steps 0:9",
    ]


def test_without_the_commands_only_the_comparison_is_given(diverged):
    runs = replace(diverged.runs[0], path="my runs/a"), diverged.runs[1]
    command = fenced(render(replace(diverged, runs=runs), "md"))[-1]
    assert shlex.split(command) == ["tracetui", "my runs/a", "b.trace"]


def test_settings_are_ranked_and_the_harmless_ones_folded(full):
    markdown, text = render(full, "md"), render(full, "text")
    order = ["`threads`", "`driver`", "<details>", "`host`", "</details>"]
    assert sorted(order, key=markdown.index) == order
    assert (
        "Settings  threads: A 1, B 2 (changes bits)\n"
        "          driver: A 550, B 560\n"
        "          and 1 harmless difference\n"
    ) in text


def test_ranks_are_listed_as_ranges(full):
    assert "| 0-4, 6-1023 | received | n0, n1, n2 and 125 more | It came in. |" in render(
        full, "md"
    )
    assert "          0-4, 6-1023 (received): It came in.\n" in render(full, "text")


def test_the_python_summary_is_the_json(full):
    found = json_summary(full)
    assert found == json.loads(render(full, "json"))
    assert found["ranks"][0] == {"ranks": [5], "role": "origin", "hosts": ["n0"], "text": "Born."}
    assert (found["spread"], found["cause"]["snippet"]) == (full.spread, full.cause.snippet)


def test_a_finding_may_name_its_own_columns(diverged):
    summary = replace(diverged, first=replace(diverged.first, sides=("rank 7", "rank 9")))
    for format in ("text", "md", "html"):
        assert "rank 9" in render(summary, format)


@pytest.mark.parametrize("format", FORMATS)
def test_a_subtree_holds_its_own_rows_and_no_others(bit_flip, format):
    forward = next(each for each in bit_flip.tree(3, 0).children if each.label == "forward")
    exported = render(bit_flip.summary, format, comparison=bit_flip, node=forward)
    tree = json.dumps(json.loads(exported)["tree"]) if format == "json" else exported
    assert "aten._softmax" in tree
    assert next(row.b.value for row in bit_flip.summary.first.rows if row.differs) in tree
    assert "optimizer" not in tree
    assert "diverged" in exported.lower()


@pytest.mark.parametrize("format", ["text", "md", "html"])
def test_a_huge_subtree_is_cut_short_and_keeps_its_origin(diverged, format):
    def layer(status, label="layer"):
        ops = (Node(NodeKind.OP, "op", Status.EQUAL, rows=diverged.first.rows),) * 500
        return Node(
            NodeKind.LAYER, label, status, (*ops, Node(NodeKind.OP, f"last {label}", status))
        )

    layers = (layer(Status.EQUAL),) * 400, (layer(Status.DOWNSTREAM),) * 400
    children = (*layers[0], layer(Status.ORIGIN, "needle"), *layers[1])
    exported = render(diverged, format, node=Node(NodeKind.STEP, "step", Status.ORIGIN, children))
    assert "last needle" in exported
    assert "more rows (equal)" in exported
    assert len(exported) < 1_500_000
