"""Where each tensor came from: the op that last wrote it, and the module that it last left."""

import weakref
from dataclasses import dataclass, field
from functools import partial

import torch

from tracetui.trace.records import Role

from ..buffer.records import OpenSlot
from ..buffer.step_buffer import StepBuffer
from ..torch_compat import eager as private
from .slots import is_dense

MOST_VIEWS = 256

Owner = tuple[str | None, str | None]  # model, module
Geometry = tuple[int, tuple[int, ...], tuple[int, ...]]


@dataclass(slots=True)
class Memory:
    """What is known of one storage. Its methods take dense tensors that lie in it."""

    storage: "weakref.ref[torch.UntypedStorage]"
    writer: int = 0  # the id of a slot, as in `views`
    views: dict[Geometry, int] = field(default_factory=dict)  # made since the last write
    is_scratch: bool = False
    owner: Owner | None = None

    def last(self, tensor: torch.Tensor) -> int:
        return (self.views and self.views.get(_geometry(tensor))) or self.writer

    def wrote(self, tensor: torch.Tensor, slot: OpenSlot | None, scratch: bool) -> None:
        if slot is not None and tensor.nbytes < tensor.untyped_storage().nbytes():
            slot.writer = self.writer  # the rest of the storage is still that op's
        self.writer = 0 if slot is None else slot.id
        self.is_scratch = scratch
        self.views.clear()

    def viewed(self, tensor: torch.Tensor, slot: OpenSlot) -> None:
        if len(self.views) >= MOST_VIEWS:
            self.views.clear()
        self.views[_geometry(tensor)] = slot.id


def _geometry(tensor: torch.Tensor) -> Geometry:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


class Writers:
    """The last op on each storage. Only weak references are held."""

    def __init__(self, buffer: StepBuffer) -> None:
        self._buffer = buffer
        self._memories: dict[int, Memory] = {}
        self._forget = self._memories.pop

    def memory_of(self, dense: torch.Tensor) -> Memory:
        storage = dense.untyped_storage()
        key = id(storage)
        memory = self._memories.get(key)
        if memory is None:
            # The dead reference that the callback is given serves as pop's default.
            forget = partial(self._forget, key)
            memory = self._memories[key] = Memory(weakref.ref(storage, forget))
        return memory

    def find(self, tensor: torch.Tensor) -> Memory | None:
        if is_dense(tensor) or is_dense(tensor := private.local_tensor(tensor)):
            return self.memory_of(tensor)
        return None

    def last(self, tensor: torch.Tensor) -> int:
        memory = self.find(tensor)
        return 0 if memory is None else memory.last(private.local_tensor(tensor))

    def wrote(self, tensor: torch.Tensor, slot: OpenSlot | None, *, scratch: bool = False) -> None:
        if (memory := self.find(tensor)) is not None:
            memory.wrote(private.local_tensor(tensor), slot, scratch)

    def wrote_part(self, tensor: torch.Tensor, slot: OpenSlot) -> None:
        """Note a write to one of several tensors in a storage, all written at once."""
        if (memory := self.find(tensor)) is not None:
            memory.writer = memory.views[_geometry(private.local_tensor(tensor))] = slot.id

    def is_scratch(self, tensor: torch.Tensor) -> bool:
        memory = self.find(tensor)
        return memory is not None and memory.is_scratch

    def is_blank(self, tensor: torch.Tensor) -> bool:
        """Whether nothing has filled it since it was allocated."""
        buffer, slots, link = self._buffer, self._buffer.slots, self.last(tensor)
        with buffer.lock:  # a collective on another thread may move rows
            rows = buffer.slot_rows()
            while link in rows and slots.sites[rows[link]].role is Role.UNREAD:
                (at,) = buffer.holders([link])
                if buffer.sites[at].name.startswith(("aten.empty", "aten.new_empty")):
                    return True
                # Go on through a view, to the op that made its base.
                link = slots.writers[buffer.first_row(at)] if buffer.input_counts[at] else 0
        return False

    def assign(self, tensor: torch.Tensor, owner: Owner) -> None:
        """Note the module whose parameter, gradient or optimizer state this is."""
        if (memory := self.find(tensor)) is not None:
            memory.owner = owner

    def clear(self) -> None:
        self._memories.clear()


class Boundaries:
    """The last module boundary that each tensor crossed, while no op has changed it since."""

    def __init__(self) -> None:
        # By a tensor's id. With no tuple for each, the cycle collector has half as much to see.
        self._tensors: dict[int, weakref.ref[torch.Tensor]] = {}
        self._versions: dict[int, int] = {}
        self._slots: dict[int, int] = {}
        self._unmarked_writes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._has_unmarked_writes = False  # a weak dictionary is slow to tell its length

    def link(self, tensor: torch.Tensor, slot: OpenSlot) -> None:
        """Link the slot to the tensor's last boundary, and make it the last."""
        # A weak reference to a parameter would make torch.utils.swap_tensors refuse it.
        if type(tensor) is torch.Tensor:
            local, version = tensor, private.version(tensor)
        elif private.is_dtensor(tensor) and not isinstance(tensor, torch.nn.Parameter):
            local = private.local_tensor(tensor)
            version = private.version(tensor) + private.version(local)
        else:
            return
        if self._has_unmarked_writes and is_dense(local):
            version += self._unmarked_writes.get(local.untyped_storage(), 0)
        key = id(tensor)
        earlier = self._tensors.get(key)
        if earlier is None or earlier() is not tensor:
            self._tensors[key] = weakref.ref(tensor)
        elif self._versions.get(key) == version:
            slot.seen = self._slots.get(key, 0)
        self._versions[key], self._slots[key] = version, slot.id

    def overwritten(self, tensor: torch.Tensor) -> None:
        """Count a collective's write, which leaves the tensor's version as it was."""
        if is_dense(tensor):
            storage = tensor.untyped_storage()
            self._unmarked_writes[storage] = self._unmarked_writes.get(storage, 0) + 1
            self._has_unmarked_writes = True

    def clear(self) -> None:
        self._tensors, self._versions, self._slots = {}, {}, {}
        self._unmarked_writes.clear()
        self._has_unmarked_writes = False
