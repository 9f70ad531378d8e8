"""Where the training loop is: its phase, module call, backward pass and update."""

import contextlib
import sys
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Generic, NamedTuple, TypeVar, cast

from tracetui.trace.records import Kind, Level, Phase

from ..buffer.records import OpenRecord
from ..torch_compat import eager as private

MOST_POINTS = 400_000

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class ModuleCall:
    """One call of a module, and the call that it was made from."""

    model: str
    module: str
    class_name: str
    parent: "ModuleCall | None"
    source: str | None = None
    is_wrapper: bool = False

    def chain(self) -> "list[ModuleCall]":
        """This call and those around it, innermost first."""
        calls = [self]
        while calls[-1].parent is not None:
            calls.append(calls[-1].parent)
        return calls

    def record(self, kind: Kind, phase: Phase, level: Level, *, nested: bool = True) -> OpenRecord:
        """A record of this call, with no slots yet."""
        name, source = self.class_name, self.source
        return OpenRecord(kind, phase, level, name, self.model, self.module, None, source, nested)


class NodeTimeline(Generic[T]):
    """Which module call or source line made each autograd node.

    Nodes are numbered as they are made, so a value for each range of those numbers attributes the
    backward pass with no change to the graph.
    """

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._values: list[T | None] = []
        self._old = 0
        self._key: str | None = None  # in the metadata of nodes that `claim` was given

    def claim(self, nodes: Iterable[Any], value: T | None) -> None:
        """Assign nodes that another thread has made, whose numbers mean nothing here."""
        self._key = f"tracetui {id(self)}"
        for node in nodes:
            node.metadata.setdefault(self._key, value)

    def note(self, start: int, value: T | None) -> None:
        """Nodes from this number on belong to `value`."""
        if self._starts and self._starts[-1] == start:
            self._values[-1] = value
            return
        self._starts.append(start)
        self._values.append(value)
        if len(self._starts) > MOST_POINTS:
            self.forget_old_step()

    def note_once(self, start: int, value: T | None) -> None:
        if not self._starts or self._starts[-1] != start:
            self.note(start, value)

    def at(self, node: Any) -> T | None:
        if self._key is not None and self._key in node.metadata:
            return cast("T | None", node.metadata[self._key])
        number = private.sequence_number(node)
        # Accumulators carry the largest number, and belong to no call.
        index = bisect_right(self._starts, number) - 1 if number < 2**63 else -1
        return self._values[index] if index >= 0 else None

    def forget_old_step(self) -> None:
        """Forget the step before the last; a graph may outlive its own step."""
        del self._starts[: self._old], self._values[: self._old]
        self._old = max(len(self._starts) - 1, 0)


class ThreadTimelines(NamedTuple):
    """One thread's timelines: of module calls, and of source lines."""

    calls: NodeTimeline[ModuleCall]
    sources: NodeTimeline[str]


class Timelines(dict[int, ThreadTimelines]):
    """The timelines of every thread, as each numbers its nodes by itself."""

    def here(self) -> ThreadTimelines:
        thread = threading.get_ident()
        if thread not in self:
            self[thread] = ThreadTimelines(NodeTimeline(), NodeTimeline())
        return self[thread]

    def forget_old_step(self) -> None:
        for calls, sources in self.values():
            calls.forget_old_step()
            sources.forget_old_step()


class OuterPass(NamedTuple):
    """What a backward pass interrupts, and restores when it returns."""

    call: ModuleCall | None
    timelines: ThreadTimelines | None


