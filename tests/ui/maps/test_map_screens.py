from dataclasses import replace

from textual import events

from tests.scripted_runs import Script
from tracetui.diagnose.result import Relevance
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.lines import plain
from tracetui.report.summary import SettingRow
from tracetui.trace.records import Level
from tracetui.ui.maps.layer_map import LayerGrid, LayerMap
from tracetui.ui.maps.rank_map import RankMap
from tracetui.ui.maps.timeline import TimelineChart
from tracetui.ui.pages import FingerprintPage, help_lines

SETTINGS = (
    SettingRow("host", "node0", "node1", Relevance.HARMLESS, "Names decide nothing."),
    SettingRow("argv", "train.py " * 12 + "--lr 1", "train.py " * 12 + "--lr 2"),
    SettingRow("env.[bold]x[/]", None, "", Relevance.MAY_CHANGE_BITS),
    SettingRow("torch.num_threads", 1, 2, Relevance.CHANGES_BITS, "Sums are split by thread."),
)


def test_ranks_fold_and_any_of_them_can_be_chosen(view, many_ranks, size):
    @view(lambda: RankMap(many_ranks), size)
    async def _(user):
        user.check("ranks")
        await user.press("j", "space", "j", "j", "j", "l")
        user.check("ranks-unfolded")
        await user.press("enter")
        assert user.chosen == [(5, 3)]


def test_a_missing_rank_opens_nothing_and_escape_chooses_nothing(view, many_ranks):
    @view(lambda: RankMap(many_ranks))
    async def _(user):
        await user.press("pagedown", "enter")
        assert "step 4, rank 6 not recorded" in user.screen
        await user.press("?")
        assert "a row into its ranks" in user.screen
        await user.press("escape", "escape")
        assert user.chosen == [None]


def test_a_click_says_what_a_cell_is_and_a_second_opens_it(view, many_ranks):
    @view(lambda: RankMap(many_ranks))
    async def _(user):
        cell = user.find("≠")
        await user.click(*cell)
        assert "step 5, rank 2 ≠ downstream" in user.screen
        await user.click(*cell)
        assert user.chosen == [(5, 2)]


def test_layers_show_the_growth_or_what_differs(view, long_pair, size):
    @view(lambda: LayerMap(long_pair, 0), size)
    async def _(user):
        user.check("layers")
        await user.press("s", "<", "0")
        user.check("layers-whole-run")
        await user.press(">", "enter")
        assert (user.chosen, user.picture.module) == ([(250, 0)], "blocks.1.attn")


def test_a_deep_model_opens_on_the_origin_and_scrolls(view, tmp_path):
    layers = tuple(f"[bold]層[/].{at}" for at in range(300))
    comparison = Script(steps=range(6), layers=layers, layer=200).compare(tmp_path)

    @view(lambda: LayerMap(comparison, 0))
    async def _(user):
        assert any(line.startswith(f" {layers[200]} ") and "●" in line for line in user.lines)
        await user.send(events.MouseScrollDown, 5, 5)
        await user.press("pagedown")
        assert f"{layers[220]}, step 4" in user.screen
        await user.resize(12, 4)
        await user.press("-", "+", "+", "+", "l", "j", "enter")
        assert user.chosen == [(5, 0)]


def test_one_trace_alone_has_nothing_to_compare(view, tmp_path):
    alone = Comparison(open_trace(Script(level=Level.STEP).write(tmp_path)[0]))
    for make in (lambda: LayerMap(alone, 0), lambda: FingerprintPage(alone.summary)):

        @view(make)
        async def _(user):
            assert "One trace alone" in user.screen


def test_with_no_step_to_show_no_key_does_harm(view, tmp_path):
    empty = Script(ranks=2).compare(tmp_path, steps=(100, 110))
    for make in (
        lambda: RankMap(empty),
        lambda: LayerMap(empty, 0),
        lambda: TimelineChart(empty, 0),
    ):

        @view(make)
        async def _(user):
            await user.press(*"jjlL+-0G>s", "pagedown", "space", "enter")
            await user.click(20, 2)
            await user.press("<")
            assert "No step" in user.screen or "steps none" in user.screen
            assert user.chosen == []


def test_settings_are_ranked_with_the_harmless_ones_folded(view, long_pair, size):
    @view(lambda: FingerprintPage(replace(long_pair.summary, fingerprint=SETTINGS)), size)
    async def _(user):
        user.check("fingerprint")
        assert "node1" not in user.screen
        await user.press("enter")
        assert "node1" in user.screen
        await user.press("q")
        assert user.chosen == [None]


def test_the_help_shows_keys_as_they_are_printed_on_the_keyboard():
    lines = [plain(line).split() for line in help_lines({"Layers": LayerGrid.BINDINGS}, 80)]
    assert ["<", ",", "fold"] in [line[:3] for line in lines]
    assert [">", ".", "Space"] in [line[:3] for line in lines]
