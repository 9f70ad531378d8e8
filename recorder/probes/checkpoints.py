"""Records what the run saves and loads, tensor by tensor.

The hooks are on functions that the public ones call, since a script may have imported those by
name before the recording began. File names differ between equal runs, so no save holds one.
"""

import io
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, count
from pathlib import PurePath
from types import FrameType
from typing import Any

import torch
from torch import nn

from tracetui.trace.metadata import CaveatCode, CaveatKind
from tracetui.trace.records import Kind, Level, Phase, Role
from tracetui.trace.vocabulary import RecordName, SlotName

from ..buffer.records import OpenRecord, OpenSlot, text_slot
from ..core.patches import Function
from ..core.session import Session, guarded
from ..core.variables import variables_of
from ..interruptions import pass_on_interruption
from ..sources import skip_paths, source_line
from ..state.contents import contents, read_content
from ..state.final import FinalStates
from ..state.registry import class_name, named_modules
from ..tensors.digest.deferred import batched
from ..tensors.reader import SlotReader
from ..tensors.slots import describe, read_value
from ..torch_compat import serialization as names

MOST_NUMBERS = 1_000  # of one checkpoint
MOST_LOADED = 20_000  # records in one step: a script may read its whole dataset with torch.load
MOST_LAST_SAVES = 64
MOST_FILES = 1_000

_BACKGROUND_UNSEEN = "some of what other threads saved during training"
_LEFT_OUT = "left out"  # stands for a key that a module has and was not given


