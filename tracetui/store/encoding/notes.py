"""The small chunks to and from maps: header, fingerprint, caveat, position, ending, replays."""

import json
import sys
from collections.abc import Iterator
from numbers import Integral
from typing import Any

from tracetui.trace import limits
from tracetui.trace.errors import HeaderMissing, Malformed, TraceError
from tracetui.trace.metadata import (
    Caveat,
    CaveatCode,
    CaveatKind,
    Ending,
    EndKind,
    Fingerprint,
    Guarantee,
    Header,
    LastPosition,
    ProcessLaunch,
    Replays,
    Setting,
    TensorKey,
    UnstableOp,
)
from tracetui.trace.records import Level, Phase
from tracetui.trace.text import fit

from .chunks import FIRST_CHUNK, PREFIX_SIZE, ChunkKind, ChunkSource
from .kept import decode_key, encode_key
from .payload import Payload, field, maps, member, optional, text

_SETTINGS_PER_CHUNK = 256
_POSITION_TEXTS = ("module", "collective", "group")
_YEAR_9999 = 253_370_764_800


def encode_header(header: Header) -> Payload:
    start, stop = header.steps or (None, None)
    return {
        "run_id": fit(header.run_id),
        "level": int(header.level),
        "rank": int(header.rank),
        "world_size": int(header.world_size),
        "first_step": _int_or_none(header.first_step),
        "steps_start": _int_or_none(start),
        "steps_stop": _int_or_none(stop),
        "only": [fit(glob) for glob in header.only[: limits.CONTAINER_LENGTH]],
        "host": fit(header.host),
        "started": float(header.started),
        "version": fit(header.version),
        "stats": bool(header.stats),
        "keep": [fit(glob) for glob in header.keep[: limits.CONTAINER_LENGTH]],
        "replay": bool(header.replay),
        "guarantee": header.guarantee and header.guarantee.value,
        "sketch": bool(header.sketch),
        "jitter": _int_or_none(header.jitter),
        "every": _int_or_none(header.every),
        "launch": header.launch and {k: _storable(v) for k, v in vars(header.launch).items()},
    }


def _int_or_none(number: int | None) -> int | None:
    return None if number is None else int(number)


def decode_header(payload: Payload) -> Header:
    start = optional(payload, "steps_start", int)
    guarantee = optional(payload, "guarantee", str)
    header = Header(
        run_id=text(payload.get("run_id")),
        level=member(Level, field(payload, "level", int)),
        rank=field(payload, "rank", int),
        world_size=field(payload, "world_size", int),
        first_step=optional(payload, "first_step", int),
        steps=None if start is None else (start, optional(payload, "steps_stop", int)),
        only=tuple(text(glob) for glob in field(payload, "only", list)),
        host=text(payload.get("host")),
        started=field(payload, "started", float),
        version=text(payload.get("version")),
        stats=optional(payload, "stats", bool) or False,
        keep=tuple(text(glob) for glob in optional(payload, "keep", list) or ()),
        replay=optional(payload, "replay", bool) or False,
        guarantee=None if guarantee is None else member(Guarantee, guarantee),
        sketch=optional(payload, "sketch", bool) or False,
        jitter=optional(payload, "jitter", int),
        launch=_decode_launch(optional(payload, "launch", dict)),
        every=optional(payload, "every", int),
    )
    if not 0 <= header.rank < header.world_size <= limits.WORLD_SIZE:
        raise Malformed(f"rank {header.rank} of {header.world_size} is out of range")
    if header.every is not None and header.every < 1:
        raise Malformed(f"every {header.every} steps is out of range")
    if not 0 <= header.started < _YEAR_9999:
        raise Malformed("the start time is out of range")
    return header


def _decode_launch(payload: Payload | None) -> ProcessLaunch | None:
    if payload is None:
        return None
    texts = {key: text(payload.get(key)) for key in ("id", "program", "rendezvous")}
    times = {key: field(payload, key, float) for key in ("born", "opened", "agent_born")}
    if not all(0 <= each < _YEAR_9999 for each in times.values()):
        raise Malformed("a time of the launch is out of range")
    found: dict[str, Any] = {**texts, **times, "restarts": field(payload, "restarts", int)}
    return ProcessLaunch(**found, is_child=field(payload, "is_child", bool))


