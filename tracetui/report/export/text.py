"""The text back end: fixed-width lines with labels in the margin. The UI shows them in colour."""

from collections.abc import Iterable, Iterator, Sequence

from tracetui.trace.text import clean

from ..lines import Line, Span, Tone, fact_lines, fill, hanging, margin, paragraphs, plain, words
from . import model

WIDTH = 80
_INDENT = "  "
_NARROWEST_DETAILS = 60


def render(document: model.Document) -> str:
    return "".join(f"{clean(plain(line)).rstrip()}\n" for line in document_lines(document, WIDTH))


def document_lines(document: model.Document, width: int) -> list[Line]:
    headline = [model.paragraph(document.headline)]
    verdict = model.Section("", headline, document.verdict.upper(), document.tone)
    return paragraphs(*(lines(block, width) for block in (verdict, *document.blocks)))


def lines(block: model.Block, width: int) -> list[Line]:
    match block:
        case model.Paragraph(phrases, hang):
            filled = fill(_words(phrases), width - hang)
            return filled[:1] + hanging(Span(" " * hang), filled[1:]) if hang else filled
        case model.FactList(facts):
            return fact_lines(facts, width)
        case model.BulletList(blocks) | model.Table(compact=blocks):
            return _stacked(blocks, width)
        case model.CodeBlock(code):  # not wrapped, so that it can be pasted
            return [[Span(_INDENT + line, Tone.CODE)] for line in code]
        case model.Preformatted():
            return block.lines(width)
        case model.Tree(root, legend):
            keys = "   ".join(f"{marker.ascii} {marker.word}" for marker in legend)
            return [*_tree(root, 0, width), [], [Span(keys, Tone.MUTED)]]
        case model.Section(_, blocks, label, tone):
            return _labelled(label, tone, blocks, width) if label else _stacked(blocks, width)
        case model.Field(label, blocks):
            return _labelled(label, Tone.LABEL, blocks, width)
        case model.Figure() | model.Collapsed():
            return []


def _stacked(blocks: Iterable[model.Block], width: int) -> list[Line]:
    return [line for block in blocks for line in lines(block, width)]


def _labelled(label: str, tone: Tone, blocks: Sequence[model.Block], width: int) -> list[Line]:
    lead = margin(label, tone)
    return hanging(lead, _stacked(blocks, width - len(lead.text)))


def _words(phrases: Iterable[model.Phrase]) -> list[Line]:
    """The pieces between which a line may end. Phrases with no space between them share one."""
    found: list[Line] = []
    is_in_word = False
    for phrase in phrases:
        text = f"`{phrase.text}`" if phrase.tone is Tone.CODE else phrase.text
        tone = phrase.tone
        own = words(text, tone, phrase.unbroken) if phrase.wraps else [[Span(text, tone)]]
        if is_in_word and not (phrase.wraps and text[0].isspace()):
            found[-1] += own.pop(0)
        found += own
        is_in_word = not (phrase.wraps and text[-1].isspace())
    return found


def _tree(item: model.TreeItem, depth: int, width: int) -> Iterator[Line]:
    indent = Span(_INDENT * depth)
    if item.marker is None:
        yield [indent, Span(f"  {item.label}", Tone.MUTED)]
        return
    yield [indent, Span(f"{item.marker.ascii} {item.label}"), Span(item.remark, Tone.MUTED)]
    inset = _INDENT * (depth + 2)
    room = max(_NARROWEST_DETAILS, width - len(inset))
    yield from hanging(Span(inset), _stacked(item.details, room))
    for child in item.children:
        yield from _tree(child, depth + 1, width)
