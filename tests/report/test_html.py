import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from tests.scripted_runs import Script
from tracetui.comparison.result import RankRole
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.export import FORMATS, render, write
from tracetui.report.summary import RankRow, SettingRow
from tracetui.trace.text import clean

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
ODD_NAMES = ["[bold]x[/]", "<script>", '"><img>', "\x1b[31mx\x07", "```|`", "a\nb&amp;"]


class Page(HTMLParser):
    """Fails on a tag that is closed out of order."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self._open = [], "", []
        self.feed(source)
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._open += [tag] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.text += data * ("style" not in self._open)

    def named(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def page_of(comparison):
    return render(comparison.summary, "html", comparison=comparison)


def named_everywhere(directory, name):
    """Real traces with a layer of this name, and the name in what no reader has cleaned."""
    comparison = Script(layers=("first", name), layer=1, ranks=2).compare(directory)
    summary = comparison.summary
    comparison.summary = replace(
        summary,
        cause=replace(summary.cause, evidence=name, fix="Fix it.", snippet=name.replace("\n", " ")),
        runs=tuple(replace(run, path=name, command=name) for run in summary.runs),
        fingerprint=(SettingRow(name, name, 1, why=name),),
        ranks=(RankRow((0, 1), RankRole.ORIGIN, (name,), name),),
        spread=name,
    )
    return comparison


def test_the_page_holds_the_plots_and_the_tree_and_fetches_nothing(bit_flip):
    source = page_of(bit_flip)
    page = Page(source)
    assert bit_flip.summary.headline in page.text
    assert len(page.named("svg")) == 2
    assert {"a", "b"} <= {each["class"] for each in page.named("path")}
    opened = sum("open" in each for each in page.named("details"))
    assert 5 <= opened < 10 < len(page.named("details"))
    assert not page.named("script")
    assert not re.search(r"\b(src|href)=|url\(|@import", source)


def test_a_summary_alone_gives_a_page_without_pictures(full):
    page = Page(render(full, "html"))
    assert not page.named("svg")
    for text in (
        full.cause.snippet,
        "0-4, 6-1023",
        "1 harmless difference",
        "tracetui record -o a",
    ):
        assert text in page.text


def test_problems_come_once_and_before_every_other_section(full):
    source = render(replace(full, problems=("It is cut short.",)), "html")
    assert re.findall("<h2>(.*?)</h2>", source)[:2] == ["Problems", "Origin"]
    assert source.count("It is cut short.") == 1


def test_only_the_page_cuts_a_long_list_of_kernels(full):
    kernels = tuple(f"needle{number}" for number in range(50))
    summary = replace(full, first=replace(full.first, kernels=kernels))
    source = render(summary, "html")
    assert source.count("needle") == 12
    assert "and 38 more" in source
    assert render(summary, "text").count("needle") == 50


@pytest.mark.parametrize(
    "script",
    [
        Script(parts=None),
        Script(steps=range(1), parts=0),
        Script(b_steps=range(20, 24)),
        Script(losses=lambda step: []),
        Script(losses=lambda step: [[0.0, float("nan"), float("inf")][step % 3]], loss_differs=[6]),
    ],
    ids=["identical", "one step", "no step in common", "no loss", "odd losses"],
)
def test_awkward_runs_still_give_sound_pictures(tmp_path, script):
    a, b = map(open_trace, script.write(tmp_path))
    for comparison in (Comparison(a, b), Comparison(a)):
        page = Page(page_of(comparison))
        assert page.named("svg")
        values = [value for _, each in page.tags for value in each.values()]
        assert not any(re.search(r"nan|inf\b", value) for value in values)


def test_a_longer_run_gives_no_larger_page_and_says_that_it_samples(tmp_path):
    sources = []
    for steps in (400, 1600):
        script = Script(range(steps), steps // 2, 0, ("only",), loss_differs=range(steps))
        sources.append(page_of(script.compare(tmp_path / str(steps))))
    assert len(sources[1]) < 1.1 * len(sources[0])
    assert "The plots show one step in 8." in sources[1]
    assert "Around the origin" in sources[1]


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_name_from_a_trace_is_plain_text_in_every_export(tmp_path, name):
    def exports(name, folder):
        comparison = named_everywhere(tmp_path / folder, name)
        return [
            {f: render(comparison.summary, f, comparison=comparison, node=node) for f in FORMATS}
            for node in (None, comparison.tree(4, 0))
        ]

    markdown = MarkdownIt("commonmark").enable("table")
    for odd, usual in zip(exports(name, "odd"), exports("usual", "usual"), strict=True):
        assert not re.search(r"[\x00-\x09\x0b-\x1f]", "".join(odd.values()))
        assert clean(name) in odd["text"]
        for format, as_html in (("html", str), ("md", markdown.render)):
            page, expected = Page(as_html(odd[format])), Page(as_html(usual[format]))
            assert [tag for tag, _ in page.tags] == [tag for tag, _ in expected.tags]
            assert page.text.count(clean(name)) >= 2


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")
def test_a_real_browser_draws_the_page_in_light_and_dark(tmp_path):
    comparison = named_everywhere(tmp_path, "<script>document.title='ran'</script>")
    write(comparison.summary, tmp_path / "page.html", "html", force=False, comparison=comparison)

    def browse(*options):
        quiet = ["background-networking", "component-update", "gpu", "quic", "sync"]
        command = [BROWSER, "--headless", "--no-first-run", f"--user-data-dir={tmp_path}/profile"]
        command += [f"--disable-{each}" for each in quiet]
        command += [
            "--host-resolver-rules=MAP * ~NOTFOUND",
            *["--no-sandbox"] * (os.geteuid() == 0),
        ]
        url = (tmp_path / "page.html").as_uri()
        done = subprocess.run(
            [*command, *options, url], capture_output=True, timeout=100, check=True
        )
        return done.stdout.decode()

    shots = tmp_path / "light.png", tmp_path / "dark.png"
    parsed = Page(browse("--dump-dom", f"--screenshot={shots[0]}"))
    browse("--blink-settings=preferredColorScheme=0", f"--screenshot={shots[1]}")
    assert [tag for tag, _ in parsed.tags] == [tag for tag, _ in Page(page_of(comparison)).tags]
    assert "<script>document.title='ran'</script>" in parsed.text
    light, dark = (shot.read_bytes() for shot in shots)
    assert light != dark
    assert min(len(light), len(dark)) > 10_000  # a blank page packs into far less
