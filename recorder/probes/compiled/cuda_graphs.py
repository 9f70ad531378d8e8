"""Replays of the user's own CUDA graphs.

A replay has no arguments. Its tensors are those that the recorder read during the capture and that
are still alive: the ones in the graph's memory pool come out, and the others go in as well.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level
from tracetui.trace.vocabulary import RecordName, SlotName, numbered

from ...buffer.records import OpenRecord
from ...core.patches import Function, followed_by
from ...core.session import guarded
from ...torch_compat import eager as private
from .kernel_records import KernelRecorder

INSIDE = "the inside of CUDA graph replays"
UNKNOWN = "the tensors of a CUDA graph whose capture was not recorded"


@dataclass(frozen=True)
class _WeakView:
    """Enough to find a tensor again without keeping it alive."""

    storage: "weakref.ref[torch.UntypedStorage]"
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    original: "weakref.ref[torch.Tensor] | None" = field(compare=False)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_WeakView":
        # A weak reference to a parameter would make torch.utils.swap_tensors refuse it.
        original = weakref.ref(tensor) if type(tensor) is torch.Tensor else None
        storage, offset = weakref.ref(tensor.untyped_storage()), int(tensor.storage_offset())
        return cls(storage, tensor.dtype, offset, tensor.shape, tensor.stride(), original)

    def tensor(self) -> torch.Tensor | None:
        storage = self.storage()
        if storage is None or not storage.nbytes():
            return None
        original = self.original() if self.original else None
        if original is not None and _WeakView.of(original) == self:
            return original  # its version tells later whether an op has changed it
        with private.unobserved():
            empty: Any = torch.empty(0, dtype=self.dtype, device=storage.device)
            tensor: torch.Tensor = empty.set_(storage, self.offset, self.shape, self.strides)
        return tensor


@dataclass
class _CapturedGraph:
    views: dict[_WeakView, None] = field(default_factory=dict)  # in the order that they were read
    pool: list[range] = field(default_factory=list)  # of addresses


class CudaGraphCapture:
    """Notes the tensors that are read during a capture, and reads them around each replay."""

    def __init__(self, recorder: KernelRecorder) -> None:
        self.session = recorder.session
        self._recorder = recorder
        self._captures: weakref.WeakKeyDictionary[Any, _CapturedGraph] = weakref.WeakKeyDictionary()
        self._open: _CapturedGraph | None = None

    def install(self) -> None:

        def wrap_end(original: Function) -> Function:
            def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
                capture, self._open = self._open, None
                original(graph, *args, **kwargs)
                self._capture_ended(graph, capture)

            return capture_end

        def wrap_replay(original: Function) -> Function:
            def replay(graph: Any) -> None:
                record = self._before(graph)
                with self._recorder.profiled(record):
                    original(graph)
                if record is not None:
                    self._after(graph, record)

            return replay

        patches, graph = self.session.patches, torch.cuda.CUDAGraph
        patches.wrap(graph, "capture_begin", followed_by(self._capture_began))
        patches.wrap(graph, "capture_end", wrap_end)
        patches.wrap(graph, "replay", wrap_replay)

    @guarded
    def _capture_began(self, graph: object, _: object) -> None:
        if self._recorder.graph_depth:
            return
        self._open = _CapturedGraph()
        self.session.reader.on_read = self._note_read

    def _note_read(self, tensor: torch.Tensor) -> None:
        if self._open is not None:
            self._open.views[_WeakView.of(tensor)] = None

    @guarded
    def _capture_ended(self, graph: Any, capture: _CapturedGraph | None) -> None:
        if capture is not None and capture.views:
            pool = tuple(graph.pool())
            capture.pool = [
                range(segment["address"], segment["address"] + segment["total_size"])
                for segment in torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
                if tuple(segment.get("segment_pool_id", ())) == pool
            ]
            self._captures[graph] = capture

    def _tensors(self, graph: Any) -> list[tuple[torch.Tensor, bool]]:
        """The graph's living tensors, each with whether the graph allocated it."""
        capture = self._captures.get(graph, _CapturedGraph())
        alive = {view: tensor for view in capture.views if (tensor := view.tensor()) is not None}
        capture.views = dict.fromkeys(alive)
        return [
            (tensor, any(tensor.data_ptr() in segment for segment in capture.pool))
            for tensor in alive.values()
        ]

    @guarded
    def _before(self, graph: Any) -> OpenRecord | None:
        session = self.session
        if (
            self._recorder.graph_depth
            or session.steps.level is Level.STEP
            or not session.loop.on_training_thread()
        ):
            return None
        record = self._recorder.locate(RecordName.CUDA_GRAPH_REPLAY, Level.LAYER)
        session.sink.caveat(CaveatKind.UNSEEN, INSIDE if graph in self._captures else UNKNOWN)
        for at, (tensor, is_own) in enumerate(self._tensors(graph)):
            if not is_own:
                record.inputs += session.reader.tensor(numbered(SlotName.TENSOR, at), tensor)
        return record

    @guarded
    def _after(self, graph: Any, record: OpenRecord) -> None:
        reader = self.session.reader
        made = []
        for at, (tensor, _) in enumerate(self._tensors(graph)):
            if not reader.writers.is_scratch(tensor):
                record.outputs += reader.unlinked(numbered(SlotName.TENSOR, at), tensor)
                made.append((tensor, record.outputs[-1]))
        self._recorder.graph_outputs.add(made, is_opaque=True)
        self.session.add(record)
