"""Check a recorded call, and rewrite it for the repro script. A trace is untrusted input."""

import re
from dataclasses import dataclass
from typing import Any

from tracetui.trace.replays import TensorKey

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_OP = re.compile(rf"({_NAME})\.({_NAME})\.(?!__){_NAME}")
_DEVICE = r"[a-z_]+(:[0-9]{1,3})?"
_OPS_THAT_OPEN_FILES = frozenset({"from_file", "save"})
_MOST_THREADS = 4096


class Unrepeatable(Exception):
    """No script can be written for an op. The message says why."""


@dataclass(frozen=True)
class ScriptCall:
    data: dict[str, Any]  # the script's JSON file
    inputs: dict[TensorKey, str]  # the name of each tensor's file


def script_call(call: dict[str, Any], stem: str) -> ScriptCall:
    arguments = _Arguments(stem)
    threads = _typed(call.get("threads"), int, "thread count")
    if not 1 <= threads <= _MOST_THREADS:
        raise _malformed("thread count")
    data = {
        "op": _op(call.get("op")),
        "args": arguments.checked(_typed(call.get("args"), list, "argument list")),
        "kwargs": {
            _matching(name, _NAME, "keyword"): arguments.checked(value)
            for name, value in _typed(call.get("kwargs"), dict, "keyword list").items()
        },
        "threads": threads,
        "torch": _typed(call.get("torch"), str, "PyTorch version"),
        "seeded": _typed(call.get("seeded"), bool, "seeding flag"),
        "scratch": _counts(call.get("scratch"), "list of scratch results"),
    }
    return ScriptCall(data, arguments.inputs)


def _op(value: object) -> str:
    match = _OP.fullmatch(_typed(value, str, "op name"))
    if match is None:
        raise _malformed("op name")
    if match[1] != "aten":
        raise Unrepeatable("it is not an ATen op, so torch alone cannot run it")
    if match[2] in _OPS_THAT_OPEN_FILES:
        raise Unrepeatable("it would open a file that the trace names")
    return match[0]


class _Arguments:
    def __init__(self, stem: str) -> None:
        self._stem = stem
        self.inputs: dict[TensorKey, str] = {}

    def checked(self, value: object) -> object:
        if isinstance(value, list):
            return [self.checked(each) for each in value]
        if not isinstance(value, dict):
            return value
        if len(value) != 1:
            raise _malformed("argument")
        ((kind, content),) = value.items()
        if kind in ("tensor", "empty"):
            return {kind: self._tensor(_typed(content, dict, "tensor"), is_kept=kind == "tensor")}
        if kind == "torch":
            return {kind: _matching(content, _NAME, "dtype or layout")}
        if kind == "device":
            return {kind: _matching(content, _DEVICE, "device")}
        if kind == "complex":
            parts = _typed(content, list, "complex number")
            if len(parts) == 2 and all(type(part) in (int, float) for part in parts):
                return {kind: parts}
        raise _malformed("argument")

    def _tensor(self, tensor: dict[str, Any], *, is_kept: bool) -> dict[str, Any]:
        dtype = _matching(tensor.get("dtype"), _NAME, "dtype")
        shape = _counts(tensor.get("shape"), "shape")
        strides = _counts(tensor.get("strides"), "list of strides")
        if len(strides) != len(shape):
            raise _malformed("list of strides")
        device = _matching(tensor.get("device"), _DEVICE, "device")
        checked = {"dtype": dtype, "shape": shape, "strides": strides, "device": device}
        if is_kept:
            digest = int(_matching(tensor.get("digest"), "[0-9a-f]{16}", "digest"), 16)
            unused = f"{self._stem}.input{len(self.inputs)}.bin"
            checked["file"] = self.inputs.setdefault(TensorKey(digest, dtype, tuple(shape)), unused)
        return checked


def _typed(value: object, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise _malformed(what)
    return value


def _matching(value: object, pattern: str, what: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise _malformed(what)
    return value


def _counts(value: object, what: str) -> list[int]:
    counts: list[int] = _typed(value, list, what)
    if not all(type(each) is int and 0 <= each < 1 << 63 for each in counts):
        raise _malformed(what)
    return counts


def _malformed(what: str) -> Unrepeatable:
    return Unrepeatable(f"its recorded call has a malformed {what}")
