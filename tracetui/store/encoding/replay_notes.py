"""What --replay found, to and from its chunk's map."""

import json
from typing import Any

from tracetui.trace import limits
from tracetui.trace.errors import Malformed
from tracetui.trace.records import Phase
from tracetui.trace.replays import Replays, TensorKey, UnstableOp
from tracetui.trace.text import fit

from .kept import decode_key, encode_key
from .payload import Payload, field, maps, member, optional, text


def encode_replays(replays: Replays) -> Payload:
    bytes_left = limits.CALL_BYTES
    unstable = []
    for op in replays.unstable[: limits.CONTAINER_LENGTH]:
        call = _encode_call(op.call, bytes_left)
        bytes_left -= len(call or b"")
        unstable.append(
            {
                "op": fit(op.op),
                "phase": op.phase.value,
                "model": op.model and fit(op.model),
                "module": op.module and fit(op.module),
                "source": op.source and fit(op.source),
                "calls": int(op.calls),
                "mismatches": int(op.mismatches),
                "first_step": int(op.first_step),
                "tensor": fit(op.tensor),
                "results": op.results and [encode_key(key) for key in op.results],
                "call": call,
            }
        )
    skipped = [fit(name) for name in replays.skipped[: limits.CONTAINER_LENGTH]]
    return {"calls": int(replays.calls), "unstable": unstable, "skipped": skipped}


def _encode_call(call: dict[str, Any] | None, bytes_left: int) -> bytes | None:
    """JSON, since arguments nest deeper and run longer than a chunk's msgpack may."""
    if call is None:
        return None
    try:
        encoded = json.dumps(call, separators=(",", ":")).encode()
        _decode_call(encoded)
    except (TypeError, ValueError, RecursionError, Malformed):
        return None  # the finding matters more than the means to repeat it
    return encoded if len(encoded) <= bytes_left else None


def decode_replays(payload: Payload) -> Replays:
    entries = maps(payload, "unstable")
    if sum(len(optional(entry, "call", bytes) or b"") for entry in entries) > limits.CALL_BYTES:
        raise Malformed("larger than the format allows")
    return Replays(
        calls=_count(payload, "calls"),
        unstable=tuple(map(_decode_op, entries)),
        skipped=tuple(map(text, field(payload, "skipped", list))),
    )


def _decode_op(entry: Payload) -> UnstableOp:
    call = optional(entry, "call", bytes)
    return UnstableOp(
        op=text(entry.get("op")),
        phase=member(Phase, field(entry, "phase", str)),
        model=_optional_text(entry, "model"),
        module=_optional_text(entry, "module"),
        source=_optional_text(entry, "source"),
        calls=_count(entry, "calls"),
        mismatches=_count(entry, "mismatches"),
        first_step=field(entry, "first_step", int),
        tensor=text(entry.get("tensor")),
        results=_decode_results(entry),
        call=None if call is None else _decode_call(call),
    )


def _count(payload: Payload, key: str) -> int:
    count = field(payload, key, int)
    if count < 0:
        raise Malformed(f"{key} is negative")
    return count


def _optional_text(payload: Payload, key: str) -> str | None:
    return None if payload.get(key) is None else text(payload[key])


def _decode_results(entry: Payload) -> tuple[TensorKey, TensorKey] | None:
    if entry.get("results") is None:
        return None
    keys = maps(entry, "results")
    if len(keys) != 2:
        raise Malformed("results is not a pair")
    return decode_key(keys[0]), decode_key(keys[1])


def _decode_call(encoded: bytes) -> dict[str, Any]:
    try:
        call = _cleaned(json.loads(encoded), limits.CALL_NESTING)
    except (ValueError, RecursionError) as error:
        raise Malformed("a call is not JSON") from error
    if not isinstance(call, dict):
        raise Malformed("a call is not a map")
    return call


def _cleaned(value: object, allowed: int) -> object:
    if isinstance(value, (dict, list)) and not allowed:
        raise Malformed("nested too deeply")
    if isinstance(value, dict):
        return {text(key): _cleaned(each, allowed - 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_cleaned(each, allowed - 1) for each in value]
    return text(value) if isinstance(value, str) else value
