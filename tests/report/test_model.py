"""The three back ends, on documents that come from no summary."""

import pytest

from tracetui.report.export import html, markdown, model, text
from tracetui.report.export.model import Phrase, literal, paragraph
from tracetui.report.lines import Span, Tone, plain

BACK_ENDS = pytest.mark.parametrize("back_end", [text, markdown, html], ids=["text", "md", "html"])
STAR = model.Marker("star", "*", "●", "starred")


def document(*blocks):
    return model.Document("fine", Tone.GOOD, Phrase("A headline."), blocks)


@BACK_ENDS
@pytest.mark.parametrize(
    "block",
    [
        paragraph("before ", literal("needle")),
        model.FactList([("name", "needle")]),
        model.BulletList([paragraph("needle")]),
        model.CodeBlock(["needle"]),
        model.Preformatted(lambda width: [[Span("needle")]]),
        model.Table(["Heading"], [[paragraph("needle")]], compact=[paragraph("needle")]),
        model.Tree(model.TreeItem(STAR, "root", children=[model.TreeItem(STAR, "needle")]), [STAR]),
        model.Section("Title", [paragraph("needle")], "Label"),
        model.Field("Label", [paragraph("needle")]),
    ],
    ids=lambda block: type(block).__name__,
)
def test_every_back_end_shows_a_block_once(back_end, block):
    assert back_end.render(document(block)).count("needle") == 1


@BACK_ENDS
def test_a_section_of_empty_blocks_leaves_no_title_or_label(back_end):
    empty = [paragraph(""), model.FactList([]), model.BulletList([]), model.CodeBlock([])]
    empty += [model.Table(["Heading"], []), model.Collapsed("Folded", [paragraph()])]
    section = model.Section("Title", empty, "Label")
    assert back_end.render(document(section)) == back_end.render(document())


def test_text_keeps_a_literal_whole_and_joined_to_its_punctuation():
    sentence = paragraph("one two (", literal("a long name"), "), three four", hang=2)
    assert [plain(line) for line in text.lines(sentence, 12)] == [
        "one two",
        "  (a long name),",
        "  three four",
    ]


@pytest.mark.parametrize(("back_end", "shown"), [(markdown, 40), (html, 100)], ids=["md", "html"])
def test_a_long_table_says_how_many_rows_it_leaves_out(back_end, shown):
    source = back_end.render(document(model.Table(["Heading"], [[paragraph("needle")]] * 150)))
    assert source.count("needle") == shown
    assert f"... and {150 - shown} more." in source
