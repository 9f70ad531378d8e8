"""Compares each step with a golden trace, and warns or stops when one differs."""

from collections import deque
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from tracetui.comparison.live import LiveDifference, NotComparable, Obstacle
from tracetui.comparison.live_trainings import LiveTrainings
from tracetui.job.golden import golden_ranks
from tracetui.report.against import difference_words, obstacle_words
from tracetui.store.writing.writer import StepEnd
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import Ending, EndKind, Guarantee
from tracetui.trace.records import Level, Step

from ..core.listeners import Listener
from ..core.session import Session
from ..core.steps import StopRun
from ..fingerprint.machine import is_capturing_graph
from ..interruptions import pass_on_interruption
from ..messages import warn
from ..output.freezing import Frozen

DIVERGED_EXIT_CODE = 1


class _WrittenStep(NamedTuple):
    """A step as it went to the writer. Its digests may still be on their device."""

    number: int
    level: Level
    complete: bool
    parts: tuple[Frozen, ...]

    def joined(self) -> Step:
        """Waits for the device."""
        records = tuple(chain.from_iterable(part.records for part in self.parts))
        digests = np.concatenate([part.digests() for part in self.parts])
        return Step(self.number, self.level, self.complete, records, digests)


class GoldenCheck(Listener):
    """Feeds the steps that a session writes to a live comparison, until one differs."""

    def __init__(self, session: Session) -> None:
        self._options = session.options
        self._sink = session.sink
        self._steps = session.steps
        self._comparison: LiveTrainings | None = None
        self._parts: list[Frozen] = []
        self._waiting: deque[_WrittenStep] = deque()
        self._is_over = self._has_failed = False
        self._found: LiveDifference | None = None

    @property
    def _must_stop(self) -> bool:
        return self._found is not None and self._options.stop_on_divergence

    def __call__(self, step: int, level: Level, frozen: Frozen, end: StepEnd) -> None:
        if self._is_over:
            return
        self._parts.append(frozen)
        if end is not StepEnd.MORE:
            complete = end is StepEnd.COMPLETE
            self._waiting.append(_WrittenStep(step, level, complete, tuple(self._parts)))
            self._parts.clear()

    def step_written(self, step: int, can_stop: bool) -> None:
        if self._is_over or is_capturing_graph():
            return
        if self._steps.written == self._options.max_steps:
            self._finish()
        else:
            # A device's digests are looked at a step late, when they have long arrived.
            latest = self._waiting[-1].parts if self._waiting else ()
            self._judge(leave=int(can_stop and any(part.on_device for part in latest)))
        if self._found is not None and self._must_stop and can_stop:
            detail = f"step {self._found.step} differs"
            raise StopRun(Ending(EndKind.DIVERGED, detail), DIVERGED_EXIT_CODE)

    def run_failed(self) -> None:
        self._has_failed = True

    def conclude(self, error: BaseException | None) -> None:
        self._finish()
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        if self._must_stop and is_clean:
            raise SystemExit(DIVERGED_EXIT_CODE)

    def _finish(self) -> None:
        self._judge(leave=0)
        if self._is_over or self._comparison is None:
            return
        if found := self._comparison.finish():
            self._report(found)
        elif not self._comparison.compared:
            self._give_up(obstacle_words(Obstacle.NO_SHARED_STEPS))
        self._is_over = True

    def _judge(self, *, leave: int) -> None:
        """A failure here ends the comparison, and never the recording."""
        try:
            while len(self._waiting) > leave:
                self._comparison = self._comparison or self._open_comparison()
                step = self._waiting.popleft().joined()
                if found := self._comparison.add(step, broke_off=self._has_failed):
                    self._report(found)
        except NotComparable as error:
            self._give_up(obstacle_words(error.obstacle, **error.data))
        except TraceError as error:
            self._give_up(str(error))
        except Exception as error:
            pass_on_interruption(error)
            self._give_up(f"a bug in tracetui: {error!r}")

    def _open_comparison(self) -> LiveTrainings:
        options = self._options
        assert options.against is not None
        rank, world_size = self._sink.note_place()
        goldens = golden_ranks(options.against, rank)
        goldens = [each for each in goldens if each.header.world_size == world_size] or goldens
        golden = max(goldens, key=lambda each: len(each.index), default=None)
        # As in the full comparison, the golden run's guarantee holds unless this run has one.
        if (options.guarantee or (golden and golden.header.guarantee)) is Guarantee.RESHARD:
            raise NotComparable(Obstacle.RESHARD)
        if golden is None or not len(golden.index):
            raise NotComparable(Obstacle.RANK_MISSING, rank=rank)
        if (theirs := golden.header.world_size) != world_size:
            raise NotComparable(Obstacle.WORLD_SIZES_DIFFER, theirs=theirs, ours=world_size)
        launch = self._sink.process.launch(options.launch, world_size)
        if golden.header.launch is None and launch.is_child and world_size == 1:
            raise NotComparable(Obstacle.CHILD_NOT_RECORDED)
        header = replace(options.header(rank, world_size, started=0), launch=launch)
        return LiveTrainings([each for each in goldens if len(each.index)], header, options.ignore)

    def _report(self, found: LiveDifference) -> None:
        self._found = found
        self._end(difference_words(found, str(self._options.against), stops=self._must_stop))

    def _give_up(self, reason: str) -> None:
        self._end(f"not comparing with {self._options.against}: {reason}")

    def _end(self, message: str) -> None:
        self._is_over, self._comparison = True, None
        self._waiting.clear()
        rank, world_size = self._sink.note_place()
        warn(f"rank {rank}: {message}" if world_size > 1 else message)
