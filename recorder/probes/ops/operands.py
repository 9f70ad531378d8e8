"""An op's arguments and results as slots, each linked to the op that last wrote its memory."""

from typing import Any

import torch

from ...buffer.records import OpenRecord, OpenSlot
from ...tensors.provenance import Owner
from ...tensors.reader import SlotReader
from ...tensors.reading import describe, is_dense, read_value
from ...torch_compat import eager as private
from .op_facts import OpFacts
from .unfilled import Unfilled, stand_ins

Named = list[tuple[str, Any]]
Output = tuple[str, torch.Tensor, bool]  # and whether it is scratch memory

_SEQUENCES = (list, tuple)
_NUMBERS = frozenset({bool, int, float})


class Operands:
    """This runs for every tensor of every op, so each is classified and looked up once."""

    def __init__(self, reader: SlotReader) -> None:
        self._reader = reader
        self._writers = reader.writers
        self._unfilled = Unfilled()

    def read_inputs(
        self, record: OpenRecord, facts: OpFacts, arguments: Named
    ) -> torch.Generator | None:
        """Returns the generator that the op was given."""
        inputs, generator = record.inputs, None
        holed = self._unfilled.holed(facts, arguments) if facts.may_skip_holes else None
        for argument, value in arguments:
            if type(value) in _NUMBERS:
                inputs.append(read_value(argument, value))
            elif isinstance(value, torch.Tensor):
                inputs += self._input(facts, argument, argument, value, holed)
            elif isinstance(value, _SEQUENCES):
                if found := named_tensors(argument, value):
                    for name, tensor in found:
                        inputs += self._input(facts, argument, name, tensor, holed)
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
        self, facts: OpFacts, argument: str, name: str, tensor: torch.Tensor, holed: object
    ) -> list[OpenSlot]:
        writers = self._writers
        # A custom op's schema does not say whether it reads the buffer that it fills.
        may_be_blank = argument in facts.written and not facts.name.startswith("aten.")
        if argument in facts.unread or (may_be_blank and writers.is_blank(tensor)):
            return [describe(name, tensor)]
        is_unread = facts.reads_nothing or tensor is holed
        if is_dense(tensor):
            memory = writers.behind(tensor)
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
        """With no record, the memory that the op wrote only loses its earlier writer."""
        has_holes = (
            facts.may_skip_holes
            and not facts.gathers
            and self._unfilled.holed(facts, arguments) is not None
        )
        for name, tensor, scratch in outputs_of(facts, arguments, result):
            if (facts.allocates or has_holes or facts.written) and not facts.is_view:
                self._unfilled.wrote(facts, tensor, has_holes=has_holes)
            if record is None:
                if not facts.is_view:
                    self._writers.wrote(tensor, None, scratch=scratch)
            elif has_holes:
                record.outputs += stand_ins(name, tensor, record.inputs, self._writers)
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
        memory = self._writers.behind(tensor)
        if facts.is_view:
            memory.viewed(tensor, slot)
        else:
            memory.wrote(tensor, slot, scratch)
            memory.owner = owner or memory.owner
        return [slot]


def outputs_of(facts: OpFacts, arguments: Named, result: Any) -> list[Output]:
    """What the op returned or wrote."""
    results = result if isinstance(result, tuple) else (result,)
    if isinstance(result, torch.Tensor):
        outputs = [("output 0", result, 0 in facts.scratch_outputs)]
    else:
        outputs = [
            (name, tensor, at in facts.scratch_outputs)
            for at, value in enumerate(results)
            for name, tensor in named_tensors(f"output {at}", value)
        ]
    for argument, value in arguments if facts.written else ():
        if argument in facts.written and id(value) not in map(id, results):
            outputs += [(name, tensor, False) for name, tensor in named_tensors(argument, value)]
    return outputs


def named_tensors(name: str, value: object) -> list[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        return [(name, value)]
    if isinstance(value, _SEQUENCES):
        return [(f"{name}[{at}]", v) for at, v in enumerate(value) if isinstance(v, torch.Tensor)]
    return []
