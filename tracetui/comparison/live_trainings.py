"""Compare a running rank with a golden trace of several trainings, of which it may be any."""

from collections.abc import Sequence

from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Header
from tracetui.trace.records import Kind, Step

from .live import LiveComparison, LiveDifference, NotComparable


class LiveTrainings:
    """A step differs once the run has parted from every training that ran the same program."""

    def __init__(
        self, goldens: Sequence[RankTrace], header: Header, ignore: tuple[str, ...] = ()
    ) -> None:
        program = header.launch and header.launch.program
        alike = [each for each in goldens if (its := each.header.launch) and its.program == program]
        self._candidates = [LiveComparison(each, header, ignore) for each in alike or goldens]
        self._all = tuple(self._candidates)
        self._old_goldens = [each for each in goldens if each.header.launch is None]

    @property
    def compared(self) -> int:
        return max(each.compared for each in self._all)

    def add(self, step: Step, *, broke_off: bool = False) -> LiveDifference | None:
        """As `LiveComparison.add`, with the difference from the training that matched longest."""
        # The first release did not record the evaluation script that followed a training.
        old, self._old_goldens = self._old_goldens, []
        if old and step.complete and not _trains(step) and all(map(_starts_by_training, old)):
            self._candidates = []
        found: LiveDifference | None = None
        kept: list[LiveComparison] = []
        outlasted: list[LiveComparison] = []
        for each in self._candidates:
            before = each.compared
            try:
                difference = each.add(step, broke_off=broke_off)
            except NotComparable:
                if each is self._candidates[-1] and not (found or kept or outlasted):
                    raise
                continue
            found = found or difference
            if difference is None:
                (outlasted if 0 < before == each.compared else kept).append(each)
        # One that has no such step is a shorter training, as long as another has it.
        self._candidates = kept if kept or (found and step.complete) else outlasted
        return None if self._candidates else found

    def finish(self) -> LiveDifference | None:
        found = [each.finish() for each in self._candidates]
        return found[0] if found and all(found) else None


def _trains(step: Step) -> bool:
    return any(record.kind in (Kind.LOSS, Kind.GRADIENT) for record in step.records)


def _starts_by_training(golden: RankTrace) -> bool:
    step = golden.get(int(golden.index["step"][0]))
    return step is not None and _trains(step)
