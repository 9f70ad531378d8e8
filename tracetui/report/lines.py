"""Lines of fixed-width text whose parts carry a tone. The UI colours them; a file does not."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

LABEL_WIDTH = 10
CODE_SPAN = re.compile(r"`[^`]+`")  # how a sentence marks a command or code


class Tone(str, Enum):
    PLAIN = "plain"
    LABEL = "label"
    MUTED = "muted"
    STRONG = "strong"
    CODE = "code"
    GOOD = "good"
    WARNING = "warning"
    BAD = "bad"


class Span(NamedTuple):
    text: str
    tone: Tone = Tone.PLAIN


Line = list[Span]


def plain(line: Line) -> str:
    return "".join(span.text for span in line)


def fill(words: Iterable[Line], width: int) -> list[Line]:
    """Join words into lines. A word wider than a line stays whole, so that it can be copied."""
    lines: list[Line] = []
    used = 0
    for word in words:
        size = len(plain(word))
        if lines and used + 1 + size <= width:
            lines[-1] += [Span(" "), *word]
            used += 1 + size
        else:
            lines.append(list(word))
            used = size
    return lines


def words(text: str, tone: Tone = Tone.PLAIN, whole: Sequence[str] = ()) -> list[Line]:
    """Split at spaces, but not inside backticks or inside one of the `whole` strings."""
    unbroken = [CODE_SPAN.pattern, *(re.escape(each) for each in whole if " " in each), r"\S"]
    found = []
    for word in re.findall(f"(?:{'|'.join(unbroken)})+", text):
        parts = enumerate(re.split(f"({CODE_SPAN.pattern})", word))
        found.append([Span(part, Tone.CODE if at % 2 else tone) for at, part in parts if part])
    return found


def wrap(text: str, width: int, tone: Tone = Tone.PLAIN, whole: Sequence[str] = ()) -> list[Line]:
    return fill(words(text, tone, whole), width)


def fact_lines(facts: Sequence[tuple[str, str]], width: int) -> list[Line]:
    """Names and values, as many to a line as fit."""
    pairs = [[Span(f"{name} ", Tone.MUTED), Span(value)] for name, value in facts]
    for pair in pairs[:-1]:
        pair.append(Span(",", Tone.MUTED))
    return fill(pairs, width)


def hanging(lead: Span, lines: Sequence[Line]) -> list[Line]:
    """Put `lead` before the first line, and indent the others to match."""
    indent = Span(" " * len(lead.text))
    return [[indent if index else lead, *line] for index, line in enumerate(lines)]


def margin(label: str, tone: Tone) -> Span:
    return Span(f"{label} ".ljust(LABEL_WIDTH), tone)


def labelled(label: str, lines: Sequence[Line], tone: Tone = Tone.LABEL) -> list[Line]:
    return hanging(margin(label, tone), lines)


def paragraphs(*blocks: Sequence[Line]) -> list[Line]:
    """The blocks that are not empty, with a blank line between them."""
    return [line for block in blocks if block for line in ([], *block)][1:]
