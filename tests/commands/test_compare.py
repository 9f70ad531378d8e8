import json
import os
from pathlib import Path

import pexpect
import pytest


@pytest.mark.parametrize(
    ("name", "verdict", "code"),
    [("identical", "identical", 0), ("bit-flip", "diverged", 1), ("healed", "diverged", 1)],
)
def test_the_exit_code_is_the_verdict(call, pair, name, verdict, code):
    outcome = call(*pair(name), "--export", "-", "--format", "json")
    assert (json.loads(outcome.out)["verdict"], outcome.code, outcome.err) == (verdict, code, "")


def test_one_trace_alone_is_inconclusive(call, pair):
    outcome = call(pair("identical")[0], "--format", "json")
    assert (json.loads(outcome.out)["verdict"], outcome.code) == ("inconclusive", 3)


def test_without_a_terminal_the_text_summary_is_printed(call, pair):
    outcome = call(*pair("bit-flip"))
    assert "blocks.1.attn" in outcome.out
    assert outcome == call("a.trace", "--format", "text", "b.trace")


def test_steps_narrow_the_comparison(call, pair):
    assert call(*pair("bit-flip"), "--steps", ":3", "--verify").code == 0


def test_ignore_waives_differences(call, write_trace):
    traces = write_trace("a", digests=[1]), write_trace("b", digests=[2])
    assert call(*traces).code == 1
    assert call(*traces, "--ignore", "other", "--ignore", "head*").code == 0


@pytest.mark.parametrize("content", [None, b"", b"import torch\n" * 20])
def test_what_is_not_a_trace_is_refused_by_name(call, write_trace, content):
    if content is not None:
        Path("b.trace").write_bytes(content)
    assert "b.trace" in call(write_trace("a.trace"), "b.trace").error


def test_an_export_takes_its_format_from_the_suffix_and_says_where_it_went(call, pair):
    outcome = call(*pair("bit-flip"), "--export", "out.json")
    headline = json.loads(Path("out.json").read_text())["headline"]
    assert (outcome.code, outcome.out) == (1, f"{headline}\nWrote out.json\n")
    assert "--format" in call("a.trace", "b.trace", "--export", "out.pdf").error


def test_an_export_replaces_a_file_only_by_force(call, pair):
    Path("out.md").write_text("mine")
    assert "--force" in call(*pair("rng"), "--export", "out.md").error
    assert Path("out.md").read_text() == "mine"
    assert call("a.trace", "b.trace", "--export", "out.md", "--force").code == 1
    assert Path("out.md").read_text() != "mine"


@pytest.mark.parametrize("target", ["a.trace", "link.txt", "ranks/rank-00001.trace"])
def test_an_export_never_replaces_a_trace(call, write_trace, target):
    Path("link.txt").symlink_to(write_trace("a.trace"))
    for rank in range(2):
        write_trace("ranks", rank=rank, world_size=2)
    before = Path(target).read_bytes()
    outcome = call("a.trace", "ranks", "--export", target, "--format", "text", "--force")
    assert "is a trace" in outcome.error
    assert Path(target).read_bytes() == before


def test_a_closed_pipe_leaves_the_verdict_as_the_exit_code(spawn, pair):
    reader, writer = os.pipe()
    os.close(reader)
    outcome = spawn(*pair("identical"), stdout=writer, env={"PYTHONUNBUFFERED": ""})
    os.close(writer)
    assert (outcome.code, outcome.err) == (0, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error_and_not_a_verdict(spawn, pair):
    with open("/dev/full", "w") as full:
        outcome = spawn(*pair("bit-flip"), stdout=full, env={"PYTHONUNBUFFERED": ""})
        assert spawn("missing.trace", stderr=full, env={"PYTHONUNBUFFERED": ""}).code == 2
    assert outcome.code == 2
    assert outcome.err == "tracetui: cannot write to standard output: No space left on device\n"


def test_an_ascii_locale_escapes_what_it_cannot_print(spawn, write_trace):
    trace = write_trace("模型.trace")
    outcome = spawn(trace, trace, env={"PYTHONIOENCODING": "ascii"})
    assert (outcome.code, outcome.err) == (0, "")
    assert "\\u6a21" in outcome.out


@pytest.mark.parametrize(
    ("term", "options", "opens"),
    [("xterm", [], True), ("dumb", [], False), ("xterm", ["--format", "text"], False)],
)
def test_the_ui_opens_on_a_capable_terminal_only(program, call, pair, term, options, opens):
    headline = json.loads(call(*pair("bit-flip"), "--format", "json").out)["headline"]
    arguments = [*program[1:], "a.trace", "b.trace", *options]
    child = pexpect.spawn(program[0], arguments, env={**os.environ, "TERM": term}, timeout=120)
    with child:
        alternate_screen = child.expect_exact([b"\x1b[?1049h", pexpect.EOF]) == 0
        if alternate_screen:
            child.expect_exact(b"blocks.1.attn")
            child.send("q")
            child.expect_exact(b"\x1b[?1049l")
            child.expect(pexpect.EOF)
            assert headline in child.before.decode()
        assert (alternate_screen, child.wait()) == (opens, 1)
