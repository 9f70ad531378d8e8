"""A chunk's content: one msgpack map, unpacked within limits and read with its types checked."""

from collections.abc import Sized
from enum import Enum
from typing import Any, TypeVar

import msgpack
import numpy as np
from numpy.typing import DTypeLike, NDArray

from tracetui.trace import limits
from tracetui.trace.errors import Malformed, TooNew
from tracetui.trace.text import clean

Payload = dict[str, Any]
Value = TypeVar("Value")
Member = TypeVar("Member", bound=Enum)


def pack(payload: Payload) -> bytes:
    return bytes(msgpack.packb(payload))


def unpack(packed: bytes) -> Payload:
    values = 0

    def count(container: Sized) -> Sized:
        """msgpack bounds each container, but not how many there are."""
        nonlocal values
        values += len(container)
        if values > limits.CHUNK_VALUES:
            raise Malformed("too many values")
        return container

    try:
        payload = msgpack.unpackb(
            packed,
            max_array_len=limits.CONTAINER_LENGTH,
            max_map_len=limits.CONTAINER_LENGTH,
            max_str_len=4 * limits.TEXT_LENGTH,
            max_ext_len=0,
            list_hook=count,
            object_hook=count,
        )
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException) as error:
        raise Malformed("not msgpack within the format's limits") from error
    if not isinstance(payload, dict):
        raise Malformed("not a map")
    _check_nesting(payload, limits.NESTING)
    return payload


def _check_nesting(container: Payload | list[Any], allowed: int) -> None:
    if not allowed:
        raise Malformed("nested too deeply")
    for value in container.values() if isinstance(container, dict) else container:
        if isinstance(value, (dict, list)):
            _check_nesting(value, allowed - 1)


def field(payload: Payload, key: str, kind: type[Value]) -> Value:
    value = payload.get(key)
    if type(value) is not kind:
        raise Malformed(f"{key} is missing or of the wrong type")
    return value


def optional(payload: Payload, key: str, kind: type[Value]) -> Value | None:
    return None if payload.get(key) is None else field(payload, key, kind)


def maps(payload: Payload, key: str) -> list[Payload]:
    entries = field(payload, key, list)
    if not all(isinstance(entry, dict) for entry in entries):
        raise Malformed(f"{key} holds something that is not a map")
    return entries


def text(value: object) -> str:
    if not isinstance(value, str) or len(value) > limits.TEXT_LENGTH:
        raise Malformed("a text is missing or too long")
    return clean(value)


def member(kind: type[Member], value: str | int) -> Member:
    try:
        return kind(value)
    except ValueError:
        raise TooNew(f"unknown {kind.__name__} {str(value)[:40]!r}") from None


def column(
    payload: Payload, key: str, dtype: DTypeLike, *, rows: int | None = None, most: int = 0
) -> NDArray[Any]:
    """A packed array of exactly `rows` values or, where that is not known, at most `most`."""
    packed = field(payload, key, bytes)
    count, spare = divmod(len(packed), np.dtype(dtype).itemsize)
    if spare or (count > most if rows is None else count != rows):
        raise Malformed(f"column {key} has the wrong length")
    return np.frombuffer(packed, dtype)
