"""Run one PyTorch op many times on the same inputs, and count its distinct results.

The call is in the JSON file of the same name, and each input is a file of row-major bytes.
Needs only torch. Exits 0 for one result, 1 for several, and 2 for an error.
"""

import argparse
import ctypes
import hashlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).absolute()


class TensorArgument:
    """A tensor argument, laid out in memory as it was in the recorded run."""

    def __init__(self, spec: dict[str, Any], device: str | None) -> None:
        self.shape, self.strides = spec["shape"], spec["strides"]
        axes = list(zip(self.shape, self.strides, strict=True))
        span = 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in axes)
        dtype = constant(spec["dtype"])
        memory = torch.zeros(span, dtype=dtype)
        if span and "file" in spec:
            data = bytearray(HERE.with_name(spec["file"]).read_bytes())
            values = torch.frombuffer(data, dtype=dtype).view(self.shape)
            # torch refuses to copy into an expanded dimension, whose slices are all equal anyway.
            once = [size if stride else 1 for size, stride in axes]
            memory.as_strided(once, self.strides).copy_(values.as_strided(once, values.stride()))
        self.memory = memory.to(place(spec["device"], device))

    def copy(self) -> torch.Tensor:
        return self.memory.clone().as_strided(self.shape, self.strides)


def constant(name: str) -> Any:
    value = vars(torch).get(name)
    if not isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        raise ValueError(f"torch has no dtype, layout or memory format named {name}")
    return value


def place(recorded: str, device: str | None) -> torch.device:
    return torch.device(device if device and recorded != "cpu" else recorded)


def load(value: Any, device: str | None) -> Any:
    if isinstance(value, list):
        return [load(each, device) for each in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "torch":
        return constant(content)
    if kind == "device":
        return place(content, device)
    if kind == "complex":
        return complex(*content)
    return TensorArgument(content, device)


def fresh(value: Any) -> Any:
    if isinstance(value, list):
        return [fresh(each) for each in value]
    return value.copy() if isinstance(value, TensorArgument) else value


def hashes(value: Any) -> Iterator[bytes]:
    """By bytes, not by ==, under which NaN differs from itself and -0.0 equals 0.0."""
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from hashes(each)
    elif isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
        size = dense.numel() * dense.element_size()
        yield hashlib.sha256((ctypes.c_char * size).from_address(dense.data_ptr())).digest()
    else:
        yield repr(value).encode()


def count_results(call: dict[str, Any], runs: int, device: str | None) -> int:
    _, name, overload = call["op"].split(".")
    op = getattr(getattr(torch.ops.aten, name), overload)
    args = load(call["args"], device)
    kwargs = {key: load(value, device) for key, value in call["kwargs"].items()}
    distinct = set()
    for _ in range(runs):
        own_args, own_kwargs = fresh(args), {key: fresh(value) for key, value in kwargs.items()}
        if call["seeded"]:
            torch.manual_seed(0)
        returned = op(*own_args, **own_kwargs)
        results = returned if isinstance(returned, tuple) else (returned,)
        meaningful = [each for index, each in enumerate(results) if index not in call["scratch"]]
        # The arguments count too: some ops write to them without declaring it.
        distinct.add(tuple(hashes([meaningful, own_args, list(own_kwargs.values())])))
    return len(distinct)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", type=int, default=200, help="how often to run the op (default: 200)")
    add("--deterministic", action="store_true", help="use torch's deterministic algorithms")
    add("--device", help="use this device in place of the recorded accelerator")
    options = parser.parse_args()
    if options.runs < 2:
        parser.exit(2, f"{HERE.name}: --runs must be 2 or more\n")
    try:
        call = json.loads(HERE.with_suffix(".json").read_text())
        torch.set_num_threads(call["threads"])
        if options.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        recorded = "" if call["torch"] == torch.__version__ else f" (recorded: {call['torch']})"
        print(f"{call['op']}, torch {torch.__version__}{recorded}, CPU threads: {call['threads']}")
        count = count_results(call, options.runs, options.device)
    except Exception as error:  # left alone, Python would exit 1, which means "several results"
        cause = str(error).partition("\n")[0]
        print(f"{HERE.name}: {type(error).__name__}: {cause}", file=sys.stderr)
        return 2
    print(f"{count} distinct result{'s' * (count > 1)} in {options.runs} runs")
    return int(count > 1)


if __name__ == "__main__":
    sys.exit(main())
