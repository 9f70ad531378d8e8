"""The private names of a DataLoader's iterator, and two ways past Python's own interfaces.

tests/diagnose/test_sources.py goes through each of them.
"""

import ctypes
import gc
import multiprocessing
from typing import Any, NamedTuple

from ..interruptions import ignoring_failure
from .features import find

LoaderIterator: Any = find("torch.utils.data.dataloader._BaseDataLoaderIter")
NEXT_INDEX, RESET = "_next_index", "_reset"
WITH_WORKERS = "torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter"


class Workers(NamedTuple):
    """A loader's worker processes: how many, their seed, and whether they outlast an epoch."""

    number: int
    seed: int | None  # worker n seeds its global generators from this plus n
    persist: bool


def workers_of(iterator: object) -> Workers:
    own = vars(iterator)
    persist = bool(own.get("_persistent_workers"))
    return Workers(own.get("_num_workers", 0), own.get("_base_seed"), persist)


def has_workers(iterator: Any) -> bool:
    return bool(getattr(iterator, "_num_workers", 0))


def is_spent(iterator: Any) -> bool:
    """Whether the next fetch should end the epoch. A dataset without a length cannot say."""
    sampler = getattr(iterator, "_index_sampler", None)
    batches = getattr(sampler, "sampler", sampler)
    if type(sampler).__module__.startswith("torch.") and hasattr(batches, "__len__"):
        with ignoring_failure():
            return bool(iterator._num_yielded >= len(sampler))  # type: ignore[arg-type]
    return False


def dataset_of(iterator: object) -> object:
    return vars(iterator).get("_dataset")


def task_being_sent(iterator: object) -> int:
    """The number of the task that the sampler's next indices become. 0 with no workers."""
    return int(vars(iterator).get("_send_idx", 0))


def task_received(iterator: object) -> int | None:
    """The number of the task whose batch was just returned. None if batches come in any order."""
    own = vars(iterator)
    if not own.get("_num_workers"):
        return 0
    return own["_rcvd_idx"] - 1 if own.get("_in_order", True) and "_rcvd_idx" in own else None


def inherited_settings() -> dict[str, Any]:
    """What multiprocessing copies into each process that this one starts, by any method."""
    settings: dict[str, Any] = vars(multiprocessing.current_process()).get("_config", {})
    return settings


def set_method(native: type, name: str, method: object) -> None:
    """`setattr` for a class written in C, which refuses it. Not for special methods."""
    (members,) = gc.get_referents(vars(native))
    members[name] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(native))
