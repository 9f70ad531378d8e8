"""An op's arguments and results as slots, each linked to the op that last wrote its memory."""

from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tracetui.trace.records import Role

from ...buffer.records import OpenRecord, OpenSlot
from ...tensors.digest.deferred import batched
from ...tensors.op_facts import SEQUENCES, Named, OpFacts, Output, named_tensors, outputs_of
from ...tensors.provenance import Owner, Writers
from ...tensors.reader import SlotReader
from ...tensors.slots import dense_storage, describe, is_dense, read_constant, read_value
from ...torch_compat import eager as private

# A shared launch first uploads a table, which fewer tensors would not pay for.
FEWEST_BATCHED = 8

_NUMBERS = frozenset({bool, int, float})
_INTEGER = frozenset({int})


class Operands:
    """Reads the operands of ops. This is the hottest path, so each tensor is looked up once."""

    def __init__(self, reader: SlotReader) -> None:
        self._reader = reader
        self._writers = reader.writers
        self._unfilled = _Unfilled()

    def read_inputs(
        self, record: OpenRecord, facts: OpFacts, arguments: Named
    ) -> torch.Generator | None:
        """Read the arguments into the record. Returns the generator among them, if any."""
        inputs, generator = record.inputs, None
        with_holes = self._unfilled.with_holes(facts, arguments) if facts.may_skip_holes else None
        for argument, value in arguments:
            kind = type(value)
            if kind is int or kind is bool:
                inputs.append(read_constant(argument, value))
            elif kind is list and _INTEGER.issuperset(map(type, value)):
                inputs.append(read_constant(argument, tuple(value)))
            elif kind is float:
                inputs.append(read_value(argument, value))
            elif isinstance(value, torch.Tensor):
                inputs += self._input(facts, argument, argument, value, with_holes)
            elif isinstance(value, SEQUENCES):
                # isinstance(n, Tensor) is slow for each of a foreach op's scalars.
                is_numbers = _NUMBERS.issuperset(map(type, value))
                if not is_numbers and (found := named_tensors(argument, value)):
                    with batched() if len(found) >= FEWEST_BATCHED else nullcontext():
                        for name, tensor in found:
                            inputs += self._input(facts, argument, name, tensor, with_holes)
                elif value and isinstance(value[0], float):
                    inputs += [read_value(f"{argument}[{at}]", v) for at, v in enumerate(value)]
                else:
                    inputs.append(read_value(argument, value))
            elif isinstance(value, torch.Generator):
                generator = value
            elif value is not None:
                inputs.append(read_value(argument, value))
        return generator

    def _input(
        self, facts: OpFacts, argument: str, name: str, tensor: torch.Tensor, with_holes: object
    ) -> list[OpenSlot]:
        writers = self._writers
        # A custom op's schema does not say whether it reads the buffer that it fills.
        may_be_blank = argument in facts.written and not facts.name.startswith("aten.")
        if argument in facts.unread or (may_be_blank and writers.is_blank(tensor)):
            return [describe(name, tensor)]
        is_unread = facts.reads_nothing or tensor is with_holes
        if is_dense(tensor):
            memory = writers.memory_of(tensor)
            read = describe if is_unread or memory.is_scratch else self._reader.dense
            slot = read(name, tensor)
            slot.writer = memory.last(tensor)
        elif is_unread or writers.is_scratch(tensor):
            slot = describe(name, tensor)
            slot.writer = writers.last(tensor)
        else:
            return self._reader.tensor(name, tensor)
        return [slot]

    def owner(self, arguments: Named) -> Owner | None:
        """The one module whose parameter, gradient or state an optimizer op works on."""
        owner = None
        for argument, value in arguments:
            for _, tensor in () if type(value) in _NUMBERS else named_tensors(argument, value):
                memory = self._writers.find(tensor)
                if memory is not None and memory.owner is not None:
                    if owner not in (None, memory.owner):
                        return None
                    owner = memory.owner
        return owner

    def read_outputs(
        self,
        record: OpenRecord | None,
        facts: OpFacts,
        arguments: Named,
        result: Any,
        owner: Owner | None,
    ) -> None:
        """Read the results. With no record, what the op wrote only loses its earlier writer."""
        outputs = outputs_of(facts, arguments, result)
        if len(outputs) < FEWEST_BATCHED:
            self._read_outputs(record, facts, arguments, outputs, owner)
            return
        with batched():
            self._read_outputs(record, facts, arguments, outputs, owner)

    def _read_outputs(
        self,
        record: OpenRecord | None,
        facts: OpFacts,
        arguments: Named,
        outputs: list[Output],
        owner: Owner | None,
    ) -> None:
        has_holes = (
            facts.may_skip_holes
            and not facts.gathers
            and self._unfilled.with_holes(facts, arguments) is not None
        )
        may_fill = (facts.allocates or has_holes or facts.written) and not facts.is_view
        for name, tensor, scratch in outputs:
            if may_fill:
                self._unfilled.wrote(facts, tensor, has_holes=has_holes)
            if record is None:
                if not facts.is_view:
                    self._writers.wrote(tensor, None, scratch=scratch)
            elif has_holes:
                record.outputs += _inputs_as_outputs(name, tensor, record.inputs, self._writers)
            else:
                record.outputs += self._output(facts, name, tensor, scratch, owner)

    def _output(
        self, facts: OpFacts, name: str, tensor: torch.Tensor, scratch: bool, owner: Owner | None
    ) -> list[OpenSlot]:
        is_unread = facts.reads_nothing or scratch
        if is_dense(tensor):
            slot = describe(name, tensor) if is_unread else self._reader.dense(name, tensor)
        else:
            unlinked = self._reader.unlinked
            slots = [describe(name, tensor)] if is_unread else unlinked(name, tensor)
            if not is_dense(tensor := private.local_tensor(tensor)):
                return slots
            (slot,) = slots
        memory = self._writers.memory_of(tensor)
        if facts.is_view:
            memory.viewed(tensor, slot)
        else:
            memory.wrote(tensor, slot, scratch)
            memory.owner = owner or memory.owner
        return [slot]


