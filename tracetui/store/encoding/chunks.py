"""The file's framing: a preamble, checksummed chunks, and a trailer. All of it is valid zstd."""

import os
import stat
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from pathlib import Path
from typing import BinaryIO, NamedTuple
from zlib import crc32

import zstandard

from tracetui.trace import limits
from tracetui.trace.errors import HeaderMissing, Malformed, TooNew, TraceError, reason

from .payload import Payload, unpack

FORMAT_VERSION = 2

# Each mark opens a zstd skippable frame: its magic number, its length, and a word of ours.
_PREAMBLE_MARK = struct.pack("<II8s", 0x184D2A5A, 20, b"TRACETUI")
_CHUNK_MARK = struct.pack("<II4s", 0x184D2A5B, 20, b"CHNK")
_TRAILER_MARK = struct.pack("<II4s", 0x184D2A5C, 16, b"TAIL")
_PREAMBLE = struct.Struct("<16sI4s")  # mark, version, salt
_PREFIX = struct.Struct("<12s4sII")  # mark, kind, frame length, frame CRC
_TRAILER = struct.Struct("<12sQ")  # mark, offset of the footer
_CRC_SIZE = 4

FIRST_CHUNK = _PREAMBLE.size + _CRC_SIZE
PREFIX_SIZE = _PREFIX.size + _CRC_SIZE
TRAILER_SIZE = _TRAILER.size + _CRC_SIZE
_LONGEST_FRAME = limits.FRAME_BYTES + (1 << 20)  # what does not compress grows a little
_SEARCH_BYTES = 1 << 16
_PER_THREAD = threading.local()  # a decompressor is slow to make, and not thread-safe


class ChunkKind(bytes, Enum):
    HEADER = b"HEAD"
    LAYOUT = b"LAYO"
    STEPS = b"STEP"
    FINGERPRINT = b"FING"
    CAVEAT = b"CAVE"
    PIECE = b"PIEC"
    KEPT = b"KEPT"
    REPLAYS = b"RPLY"
    LAST_POSITION = b"HERE"
    PAGE = b"PAGE"
    FOOTER = b"FOOT"


class Chunk(NamedTuple):
    kind: bytes
    offset: int
    end: int
    crc: int


def _with_crc(body: bytes, salt: bytes, offset: int) -> bytes:
    # Salt and offset tie a chunk to its file and place: one from anywhere else never passes.
    return body + struct.pack("<I", crc32(salt + struct.pack("<Q", offset) + body))


def starts_as_a_trace(file: Path) -> bool:
    """Whether this is a trace, however damaged or cut short. Raises OSError."""
    with file.open("rb") as stream:
        return _PREAMBLE_MARK.startswith(stream.read(len(_PREAMBLE_MARK)))


