import math

from hypothesis import given, settings
from hypothesis import strategies as st
from textual import events

from tests.scripted_runs import Script
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.lines import plain
from tracetui.report.views.losses import StepLoss
from tracetui.ui.maps.columns import Viewport
from tracetui.ui.maps.timeline import GUTTER, TimelineChart, gap_plot, loss_plot


def test_the_whole_run_and_a_close_up(view, long_pair, size):
    @view(lambda: TimelineChart(long_pair, 0), size)
    async def _(user):
        user.check("timeline")
        await user.press("+", "+", "+")
        user.check("timeline-zoomed")


def test_every_height_and_a_tiny_width_keep_the_origin_in_view(view, long_pair):
    @view(lambda: TimelineChart(long_pair, 0), (80, 1))
    async def _(user):
        for width, height in [(80, 1), (80, 2), (80, 3), (80, 4), (80, 5), (80, 10), (16, 6)]:
            await user.resize(width, height)
            strip = next(line for line in user.lines if line.startswith("steps"))
            assert "●" in strip
            assert all(user.lines)
            assert ("▲250" in user.screen or "250▲" in user.screen) == (height >= 2)
            assert ("│" in user.screen) == (height >= 4)


def test_keys_move_the_marker_and_enter_chooses(view, long_pair):
    @view(lambda: TimelineChart(long_pair, 0))
    async def _(user):
        await user.press("l", "h", "enter", "+", "+", "+", "+", "right", "enter", "G", "enter")
        assert user.chosen == [(250, 0), (251, 0), (599, 0)]
        assert "only in A" in user.screen
        await user.press("H")
        assert "599" not in user.screen
        await user.press("0", "g")
        assert "▲0" in user.screen
        assert "●" in user.screen


def test_the_app_sets_the_marker_without_hearing_back(view, long_pair):
    @view(lambda: TimelineChart(long_pair, 0))
    async def _(user):
        user.picture.mark(300)
        await user.settle()
        assert "▲300" in user.screen
        assert "step 300 ≠ downstream  loss A " in user.screen
        assert user.chosen == []


def test_the_wheel_zooms_a_drag_pans_and_a_click_chooses(view, long_pair):
    @view(lambda: TimelineChart(long_pair, 0))
    async def _(user):
        for _ in range(4):
            await user.send(events.MouseScrollUp, *user.find("●"))
        x, y = user.find("●")
        await user.send(events.MouseDown, x, y, button=1)
        await user.send(events.MouseMove, x - 5, y, button=1)
        await user.send(events.Click, x - 5, y, button=1)
        assert (user.find("●"), user.chosen) == ((x - 5, y), [])
        await user.click(x - 3, y)
        assert user.chosen == [(252, 0)]


def test_another_rank_is_shown_in_place(view, many_ranks):
    @view(lambda: TimelineChart(many_ranks, 2))
    async def _(user):
        assert "Rank 2's loss first differs 1 step after the origin, at step 5." in user.screen
        user.picture.show(many_ranks, 1)
        await user.settle()
        assert "●" not in user.screen
        await user.press("enter")
        assert user.chosen == [(4, 1)]


def test_one_trace_alone_has_a_loss_and_no_gap(view, tmp_path):
    alone = Comparison(open_trace(Script().write(tmp_path)[0]))

    @view(lambda: TimelineChart(alone, 0))
    async def _(user):
        assert "step 0 · recorded  loss 4" in user.lines
        assert "gap" not in user.screen


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(0, 50),
    st.integers(1, 10**7),
    st.lists(st.tuples(st.sampled_from(["go", "pan", "zoom", "fit"]), st.integers(-300, 300))),
)
def test_the_cursor_never_leaves_the_view(start, length, moves):
    span, view = range(start, start + length), Viewport()
    view.fit(span, room := 60)
    for move, amount in moves:
        if move == "fit":
            view.fit(span, room := 1 + abs(amount))
        else:
            getattr(view, move)(amount)
        assert view.cursor in view.columns[view.column]
        assert len(view.columns) <= room
        assert view.steps[0] in span and view.steps[-1] in span


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.none() | st.floats(), st.floats()), min_size=1), st.integers(1, 4))
def test_any_numbers_can_be_plotted(pairs, height):
    def gap(a, b):
        return abs(a - b) if math.isfinite(a - b) else math.inf

    losses = [StepLoss(a, b, None if a is None else gap(a, b), True) for a, b in pairs]
    cells = [range(GUTTER + 2 * at, GUTTER + 2 * at + 2) for at in range(len(losses))]
    for plot in (loss_plot, gap_plot):
        assert [len(plain(line)) for line in plot(losses, cells, height)] == [
            cells[-1].stop
        ] * height
