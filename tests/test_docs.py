"""The manual's links lead somewhere, the files that it names exist, and its tables are current."""

import re
from pathlib import Path

import pytest

from docs.tables import filled
from tracetui.comparison.equivalence.result import DoubtCode, Pattern
from tracetui.comparison.result import RemarkCode
from tracetui.report.equivalence.doubts import DOUBTS
from tracetui.report.equivalence.patterns import PATTERNS
from tracetui.report.hunt import HuntNote

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "samples" / "README.md", *MANUAL]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))


def anchors(page):
    """As GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@every_page
def test_every_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


@every_page
def test_every_path_into_the_repository_exists(page):
    folders = "benchmarks|docs|recorder|samples|tests|tracetui"
    paths = re.findall(rf"(?<![\w/])(?:{folders})/[\w/.-]*[\w/]", page.read_text("utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert {page.relative_to(ROOT).as_posix() for page in MANUAL} <= set(links(ROOT / "README.md"))


@every_page
def test_the_tables_that_the_code_defines_are_current(page):
    text = page.read_text("utf-8")
    assert text == filled(text), "run `python docs/tables.py`"


def test_every_code_has_a_meaning_and_no_other_is_listed():
    page = (ROOT / "docs" / "reference" / "codes.md").read_text("utf-8")
    listed = re.findall(r"^\| `([a-z-]+)` \|", page.partition("## Cause rules")[0], re.MULTILINE)
    assert sorted(listed) == sorted(each.value for each in (*RemarkCode, *HuntNote))


def test_every_pattern_and_doubt_of_the_equivalent_guarantee_has_its_words():
    page = (ROOT / "docs" / "reference" / "equivalence.md").read_text("utf-8")
    listed = set(re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE))
    assert {each.value for each in (*Pattern, *DoubtCode)} <= listed
    assert (set(PATTERNS), set(DOUBTS)) == (set(Pattern), set(DoubtCode))


def test_the_types_on_a_tensors_way_are_where_the_architecture_page_says():
    page = (ROOT / "docs" / "contributing" / "architecture.md").read_text("utf-8")
    types = re.findall(r"^\| \d+ \| `(\w+)` \| `(.*?)` \|", page, re.MULTILINE)
    assert types
    for name, path in types:
        assert re.search(rf"^class {name}\b", (ROOT / path).read_text("utf-8"), re.MULTILINE), name
