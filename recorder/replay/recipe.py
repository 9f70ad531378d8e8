"""Write down an op's call as plain data, from which `tracetui repro` makes a script."""

from typing import Any

import torch

from ..output.keeping import Keeper
from ..probes.ops.op_facts import OpFacts
from ..tensors.reading import describe


class _CannotWrite(Exception):
    """An argument is too large to keep, or is not plain data."""


def recipe(
    op: Any, facts: OpFacts, arguments: list[tuple[str, Any]], positional: int, keeper: Keeper
) -> dict[str, Any] | None:
    try:
        values = [
            (name, _plain(value, None if name in facts.unread else keeper))
            for name, value in arguments
        ]
    except _CannotWrite:
        return None
    return {
        "op": str(op),
        "args": [value for _, value in values[:positional]],
        "kwargs": dict(values[positional:]),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "seeded": facts.is_random,
        "scratch": sorted(facts.scratch_outputs),
    }


def _plain(value: Any, keeper: Keeper | None) -> Any:
    if isinstance(value, torch.Tensor):
        kind = describe("", value).site
        layout = {
            "dtype": kind.dtype,
            "shape": list(kind.shape),
            "strides": list(value.stride()),
            "device": kind.device,
        }
        if keeper is None:
            return {"empty": layout}
        key = keeper.keep(value)
        if key is None:
            raise _CannotWrite
        return {"tensor": {"digest": f"{key.digest:016x}", **layout}}
    if isinstance(value, list | tuple):
        return [_plain(each, keeper) for each in value]
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, torch.Generator):
        return None  # the script seeds the default one
    if isinstance(value, bool | int | float | str | None):
        return value
    raise _CannotWrite
