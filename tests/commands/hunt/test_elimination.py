"""The search for the smallest change, on runs that a table describes."""

import pytest

from tracetui.commands.hunt.elimination import Elimination, PairTrial, Result
from tracetui.trace.changes import Change, ChangeKind

AGREED = PairTrial(Result.AGREED)


def changes(names):
    return tuple(Change(ChangeKind.SEED_GENERATOR, name) for name in names)


def names_of(found):
    return "".join(each.target for each in found)


def searched(faults, suspects="abcd", budget=20, lucky=(), failing="", last_resort=""):
    """`faults` has the step at which each shows. The `lucky` pairs agree whatever was changed."""
    ran = []

    def outcome(applied, is_long):
        if set(applied) & set(failing):
            return PairTrial(Result.NOT_JUDGED)
        steps = [at for name, at in faults.items() if name not in applied and (is_long or at < 10)]
        return PairTrial(Result.DIFFERED, (min(steps),), changes(suspects)) if steps else AGREED

    def run(applied, is_long):
        ran.append(applied)
        return AGREED if len(ran) in lucky else outcome(names_of(applied), is_long)

    found = Elimination(run, budget)
    found.search(outcome("", True), changes(last_resort))
    assert found.spent == len(ran) <= budget
    return found


@pytest.mark.parametrize(
    ("faults", "proven", "ruled_out"),
    [
        ({"a": 0}, "a", "bcd"),
        ({"d": 3}, "d", "abc"),
        ({"c": 0, "a": 2}, "ca", "bd"),
        ({"b": 0, "d": 50}, "bd", "ac"),  # the second shows only in a long pair
        ({"b": 0, "c": 0}, "bc", "ad"),  # each hides the other
        ({"a": 0, "b": 1, "c": 2}, "abc", "d"),
    ],
)
def test_the_changes_that_are_needed_are_proven_and_no_others(faults, proven, ruled_out):
    found = searched(faults)
    assert (names_of(found.proven), names_of(found.ruled_out())) == (proven, ruled_out)
    assert found.results_of(found.proven) == [Result.AGREED] * 3


def test_a_difference_that_only_moves_is_no_proof():
    found = searched({"b": 0, "z": 4})
    assert (found.proven, names_of(found.kept)) == ((), "b")


@pytest.mark.parametrize("lucky", [{1}, {1, 2}, {2, 3}, {1, 2, 3}, set(range(20))])
def test_a_race_that_agrees_by_luck_is_no_proof(lucky):
    assert not searched({"z": 0}, lucky=lucky).proven


def test_a_change_that_breaks_the_run_is_left_out_of_the_rest():
    assert names_of(searched({"b": 0, "c": 0}, failing="a").proven) == "bc"


def test_the_last_resort_is_tried_after_every_suspect():
    found = searched({"z": 0}, last_resort="z")
    assert names_of(found.proven) == "z"
    assert [names_of(each) for each, _ in found.trials[:6]] == ["a", "b", "c", "d", "abcd", "z"]


@pytest.mark.parametrize("budget", range(1, 6))
def test_a_budget_that_ends_before_the_last_check_leaves_no_proof(budget):
    found = searched({"c": 0}, budget=budget)
    assert found.is_out_of_budget and not found.proven
