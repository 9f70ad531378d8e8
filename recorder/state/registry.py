"""The models of a run: which one a module belongs to, and its name there.

A module has the name that it would have in one plain model, however that is wrapped or split.
"""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.parallel import DistributedDataParallel

from tracetui.trace.vocabulary import with_ordinal

from ..torch_compat import eager as private
from .module_index import Model as Model
from .module_index import ModuleIndex
from .module_index import ModulePlace as ModulePlace

_PIPELINING = "torch.distributed.pipelining"
# By class name, the attribute that holds what a trainer's module wraps. Adapters supply them.
MODULE_WRAPPERS: dict[str, str] = {}

# The names in the whole model, by the ids of a pipeline stage and of a module in it.
_stage_names: dict[int, dict[int, str]] = {}
# By the root's id: the names of its modules, the modules, and their outline when they were walked.
_walks: dict[int, tuple[list[str], list[weakref.ref[nn.Module]], object]] = {}


def class_name(module: nn.Module) -> str:
    """The class that the user wrote: FSDP2 and `replicate` swap it for a subclass of their own."""
    if isinstance(module, DistributedDataParallel):
        module = unwrapped(module)
    kind = type(module)
    while len(kind.__bases__) == 2:
        mixin, own = kind.__bases__
        is_torchs = kind.__module__.startswith("torch.")
        if not (is_torchs and mixin.__module__.startswith("torch.distributed")):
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
    is_wrapper = isinstance(module, nn.DataParallel | DistributedDataParallel) or (
        is_root and not private.own_parameters(module)
    )
    wraps = attribute in private.WRAPPED_ATTRIBUTES or (attribute == "module" and is_wrapper)
    return child if wraps else None