class _Unfilled:
    """Memory that was allocated empty and may have holes, as in `empty(n)[order] = rows`."""

    def __init__(self) -> None:
        # Whether an op has written a part. Until then, a kernel that we cannot see may fill it.
        self._storages: WeakKeyDictionary[object, bool] = WeakKeyDictionary()

    def with_holes(self, facts: OpFacts, arguments: Named) -> torch.Tensor | None:
        """For an op that `may_skip_holes`: the argument whose holes it skips or only moves."""
        if facts.name == "aten.copy_":  # circular padding copies the corners before it fills them
            target, source = arguments[0][1], arguments[1][1]
            storage = dense_storage(source)
            has_holes = storage is dense_storage(target) and storage in self._storages
        else:
            source = arguments[0][1]
            storage = dense_storage(source)
            has_holes = storage in self._storages and (facts.scatters or self._storages[storage])
        return source if has_holes and isinstance(source, torch.Tensor) else None

    def wrote(self, facts: OpFacts, tensor: torch.Tensor, *, has_holes: bool) -> None:
        """Note a result of an op that allocates, writes in place, or leaves holes."""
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


def _inputs_as_outputs(
    name: str, tensor: torch.Tensor, inputs: list[OpenSlot], writers: Writers
) -> list[OpenSlot]:
    """Slots for a result with holes. It cannot be read, so its inputs carry a difference on."""
    slots = [describe(name, tensor)]
    earlier = next((each.writer for each in inputs if each.site.role is Role.UNREAD), 0)
    for each in inputs:
        if each.site.role is not Role.UNREAD:
            copy = each.copy(f"{name}, by its {each.site.name}")
            writers.wrote(tensor, copy)
            copy.writer, earlier = earlier, copy.id
            slots.append(copy)
    return slots