class CheckpointCapture:
    """Wraps the functions that save and load.

    Records wait for their step's state, and go into the trace after that.
    """

    def __init__(self, session: Session, slots: SlotReader, finals: FinalStates) -> None:
        self.session = session
        self._slots = slots
        self._finals = finals
        self._waiting: list[OpenRecord] = []
        self._loaded = 0  # of those
        self._numbers = count()
        self._last_saves: deque[tuple[int, list[OpenRecord]]] = deque(maxlen=MOST_LAST_SAVES)
        self._background: dict[object, tuple[int, list[OpenRecord]]] = {}  # the latest, by keys
        self._first_background: int | None = None  # after how many updates
        self._files: dict[str, tuple[int, str | None]] = {}  # each one's last save, with its line

    def install(self) -> None:
        patches = self.session.patches
        if not all(hasattr(torch.serialization, name) for name in names.SAVE):
            text = f"torch {torch.__version__} saves in another way, so saves are not recorded"
            self.session.sink.caveat(CaveatKind.UNREAD, text)
        skip_paths(["safetensors/"])
        self.session.state.follow_snapshots_with(self._take_waiting)
        for by, module, function, wrap in (
            *(("torch.save", names.TORCH, each, self._wrap_save) for each in names.SAVE),
            *(("torch.load", names.TORCH, each, self._wrap_load) for each in names.LOAD),
            *(("safetensors", names.SAFETENSORS, each, self._wrap_save) for each in names.FLATTEN),
            ("safetensors", names.SAFETENSORS, names.FROM_BYTES, self._wrap_load),
            (names.DCP, names.DCP_SAVER, names.DCP_GATHER, self._wrap_gather),
            (names.DCP, names.DCP_SAVER, names.DCP_WRITE, self._wrap_save),
            (names.DCP, names.DCP_LOADER, names.DCP_READ, self._wrap_load_into),
        ):
            patches.wrap_on_import(module, "", function, partial(wrap, by))
        patches.wrap_on_import("safetensors", "safe_open", "get_tensor", self._wrap_get_tensor)
        read_all = partial(self._wrap_load, "safetensors")
        patches.wrap_on_import("safetensors", "safe_open", "get_tensors", read_all)
        patches.wrap(nn.Module, "load_state_dict", self._wrap_load_state)
        patches.wrap(torch.optim.Optimizer, "load_state_dict", self._wrap_load_state)

    def close(self, steps: int) -> list[OpenRecord]:
        """The saves after the last of so many updates, other threads' last, and what waits."""
        if self._first_background is not None and self._first_background < steps:
            self.session.sink.caveat(CaveatKind.UNSEEN, _BACKGROUND_UNSEEN)
        last = [records for updates, records in self._last_saves if updates >= steps]
        last += [records for _, records in self._background.values()]
        return [*dict.fromkeys(chain(self._take_waiting(), *last)), *self._last_saves_of_files()]

    def _last_saves_of_files(self) -> Iterator[OpenRecord]:
        for file, (updates, source) in self._files.copy().items():
            record = OpenRecord(Kind.CONTEXT, Phase.OPTIMIZER, Level.STEP, RecordName.LAST_SAVE)
            record.source, record.inputs = source, [read_value(file, updates)]
            yield record

    def _updates(self) -> int:
        """The number of the first step whose update is still to come."""
        steps = self.session.steps
        # An update by hand is found only later, and follows the backward pass.
        by_hand = steps.finds_ends and self.session.loop.phase is Phase.OPTIMIZER
        return steps.after_held + (steps.has_updated or by_hand)

    def _take_waiting(self) -> list[OpenRecord]:
        waiting, self._waiting, self._loaded = self._waiting, [], 0
        return waiting

    def _wrap_save(self, by: str, original: Function) -> Function:
        def save(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not names.is_internal(sys._getframe(1)):
                self._saved(by, args[0] if args else kwargs.get("state_dict"), sys._getframe(1))
            return result

        return save

    def _wrap_gather(self, by: str, original: Function) -> Function:
        # An asynchronous save passes here on the caller's thread, before it copies the state.

        def gather(*args: Any, **kwargs: Any) -> Any:
            state = original(*args, **kwargs)
            if not names.is_internal(sys._getframe(1), gathers=True):
                self._saved(by, state)
            return state

        return gather

    def _wrap_load(self, by: str, original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not names.is_internal(sys._getframe(1)):
                # Reading a mapped file whole would undo what mapping it is for.
                self._was_loaded(by, result, is_read=kwargs.get(names.MAPPED_FILE) is None)
            return result

        return load

    def _wrap_load_into(self, by: str, original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._was_loaded(by, args[0] if args else kwargs.get("state_dict"))
            return result

        return load

    def _wrap_get_tensor(self, original: Function) -> Function:
        def get_tensor(file: object, name: str) -> Any:
            tensor = original(file, name)
            self._was_loaded("safetensors", {name: tensor})
            return tensor

        return get_tensor

    def _wrap_load_state(self, original: Function) -> Function:
        def load_state_dict(target: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._load_begins(target)
            result = original(target, state_dict, *args, **kwargs)
            if not torch.compiler.is_compiling():
                self._was_given(target, state_dict)
            return result

        return load_state_dict

    @guarded
    def _load_begins(self, target: object) -> None:
        loop = self.session.loop
        is_between_passes = loop.on_training_thread() and not (loop.is_suspended or loop.is_nested)
        if is_between_passes and isinstance(target, nn.Module):
            for listener in self.session.listeners:
                listener.load_begins(target)

    @guarded
    def _saved(self, by: str, checkpoint: object, caller: FrameType | None = None) -> None:
        loop = self.session.loop
        on_training_thread = loop.on_training_thread()
        if loop.is_suspended and on_training_thread:
            return  # a dataset fills its cache
        updates = self._updates()
        records = self._records(Kind.SAVE, by, checkpoint, partial(read_content, self._slots))
        slots = (slot.site for record in records for slot in record.outputs)
        if any(site.role is Role.TENSOR and site.name != SlotName.RNG for site in slots):
            self.session.note_save()
            # On another thread, the count of updates is a matter of timing.
            if on_training_thread and caller is not None and (file := _file_of(caller)):
                self._files.pop(file, None)
                self._files[file] = updates, records[0].source
                if len(self._files) > MOST_FILES:
                    del self._files[next(iter(self._files))]
        if on_training_thread:
            self._waiting += records
            self._last_saves.append((updates, records))
            while self._last_saves[0][0] < updates:
                self._last_saves.popleft()
        else:
            # It runs at no fixed point of a step, so only the last one can be compared.
            if self._first_background is None:
                self._first_background = updates
            keys = tuple(record.name for record in records)
            self._background.pop(keys, None)
            self._background[keys] = updates, records
            if len(self._background) > MOST_LAST_SAVES:
                self._background.pop(next(iter(self._background)), None)

    def _wants_loads(self) -> bool:
        loop = self.session.loop
        if self._loaded >= MOST_LOADED:
            text = f"what a step loaded past its first {MOST_LOADED:,} tensors"
            self.session.sink.caveat(CaveatKind.UNSEEN, text, CaveatCode.LOADS_CAPPED)
        return loop.on_training_thread() and not loop.is_suspended and self._loaded < MOST_LOADED

    def _add_loads(self, records: list[OpenRecord]) -> None:
        self._waiting += records
        self._loaded += len(records)

    @guarded
    def _was_loaded(self, by: str, checkpoint: object, *, is_read: bool = True) -> None:
        def read(value: object) -> list[OpenSlot]:
            if not is_read and isinstance(value, torch.Tensor):
                return [describe(SlotName.VALUE, value)]
            return read_content(self._slots, value)

        if self._wants_loads():
            self._add_loads(self._records(Kind.LOAD, by, checkpoint, read))

    @guarded
    def _was_given(self, target: object, state: object) -> None:
        """After `load_state_dict`: what it was given, and what a module then holds by each key."""
        held = self._read_loaded(target) if isinstance(target, nn.Module) else {}
        if not self._wants_loads():
            return
        name = class_name(target) if isinstance(target, nn.Module) else type(target).__name__
        given = dict(state) if isinstance(state, Mapping) else {}
        given |= {key: _LEFT_OUT for key in held if key not in given}

        def read(value: object) -> list[OpenSlot]:
            return [] if value is _LEFT_OUT else read_content(self._slots, value)

        records = self._records(Kind.LOAD, f"{name}.load_state_dict", given, read)
        for record in records:
            record.outputs += [slot.copy(SlotName.HELD) for slot in held.get(record.name, ())]
        self._add_loads(records)

    @batched()
    def _read_loaded(self, root: nn.Module) -> dict[str, list[OpenSlot]]:
        line, held = source_line(), dict[str, list[OpenSlot]]()
        for path, module in named_modules(root):
            if state := self._finals.read(module):
                self.session.models.module_index.add(module).loaded = line, state
                held |= {f"{path}.{each.name}".lstrip("."): each.outputs for each in state}
        return held

    @batched()
    def _records(
        self, kind: Kind, by: str, checkpoint: object, read: Callable[[object], list[OpenSlot]]
    ) -> list[OpenRecord]:
        source, records, numbers = source_line(), [], 0
        facts = [
            text_slot(SlotName.BY, by),
            read_value(SlotName.NUMBER, next(self._numbers)),
            read_value(SlotName.UPDATES, self._updates()),
        ]
        try:
            for key, value in contents("", checkpoint):
                slots = read(value)
                is_number = bool(slots) and slots[0].site.role is Role.VALUE
                numbers += is_number
                if not is_number or numbers <= MOST_NUMBERS:
                    record = OpenRecord(kind, Phase.OPTIMIZER, Level.STEP, key, source=source)
                    record.inputs, record.outputs = [each.copy() for each in facts], slots
                    records.append(record)
        except Exception as error:  # any object may be saved, and looking into one runs its code
            pass_on_interruption(error)
            text = f"a part of what {by} handled at {source}: {type(error).__name__}"
            self.session.sink.caveat(CaveatKind.UNSEEN, text)
        return records


def _file_of(caller: FrameType) -> str | None:
    """The folder and name that this call of a public function writes to, if it is given any."""
    variables = variables_of(caller)
    file = next((variables[name] for name in names.FILE_ARGUMENTS if name in variables), None)
    file = file.name if isinstance(file, io.BufferedWriter | io.BufferedRandom) else file
    if not isinstance(file, str | PurePath):
        return None
    return "/".join(PurePath(os.path.normpath(file)).parts[-2:])
