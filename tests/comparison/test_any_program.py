"""Random programs: one changed bit is never `identical`, and no change is never `diverged`.

A wider run: `PROGRAM_SEEDS=0:1000 pytest tests/comparison/test_any_program.py -k many`.
"""

import os
from collections import Counter

import pytest

import tracetui
from tests.comparison.programs import Program

MANY = range(*map(int, os.environ.get("PROGRAM_SEEDS", "4:50").split(":")))


def verdicts(program, recorded):
    """Of an unchanged run and of one with a flipped bit, each against a first run."""
    yields = {}

    def record(name, **how):
        def script(run):
            yields[name] = program.run(run, **how)

        return recorded(script, program.level, name)

    a, same, other = record("a"), record("same", is_b=True), record("other", is_b=True, flips=True)
    assert yields["a"] == yields["same"] != yields["other"], program
    return tracetui.compare(a, same), tracetui.compare(a, other)


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(4), id="few"), pytest.param(MANY, id="many", marks=pytest.mark.slow)],
)
def test_the_verdict_follows_the_bits_that_a_program_yields(recorded, seeds):
    wrong, counts = [], Counter()
    for program in map(Program.of, seeds):
        unchanged, changed = verdicts(program, recorded)
        for kind, summary, never in (
            ("same", unchanged, "diverged"),
            ("other", changed, "identical"),
        ):
            counts[kind, summary["verdict"]] += 1
            if summary["verdict"] == never:
                wrong.append(f"{program}: {summary['headline']}")
    print(dict(counts))
    assert not wrong, "\n".join(wrong)
    # Or `inconclusive` throughout would pass.
    assert min(counts["same", "identical"], counts["other", "diverged"]) >= 0.9 * len(seeds)
