"""DDP: when it reduces its gradients, and which ranks hold the same weights.

DDP's reducer works in C++, in a hook on each parameter's node and in a callback after the graph.
Nothing that it does there is recorded: its buckets are laid out differently after a resume, and
hold stale bytes. Its work shows as each parameter's gradient before and after.
"""

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import RecordName, SlotName

from ...buffer.records import OpenRecord
from ...core.patches import Function, followed_by
from ...core.session import guarded
from ...fingerprint.machine import is_distributed
from ...tensors.groups import group_text, members
from ...tensors.slots import hashed, read_value
from ...torch_compat import c10d as private
from ...torch_compat.eager import current_node
from ...torch_compat.features import DDP
from .collective_records import CollectiveRecorder
from .gradients import GradientRecorder

# Under these, the ranks' weights differ on purpose.
_LOCAL_HOOKS = frozenset({"post_localSGD_hook", "noop_hook"})


@dataclass(eq=False)
class _Replica:
    """One DDP wrapper, and how far its reducer has come."""

    ddp: "weakref.ref[Any]"
    group: str
    positions: dict[int, int]  # of its parameters, by id
    buckets: list[list[int]] | None = None
    will_reduce: bool = False  # the next backward pass reduces
    reached: set[int] = field(default_factory=set)  # since the last reduce
    reduces: int = 0
    has_drifted: bool = False


