"""Remember who last wrote each tensor, so that a difference can be followed to its origin."""

import weakref
from dataclasses import dataclass, field
from functools import partial

import torch

from tracetui.trace.records import Role

from ..buffer.entries import Reading
from ..torch_compat import eager as private
from .reading import is_dense

MOST_VIEWS = 256

Owner = tuple[str | None, str | None]  # model, module
Geometry = tuple[int, tuple[int, ...], tuple[int, ...]]


@dataclass(slots=True)
class Memory:
    """What is known of one storage. Its methods take dense tensors that lie in it."""

    storage: "weakref.ref[torch.UntypedStorage]"
    writer: Reading | None = None
    views: dict[Geometry, Reading] = field(default_factory=dict)  # made since the last write
    is_scratch: bool = False
    owner: Owner | None = None

    def last(self, tensor: torch.Tensor) -> Reading | None:
        return (self.views and self.views.get(_geometry(tensor))) or self.writer

    def wrote(self, tensor: torch.Tensor, reading: Reading | None, scratch: bool) -> None:
        if reading is not None and tensor.nbytes < tensor.untyped_storage().nbytes():
            reading.writer = self.writer  # the rest of the storage is still that op's
        self.writer = reading
        self.is_scratch = scratch
        self.views.clear()

    def viewed(self, tensor: torch.Tensor, reading: Reading) -> None:
        if len(self.views) >= MOST_VIEWS:
            self.views.clear()
        self.views[_geometry(tensor)] = reading


def _geometry(tensor: torch.Tensor) -> Geometry:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


class Writers:
    """The last op on each storage. Only weak references are held."""

    def __init__(self) -> None:
        self._memories: dict[int, Memory] = {}

    def behind(self, dense: torch.Tensor) -> Memory:
        storage = dense.untyped_storage()
        key = id(storage)
        memory = self._memories.get(key)
        if memory is None:
            # The dead reference that the callback is given serves as pop's default.
            forget = partial(self._memories.pop, key)
            memory = self._memories[key] = Memory(weakref.ref(storage, forget))
        return memory

    def find(self, tensor: torch.Tensor) -> Memory | None:
        if is_dense(tensor) or is_dense(tensor := private.local_tensor(tensor)):
            return self.behind(tensor)
        return None

    def last(self, tensor: torch.Tensor) -> Reading | None:
        memory = self.find(tensor)
        return None if memory is None else memory.last(private.local_tensor(tensor))

    def wrote(
        self, tensor: torch.Tensor, reading: Reading | None, *, scratch: bool = False
    ) -> None:
        memory = self.find(tensor)
        if memory is not None:
            memory.wrote(private.local_tensor(tensor), reading, scratch)

    def wrote_part(self, tensor: torch.Tensor, reading: Reading) -> None:
        """One of several tensors in a storage, all written at once."""
        memory = self.find(tensor)
        if memory is not None:
            memory.writer = memory.views[_geometry(private.local_tensor(tensor))] = reading

    def is_scratch(self, tensor: torch.Tensor) -> bool:
        memory = self.find(tensor)
        return memory is not None and memory.is_scratch

    def is_blank(self, tensor: torch.Tensor) -> bool:
        """Whether nothing has filled it since it was allocated."""
        reading = self.last(tensor)
        while reading is not None and reading.role is Role.UNREAD and reading.entry is not None:
            entry = reading.entry
            if entry.name.startswith(("aten.empty", "aten.new_empty")):
                return True
            reading = entry.inputs[0].writer if entry.inputs else None  # behind a view
        return False

    def assign(self, tensor: torch.Tensor, owner: Owner) -> None:
        memory = self.find(tensor)
        if memory is not None:
            memory.owner = owner

    def clear(self) -> None:
        self._memories.clear()


class Sightings:
    """The last module boundary that each tensor crossed, while no op has changed it since."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], int, Reading]] = {}
        self._unmarked_writes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def link(self, tensor: torch.Tensor, reading: Reading) -> None:
        # A weak reference to a parameter would make torch.utils.swap_tensors refuse it.
        if type(tensor) is torch.Tensor:
            local, version = tensor, private.version(tensor)
        elif private.is_dtensor(tensor) and not isinstance(tensor, torch.nn.Parameter):
            local = private.local_tensor(tensor)
            version = private.version(tensor) + private.version(local)
        else:
            return
        if self._unmarked_writes and is_dense(local):
            version += self._unmarked_writes.get(local.untyped_storage(), 0)
        earlier = self._seen.get(id(tensor))
        if earlier is not None and earlier[0]() is tensor and earlier[1] == version:
            reading.seen = earlier[2]
        self._seen[id(tensor)] = weakref.ref(tensor), version, reading

    def overwritten(self, tensor: torch.Tensor) -> None:
        """By a collective, which leaves the tensor's version as it was."""
        if is_dense(tensor):
            storage = tensor.untyped_storage()
            self._unmarked_writes[storage] = self._unmarked_writes.get(storage, 0) + 1

    def clear(self) -> None:
        self._seen.clear()
        self._unmarked_writes.clear()
