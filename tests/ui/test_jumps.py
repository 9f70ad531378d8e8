import threading

import pytest

from tracetui.comparison.result import Status
from tracetui.report.comparison import Comparison


def test_repeated_blocks_fold_and_the_walk_goes_into_them(use, runs):
    @use(*runs(), size=(200, 50))
    async def _(user):
        assert user.reads("≠ blocks.2 to blocks.5 4 blocks, downstream", "#tree")
        await user.press(*"]]]")
        assert user.path[-3:] == ["blocks.2 to blocks.5", "blocks.2", "inputs"]


def test_an_input_leads_to_its_producer_and_backspace_leads_back(use, runs):
    @use(*runs(), size=(200, 50))
    async def _(user):
        await user.press(*"]]]]")
        start = user.path
        assert start[-2:] == ["blocks.2", "aten.mm"]
        assert user.reads("self ← aten.relu in blocks.1", "#pane")
        await user.press("i")
        assert user.path[-2:] == ["blocks.1", "aten.relu"]
        await user.press("i")
        assert user.cursor.is_origin
        await user.press("backspace", "backspace")
        assert user.path == start


def test_a_weight_leads_to_the_step_before_and_says_that_it_is_a_guess(use, runs):
    @use(*runs())
    async def _(user):
        await user.press("I")
        assert user.reads("`1` self `2` weight", "#footer")
        await user.press("2")
        assert user.path[1:3] == ["step 1", "optimizer"]
        assert "blocks.1" in user.path
        assert "weight probably came from here" in user.lines[-1]
        await user.press("i")
        assert "no tensor as an input" in user.lines[-1]


def test_going_to_a_step_by_its_number(use, runs):
    @use(*runs(1200))
    async def _(user):
        await user.press(*":1,111", "enter")
        assert "step 1111" in user.path
        await user.press(*":1200", "enter")
        assert "There is no step 1200." in user.lines[-1]
        await user.press(*":1x", "enter")
        assert user.reads("Type a step's number", "#footer")
        await user.press("backspace", "home", "0", "enter")
        assert user.cursor.label == "step 1"


def test_only_differences_hides_equal_rows_except_the_one_jumped_to(use, runs):
    @use(*runs(), size=(200, 50))
    async def _(user):
        everything, origin = list(user.tree.outline.visible), user.path
        await user.press("d")
        assert user.tree.outline.visible == [e for e in everything if e.status is not Status.EQUAL]
        assert user.path == origin
        assert user.reads("only differences", "#tree-rule")
        await user.press("i")
        assert "= aten.relu" in user.cursor_line
        await user.press("o", "d")
        assert user.reads("= steps 0 to 1", "#tree")


def test_only_differences_leaves_equal_runs_as_they_are(use, runs):
    @use(*runs(faulty=()))
    async def _(user):
        await user.press("d")
        assert "Nothing differs" in user.lines[-1]
        assert user.reads("= step 0", "#tree")


def test_ranks_with_one_finding_share_a_row(use, runs):
    @use(*runs(ranks=8, faulty=(5,)), size=(200, 50))
    async def _(user):
        assert user.path[:2] == ["rank 5", "step 2"]
        assert user.reads("rank 5 › step 2", "#pane-rule")  # noqa: RUF001
        assert user.reads("= ranks 0-4,6-7 7 ranks, equal", "#tree")
        await user.press("r")
        assert (user.path[1], user.cursor.label) == ("rank 6", "step 2")
        await user.press(*":4 1", "enter")
        assert (user.path[1], user.cursor.label) == ("rank 1", "step 4")
        await user.press("o")
        assert "← origin" in user.cursor_line
        await user.press("g")
        assert user.reads("node1", "#pane")


def test_zoom_gives_the_room_to_the_panel_that_has_the_keys(use, runs, size):
    @use(*runs(), size=size)
    async def _(user):
        pane = user.app.screen.query_one("#pane")
        shared = user.tree.size.area, pane.size.area
        await user.press("z")
        assert user.tree.size.area > shared[0]
        assert "← origin" in user.cursor_line
        await user.press("tab")
        assert pane.size.area > shared[1]
        await user.press("z", "escape")
        assert (user.tree.size.area, pane.size.area) == shared


@pytest.fixture
def gate(monkeypatch):
    """Steps after the fourth take until the gate opens to decode."""
    gate, tree = threading.Event(), Comparison.tree

    def slow(comparison, step, rank):
        assert step < 4 or gate.wait(60)
        return tree(comparison, step, rank)

    monkeypatch.setattr(Comparison, "tree", slow)
    yield gate
    gate.set()


def test_keys_wait_their_turn_behind_a_step_that_is_being_decoded(use, runs, gate):
    @use(*runs())
    async def _(user):
        await user.press(*"}}}", wait=False)
        await user.until(lambda: "Decoding step 4" in user.lines[-1])
        gate.set()
        await user.settle()
        assert "step 5" in user.path


def test_decoding_can_be_cancelled(use, runs, gate):
    @use(*runs())
    async def _(user):
        await user.press(*":5", "enter", wait=False)
        await user.until(lambda: "Decoding step 5" in user.lines[-1])
        await user.press("escape", "j", wait=False)
        await user.until(lambda: user.cursor.label == "aten.relu")
        gate.set()
        await user.settle()
        assert user.path[0] == "step 2"


def test_a_trace_that_is_removed_gives_a_message_and_no_crash(use, runs):
    a, b = runs(faulty=())

    @use(a, b)
    async def _(user):
        user.comparison.traces(0)[0]._loader.bypass_caches()
        a.unlink()
        await user.press(*":4", "enter", "enter")
        assert "a.trace" in user.lines[-1] or user.cursor.status is Status.UNREADABLE
        await user.press("k")
        assert user.cursor.label == "step 3"
