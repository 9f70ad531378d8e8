import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracetui.trace.selections import format_ranks, parse_ranks


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([3], "3"),
        (range(8), "0-7"),
        (range(0, 1024, 8), "0-1016/8"),
        ([0, 8], "0,8"),
        ([9, 0, 1, 1, 2, 10], "0-2,9-10"),
    ],
)
def test_a_set_of_ranks_has_one_short_spelling(ranks, text):
    assert format_ranks(ranks) == text


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(0, 40), min_size=1), st.integers(1, 9))
def test_any_set_comes_back_from_its_spelling(ranks, stride):
    ranks = sorted(rank * stride for rank in ranks)
    assert list(parse_ranks(format_ranks(ranks))) == ranks


@pytest.mark.parametrize(
    "text", ["", "a", "-1", "3-1", "0-8/0", "1,", "1.5", "\u0663", "0-9999999"]
)
def test_text_that_names_no_ranks_or_too_many_is_refused(text):
    with pytest.raises(ValueError, match="ranks"):
        parse_ranks(text)
