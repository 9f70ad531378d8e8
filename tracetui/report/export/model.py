"""The document model: what a report says and how it is arranged, in no particular format.

Every string in it is plain text, which the back ends escape. A block that holds nothing is not
shown, and neither is the title or label of a section that holds only such blocks.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..lines import Line, Tone


@dataclass(frozen=True)
class Phrase:
    """A piece of a paragraph in one style."""

    text: str
    tone: Tone = Tone.PLAIN
    code: bool | re.Pattern[str] = False  # all of it, or the backticked parts that match
    wraps: bool = True
    unbroken: Sequence[str] = ()  # paths, at whose spaces no line may end

    def parts(self) -> list[tuple[str, bool]]:
        """Its parts without their backticks, and whether each is code."""
        if isinstance(self.code, bool):
            return [(self.text, self.code)]
        parts = re.split(f"({self.code.pattern})", self.text)
        return [(part[1:-1], True) if at % 2 else (part, False) for at, part in enumerate(parts)]


@dataclass(frozen=True)
class Paragraph:
    phrases: Sequence[Phrase]
    hang: int = 0  # in text, the indent of its lines after the first


def paragraph(*parts: Phrase | str, hang: int = 0) -> Paragraph:
    phrases = (Phrase(part) if isinstance(part, str) else part for part in parts)
    return Paragraph([phrase for phrase in phrases if phrase.text], hang)


def literal(text: str, tone: Tone = Tone.PLAIN) -> Phrase:
    """A name or a value: set as code, and never wrapped, so that it can be searched for."""
    return Phrase(text, tone, code=True, wraps=False)


@dataclass(frozen=True)
class FactList:
    facts: Sequence[tuple[str, str]]  # names, and values that are set as code


@dataclass(frozen=True)
class BulletList:
    items: Sequence["Block"]


@dataclass(frozen=True)
class CodeBlock:
    lines: Sequence[str]
    language: str = ""


@dataclass(frozen=True)
class Preformatted:
    lines: Callable[[int], list[Line]]  # for a width in columns


@dataclass(frozen=True)
class Table:
    heading: Sequence[str]
    rows: Sequence[Sequence[Paragraph]]
    compact: Sequence["Block"] = ()  # what text shows, having no room for columns of sentences
    more: str = ""  # what the rows leave out: "and 3 more"
    kind: str = ""  # for the style sheet

    def capped(self, most: int) -> "Table":
        rest = len(self.rows) - most
        return replace(self, rows=self.rows[:most], more=f"and {rest:,} more") if rest > 0 else self


@dataclass(frozen=True)
class Marker:
    """A symbol in a tree or a figure, and an entry of its legend."""

    name: str  # for the style sheet
    ascii: str
    glyph: str
    word: str


@dataclass(frozen=True)
class TreeItem:
    marker: Marker | None  # None where it stands for items that are left out
    label: str
    remark: str = ""
    details: Sequence["Block"] = ()
    children: Sequence["TreeItem"] = ()
    is_open: bool = False  # at first, where a tree can be folded
    is_highlighted: bool = False


@dataclass(frozen=True)
class Tree:
    root: TreeItem
    legend: Sequence[Marker]


@dataclass(frozen=True)
class Markup:
    """HTML or SVG that is already escaped. `html.tag` makes it."""

    source: str


@dataclass(frozen=True)
class Figure:
    """A picture, which only HTML shows."""

    svg: Markup
    legend: Sequence[Marker]


@dataclass(frozen=True)
class Collapsed:
    """Blocks that the reader unfolds. Text leaves them out."""

    title: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Section:
    """Blocks under a title in Markdown and HTML, and beside a label in text. Both may be empty."""

    title: str
    blocks: Sequence["Block"]
    label: str = ""
    tone: Tone = Tone.LABEL  # of the label


@dataclass(frozen=True)
class Field:
    """Blocks with a label that every format shows."""

    label: str
    blocks: Sequence["Block"]

    def run_in(self) -> list["Block"]:
        """Its blocks with the label as their first word, for a format that has no margin."""
        label, (first, *rest) = Phrase(f"{self.label}.", Tone.STRONG), self.blocks
        if isinstance(first, Paragraph):
            return [paragraph(label, " ", *first.phrases), *rest]
        return [paragraph(label), *self.blocks]


Block = (Paragraph | FactList | BulletList | CodeBlock | Preformatted | Table | Tree | Figure) | (
    Collapsed | Section | Field
)


@dataclass(frozen=True)
class Document:
    verdict: str  # a word or two
    tone: Tone  # of the verdict
    headline: Phrase
    blocks: Sequence[Block]  # text puts a blank line between them
