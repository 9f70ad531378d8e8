from pathlib import Path

from tracetui.comparison.result import Status
from tracetui.report.export import render
from tracetui.report.views.captions import MEASURED_MEANINGS, SHADES, STATUS_MEANINGS
from tracetui.ui.app import TraceApp
from tracetui.ui.main.screen import MainScreen
from tracetui.ui.maps.timeline import TimelineChart
from tracetui.ui.tree.widget import StepTree
from tracetui.ui.widgets.lines import ASCII, OUTCOME_MARKS, STATUS_STYLES


def test_every_status_has_a_glyph_of_its_own_in_ascii_too():
    assert {*STATUS_MEANINGS, *MEASURED_MEANINGS} == set(Status)
    for together in STATUS_MEANINGS, MEASURED_MEANINGS:
        glyphs = {STATUS_STYLES[status].glyph.translate(ASCII) for status in together}
        assert len(glyphs) == len(together)
        assert "".join(glyphs).isascii()
    for others in (SHADES, "".join(mark.text for mark in OUTCOME_MARKS.values())):
        assert len(set(others.translate(ASCII).encode("ascii"))) == len(others)


def test_help_lists_every_key_and_glyph(use, pair, size):
    @use(*pair("batch"), size=size)
    async def _(user):
        await user.press("?")
        seen = user.screen
        for _ in range(3):
            await user.press("pagedown")
            seen += user.screen
        for owner in (MainScreen, StepTree, TimelineChart, TraceApp):
            bitwise = (binding for binding in owner.BINDINGS if binding.action != "depth")
            assert all(binding.description[1:40] in seen for binding in bitwise)
        for look in map(STATUS_STYLES.get, STATUS_MEANINGS):
            assert f"{look.glyph} {look.word}" in seen
        await user.press("q")
        assert "← origin" in user.cursor_line


def test_the_summary_runs_from_the_verdict_to_the_coverage(use, pair, any_size):
    @use(*pair("lr"), size=any_size)
    async def _(user):
        await user.press("s")
        assert user.reads(user.summary.headline, "#page")
        for _ in range(4):
            if not user.reads(user.summary.compared.description, "#page"):
                await user.press(*"j" * 10)
        assert user.reads(user.summary.compared.description, "#page")
        await user.press("escape")
        assert "← origin" in user.cursor_line


def test_export_writes_the_format_of_the_suffix_and_says_where(use, pair, any_size):
    @use(*pair("batch"), size=any_size)
    async def _(user):
        for name, format in [("[b]q.json", "json"), ("out", "text")]:
            await user.press("e", *name, "enter")
            expected = render(user.summary, format, comparison=user.comparison)
            assert Path(name).read_text("utf-8") == expected
            assert str(Path(name).absolute()) in "".join(line.strip() for line in user.lines[-3:])


def test_export_asks_before_it_overwrites(use, pair):
    @use(*pair("batch"))
    async def _(user):
        path = Path("tracetui-summary.md")
        path.write_text("mine")
        await user.press("e", "enter", "enter")
        assert "Overwrite it?" in user.screen
        await user.press("n", "enter")
        await user.press("escape")
        assert path.read_text() == "mine"
        await user.press("e", "enter")
        await user.press("y")
        assert path.read_text("utf-8") == render(user.summary, "md", comparison=user.comparison)


def test_a_failed_export_says_why_and_asks_again(use, pair):
    reasons = {
        "a.pdf": ".md, .html, .txt or .json",
        "[/]no/a.md": "cannot write [/]no",
        "-": "not a file",
    }

    @use(*pair("batch"))
    async def _(user):
        for name, reason in reasons.items():
            await user.press("e", *name, "enter")
            assert user.reads(reason, "#footer")
            assert not list(Path().iterdir())
            await user.press("ctrl+u", "x", "enter")
            assert Path("x").exists()
            Path("x").unlink()


def test_a_subtree_is_exported_with_the_path_to_it(use, runs):
    @use(*runs())
    async def _(user):
        await user.press("h", "E", "enter")
        text = Path("tracetui-step-2.md").read_text("utf-8")
        assert "forward > blocks > blocks.1" in text
        assert "aten.relu" in text
        assert "blocks.3" not in text
        await user.press("g", "E")
        assert "Select a step" in user.lines[-1]


def test_an_export_never_replaces_a_trace(use, runs):
    a, b = runs()
    before = b.rename("b.txt").read_bytes()

    @use(a, "b.txt")
    async def _(user):
        await user.press("e", *"b.txt", "enter")
        assert user.reads("That file is a trace", "#footer")
        assert Path("b.txt").read_bytes() == before


def test_keys_that_arrive_together_each_reach_their_own_screen(use, runs):
    @use(*runs())
    async def _(user):
        await user.press(*"?qfqtqmqRqsq1q", "/", *"relu", "enter")
        assert user.app.screen is user.app.main_screen
        assert user.cursor.label == "aten.relu"


def test_a_click_on_a_checkpoint_opens_it(use, runs, size):
    @use(*runs(), size=size)
    async def _(user):
        line = next(line for line in user.lines if "✓ fingerprint" in line)
        await user.click("#checkpoints", line.index("step"), 0)
        assert "Timeline" in user.lines[0]
        await user.press(*"q13")
        assert "Timeline" in user.lines[0]


def test_a_step_chosen_on_a_map_opens_in_the_tree(use, runs):
    @use(*runs())
    async def _(user):
        for key in "tmR":
            await user.press("o", key)
            assert "step 5" not in user.path
            await user.press("G", "enter")
            assert user.app.screen is user.app.main_screen
            assert "step 5" in user.path
