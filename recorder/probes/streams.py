"""Follows the script's CUDA streams and graph captures, for reads that it does not order itself."""

import math
import weakref
from typing import Any

import torch

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.vocabulary import SlotName

from ..core.listeners import Listener
from ..core.patches import Function, preceded_by
from ..core.session import Session, guarded
from ..fingerprint.machine import cuda_is_up
from ..tensors.cuda import captures, streams, waits
from ..tensors.digest import pages
from ..torch_compat import eager as private

SMALL_BYTES = 8
MOST_ADDRESSES = 1 << 16
STILL_COPYING = "pinned tensors that a device may still have been writing when they were due"


class StreamCapture(Listener):
    """Hooks CUDA graphs and streams' waits, and waits for copies into pinned tensors."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._batches = weakref.WeakSet[torch.UntypedStorage]()
        self._in_heap: set[int] = set()  # addresses, which no pinned allocation will get

    def install(self) -> None:
        pages.forget()
        waits.limit(math.inf)
        patches, graph = self.session.patches, torch.cuda.CUDAGraph
        patches.add("open graph captures", captures.capturing.clear)
        patches.wrap(graph, "capture_begin", self._wrap_begin)
        patches.wrap(graph, "capture_end", _wrap_end)
        patches.wrap(graph, "replay", preceded_by(self._replay_begins))
        patches.wrap(torch.cuda.Stream, "wait_event", _wrap_wait)
        self.session.listen(self)

    def work_begins(self, *, new_batch: bool) -> None:
        if cuda_is_up():
            self.session.reader.in_flight.await_copies = self._await_copies
            if not new_batch:
                streams.note_training()

    def update_begins(self) -> None:
        self.work_begins(new_batch=False)

    def _await_copies(self, name: str, tensor: torch.Tensor) -> bool:
        # A non-blocking copy may be writing any pinned tensor, unless a loader made it.
        if not self._is_pinned(tensor):
            return True
        if name.startswith(SlotName.BATCH):
            self._batches.add(tensor.untyped_storage())
        if tensor.untyped_storage() in self._batches or streams.wait_for_work():
            return True
        self.session.sink.caveat(CaveatKind.UNSEEN, STILL_COPYING)
        return False

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        # Asking is slow, and Adam keeps a count on the host for each weight.
        if (address := tensor.data_ptr()) in self._in_heap:
            return False
        with private.unobserved():
            is_pinned = tensor.is_pinned()
        is_small = tensor.untyped_storage().nbytes() <= SMALL_BYTES
        if is_small and not is_pinned and len(self._in_heap) < MOST_ADDRESSES:
            self._in_heap.add(address)
        return is_pinned

    def _wrap_begin(self, original: Function) -> Function:
        def capture_begin(*args: Any, **kwargs: Any) -> Any:
            try:
                self._capture_begins()
                return original(*args, **kwargs)
            except BaseException:
                captures.end()
                raise

        return capture_begin

    @private.hidden_from_dynamo
    def _capture_begins(self) -> None:
        # Not `guarded`, which does nothing while a compiler runs, and a compiler may capture.
        if not self.session.closed:
            try:
                is_first = not captures.is_open()
                captures.begin()
                if is_first:
                    pages.save_for_capture()
            except Exception as error:
                self.session.fail(error)

    @guarded
    def _replay_begins(self, graph: object) -> None:
        if self.session.loop.on_training_thread():
            streams.note_training()


def _wrap_end(original: Function) -> Function:
    def capture_end(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            captures.end()

    return capture_end


def _wrap_wait(original: Function) -> Function:
    def wait_event(stream: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            streams.note_side_stream(stream)
        return original(stream, *args, **kwargs)

    return wait_event
