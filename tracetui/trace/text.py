"""Makes text safe to store in a trace, and to print on a terminal."""

import re
from hashlib import blake2b

from . import limits

# Controls, line separators, direction overrides, invisible marks and lone surrogates.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069"
    r"\ud800-\udfff\ufeff\ufffe\uffff]"
)


def clean(s: str) -> str:
    """Spell out as escapes the characters that a terminal would act on or hide."""
    if s.isprintable():
        return s
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), s)


def fit(s: str) -> str:
    """Make text storable: valid UTF-8, within the limit. Different long texts stay different."""
    encoded = s.encode("utf-8", "backslashreplace")
    text = encoded.decode()
    if len(text) <= limits.TEXT_LENGTH:
        return text
    tail = "..." + blake2b(encoded, digest_size=8).hexdigest()
    return text[: limits.TEXT_LENGTH - len(tail)] + tail
