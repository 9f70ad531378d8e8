"""What is recorded of each collective. The runs are in situations.every_collective."""

import numpy as np
import pytest

from tests.distributed.launching import read
from tracetui.job.traces import open_trace
from tracetui.trace.digest import digest_bytes
from tracetui.trace.records import Kind, Role

pytestmark = pytest.mark.slow


def digest(*values):
    return digest_bytes(np.array(values, np.float32).view(np.uint8))


@pytest.fixture
def seen(launched):
    path = launched("every_collective") / "collectives.trace"
    return lambda rank, step, kind=Kind.COLLECTIVE: read(path, rank, step, kind)


def tensors(each):
    return [name for name in each.slots if name.startswith(("input", "output"))]


def test_each_has_its_name_group_number_and_line(seen):
    names = (
        "all_reduce all_gather reduce_scatter broadcast reduce gather scatter all_to_all barrier"
    )
    for rank in range(3):
        found = seen(rank, 0)
        assert [each.record.name for each in found] == names.split()
        assert [each.value("number") for each in found] == list(range(9))
        assert {each.value("group") for each in found} == {"0-2"}
        assert all("situations.py:" in each.record.source for each in found)
        assert [each.value("op") for each in found if "op" in each.slots] == ["max", "sum", "sum"]


def test_inputs_are_read_before_and_outputs_after(seen):
    reduced, gathered, *_ = seen(0, 0)
    assert reduced.value("input 0") == digest(1, 1, 1)
    assert reduced.value("output 0") == digest(3, 3, 3)
    assert gathered.value("output 1") == digest(2, 2, 2)


def test_only_what_a_rank_gives_and_gets_is_recorded(seen):
    other, root = ({each.record.name: each for each in seen(rank, 0)} for rank in (0, 1))
    for name in "broadcast", "scatter":
        assert tensors(other[name]) == ["output 0"]
        assert other[name].value("output 0") == root[name].value("input 0") == digest(2, 2, 2)
    for name in "reduce", "gather":
        assert tensors(other[name]) == ["input 0"]
        assert other[name].value("peer") == 1
    assert root["reduce"].value("output 0") == digest(6, 6, 6)


def test_ranks_are_global_and_each_group_and_direction_counts_alone(seen):
    def addresses(rank):
        keys = "group", "number", "peer"
        return [(each.record.name, *map(each.value, keys)) for each in seen(rank, 1)]

    broadcast = "broadcast", "0,2", 0, 2
    assert addresses(0) == [broadcast, ("send", "0,2", 0, 2), ("send", "0,2", 1, 2)]
    assert addresses(2) == [broadcast, ("recv", "0,2", 0, 0), ("recv", "0,2", 1, 0)]


def test_a_result_is_read_only_once_the_script_has_waited(seen):
    *awaited, forgotten = seen(0, 2)
    assert [each.value("output 0") for each in awaited] == [digest(6, 6, 6)] * 3
    assert forgotten.slots["output 0"][0].role is Role.UNREAD
    early, late = seen(0, 2, Kind.MARK)
    assert early.slots["value"][0].role is Role.UNREAD
    assert late.value("value") == digest(6, 6, 6)


def test_a_weight_that_is_still_being_gathered_is_not_read(launched):
    path = launched("late_gather") / "late-gather.trace"

    def unread(step):
        state = read(path, 0, step, Kind.STATE)
        found = [each for each in state if each.slots["parameter"][0].role is Role.UNREAD]
        return [(each.record.module, each.record.name) for each in found]

    assert unread(2) == [("fc2", "weight")]
    assert unread(3) == []
    assert any("still writing" in each.text for each in open_trace(path).ranks[0].caveats)


def test_the_padding_of_a_pickle_is_not_read(seen):
    pickles = seen(0, 3)[-1]
    assert {pickles.slots[name][0].role for name in tensors(pickles)} == {Role.UNREAD}


def test_one_that_raised_is_in_the_partial_step(seen):
    (failed,) = seen(0, 4)
    assert failed.value("input 0") == digest(1, 1, 1)
    assert failed.slots["output 0"][0].role is Role.UNREAD
