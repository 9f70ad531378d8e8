"""Find the model that a module belongs to, and the module's name in it."""

import gc
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import nn

from ..torch_compat import eager as private
from . import stages

MOST_SCANS = 16
# By class name, the attribute that holds what a trainer's module wraps. Adapters supply them.
MODULE_WRAPPERS: dict[str, str] = {}


class Place(NamedTuple):
    model: "Model"
    name: str
    is_wrapper: bool  # it shares its name with the module that it wraps


@dataclass(eq=False)
class Model:
    root: "weakref.ref[nn.Module]"
    name: str
    started: bool = False  # its starting state is recorded
    is_stage: bool = False


def class_name(module: nn.Module) -> str:
    """The class that the user wrote: FSDP2 and `replicate` swap it for a subclass of their own."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module = _unwrapped(module)
    kind = type(module)
    while len(kind.__bases__) == 2:
        mixin, own = kind.__bases__
        if not (
            mixin.__module__.startswith("torch.distributed")
            and kind.__module__.startswith("torch.")
        ):
            break
        kind = own
    return kind.__name__


def wrapped_by(module: nn.Module, *, is_root: bool) -> nn.Module | None:
    """The module inside DDP, torch.compile, a checkpoint wrapper or the like."""
    children = private.children(module)
    if (known := MODULE_WRAPPERS.get(type(module).__name__)) is not None:
        return children.get(known)
    if len(children) != 1:
        return None
    ((attribute, child),) = children.items()
    # Inside a model, `module` may be a name that the user chose.
    is_shell = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or (
        is_root and not private.own_parameters(module)
    )
    wraps = attribute in private.WRAPPED_ATTRIBUTES or (attribute == "module" and is_shell)
    return child if wraps else None


def named_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `root.named_modules()`, without the prefixes that wrappers add."""
    seen: set[int] = set()
    borrowed = stages.borrowed_names(root)
    pending: list[tuple[str, nn.Module]] = [("", root)]
    while pending:
        name, module = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        name = borrowed.get(id(module), name)
        yield name, module
        children = private.children(module)
        if not children:
            continue
        inner = wrapped_by(module, is_root=not name)
        if inner is not None:
            pending.append((name, inner))
            continue
        for attribute, child in reversed(list(children.items())):
            if child is not None:
                pending.append((f"{name}.{attribute}" if name else attribute, child))


def has_state(root: nn.Module) -> bool:
    return any(
        tensor is not None
        for _, module in named_modules(root)
        for tensors in (private.own_parameters(module), private.own_buffers(module))
        for tensor in tensors.values()
    )


def _unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_by(module, is_root=True)) is not None:
        module = inner
    return module


def _fit(stage: nn.Module, other: Model) -> bool:
    """Whether the two can share a model's name, as no module with weights is in both."""
    ours, theirs = (
        {name for name, module in named_modules(root) if private.own_parameters(module)}
        if root is not None
        else set()
        for root in (stage, other.root())
    )
    return ours.isdisjoint(theirs)


