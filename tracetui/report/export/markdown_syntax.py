"""Markdown's syntax, written so that text from a trace stays text."""

import re
from collections.abc import Iterable, Sequence

from tracetui.trace.text import clean

# An underscore inside a word is no emphasis, and escaping it would spoil most names in the source.
_INLINE_SYNTAX = re.compile(r"[\\`*\[\]<>~&$]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_SYNTAX = re.compile(r"^(?:[0-9]+(?=[.)](?: |$))|(?=[-+=#]))")


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (heading, ["---"] * len(heading), *rows)
    # A pipe ends a cell even inside a code span.
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def fenced(lines: Iterable[str], language: str = "text") -> str:
    text = "\n".join(clean(line).rstrip() for line in lines)
    fence = _fence(text).ljust(3, "`")
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))


def code(text: str) -> str:
    if not text:
        return ""
    text = clean(text)
    fence = _fence(text)
    pad = " " if text.strip() and (text[0] in "` " or text[-1] in "` ") else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def escape(text: str) -> str:
    return _INLINE_SYNTAX.sub(r"\\\g<0>", clean(text))


def unblock(text: str) -> str:
    """Keep the start of a paragraph from opening a heading, a list or a code block."""
    return _BLOCK_SYNTAX.sub(r"\g<0>\\", text.strip())


def prose(text: str) -> str:
    return unblock(escape(text))