class ChunkSink:
    """Appends to a new file, unbuffered, so that a fork or a kill finds nothing half written."""

    def __init__(self, file: Path) -> None:
        self._descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._counts_links = os.fstat(self._descriptor).st_nlink > 0  # not every file system does
        self._compressor = zstandard.ZstdCompressor(level=3, write_checksum=True)
        self._salt = os.urandom(4)
        self.size = 0

    def append(self, kind: ChunkKind, packed: bytes) -> int:
        """Write a chunk, and return its offset."""
        if len(packed) > limits.FRAME_BYTES:
            raise ValueError(f"a chunk of {len(packed):,} bytes is more than a trace can hold")
        offset = self.size or FIRST_CHUNK
        frame = self._compressor.compress(packed)
        prefix = _PREFIX.pack(_CHUNK_MARK, kind.value, len(frame), crc32(frame))
        data = _with_crc(prefix, self._salt, offset) + frame
        if not self.size:
            preamble = _PREAMBLE.pack(_PREAMBLE_MARK, FORMAT_VERSION, self._salt)
            data = _with_crc(preamble, b"", 0) + data
        self._write(data)
        return offset

    def point_at(self, footer: int) -> None:
        self._write(_with_crc(_TRAILER.pack(_TRAILER_MARK, footer), self._salt, self.size))
        self.check_exists()

    def check_exists(self) -> None:
        if self._counts_links and not os.fstat(self._descriptor).st_nlink:
            raise OSError("the file was deleted during the run")

    def close(self) -> None:
        os.close(self._descriptor)

    def _write(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            left = left[os.write(self._descriptor, left) :]
        self.size += len(data)


class ChunkSource:
    """Reads chunks from an open file. `salt` is the one read earlier, if any."""

    def __init__(self, stream: BinaryIO, name: str, salt: bytes | None) -> None:
        self._stream = stream
        status = os.fstat(stream.fileno())
        self.size, self.modified = status.st_size, status.st_mtime
        self.signature = signature_of(status)
        self.salt = salt or self._read_preamble(name)

    def _read(self, offset: int, length: int) -> bytes:
        if not 0 <= offset < self.size:
            return b""
        self._stream.seek(offset)
        return self._stream.read(length)

    def _read_preamble(self, name: str) -> bytes:
        data = self._read(0, FIRST_CHUNK)
        if not data:
            raise HeaderMissing(f"{name}: the file is empty")
        if not _PREAMBLE_MARK.startswith(data[: len(_PREAMBLE_MARK)]):
            raise TraceError(f"{name}: not a tracetui trace")
        if len(data) < FIRST_CHUNK:
            raise HeaderMissing(f"{name}: the trace is cut off inside its header")
        _, version, salt = _PREAMBLE.unpack_from(data)
        if data != _with_crc(data[:-_CRC_SIZE], b"", 0) or not version:
            raise TraceError(f"{name}: the trace's header is damaged")
        if version > FORMAT_VERSION:
            raise TraceError(
                f"{name}: written by a newer release (format {version}, and this one reads "
                f"up to format {FORMAT_VERSION}); upgrade tracetui"
            )
        return bytes(salt)

    def _read_checked(self, offset: int, size: int, mark: bytes) -> bytes | None:
        data = self._read(offset, size)
        whole = len(data) == size and data.startswith(mark)
        return data if whole and data == _with_crc(data[:-_CRC_SIZE], self.salt, offset) else None

    def chunk_at(self, offset: int) -> Chunk | None:
        """The chunk whose valid prefix is there. It may reach past the end of a cut file."""
        if (prefix := self._read_checked(offset, PREFIX_SIZE, _CHUNK_MARK)) is None:
            return None
        _, kind, length, crc = _PREFIX.unpack_from(prefix)
        return Chunk(kind, offset, offset + PREFIX_SIZE + length, crc)

    def footer_offset(self) -> int | None:
        """Where the trailer points, if the file ends with a valid one."""
        trailer = self._read_checked(self.size - TRAILER_SIZE, TRAILER_SIZE, _TRAILER_MARK)
        return None if trailer is None else int(_TRAILER.unpack_from(trailer)[1])

    def next_chunk(self, start: int) -> int | None:
        """The offset of the first valid prefix from `start` on."""
        for base in range(start, self.size, _SEARCH_BYTES):
            window = self._read(base, _SEARCH_BYTES + len(_CHUNK_MARK) - 1)
            found = -1
            while (found := window.find(_CHUNK_MARK, found + 1)) >= 0:
                if self.chunk_at(base + found):
                    return base + found
        return None

    def last_chunk(self, kind: ChunkKind) -> Chunk | None:
        """The last one of this kind that the file holds to its end."""
        mark = _CHUNK_MARK + kind.value
        for base in reversed(range(0, self.size, _SEARCH_BYTES)):
            window = self._read(base, _SEARCH_BYTES + len(mark) - 1)
            found = len(window)
            while (found := window.rfind(mark, 0, found)) >= 0:
                chunk = self.chunk_at(base + found)
                if chunk and chunk.end <= self.size:
                    return chunk
        return None

    def frame(self, chunk: Chunk) -> bytes:
        length = chunk.end - chunk.offset - PREFIX_SIZE
        if length > _LONGEST_FRAME:
            raise Malformed("larger than the format allows")
        frame = self._read(chunk.offset + PREFIX_SIZE, length)
        if len(frame) != length or crc32(frame) != chunk.crc:
            raise Malformed("wrong checksum")
        return frame

    def find(self, offset: int, kind: ChunkKind) -> Chunk:
        chunk = self.chunk_at(offset)
        if chunk is None or chunk.kind != kind:
            raise Malformed(f"no {kind.name.lower()} chunk at byte {offset:,}")
        return chunk

    def payload(self, chunk: Chunk) -> Payload:
        return unpack(decompress(self.frame(chunk)))

    def payload_at(self, offset: int, kind: ChunkKind) -> Payload:
        return self.payload(self.find(offset, kind))


Reopen = Callable[[], AbstractContextManager[ChunkSource]]  # the same file, for one more read


def signature_of(status: os.stat_result) -> tuple[int, ...]:
    """The values that change when a file is added to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def content_size(frame: bytes) -> int:
    try:
        size = zstandard.frame_content_size(frame)
    except zstandard.ZstdError as error:
        raise Malformed("not a zstd frame") from error
    if not 0 < size <= limits.FRAME_BYTES:
        raise Malformed("larger than the format allows")
    return size


def decompress(frame: bytes) -> bytes:
    content_size(frame)  # zstd ignores max_output_size when the frame declares a size
    if not hasattr(_PER_THREAD, "decompressor"):
        _PER_THREAD.decompressor = zstandard.ZstdDecompressor()
    try:
        return bytes(_PER_THREAD.decompressor.decompress(frame, allow_extra_data=False))
    except zstandard.ZstdError as error:
        raise Malformed("not a zstd frame") from error


@contextmanager
def open_source(file: Path, name: str, salt: bytes | None = None) -> Iterator[ChunkSource]:
    """Decode inside the block, so that a value from a newer release is reported as that."""
    try:
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(os.stat(file).st_mode):
            raise TraceError(f"{name}: not a regular file, so not a trace")
        with file.open("rb") as stream:
            yield ChunkSource(stream, name, salt)
    except OSError as error:
        raise TraceError(f"{name}: cannot be read: {reason(error)}") from error
    except TooNew as error:
        message = f"{name}: written by a newer release ({error}); upgrade tracetui"
        raise TraceError(message) from error
