"""Models, optimizers and loaders, described without running any of their code."""

import hashlib
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch
from torch import nn

from tracetui.job.conditions import is_chosen_seed
from tracetui.job.secrets import mask_value
from tracetui.trace.metadata import Fingerprint, Setting

from ..state.registry import class_name, named_modules
from ..torch_compat import eager as private

MOST_GROUPS = 8
LONGEST_LIST = 16

_LOADER = ("batch_size", "num_workers", "drop_last", "persistent_workers", "in_order")
_SAMPLER = ("seed", "shuffle", "replacement", "num_replicas")
# Schedulers move these, so a resumed run starts elsewhere. Each step's record has them.
_SCHEDULED = ("lr", "momentum", "betas")


def _plain(name: str, value: object) -> Setting:
    """Never a `repr`, which may hold an address or read a device."""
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


def _name_of(subject: object) -> str | None:
    if subject is None:
        return None
    return (subject if isinstance(subject, FunctionType) else type(subject)).__qualname__


def describe_model(name: str, root: nn.Module) -> Fingerprint:
    structure = hashlib.sha256()
    sizes: dict[int, int] = {}
    dtypes = set()
    with private.unobserved():
        for path, module in named_modules(root):
            # Not `extra_repr`, which reads `self.bias` and so runs any parametrization of it.
            constants = getattr(type(module), "__constants__", ())
            facts: list[object] = [path, class_name(module)]
            facts += [(key, _plain(key, vars(module).get(key))) for key in sorted(constants)]
            for key, tensor in private.own_parameters(module).items():
                if tensor is not None:
                    facts.append((key, tuple(tensor.shape), tensor.dtype, tensor.requires_grad))
                    sizes[id(tensor)] = tensor.numel()
                    dtypes.add(str(tensor.dtype).removeprefix("torch."))
            structure.update(repr(facts).encode())
    return {
        f"model.{name}.structure": structure.hexdigest()[:12],
        f"model.{name}.parameters": sum(sizes.values()),
        f"model.{name}.dtypes": ", ".join(sorted(dtypes)),
    }


def describe_optimizer(label: str, optimizer: Any) -> Fingerprint:
    kind, groups = type(optimizer), optimizer.param_groups
    defaults: Mapping[str, object] = getattr(optimizer, "defaults", {})
    found = {str(key): _plain(str(key), value) for key, value in defaults.items()}
    for at, group in enumerate(groups[:MOST_GROUPS]):
        if len(groups) > 1:
            found[f"group{at}.parameters"] = len(group["params"])
        for key in defaults:
            value = _plain(str(key), group.get(key))
            if key not in _SCHEDULED and value != found[str(key)]:
                found[f"group{at}.{key}"] = value
    found |= {"class": f"{kind.__module__}.{kind.__qualname__}", "groups": len(groups)}
    return {f"optimizer.{label}.{key}": value for key, value in found.items()}


def describe_loader(loader: object) -> Fingerprint:
    own = vars(loader)
    found = {key: _plain(key, own.get(key)) for key in _LOADER}
    for key in ("dataset", "sampler", "batch_sampler", "collate_fn", "worker_init_fn"):
        found[key] = _name_of(own.get(key))
    sampler = getattr(own.get("sampler"), "__dict__", {})
    found |= {f"sampler.{key}": _plain(key, sampler[key]) for key in _SAMPLER if key in sampler}
    generator = own.get("generator")
    seed = generator.initial_seed() if isinstance(generator, torch.Generator) else None
    found["generator"] = seed if seed is None or is_chosen_seed(seed) else "a 64-bit seed"
    return found
