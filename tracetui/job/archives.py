"""Recognises a packed trace, to say how it is unpacked."""

import shlex
from pathlib import Path
from typing import NamedTuple


class Packing(NamedTuple):
    name: str
    magic: bytes
    offset: int
    unpack: str


_TAR = Packing("tar", b"ustar", 257, "tar -xf")
_PACKINGS = (
    Packing("gzip", b"\x1f\x8b\x08", 0, "gunzip"),
    Packing("zstd", b"\x28\xb5\x2f\xfd", 0, "unzstd"),
    Packing("xz", b"\xfd7zXZ\x00", 0, "unxz"),
    Packing("bzip2", b"BZh", 0, "bunzip2"),
    Packing("lz4", b"\x04\x22\x4d\x18", 0, "unlz4"),
    Packing("7z", b"7z\xbc\xaf\x27\x1c", 0, "7z x"),
    Packing("zip", b"PK\x03\x04", 0, "unzip"),
    _TAR,
)
_TAR_SUFFIXES = frozenset({".tar", ".tgz", ".tzst", ".txz", ".tbz", ".tbz2"})
_CHECKPOINT_MARK = b"/data.pkl"  # `torch.save` writes a zip file that starts with this member


def describe_archive(file: Path) -> str | None:
    """What the file is and what to do with it. None unless it is an archive."""
    try:
        if not file.is_file():
            return None
        with file.open("rb") as stream:
            start = stream.read(512)
    except OSError:
        return None
    found = next((each for each in _PACKINGS if start.startswith(each.magic, each.offset)), None)
    if found is None:
        return None
    if found.name == "zip" and _CHECKPOINT_MARK in start:
        return "a PyTorch checkpoint, not a tracetui trace"
    what, unpack = f"a {found.name} archive", found.unpack
    if found is not _TAR and _TAR_SUFFIXES.intersection(file.suffixes):
        what, unpack = f"a tar archive, compressed with {found.name}", _TAR.unpack
    return f"{what}, not a tracetui trace; unpack it first: {unpack} {shlex.quote(str(file))}"
