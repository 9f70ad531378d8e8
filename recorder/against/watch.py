"""Feed a session's steps to the checker, and warn or stop when one differs."""

from collections import deque

from tracetui.job.golden import golden_rank
from tracetui.store.reading.reader import RankTrace
from tracetui.store.writing.writer import StepEnd
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import Ending, EndKind, Guarantee
from tracetui.trace.records import Level

from ..buffer.freezing import Frozen
from ..core.session import Session
from ..core.steps import StopRun
from ..fingerprint.context import is_capturing_graph
from ..interruptions import pass_on_interruption
from ..messages import warn
from ..tensors.digest.deferred import defers_on_host
from .alignment import CannotAlign
from .checker import Checker, Divergence, Written

DIVERGED_EXIT_CODE = 1


def install(session: Session) -> None:
    if session.options.against is not None:
        watch = _Watch(session)
        session.sink.watchers.append(watch)
        session.steps.after_step.append(watch.after_step)


def conclude(session: Session, error: BaseException | None) -> None:
    """After the recording has closed: judge its last steps, and end the run if one differs."""
    for watch in session.sink.watchers:
        if isinstance(watch, _Watch):
            watch.finish()
            is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
            if watch.must_stop and is_clean:
                raise SystemExit(DIVERGED_EXIT_CODE)


class _Watch:
    def __init__(self, session: Session) -> None:
        self._options = session.options
        self._sink = session.sink
        self._steps = session.steps
        self._checker: Checker | None = None
        self._parts: list[Frozen] = []
        self._waiting: deque[Written] = deque()
        self._lag: int | None = None
        self._is_over = False
        self._found: Divergence | None = None

    @property
    def must_stop(self) -> bool:
        return self._found is not None and self._options.stop_on_divergence

    def __call__(self, step: int, level: Level, frozen: Frozen, end: StepEnd) -> None:
        if self._is_over:
            return
        self._parts.append(frozen)
        if end is not StepEnd.MORE:
            self._waiting.append(Written(step, level, end is StepEnd.COMPLETE, tuple(self._parts)))
            self._parts.clear()

    def after_step(self, step: int, may_stop: bool) -> None:
        if self._is_over or is_capturing_graph():
            return
        if self._lag is None and self._waiting:
            # A device's digests are looked at a step late, when they have long arrived.
            self._lag = int(_is_on_device(self._waiting[0]))
        if self._steps.written == self._options.max_steps:
            self.finish()
        else:
            self._judge(leave=(self._lag or 0) if may_stop else 0)
        if self._found is not None and self.must_stop and may_stop:
            detail = f"step {self._found.step} differs"
            raise StopRun(Ending(EndKind.DIVERGED, detail), DIVERGED_EXIT_CODE)

    def finish(self) -> None:
        self._judge(leave=0)
        checker = self._checker
        if self._is_over or checker is None:
            return
        if checker.suspect is not None:
            self._report(checker.suspect)
        elif not checker.compared:
            self._give_up("no step is in both")
        self._is_over = True

    def _judge(self, *, leave: int) -> None:
        """A failure here ends the comparison, and never the recording."""
        try:
            while len(self._waiting) > leave:
                self._checker = self._checker or Checker(self._open_golden(), self._options)
                if found := self._checker.check(self._waiting.popleft()):
                    self._report(found)
        except (CannotAlign, TraceError) as error:
            self._give_up(str(error))
        except Exception as error:
            pass_on_interruption(error)
            self._give_up(f"a bug in tracetui: {error!r}")

    def _open_golden(self) -> RankTrace:
        assert self._options.against is not None
        if self._options.guarantee is Guarantee.RESHARD:
            raise CannotAlign("under `reshard`, only the finished traces can be compared")
        rank, world_size = self._sink.note_place()
        golden = golden_rank(self._options.against, rank)
        if golden is None or not len(golden.index):
            raise CannotAlign(f"it holds no step of rank {rank}")
        if (theirs := golden.header.world_size) != world_size:
            raise CannotAlign(f"its world size is {theirs}, and this run's {world_size}")
        return golden

    def _report(self, found: Divergence) -> None:
        self._found = found
        theirs = "" if found.golden_step == found.step else f"step {found.golden_step} of "
        self._end(
            f"step {found.step} differs from {theirs}{self._options.against}, "
            f"first in {found.subject}" + ("; stopping" if self.must_stop else "")
        )

    def _give_up(self, reason: str) -> None:
        self._end(f"not comparing with {self._options.against}: {reason}")

    def _end(self, message: str) -> None:
        self._is_over = True
        self._waiting.clear()
        rank, world_size = self._sink.note_place()
        warn(f"rank {rank}: {message}" if world_size > 1 else message)


def _is_on_device(written: Written) -> bool:
    return defers_on_host() or any(
        slot.device not in ("", "cpu")
        for part in written.parts
        for record in part.records
        for slot in record.outputs
    )
