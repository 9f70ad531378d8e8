"""Batches, as a loader hands them over. Module calls never see the labels.

A trainer's loader runs a batch ahead of the DataLoader inside it, and skips some after a resume.
There the batch is read where the trainer's loader hands it over, so that it lands in its own step.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from tracetui.trace.records import Kind, Level, Phase

from ..adapters import trainers
from ..buffer.records import OpenRecord
from ..core.patches import Function, patch
from ..core.session import Session, guarded
from ..sources import source_line
from ..torch_compat import eager as private
from .ops.probe import OpCapture

_NO_BATCH = object()


class BatchCapture:
    def __init__(self, session: Session, ops: OpCapture | None) -> None:
        self.session = session
        self._ops = ops
        self._phase_before = Phase.DATA

    def install(self) -> None:
        from .compiled.imports import LatePatches  # which builds on this package

        if private.LoaderIterator is not None:
            patch(self.session, private.LoaderIterator, "__next__", self._wrap_next)
        late = LatePatches(self.session)
        late.install()
        for each in trainers.GENERATING:
            late.patch(each.module, each.name, "__iter__", partial(self._wrap_generator, each))
        for each in trainers.FETCHERS:
            late.patch(each.module, each.name, "__iter__", self._wrap_first_prefetch)
            late.patch(each.module, each.name, "__next__", partial(self._wrap_fetcher, each))

    def _wrap_next(self, original: Function) -> Function:
        def next_batch(iterator: Any) -> Any:
            if not self._begin(iterator, private.loader_is_spent):
                if self.session.in_loader:
                    self._mute_if_unordered(iterator)
                return original(iterator)
            batch = _NO_BATCH
            try:
                batch = original(iterator)
                return batch
            finally:
                self._end(batch)

        return next_batch

    def _wrap_generator(self, known: trainers.Prefetcher, original: Function) -> Function:
        def iterate(loader: Any) -> Iterator[Any]:
            batches = original(loader)
            is_spent: Callable[[Any], bool] = _never
            while True:
                batch, began = _NO_BATCH, self._begin(loader, is_spent)
                try:
                    batch = next(batches, _NO_BATCH)
                finally:
                    if began:
                        self._end(batch)
                if batch is _NO_BATCH:
                    return
                is_spent = known.is_spent
                yield batch

        return iterate

    def _wrap_first_prefetch(self, original: Function) -> Function:
        def start(fetcher: Any) -> Any:
            began = self._begin(fetcher, _always)
            try:
                return original(fetcher)
            finally:
                if began:
                    self._end(_NO_BATCH)

        return start

    def _wrap_fetcher(self, known: trainers.Prefetcher, original: Function) -> Function:
        def next_batch(fetcher: Any) -> Any:
            runs_ahead = getattr(fetcher, "length", 0) is None
            if not (runs_ahead and self._begin(fetcher, known.is_spent)):
                return original(fetcher)
            batch = _NO_BATCH
            try:
                fetched = original(fetcher)
                batch = fetched[0] if type(fetched) is tuple and len(fetched) == 3 else fetched
                return fetched
            finally:
                self._end(batch)

        return next_batch

    @guarded
    def _begin(self, iterator: Any, is_spent: Callable[[Any], bool]) -> bool:
        session = self.session
        if not session.on_training_thread() or session.in_loader or get_worker_info() is not None:
            return False
        if self._is_outermost() and not _ask(is_spent, iterator):
            session.work_begins(new_batch=True)
        self._phase_before, session.phase = session.phase, Phase.DATA
        session.in_loader = True
        self._mute_if_unordered(iterator)
        return True

    @guarded
    def _mute_if_unordered(self, iterator: Any) -> None:
        """Workers' batches are unpacked in the order in which they happen to arrive."""
        if self._ops is not None and self.session.on_training_thread():
            self._ops.muted |= private.loader_has_workers(iterator)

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
        entry = OpenRecord(Kind.BATCH, Phase.DATA, Level.STEP, "batch", source=source_line())
        entry.nested = session.call is not None
        entry.outputs = session.reader.read("batch", batch, at_boundary=True)
        session.buffer.relabel_data(entry)
        session.add(entry)

    def _is_outermost(self) -> bool:
        session = self.session
        return session.call is None and not session.backward_depth


def _never(loader: object) -> bool:
    return False


def _always(loader: object) -> bool:
    return True


def _ask(is_spent: Callable[[Any], bool], loader: object) -> bool:
    try:
        return bool(is_spent(loader))
    except AttributeError:  # another release of the trainer: the step then ends one fetch early
        return False
