"""Records batches as a loader hands them over, since module calls never see the labels.

A trainer's loader runs a batch ahead of the DataLoader inside it, and skips some after a resume.
There the batch is read where the trainer's loader hands it over, so that it lands in its own step.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import RecordName, SlotName

from ..adapters import Adapter, Prefetcher
from ..buffer.records import OpenRecord
from ..core.patches import Function
from ..core.session import Session, guarded
from ..sources import source_line
from ..torch_compat import eager as private

_NO_BATCH = object()


class BatchCapture:
    def __init__(self, session: Session, adapters: list[Adapter]) -> None:
        self.session = session
        self._prefetchers = [each for adapter in adapters for each in adapter.prefetchers]

    def install(self) -> None:
        patches = self.session.patches
        if private.LoaderIterator is not None:
            patches.wrap(private.LoaderIterator, "__next__", self._wrap_next)
        for each in self._prefetchers:
            wrap_method = partial(patches.wrap_on_import, each.module, each.name)
            if each.is_generator:
                wrap_method("__iter__", partial(self._wrap_generator, each))
            else:
                wrap_method("__iter__", self._wrap_first_prefetch)
                wrap_method("__next__", partial(self._wrap_fetcher, each))

    def _wrap_next(self, original: Function) -> Function:
        def next_batch(iterator: Any) -> Any:
            if not self._begin(iterator, private.loader_is_spent):
                if self.session.loop.is_suspended:
                    self._mute_if_unordered(iterator)
                return original(iterator)
            batch = _NO_BATCH
            try:
                batch = original(iterator)
                return batch
            finally:
                self._end(batch)

        return next_batch

    def _wrap_generator(self, prefetcher: Prefetcher, original: Function) -> Function:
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
                is_spent = prefetcher.is_spent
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

    def _wrap_fetcher(self, prefetcher: Prefetcher, original: Function) -> Function:
        def next_batch(fetcher: Any) -> Any:
            if not (prefetcher.runs_ahead(fetcher) and self._begin(fetcher, prefetcher.is_spent)):
                return original(fetcher)
            batch = _NO_BATCH
            try:
                fetched = original(fetcher)
                batch = prefetcher.batch_in(fetched)
                return fetched
            finally:
                self._end(batch)

        return next_batch

    @guarded
    def _begin(self, iterator: Any, is_spent: Callable[[Any], bool]) -> bool:
        """Whether this fetch is the one to record. If so, `_end` must follow."""
        loop = self.session.loop
        if not loop.on_training_thread() or loop.is_suspended or get_worker_info() is not None:
            return False
        if not loop.is_nested and not _ask_if_spent(is_spent, iterator):
            self.session.work_begins(new_batch=True)
        loop.enter_loader()
        self._mute_if_unordered(iterator)
        return True

    @guarded
    def _mute_if_unordered(self, iterator: Any) -> None:
        """Workers' batches are unpacked in the order in which they happen to arrive."""
        if self.session.loop.on_training_thread() and private.loader_has_workers(iterator):
            self.session.loop.mute_ops(True)

    @guarded
    def _end(self, batch: object) -> None:
        session, loop = self.session, self.session.loop
        loop.leave_loader(gave_batch=batch is not _NO_BATCH)
        if batch is _NO_BATCH:
            return
        if not loop.is_nested:
            session.work_begins(new_batch=True)
        record = OpenRecord(
            Kind.BATCH, Phase.DATA, Level.STEP, RecordName.BATCH, source=source_line()
        )
        record.nested = loop.call is not None
        record.outputs = session.reader.read(SlotName.BATCH, batch, at_boundary=True)
        session.buffer.relabel_data(record)
        session.add(record)


def _never(loader: object) -> bool:
    return False


def _always(loader: object) -> bool:
    return True


def _ask_if_spent(is_spent: Callable[[Any], bool], loader: object) -> bool:
    try:
        return bool(is_spent(loader))
    except AttributeError:  # another release of the trainer: the step then ends one fetch early
        return False
