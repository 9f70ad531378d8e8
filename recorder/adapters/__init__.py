"""What the recorder knows of training libraries: one module each, which defines `ADAPTER`.

The modules are found by listing this package, in the order of their names. They name their
library's classes and never import it, so a script that does not use it does not load it.

For an optimizer that is a plain class, this is a whole adapter:

    from ..state.updater import OptimizerGroup, Updater
    from . import Adapter, OptimizerClass

    class ToyUpdater(Updater):
        def groups(self):
            return [OptimizerGroup(self.optimizer.weights, {"lr": self.optimizer.lr})]

        def state(self):
            pairs = zip(self.optimizer.weights, self.optimizer.velocities)
            return {weight: {"velocity": velocity} for weight, velocity in pairs}

    ADAPTER = Adapter(optimizers=[OptimizerClass("toy", "ToySGD", "step", ToyUpdater)])
"""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core.updates import UpdateRecorder
from ..state.state_reader import WeightOf
from ..state.updater import Updater


class OptimizerClass(NamedTuple):
    """A library's optimizer class, the method that updates, and the view that reads it."""

    module: str  # as the script imports it, or "__main__"
    name: str
    method: str | None  # each call of it is one update; None if `Adapter.install` reports them
    updater: type[Updater]


class Prefetcher(NamedTuple):
    """A loader class that draws from a DataLoader ahead of the batch that it hands over."""

    module: str
    name: str
    is_generator: bool  # its __iter__ is a generator; otherwise it has a __next__
    is_spent: Callable[[Any], bool]  # asked once it has handed over a batch
    runs_ahead: Callable[[Any], bool] = lambda loader: True  # asked before each __next__
    batch_in: Callable[[Any], object] = lambda item: item  # of what __next__ returns


@dataclass(frozen=True)
class Adapter:
    """What the recorder needs to know of one training library."""

    optimizers: Sequence[OptimizerClass] = ()
    # Packages whose optimizer classes hold the one that steps in `.optimizer`.
    optimizer_wrappers: tuple[str, ...] = ()
    # By class name, the attribute that holds the module which a wrapper stands for.
    module_wrappers: Mapping[str, str] = field(default_factory=dict)
    prefetchers: Sequence[Prefetcher] = ()
    # For a library that cuts the weights themselves by hand. It is asked about every parameter.
    weight_of: WeightOf | None = None
    # Installed files that do the same in every run, so that their caller is the line to show.
    internal_paths: tuple[str, ...] = ()
    # Hooks that the fields above cannot express.
    install: Callable[[UpdateRecorder], object] | None = None


def find_adapters() -> list[Adapter]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return [importlib.import_module(f".{name}", __name__).ADAPTER for name in names]


def unwrap_optimizer(adapters: Sequence[Adapter], optimizer: object) -> object:
    """The optimizer that steps, inside a trainer's wrapper."""
    packages = tuple(f"{name}." for adapter in adapters for name in adapter.optimizer_wrappers)
    while any(kind.__module__.startswith(packages) for kind in type(optimizer).__mro__):
        inner = getattr(optimizer, "optimizer", optimizer)
        if inner is optimizer:
            break
        optimizer = inner
    return optimizer


def updater_for(adapters: Sequence[Adapter], optimizer: object) -> Updater | None:
    """The view from the adapter that names the optimizer's class, or else its nearest base."""
    views = {
        getattr(sys.modules.get(each.module), each.name, None): each.updater
        for adapter in adapters
        for each in adapter.optimizers
    }
    return next((views[kind](optimizer) for kind in type(optimizer).__mro__ if kind in views), None)
