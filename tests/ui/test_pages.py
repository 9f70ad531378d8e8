from pathlib import Path

import pytest

from tracetui.diff.result import Status
from tracetui.export import render
from tracetui.ui.glyphs import ASCII, LOOKS
from tracetui.ui.navigator import Navigator
from tracetui.ui.tree import StepTree


def test_every_status_has_a_glyph_of_its_own_in_ascii_too():
    glyphs = {LOOKS[status].glyph.translate(ASCII) for status in Status}
    assert len(glyphs) == len(Status)
    assert "".join(glyphs).isascii()


def test_help_lists_every_key_and_glyph(use, pair, size):
    @use(*pair("batch"), size=size)
    async def _(user):
        await user.press("?")
        seen = user.screen
        await user.press("G")
        seen += user.screen
        for binding in (*Navigator.BINDINGS, *StepTree.BINDINGS):
            assert binding.description in seen
        for look in LOOKS.values():
            assert f"{look.glyph} {look.word}" in seen
        await user.press("q")
        assert "← origin" in user.cursor_line


def test_the_summary_runs_from_the_verdict_to_the_coverage(use, pair, size):
    @use(*pair("lr"), size=size)
    async def _(user):
        await user.press("s")
        assert user.reads(user.summary.headline, "#page")
        await user.press("G")
        assert user.reads(user.summary.compared.description, "#page")
        await user.press("escape")
        assert "← origin" in user.cursor_line


@pytest.mark.parametrize(("name", "format"), [("[b]q.json", "json"), ("out", "text")])
def test_export_writes_the_format_of_the_suffix_and_says_where(use, pair, size, name, format):
    @use(*pair("batch"), size=size)
    async def _(user):
        await user.press("e", *name, "enter")
        assert Path(name).read_text("utf-8") == render(user.summary, format)
        assert str(Path(name).absolute()) in "".join(line.strip() for line in user.lines[-3:])


def test_export_asks_before_it_overwrites(use, pair):
    @use(*pair("batch"))
    async def _(user):
        path = Path("tracetui-summary.md")
        path.write_text("mine")
        await user.press("e", "enter", "enter")
        assert "Overwrite it?" in user.screen
        await user.press("n", "enter", "escape")
        assert path.read_text() == "mine"
        await user.press("e", "enter", "y")
        assert path.read_text("utf-8") == render(user.summary, "md")


@pytest.mark.parametrize(
    ("name", "reason"),
    [("a.pdf", ".md, .txt or .json"), ("[/]no/a.md", "cannot write [/]no"), ("-", "not a file")],
)
def test_a_failed_export_says_why_and_asks_again(use, pair, name, reason):
    @use(*pair("batch"))
    async def _(user):
        await user.press("e", *name, "enter")
        assert user.reads(reason, "#export-message")
        assert not list(Path().iterdir())
        await user.press("ctrl+u", "x", "enter")
        assert Path("x").exists()
