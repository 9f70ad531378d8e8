"""The search, on real histories whose verdicts come from a table."""

import pytest

from tracetui.commands.bisect.repository import Repository
from tracetui.commands.bisect.search import narrow
from tracetui.comparison.result import Verdict
from tracetui.report.bisection import Trial

VERDICTS = {".": Verdict.IDENTICAL, "X": Verdict.DIVERGED, "?": Verdict.INCONCLUSIVE, "!": None}
# A history, the commits that are left, and the most trials that it may take.
HISTORIES = [
    (".X", [1], 0),
    (".XXXXXXXXXXXXXXX", [1], 4),
    ("...............X", [15], 4),
    (".......!!..XXXXX", [11], 6),
    ("...XX!!!!!!!!XXX", [3], 9),
    (".......!XXXXXXXX", [7, 8], 8),
    (".....?!?XXXXXXXX", [5, 6, 7, 8], 10),
    (".!!!X", [1, 2, 3, 4], 3),
]


def narrowed(hashes, table):
    repository, verdicts = Repository(), dict(zip(hashes, table, strict=False))
    ends = repository.commit(hashes[0]), repository.commit(hashes[len(table) - 1])
    left, trials = narrow(repository, *ends, lambda at: Trial(at, VERDICTS[verdicts[at.hash]]))
    return [hashes.index(each.hash) for each in left], trials


def test_it_ends_at_the_first_commit_that_differs_and_those_skipped_before_it(project):
    hashes = [project.commit(f"Change {number}") for number in range(16)]
    for table, expected, most in HISTORIES:
        left, trials = narrowed(hashes, table)
        assert left == expected, table
        assert len({each.commit for each in trials}) == len(trials) <= most, table


@pytest.mark.parametrize(("table", "expected"), [("..X.X", [2]), ("....X", [4]), ("...XX", [3])])
def test_it_looks_into_a_merged_branch(project, table, expected):
    hashes = [project.commit("Start")]
    project.git("checkout", "-q", "-b", "side")
    hashes += [project.commit("Side 1"), project.commit("Side 2")]
    project.git("checkout", "-q", "main")
    hashes.append(project.commit("Main"))
    project.git("merge", "-q", "--no-edit", "side")
    assert narrowed([*hashes, project.git("rev-parse", "HEAD")], table)[0] == expected
