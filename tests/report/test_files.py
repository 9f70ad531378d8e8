import errno
import os
from dataclasses import replace
from pathlib import Path

import pytest

from tracetui.report.export import ExportError, FileInTheWayError, format_for, render, write


@pytest.mark.parametrize(
    ("path", "format"),
    [
        ("-", "text"),
        ("runs.d/summary", "text"),
        ("a.TXT", "text"),
        ("a.text", "text"),
        ("a.log", "text"),
        ("a.Md", "md"),
        ("a.markdown", "md"),
        ("a.trace.JSON", "json"),
        ("a.html", "html"),
    ],
)
def test_the_suffix_chooses_the_format(path, format):
    assert format_for(path) == format


def test_an_unknown_suffix_or_format_names_the_choices(diverged):
    with pytest.raises(ExportError, match=r"a\.pdf.*\.txt, \.md, \.json or \.html.*--format"):
        format_for("a.pdf")
    with pytest.raises(ExportError, match="text, md, json"):
        render(diverged, "pdf")


def test_a_file_is_utf8_even_when_a_name_is_not(diverged, tmp_path):
    write(replace(diverged, headline="Größe \udcff"), tmp_path / "out", "text", force=False)
    assert "Größe \\udcff" in (tmp_path / "out").read_text("utf-8")


def test_an_existing_file_is_kept_without_force(diverged, tmp_path):
    path = tmp_path / "out.md"
    path.write_text("mine")
    with pytest.raises(FileInTheWayError, match="--force"):
        write(diverged, path, "md", force=False)
    assert path.read_text() == "mine"


def test_force_replaces_a_file_and_keeps_its_mode_and_its_link(diverged, tmp_path):
    path, link = tmp_path / "out.md", tmp_path / "link.md"
    path.write_text("mine")
    path.chmod(0o640)
    link.symlink_to(path)
    write(diverged, link, "md", force=True)
    assert path.read_text() == render(diverged, "md")
    assert path.stat().st_mode & 0o777 == 0o640
    assert link.is_symlink()


def test_a_full_disk_leaves_the_old_file_whole(diverged, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "out.md"
    path.write_text("mine")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ExportError, match="No space left on device"):
        write(diverged, path, "md", force=True)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("out.md", "mine")]


def test_not_even_force_overwrites_a_trace_being_read(diverged, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("b.trace").write_text("days of training")
    with pytest.raises(ExportError, match="is a trace"):
        write(diverged, tmp_path / "b.trace", "text", force=True)
    assert Path("b.trace").read_text() == "days of training"


@pytest.mark.parametrize("name", ["missing/out", ".", "no\nsuch/out", "nul\0", "x" * 300])
def test_a_failure_is_one_line(diverged, tmp_path, name):
    with pytest.raises(ExportError, match=r"\Acannot write [^\n]+: [^\n]+\Z"):
        write(diverged, tmp_path / name, "text", force=True)


@pytest.mark.parametrize("name", ["-", "/dev/stdout", "/dev/fd/1"])
def test_standard_output_works_when_it_is_a_file(diverged, capfd, name):
    os.write(1, b"before\n")
    write(diverged, Path(name), "json", force=False)
    assert capfd.readouterr().out == "before\n" + render(diverged, "json")


def test_a_named_pipe_is_written_to_and_not_replaced(diverged, tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(diverged, path, "text", force=True)
        assert reader.read() == render(diverged, "text")
