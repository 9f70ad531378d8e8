"""Batches, as a DataLoader hands them over. Module calls never see the labels."""

from typing import Any

from torch.utils.data import get_worker_info

from tracetui.store.records import Kind, Level, Phase

from .. import private
from ..entries import Entry
from ..session import Session, guarded
from ..sources import source_line
from .ops import OpCapture
from .patching import Function, patch

_NO_BATCH = object()


class BatchCapture:
    def __init__(self, session: Session, ops: OpCapture | None) -> None:
        self.session = session
        self._ops = ops
        self._phase_before = Phase.DATA

    def install(self) -> None:
        def wrap(original: Function) -> Function:
            def next_batch(iterator: Any) -> Any:
                if not self._begin(iterator):
                    return original(iterator)
                batch = _NO_BATCH
                try:
                    batch = original(iterator)
                    return batch
                finally:
                    self._end(batch)

            return next_batch

        patch(self.session, private.LoaderIterator, "__next__", wrap)

    @guarded
    def _begin(self, iterator: Any) -> bool:
        session = self.session
        if not session.is_mine() or session.in_loader or get_worker_info() is not None:
            return False
        if self._is_outermost() and not private.loader_is_spent(iterator):
            session.work_begins(new_batch=True)
        self._phase_before, session.phase = session.phase, Phase.DATA
        session.in_loader = True
        if self._ops is not None:
            # Workers' batches are unpacked in the order in which they happen to arrive.
            self._ops.muted = private.loader_has_workers(iterator)
        return True

    @guarded
    def _end(self, batch: object) -> None:
        session = self.session
        session.in_loader = False
        if self._ops is not None:
            self._ops.muted = False
        if batch is _NO_BATCH or not self._is_outermost():
            session.phase = self._phase_before
        if batch is _NO_BATCH:
            return
        if self._is_outermost():
            session.work_begins(new_batch=True)
        entry = Entry(Kind.BATCH, Phase.DATA, Level.STEP, "batch", source=source_line())
        entry.nested = session.call is not None
        entry.outputs = session.observer.read("batch", batch, at_boundary=True)
        session.steps.journal.relabel_data(entry)
        session.add(entry)

    def _is_outermost(self) -> bool:
        session = self.session
        return session.call is None and not session.backward_depth
