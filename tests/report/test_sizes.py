"""Tensor differences, statistics, kernels and unstable ops, in every format."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tracetui.comparison.tensors import tensor_difference
from tracetui.report.export import render
from tracetui.report.summary import Cell, Row, Unstable

KERNEL = "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, 4> >(float*, int[2])"


def with_rows(summary, *rows):
    return replace(summary, first=replace(summary.first, rows=rows))


def with_tensors(summary, a, b, dtype="float32"):
    a, b = np.asarray(a, dtype), np.asarray(b, dtype)
    difference = tensor_difference(a.tobytes(), b.tobytes(), dtype, a.shape)
    return with_rows(summary, replace(summary.first.rows[-1], difference=difference))


def said(summary, format="text"):
    return " ".join(render(summary, format).split())


@pytest.fixture
def kept(diverged):
    a = np.ones((16, 32), "float32")
    b = a.copy()
    b.view("uint32")[2, [4, 5, 9]] += np.array([5, 1, 2], "uint32")
    return with_tensors(diverged, a, b)


@pytest.fixture
def replayed(kept):
    other = replace(kept.first, op="aten.scatter_add", module="", source="model.py:7", step=5)
    return replace(
        kept,
        runs=(replace(kept.runs[0], path="my run.trace"),),
        fingerprint=(),
        unstable=(Unstable("A", kept.first, 20, 14), Unstable("A", other, 1, 1)),
    )


def test_the_text_gives_the_size_and_marks_the_bits(kept):
    assert (
        "Size      output 0: 3 of 512 elements differ, within [2, 4:10], by up to 5 ULPs\n"
        "          (median 2).\n"
        "        A 0 01111111 00000000000000000000000  1.0\n"
        "        B 0 01111111 00000000000000000000101  1.0000006\n"
        "                                         ^ ^  first at [2, 4]\n"
    ) in render(kept, "text")


@pytest.mark.parametrize(
    ("a", "b", "dtype", "sentence"),
    [
        (1, 1 + 2**-23, "float32", "1 of 1 element differs, by 1 ULP."),
        ([1, 0], [1, -0.0], "float16", "at [1], by 0 ULPs (the sign of a zero)."),
        ([1, 2], [1, np.nan], "float32", "at [1], with a NaN on one side or both."),
        ([1, 2, 3], [2, 2, 3000], "int64", "from end to end, by up to 2,997 (median 1)."),
        ([[0, 0], [0, 0]], [[0, 1], [0, 1]], "bool", "2 of 4 elements differ, within [:, 1]."),
        ([1, 2 + 2j], [1, 3 + 3j], "complex64", "2 of 4 elements differ, within [1, :], by"),
    ],
)
def test_each_kind_of_difference_has_its_words(diverged, a, b, dtype, sentence):
    assert sentence in said(with_tensors(diverged, a, b, dtype))


@pytest.mark.parametrize("format", ["text", "md"])
@pytest.mark.parametrize("dtype", ["float16", "float64", "int64", "uint8"])
def test_carets_stand_under_the_bits_that_differ_within_80_columns(replayed, dtype, format):
    summary = with_tensors(replayed, [7, 100 / 3], [7, 200 / 7], dtype)
    a, b = summary.first.difference.bits
    lines = render(summary, format).splitlines()
    at = next(index for index, line in enumerate(lines) if line.startswith(f"   replay {b}"))
    assert lines[at - 1].startswith(f"      run {a}")
    marked = [column for column, mark in enumerate(lines[at + 1][10:]) if mark == "^"]
    assert marked == [column for column in range(len(a)) if a[column] != b[column]]
    assert max(map(len, lines[at - 1 : at + 2])) <= 80
    assert all(
        value in "".join(lines[at - 3 : at + 1]) for value in summary.first.difference.values
    )


def test_json_holds_the_difference_as_numbers(kept):
    assert json.loads(render(kept, "json"))["first"]["difference"] == {
        "tensor": "output 0",
        "dtype": "float32",
        "shape": [16, 32],
        "elements": 512,
        "differing": 3,
        "box": [[2, 3], [4, 10]],
        "first_index": [2, 4],
        "most_ulps": 5,
        "median_ulps": 2,
        "values": ["1.0", "1.0000006"],
        "bits": ["0 01111111 00000000000000000000000", "0 01111111 00000000000000000000101"],
    }


@pytest.mark.parametrize("stats", ["norm 3", "norm 3.14159e+11, max 1.23456e+10, 1,024 NaN"])
def test_statistics_go_with_their_digests(diverged, stats):
    a, b = Cell("float32[4] cpu", "0a", stats), Cell("float32[4] cpu", "0b", f"{stats}, 2 Inf")
    summary = with_rows(diverged, Row("x", True, a, b, True), *diverged.first.rows[:1])
    text = render(summary, "text")
    assert text.index("0b") < text.index(a.stats) < text.index(b.stats) < text.index("in  self")
    assert max(map(len, text.splitlines())) <= 80
    assert f"`0b` `float32[4] cpu` ({b.stats})" in render(summary, "md")
    assert json.loads(render(summary, "json"))["first"]["stats"] == [
        {
            "tensor": "x",
            "output": True,
            "a": {"digest": "0a", "stats": a.stats},
            "b": {"digest": "0b", "stats": b.stats},
        }
    ]


def test_kernels_are_named_whole_and_once(diverged):
    summary = replace(diverged, first=replace(diverged.first, kernels=(KERNEL, "fill", KERNEL)))
    assert f"Kernels   {KERNEL} (2 launches)\n          fill\n" in render(summary, "text")
    assert f"**Kernels.**\n\n- `{KERNEL}` (2 launches)\n- `fill`\n" in render(summary, "md")


def test_one_trace_lists_its_unstable_ops_and_how_to_reproduce_them(replayed):
    text, report = said(replayed), said(replayed, "md")
    assert " run replay ! out output 0" in text
    assert "| Tensor or value | run | replay |" in report
    assert "aten.index_put disagreed with its replay in 14 of 20 calls first at step 3" in text
    assert "1 of 1 call first at step 5, phase backward, module (root), source model.py:7" in text
    assert "| `aten.index_put` | 14 of 20 calls | `blocks.1.attn` | `train.py:41` |" in report
    for each in (text, report):
        assert each.count("`tracetui repro 'my run.trace' -o DIR`") == 1


def test_with_two_traces_an_unstable_op_names_the_one_that_caught_it(kept):
    text = said(replace(kept, unstable=(Unstable("B", kept.first, 20, 14),)))
    assert "14 of 20 calls in B" in text
    assert "repro b.trace" in text
    assert "repro a.trace" not in text


def test_json_gives_each_unstable_op_the_fields_of_a_finding(replayed):
    document = json.loads(render(replayed, "json"))
    first, other = document["unstable"]
    assert first == {"side": "A", "calls": 20, "mismatches": 14, **document["first"]}
    assert (other["op"], other["module"], other["step"]) == ("aten.scatter_add", "", 5)
