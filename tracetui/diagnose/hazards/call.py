"""One call of an op, as far as it bears on whether the op can race."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from tracetui.trace.metadata import Setting
from tracetui.trace.records import Record, Role, Slot
from tracetui.trace.vocabulary import SlotName, python_value


class DeterminismLevel(IntEnum):
    """The mode of `torch.use_deterministic_algorithms`, numbered as torch does."""

    OFF = 0
    WARN_ONLY = 1
    ON = 2


def values_of(record: Record, digests: Sequence[int]) -> dict[str, Setting]:
    """A record's inputs that are not tensors. `digests` starts at its first slot."""
    both = zip(record.inputs, digests, strict=False)
    return {
        slot.name: python_value(slot, digest) for slot, digest in both if slot.role is Role.VALUE
    }


@dataclass(frozen=True)
class OpCall:
    record: Record
    arguments: Mapping[str, Setting]  # those left at their default are missing
    settings: Mapping[str, Setting]  # as its step began

    @property
    def tensors(self) -> list[Slot]:
        slots = (*self.record.inputs, *self.record.outputs)
        return [slot for slot in slots if slot.role is not Role.VALUE]

    @property
    def device(self) -> str:
        devices = (slot.device.partition(":")[0] for slot in self.tensors)
        return next((device for device in devices if device != "cpu"), "cpu")

    @property
    def dtype(self) -> str:
        return next((slot.dtype for slot in self.tensors), "")

    @property
    def rounds(self) -> bool:
        """Integers add up the same in any order."""
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def threads(self) -> int:
        threads = self.settings.get("torch.num_threads")
        return threads if isinstance(threads, int) else 2

    @property
    def mode(self) -> DeterminismLevel:
        own = self.arguments.get(SlotName.DETERMINISTIC_MODE)
        if isinstance(own, int) and own in list(DeterminismLevel):
            return DeterminismLevel(own)
        if not self.settings.get("torch.deterministic_algorithms"):
            return DeterminismLevel.OFF
        return (
            DeterminismLevel.WARN_ONLY
            if self.settings.get("torch.deterministic_warn_only")
            else DeterminismLevel.ON
        )

    def without_deterministic_mode(self) -> "OpCall":
        return replace(
            self,
            arguments={**self.arguments, SlotName.DETERMINISTIC_MODE: int(DeterminismLevel.OFF)},
        )

    def has(self, name: str) -> bool:
        return any(slot.name == name for slot in self.record.inputs)

    @property
    def scattered(self) -> int:
        """How many elements it writes by index; 0 if their order cannot matter."""
        slots = {slot.name: slot for slot in self.record.inputs if slot.role is not Role.VALUE}
        indices = [slot for name, slot in slots.items() if name.startswith(("index", "indices"))]
        source = next((slots[name] for name in ("values", "source", "src") if name in slots), None)
        if source is None or math.prod(source.shape) < 2:
            return 0
        if indices and all(slot.dtype in ("bool", "uint8") for slot in indices):
            return 0  # a mask names no element twice
        return max(math.prod(slot.shape) for slot in (source, *indices))
