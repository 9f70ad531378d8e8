"""Records batches as a loader hands them over, since module calls never see the labels.

A trainer's loader runs a batch ahead of the DataLoader inside it, and skips some after a resume.
There the batch is read where the trainer's loader hands it over, so that it lands in its own step.
"""

from collections.abc import Iterator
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
from ..torch_compat import loaders
from .loaders import LoaderCapture

_NO_BATCH = object()
_DATA_LOADER = Prefetcher("torch.utils.data", "DataLoader", False, loaders.is_spent)
# A prefetcher's __iter__ draws the first batch, but hands none over and ends no step.
_FIRST_PREFETCH = Prefetcher("", "", False, lambda _: True, batch_in=lambda _: _NO_BATCH)


class BatchCapture:
    """Wraps the fetches of DataLoaders and of trainers' loaders."""

    def __init__(self, session: Session, adapters: list[Adapter], details: LoaderCapture) -> None:
        self.session = session
        self._prefetchers = [each for adapter in adapters for each in adapter.prefetchers]
        self._details = details

    def install(self) -> None:
        patches = self.session.patches
        if (iterator := loaders.LoaderIterator) is not None:
            patches.wrap(iterator, "__next__", partial(self._wrap_fetch, _DATA_LOADER))
        for each in self._prefetchers:
            wrap_method = partial(patches.wrap_on_import, each.module, each.name)
            if each.is_generator:
                wrap_method("__iter__", partial(self._wrap_generator, each))
            else:
                wrap_method("__iter__", partial(self._wrap_fetch, _FIRST_PREFETCH))
                wrap_method("__next__", partial(self._wrap_fetch, each))

    def _wrap_fetch(self, kind: Prefetcher, original: Function) -> Function:
        def fetch(iterator: Any) -> Any:
            if not self._begin(kind, iterator):
                return original(iterator)
            fetched = _NO_BATCH
            try:
                fetched = original(iterator)
                return fetched
            finally:
                self._end(kind, fetched)

        return fetch

    def _wrap_generator(self, kind: Prefetcher, original: Function) -> Function:
        def iterate(loader: Any) -> Iterator[Any]:
            batches, is_first = original(loader), True
            while True:
                batch, began = _NO_BATCH, self._begin(kind, loader, may_be_spent=not is_first)
                try:
                    batch = next(batches, _NO_BATCH)
                finally:
                    if began:
                        self._end(kind, batch)
                if batch is _NO_BATCH:
                    return
                is_first = False
                yield batch

        return iterate

    @guarded
    def _begin(self, kind: Prefetcher, iterator: Any, *, may_be_spent: bool = True) -> bool:
        """Whether this fetch is the one to record. If so, `_end` must follow."""
        loop = self.session.loop
        if not loop.on_training_thread() or get_worker_info() is not None:
            return False
        is_recorded = not loop.is_suspended and kind.runs_ahead(iterator)
        if is_recorded:
            if not loop.is_nested and not (may_be_spent and _is_spent(kind, iterator)):
                self.session.work_begins(new_batch=True)
            loop.enter_loader()
            self._details.batch_begins()
        # Workers' batches are unpacked in the order in which they happen to arrive.
        if loop.is_suspended and loaders.has_workers(iterator):
            loop.mute_ops(True)
        return is_recorded

    @guarded
    def _end(self, kind: Prefetcher, fetched: object) -> None:
        session, loop = self.session, self.session.loop
        batch = fetched if fetched is _NO_BATCH else kind.batch_in(fetched)
        loop.leave_loader(gave_batch=batch is not _NO_BATCH)
        if batch is _NO_BATCH:
            return
        if not loop.is_nested:
            session.work_begins(new_batch=True)
        record = OpenRecord(Kind.BATCH, Phase.DATA, Level.STEP, RecordName.BATCH)
        record.source, record.nested = source_line(), loop.call is not None
        record.outputs = session.reader.read(SlotName.BATCH, batch, at_boundary=True)
        session.buffer.relabel_data(record)
        session.add(record)
        self._details.add_record(record, runs_ahead=kind is not _DATA_LOADER)


def _is_spent(kind: Prefetcher, loader: object) -> bool:
    try:
        return bool(kind.is_spent(loader))
    except AttributeError:  # another release of the trainer: the step then ends one fetch early
        return False