class Models:
    """Holds modules weakly and by identity: some define `__eq__`, and none may be kept alive."""

    def __init__(self) -> None:
        self.known: list[Model] = []
        self._places: dict[int, tuple[weakref.ref[nn.Module], Place]] = {}
        self._roots: list[weakref.ref[nn.Module]] = []  # of every module tree in the process
        self._stages: list[weakref.ref[nn.Module]] = []
        self._shells: dict[int, weakref.ref[nn.Module]] = {}  # those with buffers, by core's id
        self._scans = 0
        self.module_names: set[str] = set()
        self.absorbed: list[Model] = []  # met alone, and since found to be parts of another

    def get(self, module: nn.Module) -> Place | None:
        found = self._places.get(id(module))
        return found[1] if found is not None and found[0]() is module else None

    def find(self, module: nn.Module, *, absorb: bool) -> Place | None:
        """Place a module that has state, or that is part of a model which has."""
        core = self._core(module)
        if self.get(core) is None:
            for model in self.known:
                self._index(model)
        if self.get(core) is None:
            # A script may call only the parts of its model, so look for the whole.
            root = self._root_of(core)
            if root is None and self._scans < MOST_SCANS and (has_state(core) or not self._scans):
                self._scan()
                root = self._root_of(core)
            root = core if root is None or self._is_stage(core) else root
            if not has_state(root):
                return None
            if absorb:
                self._absorb_parts(root)
            self.add(root)
        place = self.get(core)
        if place is not None and self.get(module) is None:
            self._remember(module, Place(place.model, place.name, is_wrapper=True))
        return self.get(module)

    def add(self, root: nn.Module, name: str | None = None) -> Model:
        root = self._core(root)
        self.known = [model for model in self.known if model.root() is not None]
        for model in self.known:
            if model.root() is root:
                return model
        if stages.may_exist() and not self._scans:
            self._scan()
        is_stage = self._is_stage(root)
        own_name = self._name_stage(root) if is_stage else class_name(root)
        stem = name or own_name
        # A rank may hold several stages of one model.
        taken = {m.name for m in self.known if not (is_stage and m.is_stage and _fit(root, m))}
        candidates = (stem if count == 1 else f"{stem}#{count}" for count in range(1, 2**31))
        name = next(each for each in candidates if each not in taken)
        model = Model(weakref.ref(root), name, is_stage=is_stage)
        self.known.append(model)
        self._index(model)
        return model

    def _core(self, module: nn.Module) -> nn.Module:
        core = _unwrapped(module)
        if core is not module and private.own_buffers(module):
            key = id(core)
            self._shells[key] = weakref.ref(module, partial(self._shells.pop, key))
        return core

    def shell_of(self, root: nn.Module) -> nn.Module | None:
        """A wrapper with buffers of its own, such as AveragedModel with its count."""
        shell = self._shells[id(root)]() if id(root) in self._shells else None
        return shell if shell is not None and _unwrapped(shell) is root else None

    def _is_stage(self, module: nn.Module) -> bool:
        return any(reference() is module for reference in self._stages)

    def _name_stage(self, stage: nn.Module) -> str:
        if (traced := stages.traced_class(stage)) is not None:
            return traced
        roots = (reference() for reference in self._roots)
        whole = stages.whole_of(stage, (root for root in roots if root is not None))
        if whole is None:
            return class_name(stage)
        stages.borrow_names(stage, named_modules(whole))
        return class_name(whole)

    def _absorb_parts(self, root: nn.Module) -> None:
        """A part may run while the model is built, as a parametrization does."""
        inside = {id(module) for _, module in named_modules(root)}
        parts = [model for model in self.known if model.started and id(model.root()) in inside]
        self.absorbed += parts
        self.known = [model for model in self.known if model not in parts]
        for key, (_, place) in list(self._places.items()):
            if place.model in parts:
                del self._places[key]

    def strangers(self, *, look_again: bool = False) -> list[nn.Module]:
        """The models that were alive at the last scan and have not run."""
        if not self._scans or (look_again and self._scans < MOST_SCANS // 2):
            self._scan()
        roots = (reference() for reference in self._roots)
        return [root for root in roots if root is not None and self.get(root) is None]

    def _index(self, model: Model) -> None:
        root = model.root()
        if root is not None:
            for name, module in named_modules(root):
                if self.get(module) is None:
                    is_wrapper = wrapped_by(module, is_root=not name) is not None
                    self._remember(module, Place(model, name, is_wrapper))

    def _remember(self, module: nn.Module, place: Place) -> Place:
        self.module_names.add(place.name)
        key, forget = id(module), self._places.pop
        self._places[key] = weakref.ref(module, lambda _: forget(key, None)), place
        return place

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
        self._stages = [weakref.ref(_unwrapped(m)) for m in stages.stage_modules(objects, types)]
        kinds = {kind for kind in types if issubclass(kind, nn.Module)}
        modules = [each for each in objects if type(each) in kinds and "_modules" in vars(each)]
        inside = {id(child) for module in modules for child in private.children(module).values()}
        cores = [self._core(module) for module in modules if id(module) not in inside]
        roots = {id(core): core for core in cores}
        self._roots = [weakref.ref(root) for root in roots.values()]
