"""The common runs of two sequences, and a loop that runs once more."""

import random
from itertools import pairwise

import pytest
import torch

from tracetui.comparison.step.matching import common_blocks


def matched(a, b):
    blocks = common_blocks(a, b)
    assert blocks[-1] == (len(a), len(b), 0)
    assert all(a[x : x + size] == b[y : y + size] for x, y, size in blocks)
    for (x, y, size), (next_x, next_y, _) in pairwise(blocks):
        assert x + size <= next_x and y + size <= next_y
    return sum(size for _, _, size in blocks)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_are_equal_and_in_order_whatever_was_edited(seed):
    source = random.Random(seed)
    a = source.choices(range(source.choice([2, 30, 1000])), k=400)
    b = [each for each in a if source.random() > 0.02]
    b[200:200] = a[:30]
    assert 0 < matched(a, b) <= len(a)


def loops(*counts):
    """Loops of five ops each, which nothing rare separates."""
    return [
        10 * at + op for at, count in enumerate(counts) for _ in range(count) for op in range(5)
    ]


@pytest.mark.parametrize(("ours", "theirs"), [(500, 501), (500, 900), (7, 3000)])
def test_loops_of_other_lengths_match_as_far_as_the_shorter_goes(ours, theirs):
    assert matched(loops(*[ours] * 4), loops(*[theirs] * 4)) == 20 * ours


def test_a_rare_op_that_moved_does_not_part_the_loop_that_it_passed():
    assert matched([-1, *loops(500), -2], [-3, *loops(500), -1]) == 2500


def test_a_longer_sequence_is_found_in_the_forward_pass(compared):
    class Rnn(torch.nn.Linear):
        def forward(self, sequence):
            state = torch.zeros(4)
            for at in range(self.items):
                state = torch.tanh(super().forward(state) + sequence[at])
            return state

    def script(is_b, run):
        model = Rnn(4, 4)
        model.items = 100 + is_b
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.randn(101, 4)).sum().backward()
        optimizer.step()

    summary = compared(script, "kernel")
    assert (summary.first.phase, summary.cause.kind) == ("forward", "control-flow")
