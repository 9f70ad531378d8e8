"""Collectives as records: inputs are read at the launch, outputs once the script has waited."""

import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from traceback import walk_stack
from typing import Any

import torch
import torch.distributed as dist

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import POINT_TO_POINT, CollectiveName, SlotName, numbered

from ...buffer.records import OpenRecord, OpenSlot, text_slot
from ...core.session import Session
from ...fingerprint.machine import is_distributed
from ...sources import source_line
from ...state.state_reader import module_tensors, state_storages
from ...tensors.groups import group_text, members
from ...tensors.in_flight import extent
from ...tensors.slots import describe, read_value
from ...torch_compat import c10d as private
from ...torch_compat.eager import current_node, is_fake, is_faking
from .collective_calls import FROM_ROOT, TO_ROOT, CollectiveCall

# They pad each rank's pickle with whatever the memory held.
_PADDING_CALLERS = frozenset({"all_gather_object", "gather_object", "scatter_object_list"})
_CALLER_DEPTH = 10


@dataclass(eq=False)
class PendingCollective:
    """A collective that was launched and has not been waited for."""

    record: OpenRecord
    group: int  # its id
    ranks: tuple[int, ...]
    is_readable: bool
    lacks_peer: bool
    outputs: list[torch.Tensor] = field(default_factory=list)
    scratch: list[torch.Tensor] = field(default_factory=list)  # written, but not a result
    futures: "list[weakref.ref[Any]]" = field(default_factory=list)  # its own, and those chained
    steps_waited: int = 0

    @property
    def is_on_host(self) -> bool:
        return all(each.is_cpu for each in self.outputs + self.scratch)

    def is_over(self) -> bool:
        # Not every way to wait for a future is seen. On a device, one is done once enqueued.
        futures = [future for each in self.futures if (future := each()) is not None]
        return bool(futures) and self.is_on_host and all(each.done() for each in futures)