def named_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `root.named_modules()`, without the prefixes that wrappers add."""
    seen: set[int] = set()
    renamed = _stage_names.get(id(root), {})
    pending: list[tuple[str, nn.Module]] = [("", root)]
    while pending:
        name, module = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        name = renamed.get(id(module), name)
        yield name, module
        children = private.children(module)
        if children and (inner := wrapped_by(module, is_root=not name)) is not None:
            pending.append((name, inner))
            continue
        for attribute, child in reversed(list(children.items())):
            if child is not None:
                pending.append((f"{name}.{attribute}" if name else attribute, child))


def listed_modules(root: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    """`named_modules` for what asks at every step. It walks again only if the tree has changed."""
    if id(root) in _stage_names:
        return named_modules(root)
    if (walk := _walks.get(id(root))) is not None:
        names, references, outline = walk
        modules: list[Any] = [each() for each in references]
        if modules[0] is root and private.outline(modules) == outline:
            return zip(names, modules, strict=True)
    found = list(named_modules(root))
    modules = [module for _, module in found]
    if (outline := private.outline(modules)) is not None:
        # The dead reference that the callback is given serves as pop's default.
        first = weakref.ref(root, partial(_walks.pop, id(root)))
        references = [first, *map(weakref.ref, modules[1:])]
        _walks[id(root)] = [name for name, _ in found], references, outline
    return found


def parameters_of(root: nn.Module) -> list[Tensor]:
    """Like `root.parameters()`, which an attribute of that name may hide."""
    tables = (private.own_parameters(module) for _, module in listed_modules(root))
    found = {id(each): each for table in tables for each in table.values() if each is not None}
    return list(found.values())


def tensors_of(root: nn.Module) -> Iterator[Tensor]:
    """Its parameters and buffers."""
    for _, module in named_modules(root):
        for table in private.own_parameters(module), private.own_buffers(module):
            yield from (each for each in table.values() if each is not None)


def has_state(root: nn.Module) -> bool:
    if not (private.children(root) or private.own_parameters(root) or private.own_buffers(root)):
        return False  # asked at each call of a module that is made on the spot
    return next(tensors_of(root), None) is not None


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_by(module, is_root=True)) is not None:
        module = inner
    return module


def _traced_class(stage: nn.Module) -> str | None:
    """The class of the model that `pipeline()` cut the stage from, as its graphs remember it."""
    for _, module in named_modules(stage):
        graph = getattr(module, "graph", None)
        for node in graph.nodes if isinstance(graph, fx.Graph) else ():
            for path, kind in (node.meta.get("nn_module_stack") or {}).values():
                if not path and isinstance(kind, str):
                    return kind.rpartition(".")[2]
    return None


def _whole_model(stage: nn.Module, roots: Iterable[nn.Module]) -> nn.Module | None:
    """The model that the stage was cut from, if that is still alive."""
    own = set(map(id, parameters_of(stage)))
    generated = (_PIPELINING, "torch.fx", "torch.export")
    others = [r for r in roots if r is not stage and not type(r).__module__.startswith(generated)]
    holders = [root for root in others if own and own <= set(map(id, parameters_of(root)))]
    return max(holders, key=lambda root: len(list(named_modules(root))), default=None)


def _names_with_weights(root: nn.Module | None) -> set[str]:
    modules = () if root is None else named_modules(root)
    return {name for name, module in modules if private.own_parameters(module)}


class ModelRegistry:
    """The run's models, and each module's place in one.

    Holds modules weakly and by identity: some define `__eq__`, and none may be kept alive.
    """

    def __init__(self) -> None:
        self.known: list[Model] = []
        self._places: dict[int, tuple[weakref.ref[nn.Module], ModulePlace]] = {}
        self.module_index = ModuleIndex()
        self._wrappers = weakref.WeakValueDictionary[int, nn.Module]()  # by the inner module's id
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
        is_stage = self._is_stage(root)
        own_name = self._name_stage(root) if is_stage else class_name(root)
        stem = name or own_name
        # A rank may hold several stages of one model: those with no weighted module in common.
        taken = {
            other.name
            for other in self.known
            if not (is_stage and other.is_stage)
            or _names_with_weights(root) & _names_with_weights(other.root())
        }
        candidates = (with_ordinal(stem, ordinal) for ordinal in itertools.count(1))
        name = next(each for each in candidates if each not in taken)
        model = Model(weakref.ref(root), name, is_stage=is_stage)
        self.known.append(model)
        self._index(model)
        return model

    def _unwrap(self, module: nn.Module) -> nn.Module:
        # Also notes a wrapper that has buffers of its own.
        inner = unwrapped(module)
        if inner is not module and private.own_buffers(module):
            self._wrappers[id(inner)] = module
        return inner

    def wrapper_of(self, root: nn.Module) -> nn.Module | None:
        """A wrapper with buffers of its own, such as AveragedModel with its count."""
        wrapper = self._wrappers.get(id(root))
        return wrapper if wrapper is not None and unwrapped(wrapper) is root else None

    def _is_stage(self, module: nn.Module) -> bool:
        return any(unwrapped(stage) is module for stage in list(self.module_index.stages.values()))

    def _name_stage(self, stage: nn.Module) -> str:
        if (traced := _traced_class(stage)) is not None:
            return traced
        if (whole := _whole_model(stage, self._roots(recount=True))) is None:
            return class_name(stage)
        inside = {id(module) for _, module in named_modules(stage)}
        names = {id(module): name for name, module in named_modules(whole) if id(module) in inside}
        _stage_names[id(stage)] = names
        weakref.finalize(stage, _stage_names.pop, id(stage), None).atexit = False
        return class_name(whole)

    def _merge_parts(self, root: nn.Module) -> None:
        # A part may run while the model is built, as a parametrization does.
        inside = {id(module) for _, module in named_modules(root)}
        parts = [model for model in self.known if model.started and id(model.root()) in inside]
        self.merged += parts
        self.known = [model for model in self.known if model not in parts]
        for key, (_, place) in list(self._places.items()):
            if place.model in parts:
                del self._places[key]

    def unregistered(self, *, recount: bool = False) -> list[nn.Module]:
        """The outermost modules that have not run."""
        return [root for root in self._roots(recount=recount) if self.get(root) is None]

    def _roots(self, *, recount: bool) -> list[nn.Module]:
        inner = map(self._unwrap, self.module_index.roots(recount=recount))
        return list({id(root): root for root in inner}.values())

    def _index(self, model: Model) -> None:
        if (root := model.root()) is not None:
            for name, module in named_modules(root):
                if self.get(module) is None:
                    is_wrapper = wrapped_by(module, is_root=not name) is not None
                    self._remember(module, ModulePlace(model, name, is_wrapper))

    def _remember(self, module: nn.Module, place: ModulePlace) -> None:
        self.module_names.add(place.name)
        self.module_index.place(module, place)
        key, forget = id(module), self._places.pop
        self._places[key] = weakref.ref(module, lambda _: forget(key, None)), place

    def _root_of(self, module: nn.Module) -> nn.Module | None:
        """The largest tree that holds the module."""
        roots = self._roots(recount=has_state(module))
        trees = ([each for _, each in named_modules(root)] for root in roots)
        holders = [tree for tree in trees if any(each is module for each in tree)]
        largest = max(holders, key=lambda tree: (len(tree), type(tree[0]).__name__), default=None)
        return None if largest is None else largest[0]
