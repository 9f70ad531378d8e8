"""Collectives as records: inputs are read at the launch, outputs once the script has waited."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import GROUP, NUMBER, PEER, Kind, Level, Phase, Role

from ...buffer.entries import Entry, Reading
from ...core.session import Session
from ...sources import source_line
from ...state.holdings import state_storages
from ...tensors.in_flight import extent
from ...tensors.reading import describe, read_value
from ...torch_compat import eager as private
from ...torch_compat.c10d import source_rank
from ..ops.probe import OpCapture
from .groups import is_distributed, members, spelled
from .overwritten import forget_starting_buffers
from .signatures import FROM_ROOT, POINT_TO_POINT, TO_ROOT, Request

# They pad each rank's pickle with whatever the memory held.
_PADDING_CALLERS = frozenset({"all_gather_object", "gather_object", "scatter_object_list"})
_CALLER_DEPTH = 10


@dataclass(eq=False)
class Flight:
    """A collective that was launched and has not been waited for."""

    entry: Entry
    ranks: tuple[int, ...]
    is_readable: bool
    lacks_peer: bool
    outputs: list[torch.Tensor] = field(default_factory=list)
    scratch: list[torch.Tensor] = field(default_factory=list)  # written, but not a result
    future: "weakref.ref[Any] | None" = None
    writes_survived: int = 0

    def is_over(self) -> bool:
        """There are many ways to wait for a future, and not all are seen."""
        future = self.future() if self.future else None
        return future is not None and bool(future.done())


class CollectiveRecorder:
    def __init__(self, session: Session, ops: OpCapture | None) -> None:
        self.session = session
        self.flights: dict[Flight, None] = {}
        self.is_silenced = False  # in DDP's reducer, or a pipeline's trial run
        # Told of each collective before it starts. Says whether it reduces gradients.
        self.reduces_gradients: Callable[[Request], bool] = lambda request: False
        self._state_storages: set[int] | None = None  # once a step: ZeRO broadcasts each weight
        self._ops = ops
        self._counts: Counter[object] = Counter()
        session.steps.before_write.append(self._step_written)
        session.undo.append(self._close)
        session.observer.in_flight.on_refusal = lambda: session.sink.caveat(
            CaveatKind.UNSEEN, "tensors that a collective was still writing when they were due"
        )

    def mute(self, muted: bool) -> bool:
        """Turn the recording of ops off or on. Returns what it was."""
        if self._ops is None:
            return False
        before, self._ops.muted = self._ops.muted, muted
        return before

    def is_heard(self) -> bool:
        return (
            not self.is_silenced
            and self.session.on_training_thread()
            and is_distributed()
            and not private.is_faking()
        )

    def launch(self, request: Request) -> Flight | None:
        session, name = self.session, request.name
        if any(each.is_meta or private.is_fake(each) for each in request.inputs + request.outputs):
            return None
        ranks = members(request.group)
        if not ranks:
            text = "collectives of a process group that torch.distributed does not list"
            session.sink.caveat(CaveatKind.UNSEEN, text)
            return None
        if request.peer is not None and not 0 <= request.peer < len(ranks):
            return None  # the call is about to say so itself
        peer = None if request.peer is None else ranks[request.peer]
        is_root = peer == dist.get_rank()
        phase = Phase.REDUCE if self.reduces_gradients(request) else session.phase
        if session.in_loader:
            phase = Phase.DATA
        elif name in POINT_TO_POINT and session.call is None and self._follows_backward():
            phase = Phase.BACKWARD  # a pipeline stage between its microbatches
        entry = Entry(Kind.COLLECTIVE, phase, Level.STEP, name, source=source_line())
        self._locate(entry)
        if name == "recv" or name in FROM_ROOT:
            tensors = request.inputs + request.outputs
            entry.brings_data = phase is Phase.OPTIMIZER and not self._holds_state(tensors)
        if name == "broadcast" and not is_root:
            forget_starting_buffers(session, request.outputs)
        flight = Flight(entry, ranks, not _pads_its_input(), name == "recv" and peer is None)
        entry.inputs = self._address(name, ranks, peer)
        if request.op is not None:
            entry.inputs.append(text_value("op", request.op))
        for at, tensor in enumerate(request.inputs if is_root or name not in FROM_ROOT else ()):
            if flight.is_readable:
                entry.inputs += session.observer.tensor(f"input {at}", tensor)
            else:
                entry.inputs.append(describe(f"input {at}", tensor))
        session.add(entry)
        self.flights[flight] = None
        if name in TO_ROOT and not is_root:
            flight.scratch = request.outputs
        self.expect(flight, [] if flight.scratch else request.outputs)
        return flight

    def _holds_state(self, tensors: list[torch.Tensor]) -> bool:
        if self._state_storages is None:
            self._state_storages = state_storages(self.session.models)
        return not self._state_storages.isdisjoint(extent(each).storage for each in tensors)

    def _follows_backward(self) -> bool:
        entries = reversed(self.session.steps.journal.entries)
        last = next((each for each in entries if each.kind not in (Kind.OP, Kind.MARK)), None)
        return last is not None and last.phase in (Phase.BACKWARD, Phase.REDUCE)

    def _locate(self, entry: Entry) -> None:
        session = self.session
        call = session.call
        entry.nested = call is not None or session.backward_depth > 0
        # Only the outermost call is followed at step level, and it may not be the one that asks.
        if session.steps.level is Level.STEP:
            entry.model = call.model if call else None
            return
        node = private.current_node() if call is None and session.backward_depth else None
        if node is not None:
            call = session.timelines.here().calls.at(node)
            entry.source = (call and call.source) or entry.source
        if call is not None:
            entry.model, entry.module = call.model, call.module

    def _address(self, name: str, ranks: tuple[int, ...], peer: int | None) -> list[Reading]:
        if name not in POINT_TO_POINT:
            group = spelled(ranks)
            key: object = group
        elif peer is None:
            self.session.collective = name, spelled(ranks), 0
            return [text_value(GROUP, spelled(ranks))]
        else:
            group, key = spelled((dist.get_rank(), peer)), (name, peer)
        number = self._counts[key]
        self._counts[key] += 1
        self.session.collective = name, group, number
        readings = [text_value(GROUP, group), read_value(NUMBER, number)]
        return readings if peer is None else [*readings, read_value(PEER, peer)]

    def expect(self, flight: Flight, outputs: list[torch.Tensor]) -> None:
        """These will hold the results. Until then their readings are blank."""
        observer, entry = self.session.observer, flight.entry
        flight.outputs = outputs
        entry.outputs = [describe(f"output {at}", tensor) for at, tensor in enumerate(outputs)]
        for tensor, reading in zip(outputs, entry.outputs, strict=True):
            reading.entry = entry
            observer.overwritten(tensor, reading)
        for tensor in flight.scratch:
            observer.overwritten(tensor, None)
        if outputs or flight.scratch:
            observer.in_flight.begin(flight, outputs + flight.scratch, flight.is_over)

    def land(self, flight: Flight, work: Any = None) -> None:
        if flight not in self.flights:
            return
        entry, outputs = flight.entry, flight.outputs
        self.drop(flight)
        is_open = entry.inputs[0].entry is entry
        if flight.lacks_peer and work is not None:
            address = self._address(entry.name, flight.ranks, flight.ranks[source_rank(work)])
            entry.inputs = address
            for reading in address:
                reading.entry = entry
        if not (is_open and flight.is_readable):
            return
        readings = []
        for tensor, blank in zip(outputs, entry.outputs, strict=True):
            first, *others = self.session.observer.untraced(blank.name, tensor) or [blank]
            blank.fill_from(first)  # ops may have been linked to it already
            for reading in others:
                reading.entry = entry
            readings += [blank, *others]
        entry.outputs = readings

    def drop(self, flight: Flight) -> None:
        self.flights.pop(flight, None)
        self.session.observer.in_flight.end(flight)
        flight.outputs, flight.scratch = [], []

    def _step_written(self, *_: object) -> None:
        self.session.collective = self._state_storages = None
        for flight in list(self.flights):
            flight.writes_survived += 1
            # A gather of weights may start in one step and be awaited in the next, but no later.
            if flight.writes_survived > 2:
                self.drop(flight)

    def _close(self) -> None:
        for entry in self.session.steps.journal.entries:
            entry.brings_data = False  # no step follows


def text_value(name: str, text: str) -> Reading:
    return Reading(name, Role.VALUE, "text", text=text)


def _pads_its_input() -> bool:
    frame = sys._getframe(1).f_back
    for _ in range(_CALLER_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_name in _PADDING_CALLERS:
            return True
        frame = frame.f_back
    return False
