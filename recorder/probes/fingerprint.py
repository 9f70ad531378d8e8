"""The parts of the fingerprint that are known only as the run goes.

Models, optimizers and loaders are described without running any of their code.
"""

import hashlib
import math
import os
import sys
import weakref
from collections.abc import Callable
from types import FunctionType

import torch
from torch import nn
from torch.utils.data import DataLoader, get_worker_info

from tracetui.job.guarantees import is_chosen_seed
from tracetui.job.secrets import mask_value
from tracetui.trace.metadata import Fingerprint, Setting
from tracetui.trace.vocabulary import with_ordinal

from ..buffer.step_buffer import StepBuffer
from ..core.listeners import Listener
from ..core.patches import preceded_by
from ..core.session import Session, guarded
from ..fingerprint import code, context, machine, process
from ..interruptions import ignoring_failure, pass_on_interruption
from ..state.flat_parameters import own_parameters
from ..state.registry import class_name, named_modules
from ..state.updater import Updater
from ..torch_compat import eager as private

MOST_OF_A_KIND = 8  # models, optimizers or loaders: some scripts build new ones all the time
MOST_GROUPS = 8
LONGEST_LIST = 16

_LOADER = ("batch_size", "num_workers", "drop_last", "persistent_workers", "in_order")
_SAMPLER = ("seed", "shuffle", "replacement", "num_replicas")
# Schedulers move these, so a resumed run starts elsewhere. Each step's record has them.
_SCHEDULED = ("lr", "momentum", "betas")


class FingerprintCapture(Listener):
    """Describes each model, optimizer, loader and imported module when it is first used."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._imports = code.Imports()
        self._module_count = 0  # how many were imported at the last look
        self._has_trained = False
        self._models: set[str] = set()
        self._optimizers: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._optimizer_count = 0
        self._loaders: list[Fingerprint] = []

    def install(self) -> None:
        self.session.patches.wrap(DataLoader, "__iter__", preceded_by(self._describe_loader))
        self.session.listen(self)

    def _add(self, read: Callable[..., Fingerprint], *arguments: object) -> None:
        # The fingerprint is only evidence, so a part that cannot be read is left out.
        try:
            found = read(*arguments)
        except Exception as error:
            pass_on_interruption(error)
            return
        known = self.session.sink.fingerprint
        added = {
            key: value
            for key, value in found.items()
            if key not in known or (known[key] is None and value is not None)
        }
        if added:
            self.session.sink.describe(added)

    def before_write(self, step: int, part: StepBuffer) -> None:
        if not self._module_count:
            rank, world_size = self.session.sink.note_place()
            self._add(lambda: {"layout.rank": rank, "layout.world_size": world_size})
            self._add(machine.machine)  # CUDA may have started during the step
            self._add(process.command)
            if rank == 0:  # the ranks of a job share a checkout, often on a network disk
                self._add(_checkout)
        if len(sys.modules) != self._module_count:
            self._add(self._imports.describe_new)
            self._add(context.inductor)
            self._module_count = len(sys.modules)
        self._describe_models()

    def forward_begins(self) -> None:
        # An evaluation before training may run under another autocast.
        if not self._has_trained and torch.is_grad_enabled():
            self._has_trained = True
            self._add(context.autocast)

    def _describe_models(self) -> None:
        for model in self.session.models.known:
            if model.name not in self._models and len(self._models) < MOST_OF_A_KIND:
                self._models.add(model.name)
                if (root := model.root()) is not None:
                    self._add(describe_model, model.name, root, self.session.state.reader.shape)

    def optimizer_called(self, updater: Updater) -> None:
        optimizer = updater.optimizer
        if id(optimizer) not in self._optimizers and self._optimizer_count < MOST_OF_A_KIND:
            self._optimizers[id(optimizer)] = optimizer
            self._optimizer_count += 1
            self._add(describe_optimizer, self.session.state.label(optimizer), updater)
            self._describe_models()  # which may be freed before the step is written

    @guarded
    def _describe_loader(self, loader: object) -> None:
        if len(self._loaders) >= MOST_OF_A_KIND or get_worker_info() is not None:
            return
        with ignoring_failure():
            found = describe_loader(loader)
            if found not in self._loaders:
                self._loaders.append(found)
                name = with_ordinal("loader", len(self._loaders))
                self._add(lambda: {f"{name}.{key}": value for key, value in found.items()})


def _checkout() -> Fingerprint:
    return code.checkout(os.path.dirname(code.script() or "") or os.getcwd())


def _plain(name: str, value: object) -> Setting:
    # Never a `repr`, which may hold an address or read a device.
    value = mask_value(name, value, depth=0)
    if value is None or type(value) is bool:
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, str | torch.dtype):
        return str(value)
    if isinstance(value, tuple | list) and len(value) <= LONGEST_LIST:
        return f"({', '.join(str(_plain(name, each)) for each in value)})"
    return type(value).__name__


def describe_model(
    name: str, root: nn.Module, shape_of: Callable[[torch.Tensor], tuple[int, ...]]
) -> Fingerprint:
    structure = hashlib.sha256()
    sizes: dict[int, int] = {}
    dtypes = set()
    with private.unobserved():
        for path, module in named_modules(root):
            # Not `extra_repr`, which reads `self.bias` and so runs any parametrization of it.
            constants = getattr(type(module), "__constants__", ())
            facts: list[object] = [path, class_name(module)]
            facts += [(key, _plain(key, vars(module).get(key))) for key in sorted(constants)]
            for key, tensor in own_parameters(module).items():
                if tensor is not None:
                    shape = shape_of(tensor)
                    facts.append((key, shape, tensor.dtype, tensor.requires_grad))
                    sizes[id(tensor)] = math.prod(shape)
                    dtypes.add(str(tensor.dtype).removeprefix("torch."))
            structure.update(repr(facts).encode())
    return {
        f"model.{name}.structure": structure.hexdigest()[:12],
        f"model.{name}.parameters": sum(sizes.values()),
        f"model.{name}.dtypes": ", ".join(sorted(dtypes)),
    }


def describe_optimizer(label: str, updater: Updater) -> Fingerprint:
    kind, groups, defaults = type(updater.optimizer), updater.groups(), updater.defaults()
    found = {str(key): _plain(str(key), value) for key, value in defaults.items()}
    for at, group in enumerate(groups[:MOST_GROUPS]):
        if len(groups) > 1:
            found[f"group{at}.parameters"] = len(group.parameters)
        for key in defaults:
            value = _plain(str(key), group.hyperparameters.get(key))
            if key not in _SCHEDULED and value != found[str(key)]:
                found[f"group{at}.{key}"] = value
    found |= {"class": f"{kind.__module__}.{kind.__qualname__}", "groups": len(groups)}
    return {f"optimizer.{label}.{key}": value for key, value in found.items()}


def describe_loader(loader: object) -> Fingerprint:
    own = vars(loader)
    found = {key: _plain(key, own.get(key)) for key in _LOADER}
    for key in ("dataset", "sampler", "batch_sampler", "collate_fn", "worker_init_fn"):
        part = own.get(key)
        named = part if isinstance(part, FunctionType) else type(part)
        found[key] = None if part is None else named.__qualname__
    sampler = getattr(own.get("sampler"), "__dict__", {})
    found |= {f"sampler.{key}": _plain(key, sampler[key]) for key in _SAMPLER if key in sampler}
    generator = own.get("generator")
    seed = generator.initial_seed() if isinstance(generator, torch.Generator) else None
    found["generator"] = seed if seed is None or is_chosen_seed(seed) else "a 64-bit seed"
    return found