def read_header(source: ChunkSource, name: str) -> Header:
    chunk = source.chunk_at(FIRST_CHUNK)
    if source.size < (chunk.end if chunk else FIRST_CHUNK + PREFIX_SIZE):
        raise HeaderMissing(f"{name}: the trace is cut off inside its header")
    try:
        return decode_header(source.payload_at(FIRST_CHUNK, ChunkKind.HEADER))
    except Malformed as error:
        raise TraceError(f"{name}: the trace's header is damaged ({error})") from error


def encode_fingerprint(fingerprint: Fingerprint) -> Iterator[Payload]:
    settings = [(fit(key), _storable(value)) for key, value in fingerprint.items()]
    for start in range(0, len(settings), _SETTINGS_PER_CHUNK):
        yield {"settings": dict(settings[start : start + _SETTINGS_PER_CHUNK])}


def _storable(value: object) -> Setting:
    if value is None or isinstance(value, (bool, float)):
        return value
    if isinstance(value, Integral) and -(1 << 63) <= int(value) < 1 << 64:
        return int(value)
    return fit(value if isinstance(value, str) else str(value))


def decode_fingerprint(payload: Payload) -> Fingerprint:
    # Interned, since a thousand ranks hold nearly the same.
    return {
        sys.intern(text(key)): (
            value if value is None or isinstance(value, (int, float)) else sys.intern(text(value))
        )
        for key, value in field(payload, "settings", dict).items()
    }


# The first release wrote no code, and began its caveats about compiled code so.
_FIRST_COMPILED = "modules inside compiled code", "any optimizer step inside compiled code"


def encode_caveat(caveat: Caveat) -> Payload:
    code = {"code": caveat.code.value} if caveat.code else {}
    return {"kind": caveat.kind.value, "text": fit(caveat.text), **code}


def decode_caveat(payload: Payload) -> Caveat:
    kind, words = member(CaveatKind, field(payload, "kind", str)), text(payload.get("text"))
    if "code" not in payload and words.startswith(_FIRST_COMPILED):
        return Caveat(kind, words, CaveatCode.COMPILED)
    known = (each for each in CaveatCode if each.value == payload.get("code"))
    return Caveat(kind, words, next(known, None))


def encode_last_position(position: LastPosition) -> Payload:
    texts = {name: getattr(position, name) for name in _POSITION_TEXTS}
    return {
        "step": int(position.step),
        "phase": position.phase.value,
        **{name: fit(each) for name, each in texts.items() if each is not None},
        "number": _int_or_none(position.number),
    }


def decode_last_position(payload: Payload) -> LastPosition:
    return LastPosition(
        step=field(payload, "step", int),
        phase=member(Phase, field(payload, "phase", str)),
        **{name: text(payload[name]) for name in _POSITION_TEXTS if name in payload},
        number=optional(payload, "number", int),
    )


def encode_ending(ending: Ending) -> Payload:
    return {"kind": ending.kind.value, "detail": fit(ending.detail)}


def decode_ending(payload: Payload) -> Ending:
    return Ending(member(EndKind, field(payload, "kind", str)), text(payload.get("detail")))


def encode_replays(replays: Replays) -> Payload:
    bytes_left = limits.CALL_BYTES
    unstable = []
    for op in replays.unstable[: limits.CONTAINER_LENGTH]:
        call = _encode_call(op.call, bytes_left)
        bytes_left -= len(call or b"")
        entry = {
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
        unstable.append(entry)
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
    calls, unstable = _count(payload, "calls"), tuple(map(_decode_op, entries))
    return Replays(calls, unstable, skipped=tuple(map(text, field(payload, "skipped", list))))


def _decode_op(entry: Payload) -> UnstableOp:
    def text_or_none(key: str) -> str | None:
        return None if entry.get(key) is None else text(entry[key])

    call = optional(entry, "call", bytes)
    return UnstableOp(
        op=text(entry.get("op")),
        phase=member(Phase, field(entry, "phase", str)),
        model=text_or_none("model"),
        module=text_or_none("module"),
        source=text_or_none("source"),
        calls=_count(entry, "calls"),
        mismatches=_count(entry, "mismatches"),
        first_step=field(entry, "first_step", int),
        tensor=text(entry.get("tensor")),
        results=None if entry.get("results") is None else _decode_results(maps(entry, "results")),
        call=None if call is None else _decode_call(call),
    )


def _count(payload: Payload, key: str) -> int:
    if (count := field(payload, key, int)) < 0:
        raise Malformed(f"{key} is negative")
    return count


def _decode_results(keys: list[Payload]) -> tuple[TensorKey, TensorKey]:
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
