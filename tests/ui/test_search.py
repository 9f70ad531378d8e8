import threading
from functools import cache

import pytest

from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.views.search import Query, RowPlace, TreeSearch, walk


@pytest.fixture(scope="module")
def decoded(pair):
    comparison = Comparison(*map(open_trace, pair("bit-flip")), steps=(2, 5))
    return comparison, {step: comparison.tree(step, 0) for step in range(2, 5)}


@pytest.mark.parametrize("only_differences", [False, True])
@pytest.mark.parametrize("text", ["SOFTMAX", "softmax", "blocks.1.mlp", "gpt.py:45", "updates"])
def test_it_finds_what_reading_every_row_finds_both_ways(
    decoded, monkeypatch, text, only_differences
):
    comparison, trees = decoded
    query = Query(text)
    expected = [
        RowPlace(0, step, path)
        for step, tree in trees.items()
        for path, node in walk(tree)
        if query.matches(node) and not (only_differences and node.status.value == "equal")
    ]
    assert bool(expected) == (text != "SOFTMAX")
    matches = TreeSearch._matches  # which walks a whole step, for each of hundreds of searches
    monkeypatch.setattr(TreeSearch, "_matches", cache(lambda *at: list(matches(*at))))
    search = TreeSearch(comparison, lambda step, rank: trees[step], query, only_differences)
    assert search.next(RowPlace(0, 0), True, lambda *_: None) == next(iter(expected), None)
    for before, after in zip(expected, expected[1:] + expected[:1], strict=True):
        assert search.next(before, True, lambda *_: None) == after
        assert search.next(after, False, lambda *_: None) == before


def test_a_step_is_decoded_only_if_it_holds_a_match(runs):
    comparison = Comparison(*map(open_trace, runs(50)))
    digest = comparison.traces(0)[1].read(40).digests[4]
    decoded = []

    def tree(step, rank):
        decoded.append(step)
        return comparison.tree(step, rank)

    found = TreeSearch(comparison, tree, Query(f"{digest:016x}")).next(
        RowPlace(0, 0), True, lambda *_: 0
    )
    assert (found.step, decoded) == (40, [40])


def test_slash_and_n_go_through_the_steps_and_round_the_end(use, runs, any_size):
    @use(*runs(), size=any_size)
    async def _(user):
        await user.press("n")
        assert "Press / to search first." in user.lines[-1]
        await user.press(*"/loss", "enter", "n", "n")
        assert user.path[-3:] == ["step 4", "forward", "loss"]
        await user.press("N", "n", "n", "n")
        assert "step 0" in user.path
        assert "went round" in user.lines[-1]
        await user.press(*"/[/]q", "enter")
        assert "No row matches [/]q" in user.lines[-1]


def test_the_cursor_is_free_during_a_search_and_escape_stops_it(use, runs, monkeypatch):
    gate, looked_at, threads = threading.Event(), [], []

    def slow(query, step):
        threads.append(threading.current_thread())
        looked_at.append(step.number)
        return not gate.wait(60)

    monkeypatch.setattr(Query, "may_be_in", slow)

    @use(*runs())
    async def _(user):
        await user.press(*"/x", "enter", "j", wait=False)
        await user.until(lambda: user.cursor.label == "aten.relu" and looked_at)
        await user.until(lambda: "Searching for x" in user.lines[-1] and "0%" in user.lines[-1])
        await user.press("escape")
        assert "Cancelled." in user.lines[-1]
        gate.set()
        await user.until(lambda: not any(thread.is_alive() for thread in threads))
        assert set(looked_at) == {2}
