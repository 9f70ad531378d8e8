"""Read tensors and nested values into slots that link to where each tensor came from."""

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor

from tracetui.trace.records import Placement, Role
from tracetui.trace.vocabulary import SlotName

from ..buffer.records import OpenSlot, Payload
from ..buffer.step_buffer import StepBuffer
from ..torch_compat import eager as private
from .in_flight import InFlight
from .leaves import leaves
from .pieces import Piece
from .provenance import Boundaries, Writers
from .sketch.sketcher import Sketcher, sketch_filled_in
from .slots import describe, is_dense, measure, read_dense, read_tensor, read_value

_TENSOR = Role.TENSOR  # an enum's member is slow to look up
_CONSTANTS = frozenset({type(None), bool, int, float})


class SlotReader:
    """Reads for every probe of one recording, so that their slots link to one another's."""

    def __init__(
        self,
        buffer: StepBuffer,
        on_unread: Callable[[str], None],
        *,
        stats: bool,
        keeps: bool,
        sketches: bool,
    ) -> None:
        self.writers = Writers(buffer)
        self.boundaries = Boundaries()
        self.in_flight = InFlight()
        self.follows_ops = False
        # Gives the id of the slot that wrote a dense tensor, or 0, while ops are not followed.
        self.find_writer: Callable[[Tensor], int] | None = None
        self.on_read: Callable[[Tensor], None] | None = None  # for each dense tensor
        self.sketcher = Sketcher() if sketches else None
        self._on_unread = on_unread
        self._stats = stats
        self._keeps = keeps
        self._forgetting = False

    def read(
        self,
        name: str,
        value: object,
        *,
        at_boundary: bool = False,
        thorough: bool = False,
        place: Callable[[Tensor], Placement | None] | None = None,
    ) -> list[OpenSlot]:
        """Everything in a nested value. Strings are hashed: they may be the training text."""
        if type(value) in _CONSTANTS:
            return (
                [read_value(name, value, show_text=False)] if thorough or value is not None else []
            )
        if isinstance(value, Tensor):
            slots = self.tensor(name, value, _TENSOR, place(value) if place else None)
            if at_boundary and len(slots) == 1:
                self.boundaries.link(value, slots[0])
            return slots
        if isinstance(value, Piece):
            return self.tensor(name, value.tensor, _TENSOR, value.placement)
        slots = []
        for leaf_name, leaf in leaves(name, value, thorough=thorough):
            if isinstance(leaf, Tensor):
                slots += self.read(leaf_name, leaf, at_boundary=at_boundary, place=place)
            elif leaf is not None or thorough:
                slots.append(read_value(leaf_name, leaf, show_text=False))
        return slots

    def tensor(
        self, name: str, tensor: Tensor, role: Role = _TENSOR, placement: Placement | None = None
    ) -> list[OpenSlot]:
        """A tensor of any kind, linked to its writer."""
        if is_dense(tensor):
            read = self.dense if self.in_flight.await_copies is None else self._arrived
            slot = read(name, tensor, role, placement)
            if not self.follows_ops:
                if self.find_writer is not None:
                    slot.writer = self.find_writer(tensor)
            elif self._forgetting:
                self.writers.wrote(tensor, None)
            else:
                slot.writer = self.writers.memory_of(tensor).last(tensor)
            return [slot]
        slots = self.unlinked(name, tensor, role, placement)
        if self.follows_ops and self._forgetting:
            self.writers.wrote(tensor, None)
        elif self.follows_ops and len(slots) == 1:
            slots[0].writer = self.writers.last(tensor)
        return slots

    def unlinked(
        self, name: str, tensor: Tensor, role: Role = _TENSOR, placement: Placement | None = None
    ) -> list[OpenSlot]:
        """A tensor of any kind, with no link."""
        if is_dense(tensor):
            return [self.dense(name, tensor, role, placement)]
        dtensor = tensor if private.is_dtensor(tensor) else None
        if is_dense(tensor := private.local_tensor(tensor)):
            return [self._arrived(name, tensor, role, placement, dtensor)]
        on_part = self._measure if self.sketcher and dtensor is None else None
        slots = read_tensor(name, tensor, role, self._on_unread, on_part)
        # Another sparse tensor may be too large to fill in, but this is a parameter's size.
        if on_part and name == SlotName.GRADIENT and tensor.is_sparse and len(slots) == 2:
            indices, values = slots
            if indices.payload and values.payload:
                indices.payload = indices.payload._replace(sketch=None)
                values.payload = values.payload._replace(sketch=sketch_filled_in(tensor))
        return slots

    def dense(
        self,
        name: str,
        tensor: Tensor,
        role: Role = _TENSOR,
        placement: Placement | None = None,
        dtensor: Tensor | None = None,
    ) -> OpenSlot:
        """A tensor that the caller has found to be dense, with no link. `dtensor` wraps it."""
        if self.on_read is not None:
            self.on_read(tensor)
        if self.in_flight.writes and self.in_flight.covers(tensor):
            return describe(name, tensor)
        slot = read_dense(name, tensor, role, placement)
        if (self._stats or self._keeps or self.sketcher) and slot.site.role is role:
            self._measure(slot, tensor, dtensor)
            slot.tensor = tensor if self._keeps else None
        return slot

    def _arrived(
        self,
        name: str,
        tensor: Tensor,
        role: Role,
        placement: Placement | None,
        dtensor: Tensor | None = None,
    ) -> OpenSlot:
        """`dense`, once no copy from a device can be writing the tensor."""
        await_copies = self.in_flight.await_copies
        if await_copies is not None and tensor.is_cpu and not await_copies(name, tensor):
            return describe(name, tensor)
        return self.dense(name, tensor, role, placement, dtensor)

    def _measure(self, slot: OpenSlot, tensor: Tensor, dtensor: Tensor | None = None) -> None:
        if self._stats or self.sketcher:
            sketch = self.sketcher.sketch(slot, tensor, dtensor) if self.sketcher else None
            slot.payload = Payload(measure(tensor) if self._stats else None, sketch)

    def repeat(self, slot: OpenSlot, name: str, tensor: Tensor) -> OpenSlot:
        """The same bits at the next module boundary, without reading them twice."""
        copy = slot.copy(name)
        copy.tensor = tensor if self._keeps and is_dense(tensor) else None
        self.boundaries.link(tensor, copy)
        return copy

    def overwritten(self, tensor: Tensor, slot: OpenSlot | None) -> None:
        """Note that a collective writes the tensor. The slot is that collective's output."""
        self.boundaries.overwritten(tensor)
        if self.follows_ops:
            self.writers.wrote(tensor, slot)

    @contextlib.contextmanager
    def forgetting_writers(self) -> Iterator[None]:
        """Forget the writers of what is read inside: a starting state replaces those ops."""
        self._forgetting = True
        try:
            yield
        finally:
            self._forgetting = False
