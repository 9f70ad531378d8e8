"""The lines around the tree and the pane: rules, titles, key hints and progress."""

from collections.abc import Sequence
from itertools import pairwise
from os.path import basename, dirname

from rich.cells import cell_len

from tracetui.report.lines import Line, Span, Tone, plain
from tracetui.report.summary import Summary

from .fitting import clip, shorten
from .glyphs import ELLIPSIS, PATH
from .jobs import Progress
from .tree.entries import Entry
from .tree.run_rows import Ranks, Steps
from .tree.step_rows import Fold

_BAR = 20


def rule(title: Line, hint: str, width: int, *, focused: bool) -> list[Line]:
    """A title over a panel. The panel that has the keys gets the heavy line."""
    bar, tone = ("━", Tone.LABEL) if focused else ("─", Tone.MUTED)
    hint = f" {hint} " if hint else ""
    gap = max(0, width - cell_len(plain(title)) - len(hint) - 4)
    line = [Span(f"{bar} ", tone), *title, Span(f" {bar * gap}", tone)]
    line += [Span(hint, Tone.MUTED), Span(bar, tone)]
    return [line if cell_len(plain(line)) <= width else [Span(bar * width, tone)]]


def title_room(hint: str, width: int) -> int:
    return width - len(hint) - 7


def runs_title(summary: Summary, room: int) -> Line:
    paths = [run.path for run in summary.runs]
    if len(paths) == 1:
        return [Span(_path_end(paths[0], room))]
    half = (room - len("A   B ")) // 2
    a, b = (_path_end(path, half) for path in paths)
    if a == b and paths[0] != paths[1]:  # run-1/out/x.trace and run-2/out/x.trace
        while basename(paths[0]) == basename(paths[1]) != "":
            paths = [dirname(path) for path in paths]
        a, b = (f"{_path_end(path, half - 2)}/{ELLIPSIS}" for path in paths)
    return [Span("A ", Tone.LABEL), Span(f"{a}  "), Span("B ", Tone.LABEL), Span(b)]


def path_title(entry: Entry | None, room: int) -> Line:
    """The way to a row, without the layers that the next one's dotted name implies."""
    if entry is None:
        return [Span("summary", Tone.STRONG)]
    if entry.is_kernel and entry.parent:
        return [Span(clip(f"{entry.parent.label}{PATH}{entry.label}", room), Tone.STRONG)]
    above = [each.label for each in entry.lineage()[:-1] if not _stands_for_several(each)]
    names = [
        name for name, inner in pairwise([*above, entry.label]) if not inner.startswith(f"{name}.")
    ]
    lead = "".join(name + PATH for name in names[:2])
    rest = PATH.join([*names[2:], entry.label])
    return [Span(shorten(lead + shorten(rest, max(room - len(lead), 12)), room), Tone.STRONG)]


def hints(pairs: Sequence[tuple[str, str]], width: int) -> list[Line]:
    """Keys and what they do. The last two always stay; others go, from the right, to fit."""
    pairs = list(pairs)
    while True:
        line = [
            span
            for index, (key, action) in enumerate(pairs)
            for span in (Span("  " * bool(index) + key, Tone.LABEL), Span(f" {action}"))
        ]
        if len(pairs) <= 2 or len(plain(line)) <= width:
            return [line]
        del pairs[-3]


def progress_line(progress: Progress, keys: Sequence[tuple[str, str]], width: int) -> Line:
    end = [Span("  "), *hints(keys, width)[0]]
    if progress.total:
        share = min(progress.done / progress.total, 1)
        full = int(share * _BAR)
        bar = [Span("━" * full, Tone.LABEL), Span("─" * (_BAR - full), Tone.MUTED)]
        end = [Span("  "), *bar, Span(f" {share:4.0%}"), *end]
    return [Span(clip(progress.work, width - cell_len(plain(end)))), *end]


def _stands_for_several(entry: Entry) -> bool:
    return isinstance(entry, Steps | Fold) or (isinstance(entry, Ranks) and len(entry.ranks) > 1)


def _path_end(path: str, room: int) -> str:
    """As many of the last folders as fit whole."""
    end = shorten(path, room)
    return end if end == path or "/" not in end else ELLIPSIS + end[end.index("/") :]
