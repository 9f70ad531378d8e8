"""The format as the manual states it, without the store: for files that no writer makes."""

import struct
from zlib import crc32

import msgpack
import zstandard

SALT = b"salt"


def chunks_of(data: bytes):
    """Each chunk's offset, kind and map."""
    offset = 28
    while data[offset + 8 : offset + 12] == b"CHNK":
        kind, length = struct.unpack_from("<4sI", data, offset + 12)
        frame = data[offset + 28 : offset + 28 + length]
        yield offset, kind, msgpack.unpackb(zstandard.decompress(frame))
        offset += 28 + length


def seal(body: bytes, offset: int, salt: bytes = SALT) -> bytes:
    return body + struct.pack("<I", crc32(salt + struct.pack("<Q", offset) + body))


def preamble(version: int = 1) -> bytes:
    return seal(struct.pack("<II8sI4s", 0x184D2A5A, 20, b"TRACETUI", version, SALT), 0, b"")


def compress(packed: bytes) -> bytes:
    return zstandard.ZstdCompressor(write_checksum=True).compress(packed)


def chunk(kind: bytes, frame: bytes, offset: int) -> bytes:
    prefix = struct.pack("<II4s4sII", 0x184D2A5B, 20, b"CHNK", kind, len(frame), crc32(frame))
    return seal(prefix, offset) + frame


def rewrite(file, edit, extra=()) -> None:
    """Pass each chunk through `edit(kind, map)`, which changes the map or returns a frame.

    Checksums and offsets are made good, and `extra` chunks go in after the header.
    """
    data = preamble()
    moved = {0: 0}

    def move(columns, name):
        offsets = [moved[offset] for (offset,) in struct.iter_unpack("<Q", columns[name])]
        columns[name] = struct.pack(f"<{len(offsets)}Q", *offsets)

    for offset, kind, payload in chunks_of(file.read_bytes()):
        if kind == b"STEP":
            move(payload["parts"], "layout")
            move(payload["parts"], "previous")
        elif kind == b"PAGE":
            move(payload["rows"], "chunk")
            move(payload, "notes")
            payload["previous"] = moved[payload["previous"]]
        elif kind == b"FOOT":
            payload["page"] = moved[payload["page"]]
            payload["replays"] = moved[payload.get("replays", 0)]
        elif kind == b"KEPT":
            for tensor in payload["tensors"]:
                move(tensor, "pieces")
        last = moved[offset] = len(data)
        data += chunk(kind, edit(kind, payload) or compress(msgpack.packb(payload)), len(data))
        for extra_kind, extra_payload in extra if kind == b"HEAD" else ():
            data += chunk(extra_kind, compress(msgpack.packb(extra_payload)), len(data))
    file.write_bytes(data + seal(struct.pack("<II4sQ", 0x184D2A5C, 16, b"TAIL", last), len(data)))
