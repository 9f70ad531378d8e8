"""One call of an op, as far as it bears on whether the op can race."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from tracetui.trace.metadata import Setting
from tracetui.trace.records import Record, Role, Slot, number_in

MODE_SLOT = "deterministic mode"


class Mode(IntEnum):
    """Of `torch.use_deterministic_algorithms`, as `get_deterministic_debug_mode` counts."""

    OFF = 0
    WARN_ONLY = 1
    ON = 2

    @property
    def label(self) -> str:
        return ("off", "on with warn_only", "on")[self]


def decoded(slot: Slot, digest: int) -> Setting:
    """The Python value of a VALUE slot. Strings lose the quotes that they were stored with."""
    if (number := number_in(slot, digest)) is not None:
        return number
    if slot.dtype != "text":
        return f"{digest:016x}"
    return None if slot.text == "None" else slot.text.strip("'")


def values_of(record: Record, digests: Sequence[int]) -> dict[str, Setting]:
    """A record's inputs that are not tensors. `digests` starts at its first slot."""
    both = zip(record.inputs, digests, strict=False)
    return {slot.name: decoded(slot, digest) for slot, digest in both if slot.role is Role.VALUE}


@dataclass(frozen=True)
class Call:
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
    def mode(self) -> Mode:
        own = self.arguments.get(MODE_SLOT)
        if isinstance(own, int) and own in list(Mode):
            return Mode(own)
        if not self.settings.get("torch.deterministic_algorithms"):
            return Mode.OFF
        return Mode.WARN_ONLY if self.settings.get("torch.deterministic_warn_only") else Mode.ON

    def unguarded(self) -> "Call":
        """The same call without deterministic mode."""
        return replace(self, arguments={**self.arguments, MODE_SLOT: int(Mode.OFF)})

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
