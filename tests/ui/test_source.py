import os
import time
from pathlib import Path

import pytest

from tests.ui.made_runs import Run
from tracetui.job.secrets import short_hash
from tracetui.job.traces import open_trace
from tracetui.report.lines import plain
from tracetui.ui.pane.source import source_lines

CODE = b"class B:\n    def forward(self, x):\n\t\treturn x @ self.w  # [b]\x1b[31m\n    \x0c\nend\n"


@pytest.fixture
def shown(runs):
    def shown(source, **options):
        trace = open_trace(Run(f"{time.time_ns()}.trace", **options).train(1).finish()).ranks[0]
        return [plain(line) for line in source_lines(source, trace, 100, 1)]

    return shown


def test_the_line_is_shown_among_its_neighbours_as_plain_text(shown):
    Path("model.py").write_bytes(CODE)
    assert shown("model.py:3", settings={"code.script": short_hash(CODE)}) == [
        "Source    model.py:3",
        "      2 │ def forward(self, x):",
        "    ▸ 3 │     return x @ self.w  # [b]\\x1b[31m",
        "      4 │ \\x0c",
    ]


@pytest.mark.parametrize(
    ("source", "options", "warning"),
    [
        ("model.py:3", {"settings": {"code.model": short_hash(b"")}}, "not as the run saw it"),
        ("model.py:3", {"started": 1.0}, "newer than the run"),
        ("model.py:6", {}, "the file has changed"),
    ],
)
def test_a_file_that_may_have_changed_says_so(shown, source, options, warning):
    Path("model.py").write_bytes(CODE)
    assert warning in shown(source, **options)[0]


@pytest.mark.parametrize(
    "source",
    [
        *("notes.txt:1", "link.py:1", "pipe.py:1", "folder.py:1", "huge.py:1", "coded.py:1"),
        *("gone.py:1", "a\0.py:1", "x" * 5000 + ".py:1", "<string>:1", "no line"),
    ],
    ids=lambda source: repr(source[:12]),
)
def test_only_a_python_file_of_modest_size_is_read(shown, source):
    Path("notes.txt").write_text("private")
    Path("link.py").symlink_to("notes.txt")
    os.mkfifo("pipe.py")
    os.mkdir("folder.py")
    Path("huge.py").write_bytes(b"#\n" * (1 << 20))
    Path("coded.py").write_text("# coding: rot13\n")
    assert shown(source) == [f"Source    {source}"]
