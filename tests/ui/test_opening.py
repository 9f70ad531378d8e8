import re

import pytest

from tracetui.comparison.result import Status


@pytest.mark.parametrize("name", ["bit-flip", "healed", "rng", "lr", "batch"])
def test_it_opens_on_the_origin_with_the_whole_finding_in_view(use, pair, size, name):
    @use(*pair(name), size=size)
    async def _(user):
        first, cause = user.summary.first, user.summary.cause
        assert user.lines[0].startswith(" DIVERGED")
        assert user.reads(user.summary.headline, "#verdict")
        assert user.path[:2] == [f"step {first.step}", first.phase.value]
        assert f"● {user.cursor.label}  ← origin" in user.cursor_line
        assert not first.module or first.module in user.path
        row = next(row for row in first.rows if row.differs)
        values = f"{row.a.value} {row.b.value}"
        for text in (first.explanation, values, first.source, cause.evidence, cause.fix):
            assert user.reads(text, "#pane")


def test_identical_runs_say_what_was_covered(use, pair, any_size):
    @use(*pair("identical"), size=any_size)
    async def _(user):
        assert user.lines[0].startswith(" IDENTICAL")
        assert user.reads(user.summary.compared.description, "#pane")
        await user.press("o")
        assert "There is no origin" in user.lines[-1]
        await user.press("]")
        assert "Nothing diverges" in user.lines[-1]


def test_one_trace_alone_shows_one_side(use, pair, any_size):
    @use(pair("batch")[0], size=any_size)
    async def _(user):
        await user.press("j")
        while user.cursor.can_open:
            await user.press("l")
        assert user.cursor.status is Status.RECORDED
        assert user.reads(user.cursor.node.rows[0].a.value, "#pane")
        assert "(absent)" not in user.screen


def test_a_cut_trace_shows_its_problem_under_the_verdict(use, pair, tmp_path):
    a, b = pair("batch")
    (tmp_path / "cut.trace").write_bytes(b.read_bytes()[:-200])

    @use(a, "cut.trace", size=(200, 50))
    async def _(user):
        assert user.summary.problems
        assert all(user.reads(problem, "#verdict") for problem in user.summary.problems)


def test_a_trace_with_no_step_takes_every_key(use, pair, tmp_path):
    (tmp_path / "cut.trace").write_bytes(pair("identical")[0].read_bytes()[:400])

    @use("cut.trace")
    async def _(user):
        await user.press(*"jkhlgG][}{oriIdznNE", "enter", "pagedown", "pageup", "backspace")
        await user.press(*":1", "enter", *"/x", "enter", *"tqmqRqfq1q")
        await user.click("#tree", 1, 0)
        assert "No step was recorded." in user.screen


@pytest.mark.parametrize("name", ["[bold]x[/]b[i]<script>", "\x1b]0;x\a\x1b[31mred"])
def test_names_from_a_trace_stay_text(use, pair, rewrite, size, name):
    shown = name.replace("\x1b", "\\x1b").replace("\a", "\\x07")

    def rename(record):
        is_origin = record.module == "blocks.0.drop"
        return record._replace(module=name) if is_origin else record

    a, b = (rewrite(path, f"[red]{path.name}", change=rename) for path in pair("rng"))

    @use(a.name, b.name, size=size)
    async def _(user):
        for widget in ("#verdict", "#tree", "#pane-rule", "#pane"):
            assert user.reads(shown, widget)
        assert user.reads("A [red]a.trace B [red]b.trace", "#tree-rule")
        await user.press("s")
        assert f"module {shown}" in user.screen
        await user.press("q", "m")
        assert shown[-10:] in user.screen
        await user.press("q", "/", *shown, "enter")
        assert user.cursor.label == shown


def test_every_screen_can_be_ascii(use, pair, rewrite, size):
    def rename(record):
        return record._replace(module=record.module and record.module.replace("drop", "模型"))

    @use(*(rewrite(p, p.name, change=rename) for p in pair("rng")), size=size, ascii_only=True)
    async def _(user):
        assert "* outputs  < origin" in user.cursor_line
        assert user.reads("blocks.0.????", "#tree")
        for keys in (["tab"], "?", "G", "qs", "q1", "qf", "qt", "qm", "qR", "qe"):
            await user.press(*keys)
            assert user.screen.isascii()
            assert "?" not in re.sub(r"\?{4}|\? |\w\?", "", user.screen)


def test_the_layout_follows_the_terminal_and_the_cursor_stays_in_view(use, pair):
    @use(*pair("bit-flip"))
    async def _(user):
        pane = user.app.screen.query_one("#pane")
        for size, beside in [((200, 50), True), ((3, 2), None), ((80, 24), False)]:
            await user.resize(*size)
            if beside is not None:
                assert (pane.region.y == user.tree.region.y) == beside
                assert "← origin" in user.cursor_line
                assert user.reads(user.summary.cause.fix, "#pane")