class CollectiveRecorder:
    """Makes each collective's record, and keeps those that have not been waited for."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.pending: dict[PendingCollective, None] = {}
        self.is_paused = False  # in DDP's reducer, or a pipeline's trial run
        # Called before each collective starts. Returns whether it reduces gradients.
        self.reduces_gradients: Callable[[CollectiveCall], bool] = lambda request: False
        self._state_storages: set[int] | None = None  # once a step: ZeRO broadcasts each weight
        self._counts: Counter[object] = Counter()

    def install(self) -> None:
        session = self.session
        session.patches.add("collectives that bring the next step's data", self._close)
        session.reader.in_flight.on_refusal = lambda: session.sink.caveat(
            CaveatKind.UNSEEN, "tensors that a collective or copy was still writing when due"
        )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Record neither collectives nor ops inside."""
        was_paused, was_muted = self.is_paused, self.session.loop.mute_ops(True)
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = was_paused
            self.session.loop.mute_ops(was_muted)

    def is_recording(self) -> bool:
        is_active = not self.is_paused and self.session.loop.on_training_thread()
        return is_active and is_distributed() and not is_faking()

    def launch(self, request: CollectiveCall) -> PendingCollective | None:
        session, name = self.session, request.name
        if any(each.is_meta or is_fake(each) for each in request.inputs + request.outputs):
            return None
        ranks = members(request.group)
        if not ranks:
            text = "collectives of a process group that torch.distributed does not list"
            session.sink.caveat(CaveatKind.UNSEEN, text)
            return None
        if request.peer is not None and not 0 <= request.peer < len(ranks):
            return None  # the call is about to raise
        peer = None if request.peer is None else ranks[request.peer]
        is_root = peer == dist.get_rank()
        phase = Phase.REDUCE if self.reduces_gradients(request) else session.loop.phase
        if session.loop.is_suspended:
            phase = Phase.DATA
        elif name in POINT_TO_POINT and session.loop.call is None and self._follows_backward():
            phase = Phase.BACKWARD  # a pipeline stage between its microbatches
        record = OpenRecord(Kind.COLLECTIVE, phase, Level.STEP, name, source=source_line())
        self._locate(record)
        is_recv = name == CollectiveName.RECV
        if is_recv or name in FROM_ROOT:
            tensors = request.inputs + request.outputs
            record.brings_data = phase is Phase.OPTIMIZER and not self.holds_state(tensors)
        if name == CollectiveName.BROADCAST and not is_root:
            _forget_starting_buffers(session, request.outputs)
        is_unwanted = session.steps.is_loss_only  # its record still shows where a job hangs
        is_readable = not (is_unwanted or session.loop.sends_padding or _pads_its_input())
        pending = PendingCollective(
            record, id(request.group), ranks, is_readable, is_recv and peer is None
        )
        record.inputs = self._identify(name, ranks, peer)
        if request.op is not None:
            record.inputs.append(text_slot(SlotName.REDUCE_OP, request.op))
        for at, tensor in enumerate(request.inputs if is_root or name not in FROM_ROOT else ()):
            if pending.is_readable:
                record.inputs += session.reader.tensor(numbered(SlotName.INPUT, at), tensor)
            else:
                record.inputs.append(describe(numbered(SlotName.INPUT, at), tensor))
        session.add(record)
        self.pending[pending] = None
        if name in TO_ROOT and not is_root:
            pending.scratch = request.outputs
        self.expect(pending, [] if pending.scratch else request.outputs)
        return pending

    def holds_state(self, tensors: list[torch.Tensor]) -> bool:
        if self._state_storages is None:
            self._state_storages = state_storages(self.session.models)
        return not self._state_storages.isdisjoint(extent(each).storage for each in tensors)

    def _follows_backward(self) -> bool:
        sites = reversed(self.session.buffer.sites)
        last = next((each for each in sites if each.kind not in (Kind.OP, Kind.MARK)), None)
        return last is not None and last.phase in (Phase.BACKWARD, Phase.REDUCE)

    def _locate(self, record: OpenRecord) -> None:
        loop, call = self.session.loop, self.session.loop.call
        record.nested = loop.is_nested
        # Only the outermost call is followed at step level, and it may not be the one that asks.
        if self.session.steps.level is Level.STEP:
            record.model = call.model if call else None
            return
        graph = loop.backward_timelines  # not this thread's: a GPU's backward pass has its own
        if call is None and graph is not None and (node := current_node()) is not None:
            call = graph.calls.at(node)
            record.source = (call and call.source) or record.source
        if call is not None:
            record.model, record.module = call.model, call.module

    def _identify(self, name: str, ranks: tuple[int, ...], peer: int | None) -> list[OpenSlot]:
        group = group_text(ranks)
        key: object = group
        if name in POINT_TO_POINT:
            if peer is None:
                self.session.loop.note_collective((name, group, 0))
                return [text_slot(SlotName.GROUP, group)]
            group, key = group_text((dist.get_rank(), peer)), (name, peer)
        number = self._counts[key]
        self._counts[key] += 1
        self.session.loop.note_collective((name, group, number))
        slots = [text_slot(SlotName.GROUP, group), read_value(SlotName.NUMBER, number)]
        return slots if peer is None else [*slots, read_value(SlotName.PEER, peer)]

    def expect(self, pending: PendingCollective, outputs: list[torch.Tensor]) -> None:
        """Note the tensors that will hold the results. Until then their slots are unread."""
        reader, record = self.session.reader, pending.record
        pending.outputs = outputs
        record.outputs = [
            describe(numbered(SlotName.OUTPUT, at), tensor) for at, tensor in enumerate(outputs)
        ]
        for tensor, slot in zip(outputs, record.outputs, strict=True):
            reader.overwritten(tensor, slot)
        self.session.buffer.replace_slots(record)  # not sooner: `overwritten` links the slots
        for tensor in pending.scratch:
            reader.overwritten(tensor, None)
        if outputs or pending.scratch:
            reader.in_flight.begin(pending, outputs + pending.scratch, pending.is_over)

    def complete(self, pending: PendingCollective, work: Any = None) -> None:
        if pending not in self.pending:
            return
        record, outputs = pending.record, pending.outputs
        self.drop(pending)
        buffer = self.session.buffer
        if pending.lacks_peer and work is not None:
            peer = pending.ranks[private.source_rank(work)]
            record.inputs = self._identify(record.name, pending.ranks, peer)
        if pending.is_readable and buffer.position(record.id) is not None:
            slots = []
            for tensor, blank in zip(outputs, record.outputs, strict=True):
                first, *others = self.session.reader.unlinked(blank.site.name, tensor) or [blank]
                blank.fill_from(first)  # ops may have been linked to it already
                slots += [blank, *others]
            record.outputs = slots
        buffer.replace_slots(record)

    def drop(self, pending: PendingCollective) -> None:
        self.pending.pop(pending, None)
        self.session.reader.in_flight.end(pending)
        pending.outputs, pending.scratch = [], []

    def before_write(self) -> None:
        self.session.loop.note_collective(None)
        self._state_storages = None
        for pending in list(self.pending):
            pending.steps_waited += 1
            # A gather of weights may start in one step and be awaited in the next, but no later.
            if pending.steps_waited > 2:
                self.drop(pending)

    def _close(self) -> None:
        for at, site in enumerate(self.session.buffer.sites):
            if site.brings_data:
                self.session.buffer.amend(at, brings_data=False)  # no step follows


def _pads_its_input() -> bool:
    callers = islice(walk_stack(sys._getframe(2)), _CALLER_DEPTH)
    return any(frame.f_code.co_name in _PADDING_CALLERS for frame, _ in callers)


def _forget_starting_buffers(session: Session, overwritten: list[torch.Tensor]) -> None:
    """Mark as unread the starting buffers that a broadcast replaces before any module ran.

    DDP sends the first rank's buffers to the others before each forward pass. A checkpoint holds
    only those, so the other ranks of a resumed run start from other buffers, which does no harm.
    """
    sites = session.buffer.sites
    if session.steps.holds_a_step or any(each.kind in (Kind.OUTPUT, Kind.LOSS) for each in sites):
        return
    ids = set(map(id, overwritten))
    names = {
        (model.name, own.module, name)
        for model in session.models.known
        if (root := model.root()) is not None
        for own in module_tensors(root)
        for name, buffer in own.buffers.items()
        if id(buffer) in ids
    }
    for at, site in enumerate(sites) if names else ():
        is_starting = site.kind is Kind.STATE and site.phase is Phase.INIT
        if is_starting and (site.model, site.module, site.name) in names:
            session.buffer.mark_unread(at)
