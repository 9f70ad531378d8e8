"""`tracetui.compare` and `tracetui.assert_identical`."""

import os
from collections.abc import Iterable
from typing import cast

from tracetui.comparison.result import Verdict
from tracetui.job.traces import open_trace
from tracetui.report import export
from tracetui.report.comparison import Comparison
from tracetui.trace.metadata import checked_guarantee
from tracetui.trace.window import window_of

from .summary import GuaranteeName, Summary

TracePath = str | os.PathLike[str]
Steps = str | int | range | tuple[int, int | None]


def compare(
    a: TracePath,
    b: TracePath,
    *,
    steps: Steps | None = None,
    ignore: str | Iterable[str] = (),
    guarantee: GuaranteeName | None = None,
    verify: bool = False,
) -> Summary:
    """Compare two traces, and return what `tracetui A B --format json` prints, parsed.

    The keywords are that command's flags. Raises `tracetui.TraceError` if a trace cannot be
    opened. One that is damaged or cut short gives the verdict `inconclusive` instead.
    """
    comparison = _compare(a, b, steps, ignore, guarantee, verify)
    return cast(Summary, export.json_summary(comparison.summary))


def assert_identical(
    a: TracePath,
    b: TracePath,
    *,
    steps: Steps | None = None,
    ignore: str | Iterable[str] = (),
    guarantee: GuaranteeName | None = None,
    verify: bool = False,
) -> None:
    """Raise AssertionError, with the text summary, unless the runs are proven identical."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    comparison = _compare(a, b, steps, ignore, guarantee, verify)
    if comparison.summary.verdict is not Verdict.IDENTICAL:
        raise AssertionError(export.render(comparison.summary, "text", comparison=comparison))


def _compare(
    a: TracePath,
    b: TracePath,
    steps: Steps | None,
    ignore: str | Iterable[str],
    guarantee: GuaranteeName | None,
    verify: bool,
) -> Comparison:
    window = window_of(steps)
    promised = None if guarantee is None else checked_guarantee(guarantee)
    globs = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(glob, str) and glob for glob in globs):
        raise ValueError(f"ignore takes names or globs, such as 'blocks.*.norm', not {globs!r}")
    ours, theirs = (open_trace(os.fsdecode(path)) for path in (a, b))
    return Comparison(ours, theirs, steps=window, ignore=globs, guarantee=promised, verify=verify)