class LoopState:
    """The training loop's phase, module call, backward pass and update.

    Only its methods change it. The attributes are plain ones, as every hook reads them.
    """

    def __init__(self) -> None:
        self.phase = Phase.DATA
        self.call: ModuleCall | None = None  # the innermost module that is running
        self.backward_depth = 0
        self.has_computed = False  # a forward or backward pass has run
        self.has_trained = False  # a backward pass or an update has run
        self.is_suspended = False  # modules, batches and backward passes are not recorded
        self.ops_muted = False
        self.sends_padding = False  # collectives carry uninitialised memory, and are left unread
        self.collective: tuple[str, str, int] | None = None  # the latest: name, group and number
        self.timelines = Timelines()
        self.backward_timelines: ThreadTimelines | None = None  # of the graph that is running
        self.parameter_owners: dict[int, tuple[str, str, str]] = {}  # as of the last backward pass
        self._attributes_nodes = False
        self._thread = threading.get_ident()
        self._update_frame: FrameType | None = None
        self._phase_before_loader = Phase.DATA

    @property
    def is_nested(self) -> bool:
        """Whether a module call or a backward pass is running."""
        return self.call is not None or self.backward_depth > 0

    @property
    def in_update(self) -> bool:
        return self._update_frame is not None

    def on_training_thread(self) -> bool:
        """Whether this thread's work is recorded.

        True on autograd's threads too. Others run in no fixed order, so they are left out.
        """
        return threading.get_ident() == self._thread or (
            self.backward_depth > 0 and private.in_backward()
        )

    def adopt_thread(self) -> bool:
        """Make this the training thread, unless training has begun on another."""
        if self.has_trained or self.call is not None:
            return False
        self._thread = threading.get_ident()
        return True

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Record no modules, batches or backward passes inside: they are no part of training."""
        before, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = before

    @contextlib.contextmanager
    def sending_padding(self) -> Iterator[None]:
        """Leave collectives unread and ops out, in a reduce that an adapter records itself."""
        before = self.sends_padding, self.mute_ops(True)
        self.sends_padding = True
        try:
            yield
        finally:
            self.sends_padding, self.ops_muted = before

    def mute_ops(self, muted: bool) -> bool:
        """Stop or resume the recording of ops. Returns whether they were muted."""
        before, self.ops_muted = self.ops_muted, muted
        return before

    def note_collective(self, collective: tuple[str, str, int] | None) -> None:
        self.collective = collective

    def note_computation(self) -> None:
        self.has_computed = True

    def attribute_nodes(self) -> None:
        """From here on, note which module call makes each autograd node."""
        self._attributes_nodes = True

    def begin_data(self) -> None:
        self.phase = Phase.DATA

    def enter_loader(self) -> None:
        self._phase_before_loader, self.phase = self.phase, Phase.DATA
        self.is_suspended = True

    def leave_loader(self, *, gave_batch: bool) -> None:
        self.is_suspended = self.ops_muted = False
        if not gave_batch or self.is_nested:
            self.phase = self._phase_before_loader

    def begin_forward(self) -> None:
        self.phase = Phase.FORWARD

    def enter_call(self, call: ModuleCall) -> None:
        self.call = call
        if not self.backward_depth:
            self.phase = Phase.FORWARD
        if self._attributes_nodes:
            self.timelines.here().calls.note(private.next_sequence_number(), call)

    def leave_call(self, call: ModuleCall) -> None:
        self.call = call.parent
        if self._attributes_nodes:
            self.timelines.here().calls.note(private.next_sequence_number(), call.parent)

    def enter_backward(self) -> OuterPass:
        outer = OuterPass(self.call, self.backward_timelines)
        self.has_trained = True
        self.backward_depth += 1
        self.phase, self.call = Phase.BACKWARD, None
        return outer

    def follow_graph(self, owners: dict[int, tuple[str, str, str]]) -> ThreadTimelines:
        """Attribute the running backward pass, which autograd may move to threads of its own."""
        self.parameter_owners = owners
        self.backward_timelines = self.timelines.here()
        return self.backward_timelines

    def leave_backward(self, outer: OuterPass, *, returned_gradients: bool) -> None:
        self.backward_depth -= 1
        self.call, self.backward_timelines = outer
        if not self.backward_depth:
            # What follows autograd.grad is more of the loss, as in a gradient penalty.
            self.phase = Phase.FORWARD if returned_gradients or self.call else Phase.OPTIMIZER

    def begin_reduce(self) -> Phase:
        """Returns the phase to give to `end_reduce`."""
        before, self.phase = self.phase, Phase.REDUCE
        return before

    def end_reduce(self, before: Phase) -> None:
        self.phase = before

    def enter_update(self, frame: FrameType) -> None:
        """Begin an update. It lasts until `leave_update` or until this frame leaves the stack."""
        self._update_frame = frame

    def gradients_ready(self) -> None:
        self.has_trained = True
        self.begin_optimizer()

    def begin_optimizer(self) -> None:
        if not self.backward_depth:  # an optimizer may step from a gradient's hook
            self.phase = Phase.OPTIMIZER

    def leave_update(self, frame: FrameType) -> bool:
        """End the update. False for the frame of an inner call, such as `super().step()`."""
        if frame is not self._update_frame:
            return False
        self._update_frame = None
        return True

    def forget_failed_update(self) -> None:
        """End an update whose frame has left the stack: a step() that raised reports no end."""
        if self._update_frame is None:
            return
        # Not this frame: held in its own local, it would keep the whole stack's tensors alive.
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._update_frame:
            frame = frame.f_back
        self._update_frame = frame
