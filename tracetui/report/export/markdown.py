"""The Markdown back end, for a bug report. Text from a trace stays text."""

import re
from collections.abc import Iterable

from tracetui.trace.text import clean

from ..lines import Tone, plain
from . import model, text

_MOST_ROWS = 40  # an issue's text has a size limit
# An underscore inside a word is no emphasis, and escaping it would spoil most names in the source.
_INLINE_SYNTAX = re.compile(r"[\\`*\[\]<>~&$]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_SYNTAX = re.compile(r"^(?:[0-9]+(?=[.)](?: |$))|(?=[-+=#]))")


def render(document: model.Document) -> str:
    body = _blocks([model.paragraph(document.headline.text), *document.blocks])
    return f"## tracetui: {document.verdict}\n\n{body}\n"


def _blocks(blocks: Iterable[model.Block]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks)))


def _block(block: model.Block) -> str:
    match block:
        case model.Paragraph():  # its start must not open a heading, a list or a code block
            return _BLOCK_SYNTAX.sub(r"\g<0>\\", _inline(block).strip())
        case model.FactList(facts):
            return "\n".join(f"- {_escape(name.capitalize())}: {_code(v)}" for name, v in facts)
        case model.BulletList(items):
            return "\n".join(f"- {_block(item)}" for item in items)
        case model.CodeBlock(lines, language):
            return _fenced(lines, language) if lines else ""
        case model.Preformatted() | model.Tree():
            return _fenced(map(plain, text.lines(block, text.WIDTH)), "text")
        case model.Table():
            return _table(block.capped(_MOST_ROWS)) if block.rows else ""
        case model.Collapsed(title, blocks):
            body = _blocks(blocks)
            return body and f"<details><summary>{_escape(title)}</summary>\n\n{body}\n\n</details>"
        case model.Section(title, blocks):
            body = _blocks(blocks)
            return f"### {_escape(title)}\n\n{body}" if title and body else body
        case model.Field():
            return _blocks(block.run_in())
        case model.Figure():
            return ""


def _inline(paragraph: model.Paragraph) -> str:
    return "".join(map(_phrase, paragraph.phrases))


def _phrase(phrase: model.Phrase) -> str:
    source = "".join(_code(part) if is_code else _escape(part) for part, is_code in phrase.parts())
    is_bold = phrase.tone in (Tone.STRONG, Tone.BAD) and not phrase.code
    return f"**{source}**" if is_bold else source


def _table(table: model.Table) -> str:
    rows = ([_inline(cell) for cell in row] for row in table.rows)
    lines = ([*map(_escape, table.heading)], ["---"] * len(table.heading), *rows)
    # A pipe ends a cell even inside a code span.
    escaped = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    source = "\n".join(f"| {' | '.join(line)} |" for line in escaped)
    return f"{source}\n\n... {table.more}." if table.more else source


def _fenced(lines: Iterable[str], language: str) -> str:
    source = "\n".join(clean(line).rstrip() for line in lines)
    fence = _fence(source).ljust(3, "`")
    return f"{fence}{language}\n{source}\n{fence}"


def _fence(source: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", source)), default=0))


def _code(words: str) -> str:
    if not (source := clean(words)):
        return ""
    fence = _fence(source)
    pad = " " if source.strip() and (source[0] in "` " or source[-1] in "` ") else ""
    return f"{fence}{pad}{source}{pad}{fence}"


def _escape(words: str) -> str:
    return _INLINE_SYNTAX.sub(r"\\\g<0>", clean(words))
