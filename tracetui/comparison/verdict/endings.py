"""Differences in what two runs end with that may be harmless. They rule out `identical` alone.

A file that is saved by the clock looks like that of a best epoch, and a timer like an average.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tracetui.trace.records import Kind
from tracetui.trace.selections import name_matches
from tracetui.trace.vocabulary import RecordName, SlotName, without_ordinal

from ..rank import RankDiff
from ..result import Remark, RemarkCode, span_of
from ..step.events import Event, Value, events_of
from ..step.yields import fact


def doubtful_endings(diff: RankDiff, ignore: Sequence[str]) -> Iterator[Remark]:
    """Problems, or in the place of one, the remark that a glob waived it."""
    for name, problem in _differences(diff):
        names = name, name.partition(".")[2] if problem.names else name  # also without its class
        glob = next((g for g in ignore if any(name_matches(each, [g]) for each in names)), None)
        steps = span_of(diff.common[-1:])
        yield (
            Remark(RemarkCode.WAIVED, steps=steps, names=(name,), detail=glob) if glob else problem
        )


def _differences(diff: RankDiff) -> Iterator[tuple[str, Remark]]:
    rows = diff.a.closing_row, diff.b.closing_row
    if diff.shared.closing_step is None or rows[0] is None or rows[1] is None:
        return
    is_same = rows[0]["everything"] == rows[1]["everything"] and not diff.offset
    if is_same or (closings := diff.shared.closings()) is None:
        return
    a, b = events_of(diff.a, closings[0]), events_of(diff.b, closings[1])
    for name, ours, theirs in _same_files(_files(a), _files(b)):
        if ours.digest != (updates := theirs.digest + diff.offset):
            code, source = RemarkCode.LAST_SAVES_DIFFER, ours.event.record.source
            yield name, Remark(code, detail=name, source=source, a=ours.digest, b=updates)
    for name in _other_numbers(_numbers(a), _numbers(b)):
        yield name, Remark(RemarkCode.FINAL_NUMBERS_DIFFER, names=(name,))


def _files(events: list[Event]) -> dict[str, dict[str, Value]]:
    """The count of updates before each file's last save, by its name and then its folder."""
    found: dict[str, dict[str, Value]] = defaultdict(dict)
    for event in events:
        if (event.record.kind, event.record.name) == (Kind.CONTEXT, RecordName.LAST_SAVE):
            for value in event.values:
                folder, _, name = value.slot.name.rpartition("/")
                found[name][folder] = value
    return found


def _same_files(
    a: dict[str, dict[str, Value]], b: dict[str, dict[str, Value]]
) -> Iterator[tuple[str, Value, Value]]:
    """Each run may have a folder of its own, so a name that each has once is the same file."""
    for name in (each for each in a if each in b):
        ours, theirs = a[name], b[name]
        if len(ours) == len(theirs) == 1:
            yield name, next(iter(ours.values())), next(iter(theirs.values()))
        else:
            yield from ((name, ours[each], theirs[each]) for each in ours if each in theirs)


def _numbers(events: list[Event]) -> dict[str, list[Event]]:
    """The final tensors that decide nothing. Those of one class's instances share a name."""
    found = defaultdict(list)
    for event in events:
        record = event.record
        if record.kind is Kind.FINAL and fact(event, SlotName.IDLE) is not None:
            parts = without_ordinal(record.model or ""), record.module, record.name
            found[".".join(filter(None, parts))].append(event)
    return found


def _other_numbers(a: dict[str, list[Event]], b: dict[str, list[Event]]) -> Iterator[str]:
    """One run may have more instances, as for an eval pass of its own."""
    for name in (each for each in a if each in b):
        if any(fact(each, SlotName.CHANGED) for each in (*a[name], *b[name])):
            ours, theirs = (
                {value.digest for each in side[name] for value in each.values if value.is_output}
                for side in (a, b)
            )
            is_extra = len(a[name]) != len(b[name]) and (ours <= theirs or theirs <= ours)
            if ours != theirs and not is_extra:
                yield name