class DdpCapture:
    """Pauses recording inside the reducer, and records each reduce once backward returns."""

    def __init__(self, collectives: CollectiveRecorder, gradients: GradientRecorder) -> None:
        self.session = collectives.session
        self._collectives = collectives
        self._gradients = gradients
        self._replicas: list[_Replica] = []
        self._handles: list[Any] = []
        self._was_muted = False

    def install(self) -> None:
        patches = self.session.patches
        for name in (private.JOINED_REDUCE, private.JOINED_UNUSED):
            if hasattr(DistributedDataParallel, name):
                patches.wrap(DistributedDataParallel, name, partial(self._wrap_joined, name))
        if not DDP.is_on():
            return
        for method in ("__init__", "__setstate__"):
            patches.wrap(DistributedDataParallel, method, followed_by(self._register))
        expect_reduce = followed_by(self._expect_reduce)
        patches.wrap(private.Reducer, "prepare_for_backward", expect_reduce, native=True)
        patches.wrap(private.Reducer, private.REBUILD_BUCKETS, self._wrap_rebuild, native=True)
        patches.add("DDP's node hooks", self.unhook)
        if is_distributed():
            self.session.models.module_index.on_older(DistributedDataParallel, self._register)

    @guarded
    def _register(self, ddp: Any, _: object = None) -> None:
        ranks = members(ddp.process_group) if "reducer" in vars(ddp) else ()
        if ranks and is_distributed():
            positions = {id(each): at for at, each in enumerate(_parameters(ddp))}
            self._replicas.append(_Replica(weakref.ref(ddp), group_text(ranks), positions))

    @property
    def is_in_use(self) -> bool:
        return bool(self._replicas)

    def forget_freed(self) -> None:
        # Not sooner: the last step's state is read after the wrapper has gone.
        self._replicas = [each for each in self._replicas if each.ddp() is not None]

    def _replica_of(self, reducer: Any) -> _Replica | None:
        found = (r for r in self._replicas if getattr(r.ddp(), "reducer", None) is reducer)
        return next(found, None)

    def group_of(self, parameter: torch.Tensor) -> str | None:
        """The ranks that should hold these very bits, at the start of a run or end of a step."""
        for replica in self._replicas:
            if id(parameter) in replica.positions:
                # After an update from gradients that were never reduced, the replicas differ.
                replica.has_drifted |= bool(replica.reached)
                return None if replica.has_drifted else replica.group
        return None

    def _wrap_rebuild(self, original: Function) -> Function:
        def rebuild(reducer: Any) -> Any:
            muted = self.session.loop.mute_ops(True)
            try:
                rebuilt = original(reducer)
            finally:
                self.session.loop.mute_ops(muted)
            self._note_layout(reducer, rebuilt)
            return rebuilt

        return rebuild

    @guarded
    def _note_layout(self, reducer: Any, rebuilt: bool) -> None:
        replica = self._replica_of(reducer)
        if replica is None or not (rebuilt or replica.buckets is None):
            return
        try:
            buckets = private.bucket_parameters(reducer)
        except (AttributeError, RuntimeError, TypeError):  # sparse gradients have no bucket
            self.session.sink.caveat(CaveatKind.UNSEEN, "the layout of DDP's buckets")
            buckets = []
        replica.buckets = [[replica.positions.get(id(p), -1) for p in each] for each in buckets]
        ddp: Any = replica.ddp()
        hooks = private.comm_hook_names(ddp)
        replica.has_drifted |= not _LOCAL_HOOKS.isdisjoint(hooks)
        settings = {
            "group_size": len(members(ddp.process_group)),
            "bucket_bytes": getattr(ddp, "bucket_bytes_cap", None),
            "find_unused_parameters": ddp.find_unused_parameters,
            "static_graph": ddp.static_graph,
            "gradient_as_bucket_view": ddp.gradient_as_bucket_view,
            "comm_hook": ", ".join(hooks) or "none",
        }
        self.session.sink.describe({f"layout.ddp.{key}": each for key, each in settings.items()})

    @guarded
    def _expect_reduce(self, reducer: Any, _: object) -> None:
        if (replica := self._replica_of(reducer)) is not None:
            replica.will_reduce = True

    def begin(self, roots: Any) -> None:
        """Hook a pass's roots. Nested passes too: the reducer finishes in whichever comes last."""
        self.forget_freed()
        if not any(each.will_reduce for each in self._replicas):
            return
        nodes = (each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in roots)
        for node in filter(None, nodes):
            self._handles.append(node.register_prehook(self._graph_begins))

    @guarded
    def _graph_begins(self, _: object) -> None:
        private.after_graph(self._enter_reducer)

    def accumulated(self, parameter: torch.Tensor) -> None:
        # The reducer's hook on the running node is next, and a hook added here comes after it.
        for replica in self._replicas:
            if id(parameter) in replica.positions:
                replica.reached.add(id(parameter))
                if replica.will_reduce and (node := current_node()) is not None:
                    collective = "DDP reduce", replica.group, replica.reduces
                    self.session.loop.note_collective(collective)
                    self._handles.append(node.register_hook(self.leave_reducer))
                    self._enter_reducer()

    def _enter_reducer(self) -> None:
        if not self._collectives.is_paused:
            self._collectives.is_paused = True
            self._was_muted = self.session.loop.mute_ops(True)

    def leave_reducer(self, *_: object) -> None:
        if self._collectives.is_paused:
            self._collectives.is_paused = False
            self.session.loop.mute_ops(self._was_muted)

    def unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def record_reduces(self) -> None:
        """Record the reduced gradients, once the outermost backward pass has returned."""
        for replica in self._replicas:
            ddp = replica.ddp()
            if ddp is None or not (replica.will_reduce and replica.reached):
                continue
            trained = [each for each in _parameters(ddp) if each.requires_grad]
            skips_unused = ddp.find_unused_parameters or ddp.static_graph
            if not skips_unused and len(replica.reached) < len(trained):
                continue  # a later pass brings the rest
            if replica.buckets:
                order = hashed(SlotName.BUCKET_ORDER, repr(replica.buckets).encode())
                record = OpenRecord(Kind.CONTEXT, Phase.REDUCE, Level.STEP, RecordName.BUCKETS)
                record.inputs = [read_value(SlotName.BUCKET_COUNT, len(replica.buckets)), order]
                self.session.add(record)
            self._gradients.record_reduced(trained[::-1], replica.group, in_place=True)
            replica.will_reduce = False
            replica.reached.clear()
            replica.reduces += 1

    def _wrap_joined(self, name: str, original: Function) -> Function:
        # The other ranks launch these from the reducer, where they are not counted.

        def match_collective(ddp: Any) -> Any:
            if name == private.JOINED_REDUCE:
                self._count_joined_step(ddp)
            with self._collectives.paused():
                return original(ddp)

        return match_collective

    @guarded
    def _count_joined_step(self, ddp: Any) -> None:
        """Count an empty step.

        Under `Join`, a rank with no batches left matches the collectives of the others' steps.
        Each counts as an empty step here, so that step n means the same on every rank.
        """
        session = self.session
        if not session.loop.on_training_thread():
            return
        session.work_begins(new_batch=True)
        if (replica := self._replica_of(ddp.reducer)) is not None:
            replica.has_drifted = True  # it gets the others' weights, but not their optimizer state
        session.add_empty_step(ddp.parameters())


def _parameters(ddp: Any) -> list[torch.Tensor]:
    named = ddp.module.named_parameters()
    return [each for name, each in named if name not in ddp.parameters_to_ignore]
