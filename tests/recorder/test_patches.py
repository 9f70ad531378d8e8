"""The patch registry, and what a recording puts in it."""

import importlib
import re
import sys

import pytest

from recorder.core.patches import Patches, enclosed_by, followed_by, preceded_by
from recorder.torch_compat import eager
from tests.training import LEVELS, train


@pytest.fixture
def patches():
    registry = Patches(on_failure=lambda error: pytest.fail(repr(error)))
    yield registry
    registry.undo(closing=True)


def doubled(original):
    return lambda *args: 2 * original(*args)


def test_patches_are_listed_and_undone_latest_first_even_if_one_fails(patches):
    undone = []
    patches.add("first", lambda: undone.append("first"))
    patches.add("broken", lambda: 1 / 0)
    patches.add("last", lambda: undone.append("last"))
    assert patches.names() == ["first", "broken", "last"]
    patches.undo(closing=False)
    assert (undone, patches.names()) == (["last", "first"], [])


def test_some_patches_stay_until_the_close(patches):
    patches.add("hook", lambda: None, until_close=True)
    patches.undo(closing=False)
    patches.retry()
    assert patches.names() == ["hook"]
    patches.undo(closing=True)
    assert patches.names() == []


def test_a_patch_that_cannot_be_undone_yet_is_tried_again(patches):
    reasons = ["in backward"]
    patches.add("mode", lambda: None, keep_while=lambda: bool(reasons))
    patches.undo(closing=True)
    patches.retry()
    assert patches.names() == ["mode"]
    reasons.clear()
    patches.retry()
    assert patches.names() == []


def test_a_wrapper_that_someone_else_has_wrapped_stays(patches):
    class Counter:
        def count(self):
            return 1

    patches.wrap(Counter, "count", doubled)
    Counter.count = theirs = doubled(Counter.count)
    patches.undo(closing=True)
    assert Counter.count is theirs


def test_subclasses_do_not_inherit_a_native_wrapper(patches):
    class Native:
        def count(self):
            return 1

    patches.wrap(Native, "count", doubled, native=True)
    patches.wrap(Native, "missing", doubled, native=True)
    assert (Native().count(), type("Derived", (Native,), {})().count()) == (2, 1)
    patches.undo(closing=True)
    assert Native().count() == 1


def test_hooks_run_before_after_and_around_a_method_that_may_raise(patches):
    class Divider:
        def divide(self, owner):
            return 6 // owner

    seen, divider = [], Divider()
    patches.wrap(Divider, "divide", followed_by(lambda *given: seen.append(given)))
    patches.wrap(Divider, "divide", enclosed_by(lambda _: 0, seen.append))
    patches.wrap(Divider, "divide", enclosed_by(lambda _: None, seen.append))
    patches.wrap(Divider, "divide", preceded_by(seen.append))
    assert divider.divide(owner=2) == 3
    with pytest.raises(ZeroDivisionError):
        divider.divide(0)
    assert seen == [divider, (divider, 3), 0, divider, 0]


@pytest.mark.parametrize("wrap", [preceded_by(id), followed_by(max), enclosed_by(id, id)])
def test_a_patch_does_not_change_what_dynamo_skips_under_another(patches, monkeypatch, wrap):
    skips = {}  # by identity, as Dynamo keeps it

    def hide(code, callees_too):
        skips[id(code)] = callees_too

    monkeypatch.setattr(eager, "hide_from_dynamo", hide)
    owner = type("Owner", (), {"native": lambda self: 1, "plain": lambda self: 1})
    patches.wrap(owner, "native", wrap, native=True)
    patches.wrap(owner, "plain", wrap)
    assert list(skips.values()) == [True, False]


def test_a_method_is_wrapped_when_its_module_is_imported(patches, tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text("class Counter:\n    def count(self):\n        return 1")
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    patches.wrap_on_import("counting", "Counter", "count", doubled)
    patches.wrap_on_import("counting", "Counter", "missing", doubled)
    assert "counting" not in sys.modules
    counter = importlib.import_module("counting").Counter()
    del sys.modules["counting"]
    assert (counter.count(), patches.names()[-1]) == (2, "counting.Counter.count")
    patches.undo(closing=True)
    assert (counter.count(), sys.meta_path) == (1, finders)


@pytest.mark.parametrize("level", LEVELS)
def test_a_recording_patches_nothing_of_its_own_and_leaves_no_patch(recorded, level):
    seen = []
    recorded(lambda run: (train(), seen.extend([p := run._session.patches, p.names()])), level)
    registry, names = seen
    assert "torch.nn.modules.module.Module.__call__" in names
    assert not [name for name in names if re.match(r"(recorder|tracetui)\.\w+\.", name)]
    assert registry.names() == []
