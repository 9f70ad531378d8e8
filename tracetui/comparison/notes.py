"""Collects the differences that decide nothing, and those that --ignore waived."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tracetui.trace.records import YIELD_KINDS, Kind, Phase, Role, Step
from tracetui.trace.vocabulary import SlotName

from .result import Remark, RemarkCode, span_of
from .step.align import Pair
from .step.judgement import StepDiff, full_name

MOST_UNFOLDED = 2  # notes of one kind


class Notes:
    """Each note once, with the steps that it was seen in."""

    def __init__(self) -> None:
        self._steps: dict[Remark, set[int]] = defaultdict(set)
        self._waived: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))

    def add(self, diff: StepDiff) -> None:
        for pair, glob in diff.waived.items():
            self._waived[glob][full_name(pair.record) or pair.record.name].add(diff.number)
        end = len(diff.pairs) if diff.first is None else diff.first.pair.position
        for note in (*_renamings(diff), *_idle(diff, end), *_notes(diff, diff.pairs[:end])):
            self._steps[note].add(diff.number)

    def remarks(self) -> Iterator[Remark]:
        """Many notes of one kind fold into the first, which then has all their names and steps."""
        kinds: dict[tuple[RemarkCode, str | None], list[Remark]] = defaultdict(list)
        for note in sorted(self._steps, key=lambda note: min(self._steps[note])):
            kinds[note.code, note.side].append(note)
        for notes in kinds.values():
            for group in [notes] if notes[MOST_UNFOLDED:] else ([note] for note in notes):
                steps = span_of(sorted(set().union(*(self._steps[note] for note in group))))
                names = tuple(dict.fromkeys(name for note in group for name in note.names))
                yield replace(group[0], steps=steps, names=names, alike=len(group) - 1 or None)

    def waived(self, globs: Sequence[str]) -> Iterator[Remark]:
        for glob in dict.fromkeys(globs):
            if names := self._waived.get(glob):
                steps = span_of(sorted(set().union(*names.values())))
                yield Remark(RemarkCode.WAIVED, steps=steps, names=tuple(names), detail=glob)
            else:
                yield Remark(RemarkCode.WAIVED_NOTHING, detail=glob)


def differ_in_context_alone(a: Step, b: Step) -> bool:
    """True of two equal runs with unseeded generators. There is nothing to note then."""
    if a.records is not b.records:
        return False
    differing, end = np.flatnonzero(a.digests != b.digests).tolist()[::-1], 0
    for record in a.records:
        if not differing:
            break
        end += len(record.inputs) + len(record.outputs)
        while differing and differing[-1] < end:
            if record.kind not in (Kind.CONTEXT, Kind.COLLECTIVE):
                return False
            differing.pop()
    return True


def _renamings(diff: StepDiff) -> Iterator[Remark]:
    """One note for all: a name may have changed in every block."""
    for code, by_place in (RemarkCode.RENAMED, False), (RemarkCode.RENAMED_BY_PLACE, True):
        if found := [each for each in diff.renamed.modules if each[2] == by_place]:
            yield Remark(code, count=len(found), names=(found[0][0],), detail=found[0][1])


def _idle(diff: StepDiff, end: int) -> Iterator[Remark]:
    """Each difference where it first shows."""
    seen: set[object] = set()
    for value, (pair, _) in diff.idle.items():
        record, module = pair.record, (pair.record.model, pair.record.module)
        if pair.position < end and value.digest not in seen and module not in seen:
            if record.kind is Kind.BATCH:
                yield _at(pair, RemarkCode.UNUSED_FIELD_DIFFERS, value.slot.name)
            else:
                note = _at(pair, RemarkCode.UNUSED_CALL_DIFFERS, record.module or record.model)
                yield replace(note, detail=value.slot.name)
                seen.add(module)
        seen.add(value.digest)


def _notes(diff: StepDiff, pairs: list[Pair]) -> Iterator[Remark]:
    unused = set(diff.unused)
    inside_extra_pass = noted_unused = False
    starts = any(pair.record.phase is Phase.INIT for pair in pairs)
    for pair in pairs:
        record = pair.record
        if not record.nested:
            inside_extra_pass = False
        is_equal = not pair.differing and pair.is_shared and not (record.kernels or pair in unused)
        if is_equal or pair in diff.waived or inside_extra_pass:
            continue
        if pair in unused:
            if record.kind is Kind.STATE and not noted_unused:
                noted_unused = True
                count = len({full_name(p.record) for p in unused if p.record.kind is Kind.STATE})
                names = (full_name(record),)
                yield Remark(RemarkCode.UNUSED_STATE_DIFFERS, count=count, names=names)
        elif not pair.is_shared:
            inside_extra_pass = not record.nested and record.kind in (Kind.INPUT, Kind.LOSS)
            # A run that starts here also shows the ops that made its data.
            is_setup = starts and record.kind is Kind.OP and record.phase is Phase.DATA
            if not is_setup and not pair.event.is_view:
                yield from _one_sided(pair)
        elif record.kind is Kind.OP and pair.differing_tensors(outputs=True):
            if not pair.differing_tensors(outputs=False):
                yield _at(pair, RemarkCode.UNUSED_OP_DIFFERS, record.name)
        elif pair.ran_other_kernels:
            yield _at(pair, RemarkCode.KERNELS_DIFFER, record.name)
        elif record.kind is Kind.SAVE:
            if any(value.slot.name == SlotName.VALUE for value, _ in pair.differing):
                yield _at(pair, RemarkCode.SAVED_VALUE_DIFFERS, record.name)
        elif record.kind is Kind.BATCH:
            for value, _ in pair.differing:
                if value.slot.role is Role.VALUE:
                    yield _at(pair, RemarkCode.BATCH_VALUE_DIFFERS, value.slot.name)


def _one_sided(pair: Pair) -> Iterator[Remark]:
    record = pair.record
    is_recomputed = record.phase is Phase.BACKWARD
    call = RemarkCode.EXTRA_RECOMPUTATION if is_recomputed else RemarkCode.EXTRA_CALL
    by_kind = {
        Kind.OP: (RemarkCode.EXTRA_OP, record.name),
        Kind.INPUT: (call, record.module or record.model),
        Kind.STATE: (RemarkCode.EXTRA_MODEL, record.model),
        Kind.BATCH: (RemarkCode.EXTRA_BATCH, None),
        Kind.LOSS: (RemarkCode.EXTRA_BACKWARD, None),
        Kind.MARK: (RemarkCode.EXTRA_MARK, record.name),
        Kind.COLLECTIVE: (RemarkCode.EXTRA_COLLECTIVE, record.name),
    }
    if record.kind in YIELD_KINDS and any(value.decides for value in pair.event.values):
        by_kind[Kind.FINAL] = RemarkCode.EXTRA_FINAL_STATE, record.model
        by_kind[Kind.SAVE] = RemarkCode.EXTRA_SAVE, None
    if record.kind in by_kind:
        yield _at(pair, *by_kind[record.kind])


def _at(pair: Pair, code: RemarkCode, name: str | None) -> Remark:
    side = None if pair.is_shared else "A" if pair.a else "B"
    return Remark(code, side, names=() if name is None else (name,), source=pair.record.source)
