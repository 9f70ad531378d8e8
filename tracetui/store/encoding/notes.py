"""The small chunks, to and from their maps: header, fingerprint, caveat, position and ending."""

import sys
from collections.abc import Iterator
from numbers import Integral

from tracetui.trace import limits
from tracetui.trace.errors import Malformed, TooNew, TraceError, Unwritten
from tracetui.trace.metadata import (
    Caveat,
    CaveatKind,
    Ending,
    EndKind,
    Fingerprint,
    Guarantee,
    Header,
    LastPosition,
    Setting,
)
from tracetui.trace.records import Level, Phase
from tracetui.trace.text import fit

from .chunks import FIRST_CHUNK, PREFIX_SIZE, ChunkKind, ChunkSource
from .payload import Payload, field, member, optional, text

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
    )
    if not 0 <= header.rank < header.world_size <= limits.WORLD_SIZE:
        raise Malformed(f"rank {header.rank} of {header.world_size} is out of range")
    if not 0 <= header.started < _YEAR_9999:
        raise Malformed("the start time is out of range")
    return header


def read_header(source: ChunkSource, name: str) -> Header:
    chunk = source.chunk_at(FIRST_CHUNK)
    if source.size < (chunk.end if chunk else FIRST_CHUNK + PREFIX_SIZE):
        raise Unwritten(f"{name}: the trace is cut off inside its header")
    try:
        return decode_header(source.payload(source.find(FIRST_CHUNK, ChunkKind.HEADER)))
    except Malformed as error:
        raise TraceError(f"{name}: the trace's header is damaged ({error})") from error
    except TooNew as error:
        raise error.about(name) from error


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


def encode_caveat(caveat: Caveat) -> Payload:
    return {"kind": caveat.kind.value, "text": fit(caveat.text)}


def decode_caveat(payload: Payload) -> Caveat:
    return Caveat(member(CaveatKind, field(payload, "kind", str)), text(payload.get("text")))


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
