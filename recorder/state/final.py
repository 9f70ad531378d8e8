"""Each module's final state, read as it is freed or as the run ends.

A module is read by itself, without its children: they may outlive it, as those of a slice do.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from statistics import median_low
from typing import NamedTuple

import torch
from torch import nn

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Kind, Level, Phase, Role
from tracetui.trace.vocabulary import EXTRA_STATE, PACKED_WEIGHTS, SlotName, with_ordinal

from ..buffer.records import OpenRecord, OpenSlot, flag_slot, text_slot
from ..interruptions import pass_on_interruption
from ..tensors.digest.deferred import batched, collect
from ..tensors.reader import SlotReader
from ..tensors.slots import hashed, read_value
from ..torch_compat import eager as private
from .contents import contents, read_content
from .module_index import Model, ModuleEntry, ModuleIndex, has_only_extra_state
from .plain_weights import PlainFinal
from .registry import class_name, wrapped_by
from .state_reader import StateReader, own_tensors

MOST_FREED = 10_000  # modules whose state is kept until the run ends
MOST_DEPTH = 64


class _Final(NamedTuple):
    entry: ModuleEntry
    state: list[OpenRecord]
    freed_in: int | None  # the step


def bits_of(records: Iterable[OpenRecord]) -> list[object]:
    """The names, types and digests in records, to compare two readings. It waits for the device."""
    named = [(record.name, slot) for record in records for slot in record.outputs]
    digests = collect([slot.digest for _, slot in named])().tolist()
    return [
        (name, slot.site.dtype, slot.site.shape, digest)
        for (name, slot), digest in zip(named, digests, strict=True)
    ]


def is_counter(tensor: torch.Tensor) -> bool:
    """Whether it is a buffer of one number, such as a metric's total."""
    return not isinstance(tensor, nn.Parameter) and tensor.numel() <= 1


