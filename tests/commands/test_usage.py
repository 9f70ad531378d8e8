import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tracetui.cli import COMMANDS
from tracetui.commands import dump
from tracetui.trace.version import VERSION

REFERENCE = Path(__file__).parents[2] / "docs" / "reference" / "interface.md"


def test_version(call):
    outcome = call("--version")
    assert (outcome.code, outcome.out) == (0, f"tracetui {VERSION}\n")


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_every_example_in_the_help_parses(call, command):
    outcome = call(*command, "--help")
    assert outcome.code == 0
    assert outcome.out == call("help", *command).out
    examples = re.findall(r"^  tracetui (.*)", outcome.out.replace("\\\n", ""), re.MULTILINE)
    assert examples
    for example in examples:
        words = shlex.split(example.partition("|")[0])
        name = words.pop(0) if words[0] in COMMANDS else "compare"
        import_module(f"tracetui.commands.{name}").parse(words)


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_the_reference_names_every_option(call, command):
    options = set(re.findall(r"^  (?:-\w.*, )?(--[a-z-]+)", call(*command, "-h").out, re.MULTILINE))
    assert "--help" in options
    assert options <= set(re.findall(r"--[a-z-]+", REFERENCE.read_text()))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "name one or two traces"),
        ("recrod -o a -- true", "did you mean 'record'?"),
        ("dmup a", "did you mean 'dump'?"),
        ("diff a b", "traces open with 'tracetui A B'"),
        ("a b --exprot x", "did you mean --export?"),
        ("a b --ver=1", "unknown option --ver"),
        ("a b --format jsno", "did you mean json?"),
        ("a b c", "unrecognized arguments: c"),
        ("a b --steps 5:5", "holds no step"),
        ("a b --steps x", "not a range of steps"),
        ("a ''", "it is empty"),
        ("record -o a --levl step -- true", "did you mean --level?"),
        ("record -o a --level kernal -- true", "did you mean kernel?"),
        ("record -o a --max-steps 0 -- true", "1 or more"),
        ("record -o a --first-step 1.5 -- true", "not a whole number"),
        ("record -o a python train.py --lr 1", "put the command after '--'"),
        ("record -o a --", "no command after '--'"),
        ("record -o - -- true", "cannot go to stdout"),
        ("record -o a --replay --level layer -- true", "--replay needs --level kernel"),
        ("record -o a --keep head --level step -- true", "--keep needs --level layer or kernel"),
        ("record -- true", "-o TRACE"),
        ("dump", "TRACE"),
        ("demo now", "unrecognized arguments: now"),
    ],
)
def test_a_mistake_gets_one_helpful_line(call, tmp_path, arguments, expected):
    assert expected in call(*shlex.split(arguments)).error
    assert not list(tmp_path.iterdir())


def test_a_trace_may_be_named_nearly_like_a_command(call, write_trace):
    assert call(write_trace("records")).code == 3


def test_a_name_cannot_break_the_line_or_reach_the_terminal(call):
    assert "\x1b" not in call("dump", "a\n\x1b[2J.trace").error


def test_a_bug_exits_2_and_shows_its_traceback_only_on_request(call, monkeypatch):
    monkeypatch.setattr(dump, "open_trace", lambda path: 1 / 0)
    outcome = call("dump", "a.trace")
    assert outcome.code == 2
    assert re.fullmatch(r"tracetui: internal error: ZeroDivisionError.*\n", outcome.err)
    monkeypatch.setenv("TRACETUI_DEBUG", "1")
    assert "Traceback" in call("dump", "a.trace").err


@pytest.mark.parametrize("arguments", ["a a", "dump a", "record -o b -- true", "demo --help"])
def test_neither_torch_nor_textual_is_imported_unless_needed(write_trace, arguments):
    write_trace("a")
    code = (
        "import sys; from tracetui.cli import main; code = main();"
        "print(code, {'torch', 'textual', 'recorder'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, *arguments.split()], text=True)
    assert printed.splitlines()[-1] == "0 set()"
