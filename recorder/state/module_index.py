"""Every module of the process that a recording knows of, in the order in which they came."""

import gc
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ..buffer.records import OpenRecord
from ..torch_compat import c10d
from ..torch_compat import eager as private

_next_number = itertools.count().__next__


@dataclass(eq=False)
class Model:
    """An outermost module whose state the steps record, and its name in the trace."""

    root: "weakref.ref[nn.Module]"
    name: str
    started: bool = False  # its starting state is recorded
    is_stage: bool = False
    last_state: list[OpenRecord] = field(default_factory=list)  # as a step last read it


class ModulePlace(NamedTuple):
    """The model that a module belongs to, and its name there."""

    model: Model
    name: str
    is_wrapper: bool  # it shares its name with the module that it wraps


@dataclass(eq=False, slots=True)
class ModuleEntry:
    """What is known of one module. It outlasts the module, and holds none of its tensors."""

    module: Callable[[], nn.Module | None]  # a weak reference
    class_name: str
    number: int = field(default_factory=_next_number)
    place: ModulePlace | None = None  # in a model whose state the steps record
    parent: "tuple[ModuleEntry, str] | None" = (
        None  # with its name there, which a wrapper leaves empty
    )
    built_in: int | None = None  # the step; None before the first
    built_at: str | None = None  # the line
    is_copy: bool = False  # or it was unpickled
    is_derived: bool = False  # its constructor was given a trained model, or weights like its
    is_found_late: bool = False  # as it was freed or the run ended, so it may not have changed
    as_built: list[OpenRecord] | None = None  # its own state; None until that is read
    loaded: tuple[str | None, list[OpenRecord]] | None = None  # by which line, and its state then


class ModuleIndex:
    """An entry for every module that a hook or a search has found.

    Holds modules weakly and by identity: some define `__eq__`, and none may be kept alive.
    A finalizer may change it between any two lines, so its entries are copied before a loop.
    """

    def __init__(self) -> None:
        self.entries: dict[int, ModuleEntry] = {}  # by the module's id
        self.stages = weakref.WeakValueDictionary[int, nn.Module]()  # what pipeline stages run
        self.on_new: Callable[[nn.Module], None] = lambda module: None
        self._waiting: list[tuple[type, Callable[[Any], None]]] | None = []  # for `add_older`
        self._roots: list[ModuleEntry] | None = None
        self._holders: dict[int, ModuleEntry] | None = None  # of the models' tensors, by their ids

    def get(self, module: nn.Module) -> ModuleEntry | None:
        entry = self.entries.get(id(module))
        return entry if entry is not None and entry.module() is module else None

    def add(self, module: nn.Module) -> ModuleEntry:
        if (entry := self.get(module)) is None:
            entry = self.entries[id(module)] = ModuleEntry(
                weakref.ref(module), type(module).__name__
            )
            self._roots = None
            self.on_new(module)
        return entry

    def place(self, module: nn.Module, place: ModulePlace) -> None:
        self.add(module).place, self._holders = place, None

    def is_in_a_model(self, tensor: object) -> bool:
        """Whether a model holds the tensor. Another module may share it, as after tracing."""
        if (holders := self._holders) is None:
            placed = ((entry, module) for entry, module in self.living() if entry.place)
            holders = self._holders = {id(t): e for e, module in placed for t in _own(module)}
        entry = holders.get(id(tensor))
        holder = entry.module() if entry else None
        return holder is not None and any(each is tensor for each in _own(holder))

    def remove(self, module: nn.Module) -> ModuleEntry | None:
        """Drop a module in its finalizer, when its weak reference may already be cleared."""
        entry = self.entries.pop(id(module), None)
        if entry is not None:
            self._roots = None
        return entry

    def add_older(self, stage_class: Any) -> None:
        """Find the modules that were built before the recording began, which no hook has seen."""
        # type(), because isinstance() runs the `__class__` property of lazy proxies.
        objects = gc.get_objects()
        wanted = (nn.Module, stage_class) if isinstance(stage_class, type) else nn.Module
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, wanted)}
        for each in [each for each in objects if type(each) in kinds]:
            if not issubclass(type(each), nn.Module):
                self.add_stage(each)
            elif private.is_built(each):
                self.add(each)
        waiting, self._waiting = self._waiting or [], None
        for kind, hook in waiting:
            self.on_older(kind, hook)

    def on_older(self, kind: type, hook: Callable[[Any], None]) -> None:
        """Give the hook each module of this class that `add_older` has found, or will find."""
        if self._waiting is not None:
            self._waiting.append((kind, hook))
            return
        for _, module in self.living():
            if issubclass(type(module), kind):
                hook(module)

    def add_holders_of_extra_state(self) -> None:
        """Find the modules with no member, which no hook sees, if any class has extra state."""
        kinds, pending = set[type[nn.Module]](), [nn.Module]
        while pending:
            new = set(type.__subclasses__(pending.pop())) - kinds
            kinds |= new
            pending += new
        kinds = {kind for kind in kinds if kind.get_extra_state is not nn.Module.get_extra_state}
        for each in gc.get_referrers(*kinds) if kinds else ():
            if type(each) in kinds and has_only_extra_state(each) and self.get(each) is None:
                entry = self.add(each)
                entry.as_built, entry.is_found_late = [], True

    def add_stage(self, stage: object) -> None:
        if isinstance(module := c10d.stage_module(stage), nn.Module):
            self.stages[id(module)] = module

    def living(self) -> list[tuple[ModuleEntry, nn.Module]]:
        found = ((entry, entry.module()) for entry in self.entries.copy().values())
        return [(entry, module) for entry, module in found if module is not None]

    def roots(self, *, recount: bool = False) -> list[nn.Module]:
        """The modules that no other holds, as of the last time that one was built or freed."""
        if (roots := self._roots) is None or recount:
            living = [each for each in self.living() if private.is_built(each[1])]
            inside = {
                id(child) for _, each in living for _, child in private.children(each).items()
            }
            roots = self._roots = [entry for entry, each in living if id(each) not in inside]
        return [root for entry in roots if (root := entry.module()) is not None]


def has_only_extra_state(module: nn.Module) -> bool:
    is_holder = private.is_built(module) and private.has_extra_state(module)
    return is_holder and not (_own(module) or private.children(module))


def _own(module: nn.Module) -> list[object]:
    tables = private.own_parameters(module), private.own_buffers(module)
    return [each for table in tables for each in table.values() if each is not None]
