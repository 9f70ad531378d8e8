from tracetui.comparison.result import Status
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.views.search import RowPlace
from tracetui.report.views.timeline import DIFFERING
from tracetui.ui.tree import goals
from tracetui.ui.tree.outline import Outline
from tracetui.ui.tree.rows import FoldedRow, NotDecodedError, StepRow


def decoding(outline, move):
    while True:
        try:
            return move()
        except NotDecodedError as missing:
            outline.root.trees.decode(missing.step, missing.rank)


def divergent_leaves(node):
    if not node.children:
        return [(node.label, node.rows)] if node.status in DIFFERING else []
    return [leaf for child in node.children for leaf in divergent_leaves(child)]


def test_the_walk_visits_every_divergence_in_order_both_ways(pair):
    comparison = Comparison(*map(open_trace, pair("batch")))
    expected = [leaf for step in range(8) for leaf in divergent_leaves(comparison.tree(step, 0))]
    outline = Outline(comparison)

    def walk(forward):
        while outline.jump(decoding(outline, lambda: goals.divergence(outline.cursor, forward))):
            assert sum(isinstance(e, StepRow) and e.node is not None for e in outline.visible) == 1
            yield outline.cursor.label, outline.cursor.node.rows

    assert list(walk(True)) == expected
    assert list(walk(False)) == expected[-2::-1]


def test_brackets_and_braces_jump_and_o_comes_back(use, pair, any_size):
    @use(*pair("bit-flip"), size=any_size)
    async def _(user):
        origin = user.path
        await user.press("[")
        assert "Nothing diverges before" in user.lines[-1]
        await user.press("]")
        assert user.cursor.status is Status.DOWNSTREAM
        assert f"≠ {user.cursor.label}" in user.cursor_line
        assert "q quit" in user.lines[-1]
        await user.press("}", "}")
        assert "step 5" in user.path
        assert user.reads("step 5", "#pane-rule")
        await user.press("{")
        assert "step 4" in user.path
        await user.press(*"}}}}")
        assert "No later step differs." in user.lines[-1]
        await user.press("o")
        assert user.path == origin
        assert "← origin" in user.cursor_line


def test_the_cursor_keys(use, pair, any_size):
    @use(*pair("bit-flip"), size=any_size)
    async def _(user):
        origin = user.path
        await user.press("h")
        assert user.path == origin[:-1]
        await user.press("left")
        assert "▸" in user.cursor_line
        await user.press("l", "right", "down", "j", "k")
        assert user.path == origin
        await user.press("G")
        assert "steps 4 to 7" in user.cursor_line
        await user.press("g")
        assert "steps 0 to 2" in user.cursor_line
        await user.press("pagedown")
        assert "steps 0 to 2" not in user.cursor_line
        assert user.cursor.label in user.cursor_line
        await user.press("pageup", "space", "j")
        assert "= step 0" in user.cursor_line


def test_equal_siblings_fold_and_unfold(use, pair, any_size):
    @use(*pair("bit-flip"), size=any_size)
    async def _(user):
        await user.press("k")
        assert isinstance(user.cursor, FoldedRow)
        assert f"▸ = {len(user.cursor.node.children)} equal " in user.cursor_line
        first = user.cursor.node.children[0]
        await user.press("enter", "j")
        assert f"= {first.label}" in user.cursor_line
        assert user.reads(first.rows[0].a.value, "#pane")


def test_tab_scrolls_the_pane_and_leaves_the_cursor(use, pair):
    @use(*pair("lr"))
    async def _(user):
        origin, last = user.path, user.summary.first.rows[-1]
        assert user.reads("Tab ↓", "#pane-rule")
        await user.press("tab", "j", "G")
        assert user.path == origin
        assert user.reads(last.name, "#pane")
        assert not user.reads(user.summary.first.explanation, "#pane")
        await user.press("tab")
        assert "zoom" in user.lines[-1]
        await user.press("tab", "j")
        assert user.path != origin


def test_a_click_selects_a_row_and_another_opens_it(use, pair):
    @use(*pair("bit-flip"), size=(200, 50))
    async def _(user):
        await user.click("#tree", 8, 0)
        assert "▸ = steps 0 to 2" in user.cursor_line
        await user.click("#tree", 8, 0)
        assert user.reads("= step 2", "#tree")


def test_a_long_run_opens_in_ranges_and_decodes_only_what_is_opened(pair, rewrite, monkeypatch):
    path = rewrite(pair("batch")[0], "long.trace", steps=dict.fromkeys(range(250), 1))
    comparison = Comparison(open_trace(path))
    decoded, tree = [], comparison.tree
    monkeypatch.setattr(comparison, "tree", lambda *at: decoded.append(at) or tree(*at))
    outline = Outline(comparison)
    outline.toggle()
    assert [entry.label for entry in outline.visible[1:]] == [
        "steps 0 to 99",
        "steps 100 to 199",
        "steps 200 to 249",
    ]
    assert outline.jump(goals.at(outline.root, RowPlace(0, 217)))
    assert (outline.cursor.label, len(outline.visible), decoded) == ("step 217", 54, [])
    decoding(outline, outline.toggle)
    assert decoded == [(217, 0)]


def test_each_origin_gets_its_own_finding_when_the_first_heals(use, pair, rewrite):
    a, healed = pair("healed")
    steps = {0: 0, 1: 1, 2: 2, 3: 3}
    a = rewrite(a, "a.trace", steps={**steps, 4: 4})
    b = rewrite(healed, "b.trace", steps={**steps, 4: 5})

    @use(a, b, size=(200, 50))
    async def _(user):
        assert user.reads("Lasting step 4", "#pane")
        await user.press("}")
        assert user.reads(user.summary.lasting.explanation, "#pane")
        assert not user.reads("Healed", "#pane")
