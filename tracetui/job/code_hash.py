"""The hash of source code that a fingerprint holds, and that the viewer checks a file against."""

import hashlib

from .secrets import without_literal_secrets


def short_hash(source: bytes) -> str:
    return hashlib.sha256(without_literal_secrets(source)).hexdigest()[:12]
