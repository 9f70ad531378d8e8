"""A result is worded in report/ alone, and every code has its words there."""

import ast
import re
from pathlib import Path

import pytest

import tracetui
from tracetui.comparison.live import Obstacle
from tracetui.diagnose.fingerprint import RULES
from tracetui.diagnose.hazards import CATALOGUE, Remedy
from tracetui.diagnose.result import Circumstance
from tracetui.job.guarantees import REQUIREMENTS
from tracetui.report.against import OBSTACLES
from tracetui.report.guarantees import CONDITIONS, REQUIREMENT_WORDS, wanted
from tracetui.report.hazards import HAZARDS
from tracetui.report.settings import CIRCUMSTANCES, EFFECTS

PACKAGE = Path(tracetui.__file__).parent
WORD = re.compile(r"(?:^| )[A-Za-z']+(?=[,.:;]?(?: |$))")


def sentences(node):
    """The strings of three words or more, outside docstrings and `raise`."""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or isinstance(node, ast.Raise):
        return []
    if isinstance(node, ast.Constant | ast.JoinedStr):
        parts = getattr(node, "values", [node])
        text = "".join(str(each.value) if isinstance(each, ast.Constant) else "_" for each in parts)
        if len(WORD.findall(text)) >= 3:
            return [text]
    return [text for child in ast.iter_child_nodes(node) for text in sentences(child)]


def test_a_sentence_is_told_from_a_code_or_an_error():
    source = """
"A docstring is none."
keys = "env.*_DIR git.* loader#*", "cpu-index-put"
raise ValueError(f"{name} is no trace")
say(f"{name} differs at step {step}", "It adds with atomics.")
"""
    assert sentences(ast.parse(source)) == ["_ differs at step _", "It adds with atomics."]


@pytest.mark.parametrize("pattern", ["comparison/**/*.py", "diagnose/**/*.py", "job/guarantees.py"])
def test_what_works_a_result_out_holds_no_sentence(pattern):
    found = {file: sentences(ast.parse(file.read_text("utf-8"))) for file in PACKAGE.glob(pattern)}
    assert found
    assert {file: texts for file, texts in found.items() if texts} == {}


def test_every_code_has_its_words_and_no_words_are_spare():
    assert sorted(HAZARDS) == sorted(each.id for each in CATALOGUE)
    assert sorted(REQUIREMENT_WORDS) == sorted(each.id for each in REQUIREMENTS)
    assert set(CONDITIONS) == {each.when.id for each in REQUIREMENTS}
    assert set(EFFECTS) == {each.effect for each in RULES}
    assert set(CIRCUMSTANCES) == set(Circumstance)
    assert set(OBSTACLES) == set(Obstacle)


def test_the_words_that_a_row_calls_for_are_there():
    assert [each.id for each in REQUIREMENTS if not wanted(each)] == []
    unfixed = [each for each in CATALOGUE if each.remedy in (Remedy.RAISES, Remedy.NONE)]
    assert [each.id for each in unfixed if not HAZARDS[each.id].instead] == []
