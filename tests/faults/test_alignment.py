"""Properties of pairing two steps' records, whatever one side adds, drops or reorders."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.store.building import TENSOR
from tracetui.comparison.step.align import align
from tracetui.comparison.step.events import events_of
from tracetui.trace.records import Kind, Level, Phase, Record, Step

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def record(kind, name, module, nested=False):
    return Record(kind, Phase.FORWARD, Level.KERNEL, name, "Net", module, nested=nested)._replace(
        outputs=(TENSOR,)
    )


records = st.builds(
    record,
    st.sampled_from([Kind.OP, Kind.INPUT, Kind.OUTPUT, Kind.MARK, Kind.GRADIENT]),
    st.sampled_from("abc"),
    st.sampled_from(["", "fc"]),
    st.booleans(),
)
steps = st.lists(records, max_size=20)


def events(records, digests=None):
    digests = np.array(range(len(records)) if digests is None else digests, np.uint64)
    return events_of(None, Step(0, Level.KERNEL, True, tuple(records), digests))


@seeded
@given(steps, steps)
def test_each_record_appears_once_and_only_beside_its_like(ours, theirs):
    a, b = events(ours), events(theirs)
    pairs = align(a, b)
    assert sorted(id(pair.a) for pair in pairs if pair.a) == sorted(map(id, a))
    assert sorted(id(pair.b) for pair in pairs if pair.b) == sorted(map(id, b))
    for one, other in ((pair.a.record, pair.b.record) for pair in pairs if pair.is_shared):
        assert (one.kind, one.module) == (other.kind, other.module)
        assert one.name == other.name or one.kind in (Kind.INPUT, Kind.OUTPUT)  # a class's name


@seeded
@given(steps, st.data())
def test_equal_structures_pair_in_order_and_only_changed_digests_differ(both, data):
    changed = [data.draw(st.booleans()) for _ in both]
    a, b = events(both), events(both, [at + 100 * flag for at, flag in enumerate(changed)])
    pairs = align(a, b)
    assert [(pair.a, pair.b) for pair in pairs] == list(zip(a, b, strict=True))
    assert [bool(pair.differing) for pair in pairs] == changed


@seeded
@given(steps, st.data())
def test_an_extra_logging_op_is_one_sided_and_shifts_nothing(both, data):
    at = data.draw(st.integers(0, len(both)))
    extra = record(Kind.OP, "aten.norm", "", nested=at < len(both) and both[at].nested)
    if at == 0 and extra.nested:
        at, extra = len(both), extra._replace(nested=False)  # a step's first record begins a call
    digests = [*range(at), 999, *range(at, len(both))]
    pairs = align(events(both), events([*both[:at], extra, *both[at:]], digests))
    assert [pair.record for pair in pairs if not pair.is_shared] == [extra]
    assert not any(pair.differing for pair in pairs)


@seeded
@given(st.permutations(range(8)))
def test_gradients_pair_by_name_in_any_order(order):
    named = [record(Kind.GRADIENT, f"weight {at}", "fc") for at in range(8)]
    pairs = align(events(named), events([named[at] for at in order], order))
    assert len(pairs) == 8 and not any(pair.differing for pair in pairs)
