"""The UI on runs recorded here with statistics, kept tensors and replay."""

import itertools
import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import recorder
from tests.scripts import trainings
from tests.training import flip, mlp, train
from tracetui.cli import main


class Sinc(nn.Module):
    def forward(self, x):
        return x.sinc()


@pytest.fixture
def kept(recorded, once):
    def script(is_b):
        model = mlp()
        train(model, 3, lambda step: is_b and step == 2 and flip(model.fc2.weight))

    options = {"stats": True, "keep": "fc*"}
    both = (recorded(lambda _, n=n: script(n == "b"), "kernel", n, **options) for n in "ab")
    return once("kept", lambda: list(both))


@pytest.fixture
def replayed(recorded, once):
    """A real race cannot be relied on, so aten.sinc is given a kernel that wobbles by one ULP."""
    calls = itertools.count()

    def wobble(x):
        result = x.cos()
        result.view(torch.int32)[1, 2] ^= next(calls) % 2
        return result

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl("sinc", wobble, "CPU")
    try:
        model = mlp(first=Sinc(), second=Sinc())
        return once("replayed", lambda: recorded(lambda _: train(model, 3), "kernel", replay=True))
    finally:
        library._destroy()


def test_a_kept_tensor_shows_the_flipped_bit_with_the_fix_in_view(use, kept, size):
    @use(*kept, size=size)
    async def _(user):
        difference = user.summary.first.difference
        a, b = difference.bits
        for text in ("1 of 64 elements differs", "by 4,096 ULPs", user.summary.cause.fix):
            assert user.reads(text, "#pane")
        assert f"B {b}" in user.screen, user.screen
        y = next(y for y, line in enumerate(user.lines) if f"B {b}" in line)
        assert f"A {a}" in user.lines[y - 1]
        assert user.lines[y + 1].index("^") == user.lines[y].index(b) + len(b) - 1 - 12


def test_a_difference_after_unread_steps_is_not_called_the_origin(use, recorded):
    def script(is_b):
        model = mlp()
        train(model, 5, lambda step: is_b and step == 2 and flip(model.fc2.weight))

    paths = [recorded(lambda _, n=n: script(n == "b"), "step", n, every=4) for n in "ab"]

    @use(*paths)
    async def _(user):
        assert user.summary.first.is_window
        assert "← first seen" in user.cursor_line
        assert "origin" not in user.screen
        await user.press("left", "left")
        assert user.reads("it may have begun earlier", "#pane")
        for view in "tm":
            await user.press(view)
            assert "first seen" in user.screen
            assert "origin" not in user.screen
            await user.press("escape")

    for form in "md", "html":
        assert main([*map(str, paths), "--export", f"summary.{form}"]) == 1
        shown = re.sub(r"(?s)<style.*?</style>|<[^>]*>", "", Path(f"summary.{form}").read_text())
        assert "first seen" in shown
        assert not re.search(r"\borigin\b", shown)


def test_statistics_and_sizes_follow_the_cursor_downstream(use, kept):
    @use(*kept, size=(200, 50))
    async def _(user):
        await user.press("}")
        while not any(row.difference for row in user.cursor.node.rows):
            await user.press("]")
        row = next(row for row in user.cursor.node.rows if row.difference)
        assert row.a.stats.startswith("norm")
        for text in (row.a.stats, row.b.stats, *row.difference.bits):
            assert user.reads(text, "#pane")


def test_one_replayed_trace_opens_on_the_unstable_op(use, replayed, size):
    @use(replayed, size=size)
    async def _(user):
        assert user.lines[0].startswith(" DIVERGED")
        assert "first" in user.path
        assert "aten.sinc  ← origin" in user.cursor_line
        run, replay = user.summary.first.difference.bits
        for text in ("at [1, 2], by 1 ULP", f"run {run}", f"replay {replay}", "3 of 3 calls"):
            assert user.reads(text, "#pane")
        assert user.reads(user.summary.cause.fix, "#pane")


def test_the_next_unstable_op_has_its_own_finding_and_the_summary_lists_both(use, replayed):
    @use(replayed, size=(200, 50))
    async def _(user):
        await user.press("]")
        assert "second" in user.path
        assert user.reads(f"replay {user.summary.unstable[1].finding.difference.bits[1]}", "#pane")
        await user.press("s")
        assert user.screen.count("disagreed with its replay in 3 of 3 calls") == 2
        assert f"tracetui repro {replayed} -o DIR" in user.screen


def test_a_replayed_trace_with_no_mismatch_is_identical(use, recorded):
    @use(recorded(lambda _: train(steps=2), "kernel", replay=True))
    async def _(user):
        assert user.lines[0].startswith(" IDENTICAL")
        assert user.reads(user.summary.compared.description, "#pane")


def test_a_kept_tensor_is_drawn_with_the_differing_element_in_its_place(use, kept):
    @use(*kept, size=(200, 50))
    async def _(user):
        difference = user.summary.first.difference
        top = next(y for y, line in enumerate(user.lines) if "Where" in line)
        left = user.lines[top].index("Where") + 10
        height, width = difference.shape
        cells = "".join(line[left : left + width] for line in user.lines[top : top + height])
        row, column = difference.first_index
        assert (cells.index("█"), cells.count(".")) == (row * width + column, height * width - 1)


@pytest.mark.slow
def test_the_banner_names_the_training_that_differs(use, tmp_path, one_thread, monkeypatch):
    for name, fault in ("a", ""), ("b", "2"):
        monkeypatch.setenv("FAULT", fault)
        with recorder.record(tmp_path / name):
            trainings.main("fork", "1", "2")

    @use(tmp_path / "a", tmp_path / "b")
    async def _(user):
        assert user.reads("In training 2 of 2", "#banner")


def test_at_80_columns_names_leave_out_the_prefix_that_they_share(use, recorded):
    def script(is_b):
        layers = nn.ModuleDict({"language_model": mlp()})
        model = nn.ModuleDict({"base_model": layers})
        model.forward = lambda x: layers.language_model(x)
        train(model, 2, lambda step: is_b and step == 1 and flip(layers.language_model.fc2.weight))

    @use(*(recorded(lambda _, n=n: script(n == "b"), "layer", n) for n in "ab"))
    async def _(user):
        assert user.reads("base_model.language_model.fc2", "#banner")
        assert "● …fc2" in user.screen, user.screen
        await user.press("m")
        await user.until(lambda: "…fc1" in user.screen and "Layers by steps" in user.screen)
        assert "language_model.fc" not in user.screen
