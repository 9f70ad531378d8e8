"""The names that modules would have in one plain model, however it is wrapped or split."""

import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import fx, nn

from ..torch_compat import eager as private

PIPELINING = "torch.distributed.pipelining"
# By class name, the attribute that holds what a trainer's module wraps. Adapters supply them.
MODULE_WRAPPERS: dict[str, str] = {}

# The names in the whole model, by the ids of a pipeline stage and of a module in it.
_stage_names: dict[int, dict[int, str]] = {}


def class_name(module: nn.Module) -> str:
    """The class that the user wrote: FSDP2 and `replicate` swap it for a subclass of their own."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module = unwrapped(module)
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
    is_wrapper = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or (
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


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_by(module, is_root=True)) is not None:
        module = inner
    return module


def stage_modules(objects: list[Any], kinds: Iterable[type]) -> list[nn.Module]:
    """What each pipeline stage among the objects runs."""
    base = getattr(sys.modules.get(PIPELINING), "PipelineStage", None)
    bases = base.__bases__ if isinstance(base, type) else ()
    stages = {kind for kind in kinds if issubclass(kind, bases) and kind is not object}
    found = [vars(each).get("submod") for each in objects if type(each) in stages] if stages else []
    return [each for each in found if isinstance(each, nn.Module)]


def traced_class(stage: nn.Module) -> str | None:
    """The class of the model that `pipeline()` cut the stage from, as its graphs remember it."""
    for module in stage.modules():
        graph = getattr(module, "graph", None)
        for node in graph.nodes if isinstance(graph, fx.Graph) else ():
            for path, kind in (node.meta.get("nn_module_stack") or {}).values():
                if not path and isinstance(kind, str):
                    return kind.rpartition(".")[2]
    return None


def whole_model(stage: nn.Module, roots: Iterable[nn.Module]) -> nn.Module | None:
    """The model that the stage was cut from, if that is still alive."""
    own = set(map(id, stage.parameters()))
    holders = [
        root
        for root in roots
        if root is not stage
        and not type(root).__module__.startswith((PIPELINING, "torch.fx", "torch.export"))
        and own
        and own <= set(map(id, root.parameters()))
    ]
    return max(holders, key=lambda root: len(list(root.modules())), default=None)


def use_names(stage: nn.Module, named: Iterable[tuple[str, nn.Module]]) -> None:
    """Give the stage's modules these names, for as long as it lives."""
    inside = set(map(id, stage.modules()))
    _stage_names[id(stage)] = {id(module): name for name, module in named if id(module) in inside}
    weakref.finalize(stage, _stage_names.pop, id(stage), None).atexit = False
