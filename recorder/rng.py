"""Save and restore every random number generator, as dicts, lists, strings and numbers."""

import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from .messages import warn

_FORMAT = 1
_ACCELERATORS = ("cuda", "xpu", "mtia", "npu", "hpu", "musa", "mps")
_OWN = "generator:"


class _StateAccess(NamedTuple):
    """How to read and restore one generator."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def rng_state(generators: Mapping[str, object] | None = None) -> dict[str, Any]:
    """The state of torch's, Python's and NumPy's global generators, for a checkpoint.

    Accelerators are included once they are in use. `generators` adds your own, by name: a
    `torch.Generator`, a `random.Random`, or NumPy's `Generator`, `RandomState` or `BitGenerator`.
    """
    found = _host_generators() | _device_generators() | _own_generators(generators)
    return {"format": _FORMAT, "states": {name: each.get() for name, each in found.items()}}


def set_rng_state(state: Mapping[str, Any], generators: Mapping[str, object] | None = None) -> None:
    """Restore what `rng_state` returned, given the same `generators`.

    A state that does not fit raises `ValueError`, and leaves every generator as it was.
    """
    states = state.get("states") if isinstance(state, Mapping) else None
    if not isinstance(states, Mapping) or state.get("format") != _FORMAT:
        raise ValueError("state is not a result of recorder.rng_state()")
    found = _host_generators() | _own_generators(generators)
    for name in [*found, *states]:
        own = name.removeprefix(_OWN)
        if name not in states:
            raise ValueError(f"the state holds no generator {own!r}")
        if name not in found and name.startswith(_OWN):
            raise ValueError(f"the state holds generator {own!r}: pass it in `generators`")
    _start_devices({name.partition(":")[0] for name in states})
    found |= {name: each for name, each in _device_generators().items() if name in states}

    before = {name: each.get() for name, each in found.items()}
    for name, each in found.items():
        try:
            each.set(states[name])
        except Exception as error:
            for other, access in found.items():
                access.set(before[other])
            own = name.removeprefix(_OWN)
            raise ValueError(f"the saved state of {own!r} does not fit it: {error}") from error
    if absent := [name for name in states if name not in found]:
        warn(f"the saved generators of {', '.join(absent)} are not restored: no such device here")


def _host_generators() -> dict[str, _StateAccess]:
    import numpy as np
    import torch

    return {
        "torch": _torch(torch.get_rng_state, torch.set_rng_state),
        "python": _python(random),
        "numpy": _random_state(np.random),
    }


def _device_generators() -> dict[str, _StateAccess]:
    import torch

    found = {}
    for kind in _ACCELERATORS:
        module: Any = vars(torch).get(kind)
        # MPS has no lazy start.
        in_use = getattr(module, "is_available" if kind == "mps" else "is_initialized", None)
        for index in range(module.device_count()) if in_use and in_use() else ():
            get, set_ = module.get_rng_state, module.set_rng_state
            found[f"{kind}:{index}"] = _torch(partial(get, index), partial(set_, device=index))
    return found


def _start_devices(kinds: set[str]) -> None:
    # A state set before the device starts is queued, and an earlier seed would run after it.
    import torch

    for kind in kinds.intersection(_ACCELERATORS):
        module: Any = vars(torch).get(kind)
        if hasattr(module, "init") and module.is_available():
            module.init()


def _own_generators(generators: Mapping[str, object] | None) -> dict[str, _StateAccess]:
    if generators is not None and not isinstance(generators, Mapping):
        raise TypeError("generators must be a dict of names, such as {'loader': generator}")
    return {f"{_OWN}{name}": _access(name, each) for name, each in (generators or {}).items()}


def _access(name: str, generator: object) -> _StateAccess:
    import numpy as np
    import torch

    if isinstance(generator, torch.Generator):
        return _torch(generator.get_state, generator.set_state)
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return _python(generator)
    if isinstance(generator, np.random.RandomState):
        return _random_state(generator)
    bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
    if isinstance(bits, np.random.BitGenerator):
        return _StateAccess(lambda: _without_arrays(bits.state), partial(setattr, bits, "state"))
    raise TypeError(f"{name!r} is a {type(generator).__name__}, not a generator with a state")


def _torch(get: Callable[[], Any], set_: Callable[[Any], object]) -> _StateAccess:
    import torch

    # Text, since `map_location` would move a tensor to where no generator accepts it.
    return _StateAccess(
        lambda: bytes(get().tolist()).hex(),
        lambda text: set_(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)),
    )


def _python(source: Any) -> _StateAccess:
    def get() -> list[Any]:
        version, words, spare_normal = source.getstate()
        return [version, list(words), spare_normal]

    return _StateAccess(get, lambda saved: source.setstate((saved[0], tuple(saved[1]), saved[2])))


def _random_state(source: Any) -> _StateAccess:
    return _StateAccess(lambda: _without_arrays(source.get_state(legacy=False)), source.set_state)


def _without_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_arrays(each) for key, each in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
