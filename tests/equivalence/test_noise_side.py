"""A noise run that is taken for the buggy side's would put the bug into the floor."""

import pytest

from tests.equivalence import language_model as lm

PLAIN = lm.Training()


def slightly_wrong(model):
    lm.written_out()(model)
    lm.scaled_gradient(1e-4)(model)


WRONG = lm.Training(slightly_wrong)


@pytest.mark.parametrize(("noisy", "side"), [(PLAIN, "A"), (WRONG, "B")])
def test_noise_finds_its_side_by_a_small_bug_in_one_tensor(bench, noisy, side):
    summary = bench.compare(PLAIN, WRONG, noisy=noisy, runs=3)
    assert [each["side"] for each in summary["equivalence"]["noise"]] == [side] * 3
    assert (summary["verdict"], summary["first"]["module"]) == ("diverged", "last")
