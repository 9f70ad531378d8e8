"""When a recording takes its trace's path, and whether it leaves a trace at all."""

from tracetui.trace.errors import TraceExists
from tracetui.trace.metadata import Ending, EndKind

from ..messages import warn
from ..options import Options
from ..output.sink import Sink
from .listeners import Listener
from .steps import Steps, StopRun

REFUSED_EXIT_CODE = 2


class PathClaim(Listener):
    """Takes the trace file once the process knows its rank, and before its first update.

    A script may start its process group after the recording, even after a trial forward pass.
    """

    def __init__(self, options: Options, sink: Sink, steps: Steps) -> None:
        self._options = options
        self._sink = sink
        self._steps = steps
        self._decided = False
        self._refused = False

    def step_begins(self) -> None:
        self._decide(may_wait=True)

    def update_begins(self) -> None:
        self._decide(may_wait=False)

    def _decide(self, *, may_wait: bool) -> None:
        if self._decided:
            return
        place = rank, world_size = self._sink.note_place()
        self._steps.take_rank(rank)
        if world_size == 1 and may_wait:
            return
        self._decided = True
        # Alone under `tracetui record`, this may be a helper of the job that owns the trace.
        if self._sink.has_file or (self._sink.lazy and world_size == 1):
            return
        try:
            self._options.check_path(place)
            if not self._sink.lazy and not self._options.would_replace(place):
                self._sink.open()
        except TraceExists as error:
            self._refused = True
            warn(str(error))
            raise StopRun(Ending(EndKind.RECORDER_FAILED, str(error)), REFUSED_EXIT_CODE) from None

    def settle(self, ending: Ending, *, only_saves: bool) -> bool:
        """Whether there is a trace to finish. A run with no step leaves others' traces alone."""
        self._decided = True
        if self._refused:
            return False
        if self._sink.has_file or self._steps.holds_a_step or only_saves:
            return True
        place = self._sink.note_place()
        self._steps.take_rank(place[0])
        is_taken = self._options.path.exists() and not self._options.force
        if self._sink.lazy and place[1] == 1 and (is_taken or self._options.launch.files()):
            return False
        if ending.kind is not EndKind.FINISHED and self._options.would_replace(place):
            return False
        if not self._sink.lazy:
            self._sink.open()
        return True
