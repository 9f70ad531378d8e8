"""The models of a run: which one a module belongs to, and its name there."""

import gc
import itertools
import sys
import weakref
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import nn

from tracetui.trace.vocabulary import with_ordinal

from ..torch_compat import eager as private
from . import module_names as names
from .module_names import class_name, has_state, named_modules, unwrapped, wrapped_by

MOST_SCANS = 16  # of all the objects in the process


class ModulePlace(NamedTuple):
    model: "Model"
    name: str
    is_wrapper: bool  # it shares its name with the module that it wraps


@dataclass(eq=False)
class Model:
    root: "weakref.ref[nn.Module]"
    name: str
    started: bool = False  # its starting state is recorded
    is_stage: bool = False


def _can_share_name(stage: nn.Module, other: Model) -> bool:
    """Whether no module with weights is in both."""
    ours, theirs = (
        {name for name, module in named_modules(root) if private.own_parameters(module)}
        if root is not None
        else set()
        for root in (stage, other.root())
    )
    return ours.isdisjoint(theirs)


class ModelRegistry:
    """Holds modules weakly and by identity: some define `__eq__`, and none may be kept alive."""

    def __init__(self) -> None:
        self.known: list[Model] = []
        self._places: dict[int, tuple[weakref.ref[nn.Module], ModulePlace]] = {}
        self._roots: list[weakref.ref[nn.Module]] = []  # of every module tree in the process
        self._stages: list[weakref.ref[nn.Module]] = []
        self._wrappers: dict[int, weakref.ref[nn.Module]] = {}  # by the id of what they wrap
        self._scans = 0
        self.module_names: set[str] = set()
        self.merged: list[Model] = []  # ran alone, then proved parts of another

    def get(self, module: nn.Module) -> ModulePlace | None:
        found = self._places.get(id(module))
        return found[1] if found is not None and found[0]() is module else None

    def find(self, module: nn.Module, *, merge: bool) -> ModulePlace | None:
        """Register the model of a module that has state, or that is part of one which has.

        With `merge`, known models that turn out to be its parts are given up for it.
        """
        inner = self._unwrap(module)
        if self.get(inner) is None:
            for model in self.known:
                self._index(model)
        if self.get(inner) is None:
            # A script may call only the parts of its model, so look for the whole.
            root = self._root_of(inner)
            if root is None and self._scans < MOST_SCANS and (has_state(inner) or not self._scans):
                self._scan()
                root = self._root_of(inner)
            root = inner if root is None or self._is_stage(inner) else root
            if not has_state(root):
                return None
            if merge:
                self._merge_parts(root)
            self.add(root)
        place = self.get(inner)
        if place is not None and self.get(module) is None:
            self._remember(module, ModulePlace(place.model, place.name, is_wrapper=True))
        return self.get(module)

    def add(self, root: nn.Module, name: str | None = None) -> Model:
        root = self._unwrap(root)
        self.known = [model for model in self.known if model.root() is not None]
        for model in self.known:
            if model.root() is root:
                return model
        if names.PIPELINING in sys.modules and not self._scans:
            self._scan()
        is_stage = self._is_stage(root)
        own_name = self._name_stage(root) if is_stage else class_name(root)
        stem = name or own_name
        # A rank may hold several stages of one model.
        taken = {
            m.name for m in self.known if not (is_stage and m.is_stage and _can_share_name(root, m))
        }
        candidates = (with_ordinal(stem, ordinal) for ordinal in itertools.count(1))
        name = next(each for each in candidates if each not in taken)
        model = Model(weakref.ref(root), name, is_stage=is_stage)
        self.known.append(model)
        self._index(model)
        return model

    def _unwrap(self, module: nn.Module) -> nn.Module:
        """Also notes a wrapper that has buffers of its own."""
        inner = unwrapped(module)
        if inner is not module and private.own_buffers(module):
            key = id(inner)
            self._wrappers[key] = weakref.ref(module, partial(self._wrappers.pop, key))
        return inner

    def wrapper_of(self, root: nn.Module) -> nn.Module | None:
        """A wrapper with buffers of its own, such as AveragedModel with its count."""
        wrapper = self._wrappers[id(root)]() if id(root) in self._wrappers else None
        return wrapper if wrapper is not None and unwrapped(wrapper) is root else None

    def _is_stage(self, module: nn.Module) -> bool:
        return any(reference() is module for reference in self._stages)

    def _name_stage(self, stage: nn.Module) -> str:
        if (traced := names.traced_class(stage)) is not None:
            return traced
        roots = (reference() for reference in self._roots)
        whole = names.whole_model(stage, (root for root in roots if root is not None))
        if whole is None:
            return class_name(stage)
        names.use_names(stage, named_modules(whole))
        return class_name(whole)

    def _merge_parts(self, root: nn.Module) -> None:
        """A part may run while the model is built, as a parametrization does."""
        inside = {id(module) for _, module in named_modules(root)}
        parts = [model for model in self.known if model.started and id(model.root()) in inside]
        self.merged += parts
        self.known = [model for model in self.known if model not in parts]
        for key, (_, place) in list(self._places.items()):
            if place.model in parts:
                del self._places[key]

    def unregistered(self, *, rescan: bool = False) -> list[nn.Module]:
        """The models that were alive at the last scan and have not run."""
        if not self._scans or (rescan and self._scans < MOST_SCANS // 2):
            self._scan()
        roots = (reference() for reference in self._roots)
        return [root for root in roots if root is not None and self.get(root) is None]

    def _index(self, model: Model) -> None:
        root = model.root()
        if root is not None:
            for name, module in named_modules(root):
                if self.get(module) is None:
                    is_wrapper = wrapped_by(module, is_root=not name) is not None
                    self._remember(module, ModulePlace(model, name, is_wrapper))

    def _remember(self, module: nn.Module, place: ModulePlace) -> None:
        self.module_names.add(place.name)
        key, forget = id(module), self._places.pop
        self._places[key] = weakref.ref(module, lambda _: forget(key, None)), place

    def _root_of(self, module: nn.Module) -> nn.Module | None:
        """The largest tree that holds the module."""
        best: tuple[int, str] = (0, "")
        found = None
        for reference in self._roots:
            root = reference()
            members = [] if root is None else [each for _, each in named_modules(root)]
            rank = (len(members), type(root).__name__)
            if rank > best and any(each is module for each in members):
                best, found = rank, root
        return found

    def _scan(self) -> None:
        self._scans += 1
        # type(), because isinstance() runs the `__class__` property of lazy proxies.
        objects = gc.get_objects()
        types = set(map(type, objects))
        self._stages = [weakref.ref(unwrapped(m)) for m in names.stage_modules(objects, types)]
        kinds = {kind for kind in types if issubclass(kind, nn.Module)}
        modules = [each for each in objects if type(each) in kinds and private.is_built(each)]
        inside = {id(child) for module in modules for child in private.children(module).values()}
        outermost = [self._unwrap(module) for module in modules if id(module) not in inside]
        roots = {id(inner): inner for inner in outermost}
        self._roots = [weakref.ref(root) for root in roots.values()]
