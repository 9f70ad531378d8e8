import subprocess
import sys
from dataclasses import replace

import pytest

from tracetui.comparison.result import Verdict
from tracetui.diagnose.result import Confidence
from tracetui.report.export import render
from tracetui.report.summary import Cell, Row

USUAL = """\
DIVERGED  The runs part at step 3, in the backward pass of blocks.1.attn.

Origin    step 3, phase backward, model GPT, module blocks.1.attn,
          op aten.index_put, tensor output 0, source train.py:41
          Its inputs are equal and its output is not.
                                       A                 B
! out output 0    float32[16, 32] cpu  0123456789abcdef  fedcba9876543210
  in  self        float32[16, 32] cpu  95fee1747a568000  95fee1747a568000
  in  accumulate  bool                 True              True

Cause     nondeterministic-op (a guess that fits the evidence). On CPU, threads
          race in index_put.
Fix       Before the first step, in both runs, call
          `torch.use_deterministic_algorithms(True)`.

Settings  torch.num_threads: A 1, B 2
Guarantee rerun (the same job gives the same bits twice) is broken.
Compared  Steps 0 to 11 at kernel level.
Run A     a.trace (12 steps, kernel level, finished)
Run B     b.trace (12 steps, kernel level, finished)
"""


def text_with_origin(summary, **changes):
    return render(replace(summary, first=replace(summary.first, **changes)), "text")


def test_the_usual_case_is_one_ascii_screen(diverged):
    assert render(diverged, "text") == USUAL


def test_a_cause_that_the_traces_show_is_not_called_a_guess(diverged):
    cause = replace(diverged.cause, confidence=Confidence.SHOWN)
    text = render(replace(diverged, cause=cause), "text")
    assert "shown by the traces" in text
    assert "guess" not in text


def test_the_root_is_named_and_what_is_not_known_is_left_out(diverged):
    text = text_with_origin(diverged, module="", op=None, source=None, model=None)
    assert "step 3, phase backward, module (root), tensor output 0\n" in text


def test_the_rank_is_named_when_there_are_several(diverged):
    runs = tuple(replace(run, ranks=4) for run in diverged.runs)
    assert "step 3, rank 0," in render(replace(diverged, runs=runs), "text")


def test_hundreds_of_rows_are_capped_with_the_differing_ones_first(diverged):
    one, two = Cell("int", "1"), Cell("int", "2")
    rows = [Row(f"self[{i}]", True, one, two if i >= 290 else one, i >= 290) for i in range(300)]
    text = text_with_origin(diverged, rows=tuple(rows))
    assert "! out self[290]" in text
    assert "self[0]" not in text
    assert "and 294 more (4 different)" in text


@pytest.mark.parametrize(
    "row",
    [
        Row("transformer.h.11.attn.c_attn.weight", True, Cell("t", "1"), Cell("t", "2"), True),
        Row("x", True, Cell("float32[8, 128, 768] cpu", "1"), Cell("bfloat16[8] cpu", "1"), True),
        Row("x", True, Cell("text", "a" * 60), Cell("text", "b" * 60), True),
        Row("x", True, None, Cell("float", "0.30000000000000004"), True),
    ],
)
def test_awkward_rows_fit_the_width_and_lose_nothing(diverged, row):
    text = text_with_origin(diverged, rows=(row, *diverged.first.rows))
    assert max(map(len, text.splitlines())) <= 80
    assert all(cell.type in text and cell.value in text for cell in (row.a, row.b) if cell)
    assert row.name in text
    assert ("(absent)" in text) == (row.a is None)


@pytest.mark.parametrize("padding", range(0, 70, 7))
def test_commands_and_paths_are_never_wrapped(diverged, padding):
    command = "`tracetui record --level kernel --steps 3:4 -o a.trace -- python train.py --lr 1`"
    path = "my long-running jobs/second try/a.trace"
    summary = replace(
        diverged,
        runs=(replace(diverged.runs[0], path=path), diverged.runs[1]),
        problems=(f"{'x' * padding} see {path}, then run {command}.",),
    )
    text = render(summary, "text")
    assert command in text
    assert text.count(path) == 2


def test_a_healed_origin_is_shown_beside_the_difference_that_lasts(diverged):
    first, lasting = replace(diverged.first, healed=True), replace(diverged.first, step=7)
    text = render(replace(diverged, first=first, lasting=lasting), "text")
    assert text.index("Origin    step 3") < text.index("Healed") < text.index("Lasting   step 7")


def test_one_trace_alone_has_no_b(diverged):
    alone = replace(
        diverged,
        verdict=Verdict.INCONCLUSIVE,
        headline="One trace.",
        first=None,
        cause=None,
        fingerprint=(),
        runs=diverged.runs[:1],
        problems=("It is cut short.",),
        notes=("A note.",),
        waived=("ema",),
    )
    assert render(alone, "text").splitlines() == [
        "INCONCLUSIVE One trace.",
        "",
        "Covered   Steps 0 to 11 at kernel level.",
        "Trace     a.trace (12 steps, kernel level, finished)",
        "",
        "Problem   It is cut short.",
        "Note      A note.",
        "Waived    ema",
    ]


def test_exporting_loads_no_terminal_library():
    code = (
        "import sys, tracetui.report.export; sys.exit(bool({'rich', 'textual'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