class FinalStates:
    """Reads modules as they are freed, and keeps their state until the run ends.

    `slots` must make no links, as a finalizer may run in the middle of any other hook.
    """

    def __init__(
        self,
        module_index: ModuleIndex,
        state: StateReader,
        slots: SlotReader,
        caveat: Callable[[CaveatKind, str], None],
    ) -> None:
        self._module_index = module_index
        self._state = state
        self._slots = slots
        self._caveat = caveat
        self._freed: list[_Final] = []
        self._most_freed = MOST_FREED
        self._dropped_through = -2  # modules that were built up to this step

    def read(self, module: nn.Module) -> list[OpenRecord]:
        """What the module itself adds to a checkpoint."""
        has_extra_state = private.has_extra_state(module)
        own = own_tensors("", module)
        packed = private.packed_weights(module)
        if not (own.parameters or own.buffers or has_extra_state or packed):
            return []
        records = self._state.reading_with(self._slots).model("", [own], Phase.OPTIMIZER)
        records = [each for each in records if each.name not in own.unsaved]
        records += self._contents(PACKED_WEIGHTS, packed)
        return records + self._extra_state(module) if has_extra_state else records

    def _extra_state(self, module: nn.Module) -> list[OpenRecord]:
        try:
            # It is the user's code, and the run itself did not call it.
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                extra = type(module).get_extra_state(module)
        except Exception as error:
            pass_on_interruption(error)
            self._caveat(CaveatKind.UNSEEN, f"the extra state of {class_name(module)}: it raised")
            return []
        return self._contents(EXTRA_STATE, extra)

    def _contents(self, name: str, state: object) -> list[OpenRecord]:
        return [
            OpenRecord(Kind.FINAL, Phase.OPTIMIZER, Level.STEP, key, outputs=slots)
            for key, value in contents(name, state)
            if (slots := read_content(self._slots, value))
        ]

    def freed(self, module: nn.Module, step: int) -> None:
        entry = self._module_index.remove(module)
        if not private.is_built(module):
            return
        if entry is None and has_only_extra_state(module):
            entry = ModuleEntry(lambda: None, class_name(module), as_built=[], is_found_late=True)
        if entry is None:
            return
        self._name_children(entry, module)
        if entry.as_built is None and entry.place is None and entry.loaded is None:
            return  # a constructor's own temporary, or one that raised
        own = own_tensors("", module)
        tensors = [each for _, each in (*own.parameters.items(), *own.buffers.items())]
        if entry.place is None and any(map(self._module_index.is_in_a_model, tensors)):
            return  # its bits are those of a moment of training that the collector picks
        if state := self.read(module):
            self._freed.append(_Final(entry, state, step))
        if len(self._freed) > self._most_freed:
            self._drop_oldest(step)

    def _drop_oldest(self, step: int) -> None:
        # By the step that built them, which unlike the collector's timing is alike in two runs.
        old = {at for at, each in enumerate(self._freed) if (each.freed_in or 0) < step - 1}
        if len(old) > MOST_FREED // 2:
            built = [_step_built(each.entry) for each in self._freed]
            through = max(median_low(built[at] for at in old), self._dropped_through)
            kept = (at for at in range(len(built)) if at not in old or built[at] > through)
            self._freed, self._dropped_through = [self._freed[at] for at in kept], through
            self._caveat(CaveatKind.UNSEEN, "the final state of the earliest of many freed modules")
        self._most_freed = len(self._freed) + MOST_FREED // 2

    def _name_children(self, entry: ModuleEntry, module: nn.Module) -> None:
        if not (children := private.children(module)):
            return
        entry.class_name = class_name(module)
        is_wrapper = wrapped_by(module, is_root=entry.parent is None) is not None
        for name, child in children.items():
            # Not `ModuleIndex.get`: the collector clears weak references before any finalizer runs.
            if (own := self._module_index.entries.get(id(child))) is not None:
                own.parent = entry, "" if is_wrapper else name

    def close(self, last_step: int, plain: Iterable[PlainFinal]) -> list[OpenRecord]:
        """The records of every module, in the order in which the modules were built."""
        self._module_index.add_holders_of_extra_state()
        living = [each for each in self._module_index.living() if private.is_built(each[1])]
        for entry, module in living:
            self._name_children(entry, module)
        with batched():
            finals = [_Final(entry, self.read(module), None) for entry, module in living]
        for entry, state, step in self._freed:
            if step is not None and step >= last_step:
                finals.append(_Final(entry, state, None))
            elif _step_built(entry) > self._dropped_through:
                finals.append(_Final(entry, state, step))
        self._freed = []
        finals = sorted((each for each in finals if each.state), key=lambda each: each.entry.number)
        for label, state in plain:
            finals.append(_Final(ModuleEntry(lambda: None, label, as_built=[]), state, None))
        return _FinalRecords(finals).records()


def _step_built(entry: ModuleEntry) -> int:
    return -1 if entry.built_in is None else entry.built_in


