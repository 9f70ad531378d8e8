"""Which changed lines lie on a path, given the lines that ran on it."""

from pathlib import Path

from tracetui.commands.bisect.lines import changed_lines
from tracetui.commands.bisect.repository import Repository
from tracetui.report.bisection import Relation

MODEL = """\
class Block:
    def __init__(self, config):
        self.scale = config["temperature"]
        self.title = "one"

    def forward(self, x):
        print("one")
        return norm(
            x * self.scale,
            eps=1e-5,
        )
"""


def test_the_origins_statement_comes_before_what_it_reads_and_the_rest_is_left_out(project):
    settings = "temperature: 1\nlog_every: 1\n"
    old = project.commit("Start", {"src/a model.py": MODEL, "run.yaml": settings, "NEWS": "x = 1"})
    changed = "# A comment\n" + MODEL.replace("one", "two").replace("1e-5", "1e-3")
    files = {"src/a model.py": changed, "run.yaml": settings.replace("1", "2"), "NEWS": "x = 2"}
    new = project.commit("Change", files)
    ran = [{"a model.py:8": Relation.ORIGIN}, {"/tree/src/a model.py:9": Relation.ORIGIN}]
    lines = changed_lines(Repository(), (old, new), Path("/tree"), ran, set())
    assert [(at.file, at.line, at.is_added, at.text.strip(), at.relation) for at in lines] == [
        ("src/a model.py", 10, False, "eps=1e-5,", Relation.ORIGIN),
        ("src/a model.py", 11, True, "eps=1e-3,", Relation.ORIGIN),
        ("run.yaml", 1, False, "temperature: 1", Relation.NAME),
        ("run.yaml", 1, True, "temperature: 2", Relation.NAME),
    ]
