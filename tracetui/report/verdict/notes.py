"""Collect the differences that decide nothing, each said once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.judgement import StepDiff, full_name
from tracetui.trace.records import Kind, Phase, Role, Step

from ..words import count, module_words, steps_words

MOST_NOTES = 8


class Notes:
    def __init__(self) -> None:
        self._steps: dict[str, set[int]] = defaultdict(set)
        self._waived: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))

    def take(self, diff: StepDiff) -> None:
        for pair, glob in diff.waived.items():
            self._waived[glob][full_name(pair.record) or pair.record.name].add(diff.number)
        end = len(diff.pairs) if diff.first is None else diff.first.pair.position
        for text in _notes(diff, diff.pairs[:end]):
            if text in self._steps or len(self._steps) < 100 * MOST_NOTES:
                self._steps[text].add(diff.number)

    @property
    def has_waived(self) -> bool:
        return bool(self._waived)

    def lines(self) -> list[str]:
        ordered = sorted(self._steps.items(), key=lambda item: min(item[1]))
        lines = [f"{text} (seen at {steps_words(steps)})." for text, steps in ordered[:MOST_NOTES]]
        if len(ordered) > MOST_NOTES:
            lines.append(f"{count(len(ordered) - MOST_NOTES, 'more note')}: see the tree.")
        return lines

    def waived(self, globs: Sequence[str]) -> list[str]:
        lines = []
        for glob in dict.fromkeys(globs):
            names = self._waived.get(glob)
            if not names:
                lines.append(f"{glob}: matched no difference.")
                continue
            shown = ", ".join(list(names)[:3])
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"{glob}: {shown}{more}, at {steps_words(set().union(*names.values()))}.")
        return lines


def differ_in_context_alone(a: Step, b: Step) -> bool:
    """As two equal runs do, by their unseeded generators. There is nothing to note then."""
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


def _notes(diff: StepDiff, pairs: list[Pair]) -> Iterator[str]:
    idle = set(diff.idle)
    inside_extra_pass = said_idle = False
    starts = any(pair.record.phase is Phase.INIT for pair in pairs)
    for pair in pairs:
        record = pair.record
        if not record.nested:
            inside_extra_pass = False
        is_plain = not pair.differing and pair.is_shared and not (record.kernels or pair in idle)
        if is_plain or pair in diff.waived or inside_extra_pass:
            continue
        at = f" at {record.source}" if record.source else ""
        if pair in idle:
            if record.kind is Kind.STATE and not said_idle:
                said_idle = True
                more = len({full_name(p.record) for p in idle if p.record.kind is Kind.STATE}) - 1
                others = f", like {count(more, 'other tensor')}," if more else ""
                yield f"State in {full_name(record)}{others} differs, and training never read it"
        elif not pair.is_shared:
            side = "A" if pair.a else "B"
            inside_extra_pass = not record.nested and record.kind in (Kind.INPUT, Kind.LOSS)
            # A run that starts here also shows the ops that made its data.
            is_setup = starts and record.kind is Kind.OP and record.phase is Phase.DATA
            if not is_setup and (what := _extra(pair)):
                yield f"Only {side} {what}{at}"
        elif record.kind is Kind.OP and pair.differing_tensors(outputs=True):
            if not pair.differing_tensors(outputs=False):
                yield f"{record.name}{at} differs, and training did not depend on it"
        elif pair.ran_other_kernels:
            yield f"{record.name}{at} launched different kernels, with equal results"
        elif record.kind is Kind.BATCH:
            for value, _ in pair.differing:
                if value.slot.role is Role.VALUE:
                    yield f"{value.slot.name}{at} differs, but is not a tensor"


def _extra(pair: Pair) -> str | None:
    record = pair.record
    if record.kind is Kind.OP:
        return None if pair.event.is_view else f"ran {record.name}"
    if record.kind is Kind.INPUT:
        again = " again in backward" if record.phase is Phase.BACKWARD else ""
        return f"called {module_words(record.model, record.module)}{again}"
    if record.kind is Kind.STATE:
        return f"has the state of {record.model}, which was not compared"
    return {
        Kind.BATCH: "fetched a batch",
        Kind.LOSS: "ran a backward pass",
        Kind.MARK: f"marked {record.name}",
        Kind.COLLECTIVE: f"launched {record.name}",
    }.get(record.kind)
