"""Small frames that would cost a careless reader much time or memory."""

import msgpack
import zstandard

from tests.store.crafting import compress


def zeros(*, declared):
    size = 256 << 20
    stream = zstandard.ZstdCompressor(level=1).compressobj(size=size if declared else -1)
    return b"".join(stream.compress(bytes(1 << 20)) for _ in range(size >> 20)) + stream.flush()


ARRAY_OF_1024 = b"\xdc\x04\x00"
BOMBS = {
    "declared size": lambda: zeros(declared=True),
    "hidden size": lambda: zeros(declared=False),
    "long array": lambda: compress(b"\xdd\x00\xff\xff\xff" + bytes(0xFFFFFF)),
    "many arrays": lambda: compress(ARRAY_OF_1024 * 2 + (ARRAY_OF_1024 + b"\x90" * 1024) * 20_000),
    "deep nesting": lambda: compress(b"\x81\xa1a" * 100_000),
    "nesting past the limit": lambda: compress(b"\x81\xa1a" * 9 + b"\0"),
    "long text": lambda: compress(msgpack.packb({"run_id": "x" * (1 << 20)})),
}