class _FinalRecords:
    """Names the final states, and says of each what the comparison needs to pair and judge it."""

    def __init__(self, finals: list[_Final]) -> None:
        self._finals = [(final, *_position(final.entry)) for final in finals]
        self._labels: dict[ModuleEntry | Model, str] = {}
        self._last_read: dict[Model, dict[str | None, list[OpenRecord]]] = {}
        self._weighted = {
            holder
            for final, owner, _ in self._finals
            if any(slot.site.name.startswith(SlotName.PARAMETER) for slot in _outputs(final.state))
            for holder in (owner, *_around(final.entry))  # AveragedModel is outside its model
        }
        built = (
            final.entry for final in finals if final.entry.built_at and not final.entry.is_copy
        )
        self._as_constructed = {tuple(bits_of(each.as_built)) for each in built if each.as_built}
        self._taken = {owner.name for _, owner, _ in self._finals if isinstance(owner, Model)}
        self._ordinals: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def records(self) -> list[OpenRecord]:
        found = []
        for number, (final, owner, name) in enumerate(self._finals):
            facts = [read_value(SlotName.NUMBER, number), *self._facts(final, owner, name)]
            line, as_loaded = final.entry.loaded or (None, [])
            loaded = set(bits_of(as_loaded))
            for record in final.state:
                record.kind, record.model, record.module = Kind.FINAL, self._label(owner), name
                record.source = line if loaded and loaded >= set(bits_of([record])) else None
                record.inputs = [slot.copy() for slot in facts]
                found.append(record)
        return found

    def _facts(self, final: _Final, owner: ModuleEntry | Model, name: str) -> list[OpenSlot]:
        entry, facts = final.entry, []
        given = {
            SlotName.BUILT_AT: entry.built_at,
            SlotName.BUILT_IN: entry.built_in,
            SlotName.FREED_IN: final.freed_in,
        }
        for key, value in given.items():
            if isinstance(value, str):
                facts.append(text_slot(key, value))
            elif value is not None:
                facts.append(read_value(key, value))
        before = entry.as_built
        if isinstance(owner, Model):
            before = self._read_by_steps(owner).get(name, []) if entry.place else []
            facts.append(hashed(SlotName.LAST_READ, repr(bits_of(before)).encode()))
        if not self._counts(final, owner, before):
            facts.append(flag_slot(SlotName.IDLE, True))
            is_uncalled = isinstance(owner, ModuleEntry) and self._is_metric(final, owner)
            if is_uncalled and before is not None and bits_of(before) != bits_of(final.state):
                facts.append(flag_slot(SlotName.CHANGED, True))
        return facts

    def _is_metric(self, final: _Final, owner: ModuleEntry | Model) -> bool:
        # What has only single numbers, and no weights beside them, may be fed with a time.
        return owner not in self._weighted and all(map(_is_counter_slot, _outputs(final.state)))

    def _counts(
        self, final: _Final, owner: ModuleEntry | Model, before: list[OpenRecord] | None
    ) -> bool:
        """Whether it was used or changed."""
        if self._is_metric(final, owner):
            return False
        if final.entry.is_found_late:
            return any(math.prod(slot.site.shape) > 1 for slot in _outputs(final.state))
        if isinstance(owner, Model) and owner in self._weighted:
            return True
        if before is None:
            return final.entry.loaded is not None
        # A weight that was not there to be read, as on the meta device, has changed if it is now.
        bits = bits_of(final.state)
        return bits_of(before) != bits or self._is_snapshot(final, bits)

    def _is_snapshot(self, final: _Final, bits: list[object]) -> bool:
        """Whether these are trained weights kept to the end, as a copy of the best epoch is."""
        if final.entry.is_derived:
            return final.freed_in is None
        is_kept = (
            final.entry.is_copy and final.entry.built_in is not None and final.freed_in is None
        )
        return is_kept and tuple(bits) not in self._as_constructed

    def _read_by_steps(self, model: Model) -> dict[str | None, list[OpenRecord]]:
        if model not in self._last_read:
            by_module = self._last_read[model] = defaultdict(list)
            for record in model.last_state:
                if not any(s.site.name == SlotName.UNSAVED_BUFFER for s in record.outputs):
                    by_module[record.module].append(record)
        return self._last_read[model]

    def _label(self, owner: ModuleEntry | Model) -> str:
        if isinstance(owner, Model):
            return owner.name
        if owner not in self._labels:
            names = (with_ordinal(owner.class_name, n) for n in self._ordinals[owner.class_name])
            self._labels[owner] = next(name for name in names if name not in self._taken)
        return self._labels[owner]


def _position(entry: ModuleEntry) -> tuple[ModuleEntry | Model, str]:
    """The model that holds a module, or else the outermost module that does, and its name there."""
    path: list[str] = []
    while entry.place is None and entry.parent is not None and len(path) < MOST_DEPTH:
        entry, name = entry.parent
        path.insert(0, name)
    if entry.place is None:
        return entry, ".".join(filter(None, path))
    return entry.place.model, ".".join(filter(None, [entry.place.name, *path]))


def _around(entry: ModuleEntry) -> list[ModuleEntry]:
    found: list[ModuleEntry] = []
    while entry.parent is not None and len(found) < MOST_DEPTH:
        found.append(entry := entry.parent[0])
    return found


def _outputs(records: list[OpenRecord]) -> list[OpenSlot]:
    return [slot for record in records for slot in record.outputs]


def _is_counter_slot(slot: OpenSlot) -> bool:
    site = slot.site
    return site.role is not Role.VALUE and site.name == SlotName.BUFFER and set(site.shape) <= {1}
