"""Records what a loader was asked for with each batch: the sampler's indices, and its workers."""

import array
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.sources import LOADER_RECORD, LoaderSlot

from ..buffer.records import OpenRecord, OpenSlot
from ..core.patches import Function, followed_by, preceded_by
from ..core.session import Session, guarded
from ..interruptions import ignoring_failure
from ..tensors.slots import hashed, read_value
from ..torch_compat import eager as private
from ..torch_compat import loaders

MOST_AHEAD = 2  # a trainer's loader holds the batch that it hands over, and at most one more
MOST_TASKS, MOST_ATTRIBUTES, DEEPEST = 4096, 64, 3


@dataclass(eq=False)
class _Iteration:
    """What is known of one iterator. With persistent workers, that lasts over the epochs."""

    samples: dict[int, list[OpenSlot]] = field(default_factory=dict)  # by task
    fetched: deque[list[OpenSlot]] = field(default_factory=lambda: deque(maxlen=MOST_AHEAD + 1))
    earlier_batches: int = 0
    earlier_epochs: int = 0
    attributes: dict[str, object] | None = None  # of the dataset, as the workers got it
    stale: str | None = None


class LoaderCapture:
    """Wraps a DataLoader's iterator, to note the samples and workers behind each batch.

    It is only evidence, so what cannot be read is left out.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self._iterations: weakref.WeakKeyDictionary[Any, _Iteration] = weakref.WeakKeyDictionary()
        self._asked: set[_Iteration] = set()  # for the batch that is being fetched

    def install(self) -> None:
        iterator, wrap = loaders.LoaderIterator, self.session.patches.wrap
        if all(hasattr(iterator, name) for name in (loaders.NEXT_INDEX, loaders.RESET)):
            wrap(iterator, loaders.NEXT_INDEX, followed_by(self._sampled))
            wrap(iterator, loaders.RESET, preceded_by(self._epoch_begins))
            wrap(iterator, "__next__", self._wrap_fetch)

    def _wrap_fetch(self, original: Function) -> Function:
        def fetch(iterator: Any) -> Any:
            iteration = self._fetch_begins(iterator)
            batch = original(iterator)
            if iteration is not None:
                self._fetched(iterator, iteration)
            return batch

        return fetch

    def _iteration(self, iterator: object) -> _Iteration:
        return self._iterations.get(iterator) or self._iterations.setdefault(iterator, _Iteration())

    @guarded
    def _sampled(self, iterator: object, indices: object) -> None:
        with ignoring_failure():
            samples, task = self._iteration(iterator).samples, loaders.task_being_sent(iterator)
            samples.pop(task, None)
            if len(samples) < MOST_TASKS:
                samples[task] = _describe_samples(indices)

    @guarded
    def _epoch_begins(self, iterator: object) -> None:
        with ignoring_failure():
            iteration = self._iteration(iterator)
            iteration.samples.clear()
            iteration.fetched.clear()
            iteration.earlier_batches = 0
            if not loaders.workers_of(iterator).persist:
                return
            now = dict(_attributes("dataset", loaders.dataset_of(iterator), DEEPEST))
            if (then := iteration.attributes) is None:
                iteration.attributes = now
            else:
                iteration.earlier_epochs += 1
                iteration.stale = next((key for key in now if now[key] != then.get(key)), None)

    @guarded
    def _fetch_begins(self, iterator: object) -> _Iteration | None:
        if self.session.loop.on_training_thread():
            with ignoring_failure():
                self._asked.add(iteration := self._iteration(iterator))
                return iteration
        return None

    @guarded
    def _fetched(self, iterator: object, iteration: _Iteration) -> None:
        with ignoring_failure():
            task, workers = loaders.task_received(iterator), loaders.workers_of(iterator)
            values: dict[str, object] = {LoaderSlot.WORKERS: workers.number}
            values[LoaderSlot.EARLIER_BATCHES] = iteration.earlier_batches
            iteration.earlier_batches += 1
            if workers.number:
                values[LoaderSlot.WORKER_SEED] = workers.seed
            if workers.persist:
                values[LoaderSlot.EARLIER_EPOCHS] = iteration.earlier_epochs
                values[LoaderSlot.STALE] = iteration.stale
            samples = [] if task is None else iteration.samples.pop(task, [])
            iteration.fetched.append([*samples, *(read_value(*each) for each in values.items())])

    def batch_begins(self) -> None:
        self._asked.clear()

    def add_record(self, batch: OpenRecord, *, runs_ahead: bool) -> None:
        """Add the loader's record after the batch's own.

        After the batch's own. Not if it has several loaders' data, or some were dropped.
        """
        asked, self._asked = self._asked, set()
        fetched = asked.pop().fetched if len(asked) == 1 else deque()
        while len(fetched) > 1 and not runs_ahead:
            fetched.popleft()
        if 0 < len(fetched) <= MOST_AHEAD:
            record = OpenRecord(Kind.CONTEXT, Phase.DATA, Level.STEP, LOADER_RECORD)
            record.inputs, record.nested = fetched.popleft(), batch.nested
            self.session.add(record)


def _describe_samples(indices: Any) -> list[OpenSlot]:
    """Slots for a batch's indices.

    Nothing for an iterable dataset, or for indices whose reading could run the script's code.
    """
    if type(indices) is np.ndarray or (type(indices) is torch.Tensor and indices.is_cpu):
        with private.unobserved():
            indices = indices.tolist()
    items = indices if type(indices) in (list, tuple, range) else [indices]
    kinds = set(map(type, items))
    if kinds and all(kind is int or issubclass(kind, np.integer) for kind in kinds):
        numbers = array.array("q", items)
    elif kinds == {torch.Tensor} and all(each.is_cpu for each in items):
        with private.unobserved():
            numbers = array.array("q", items)
    else:
        is_plain = kinds == {str} or (
            kinds == {tuple} and all(type(x) in (int, float, str) for each in items for x in each)
        )
        return [hashed(LoaderSlot.SAMPLES, ascii(items).encode())] if is_plain else []
    samples = hashed(LoaderSlot.SAMPLES, numbers.tobytes())
    return [samples, read_value(LoaderSlot.FIRST_SAMPLE, numbers[0])]


def _attributes(path: str, owner: object, depth: int) -> Iterator[tuple[str, object]]:
    """The plain numbers of a dataset, and of the datasets and transforms in it."""
    if type(owner) in (int, float, bool):
        yield path, repr(owner)
    elif depth and type(owner) in (list, tuple):
        assert isinstance(owner, list | tuple)
        for at, each in enumerate(owner[:8]):
            yield from _attributes(f"{path}[{at}]", each, depth - 1)
    elif depth and type(owner).__dictoffset__ and not issubclass(type(owner), type):
        own = object.__getattribute__(owner, "__dict__")
        for name, each in list(own.items())[:MOST_ATTRIBUTES]:
            yield from _attributes(f"{path}.{name}", each, depth - 1)
