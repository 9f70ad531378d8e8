"""Memory that was allocated empty and may still have holes, as in `empty(n)[order] = rows`."""

import weakref

import torch

from tracetui.trace.records import Role

from ...buffer.records import OpenSlot
from ...tensors.provenance import Writers
from ...tensors.reading import describe, is_dense
from .op_facts import OpFacts


class Unfilled:
    def __init__(self) -> None:
        # Whether an op has written a part. Until then, a kernel that we cannot see may fill it.
        self._storages: weakref.WeakKeyDictionary[object, bool]
        self._storages = weakref.WeakKeyDictionary()

    def holed(self, facts: OpFacts, arguments: list[tuple[str, object]]) -> torch.Tensor | None:
        """The argument whose holes, if it has any, this op skips or only moves."""
        if facts.name == "aten.copy_":  # circular padding copies the corners before it fills them
            target, source = arguments[0][1], arguments[1][1]
            storage = _storage(source)
            is_holed = storage is _storage(target) and storage in self._storages
        elif facts.scatters or facts.gathers:
            source = arguments[0][1]
            storage = _storage(source)
            is_holed = storage in self._storages and (facts.scatters or self._storages[storage])
        else:
            return None
        return source if is_holed and isinstance(source, torch.Tensor) else None

    def wrote(self, facts: OpFacts, tensor: torch.Tensor, *, has_holes: bool) -> None:
        """Told of the ops that allocate, write in place, or leave holes."""
        if not (facts.allocates or has_holes or self._storages) or not is_dense(tensor):
            return
        storage = tensor.untyped_storage()
        if facts.allocates or has_holes:
            self._storages[storage] = has_holes
        elif storage in self._storages:
            if tensor.nbytes < storage.nbytes():
                self._storages[storage] = True
            else:
                del self._storages[storage]


def stand_ins(
    name: str, tensor: torch.Tensor, inputs: list[OpenSlot], writers: Writers
) -> list[OpenSlot]:
    """A result with holes cannot be read, so what went into it carries a difference on."""
    slots = [describe(name, tensor)]
    earlier = next((each.writer for each in inputs if each.site.role is Role.UNREAD), 0)
    for each in inputs:
        if each.site.role is not Role.UNREAD:
            echo = each.copy(f"{name}, by its {each.site.name}")
            writers.wrote(tensor, echo)
            echo.writer, earlier = earlier, echo.id
            slots.append(echo)
    return slots


def _storage(value: object) -> torch.UntypedStorage | None:
    return value.untyped_storage() if isinstance(value, torch.Tensor) and is_dense(value) else None
