"""Give a pipeline stage the names that its modules have in the whole model."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from torch import fx, nn

PIPELINING = "torch.distributed.pipelining"

_borrowed: dict[int, dict[int, str]] = {}  # by the ids of a stage and of a module in it


def may_exist() -> bool:
    return PIPELINING in sys.modules


def stage_modules(objects: list[Any], kinds: Iterable[type]) -> list[nn.Module]:
    """What each pipeline stage among the objects runs."""
    base = getattr(sys.modules.get(PIPELINING), "PipelineStage", None)
    family = base.__bases__ if isinstance(base, type) else ()
    stages = {kind for kind in kinds if issubclass(kind, family) and kind is not object}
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


def whole_of(stage: nn.Module, roots: Iterable[nn.Module]) -> nn.Module | None:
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


def borrow_names(stage: nn.Module, named: Iterable[tuple[str, nn.Module]]) -> None:
    inside = set(map(id, stage.modules()))
    _borrowed[id(stage)] = {id(module): name for name, module in named if id(module) in inside}
    weakref.finalize(stage, _borrowed.pop, id(stage), None).atexit = False


def borrowed_names(root: nn.Module) -> dict[int, str]:
    return _borrowed.get(id(root), {})
