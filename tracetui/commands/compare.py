"""`tracetui A B` and `tracetui A`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from tracetui import export
from tracetui.diff.comparison import Comparison
from tracetui.diff.result import Summary, Verdict
from tracetui.store.names import peek_header
from tracetui.store.text import clean
from tracetui.store.trace import open_trace
from tracetui.store.version import VERSION

from .console import emit, is_interactive
from .exits import CommandError, Exit
from .parsing import Parser, nonempty, one_of, window

EXIT_CODES = {
    Verdict.IDENTICAL: Exit.OK,
    Verdict.DIVERGED: Exit.DIVERGED,
    Verdict.INCONCLUSIVE: Exit.INCONCLUSIVE,
}

USAGE = """\
tracetui A [B] [options]
       tracetui record -o TRACE [options] -- COMMAND...
       tracetui repro TRACE -o DIR
       tracetui dump TRACE [--steps FROM:TO]
       tracetui demo"""

DESCRIPTION = """\
Find the step, layer and op where two PyTorch training runs stop being
bit-identical. On a terminal the traces open in a browser of steps, layers and
ops; otherwise the summary is printed.

commands (each has its own --help):
  record    run a training command, unmodified, and write its trace
  repro     write a standalone script for an op that record --replay caught
  dump      print every record of a trace as JSON lines
  demo      record two small runs that diverge, and open them"""

EPILOG = """\
examples:
  tracetui record -o a.trace -- python train.py
  tracetui record -o b.trace -- python train.py
  tracetui a.trace b.trace
  tracetui a.trace b.trace --export divergence.md
  tracetui a.trace b.trace --format json --steps 100:110

exit codes: 0 identical, 1 diverged, 2 error, 3 inconclusive"""


def parse(arguments: Sequence[str]) -> Namespace:
    parser = Parser("tracetui", USAGE, DESCRIPTION, EPILOG)
    add = parser.add_argument
    add("a", metavar="A", nargs="?", type=nonempty, help="a trace: a file, or a folder of ranks")
    add("b", metavar="B", nargs="?", type=nonempty, help="the trace to compare it with")
    add(
        "--export",
        metavar="FILE",
        type=nonempty,
        help="write the summary and open nothing; the suffix gives the format, and - is stdout",
    )
    add(
        "--format",
        metavar="|".join(export.FORMATS),
        type=one_of(list(export.FORMATS)),
        help="the summary's format; without --export, print it",
    )
    add("--steps", metavar="FROM:TO", type=window, help="compare these steps only; TO is left out")
    add(
        "--ignore",
        metavar="GLOB",
        type=nonempty,
        action="append",
        default=[],
        help="waive differences in what has a matching name; may be repeated",
    )
    add("--verify", action="store_true", help="read and check every step, equal ones too")
    add("--force", action="store_true", help="let --export replace an existing file")
    add("--version", action="version", version=f"tracetui {VERSION}")
    options = parser.parse(arguments)
    if options.a is None:
        parser.error("name one or two traces, or try 'tracetui demo'")
    return options


def run(options: Namespace) -> int:
    try:
        return EXIT_CODES[_compare(options).verdict]
    except export.ExportError as error:
        raise CommandError(str(error)) from None


def show(comparison: Comparison) -> None:
    """Open the UI, or print the summary where there is no terminal."""
    if not is_interactive():
        emit(export.render(comparison.summary, "text"))
        return
    from tracetui import ui

    ui.run(comparison)
    emit(comparison.summary.headline + "\n")


def _compare(options: Namespace) -> Summary:
    target = None if options.export in (None, "-", "/dev/stdout") else Path(options.export)
    if target and target.is_file() and peek_header(target):
        raise CommandError(f"{target} is a trace: export to another file")
    format = options.format or (export.format_for(options.export) if target else "text")
    comparison = Comparison(
        open_trace(options.a),
        None if options.b is None else open_trace(options.b),
        steps=options.steps,
        ignore=options.ignore,
        verify=options.verify,
    )
    summary = comparison.summary
    if target:
        export.write(summary, target, format, force=options.force)
        emit(f"{summary.headline}\nWrote {clean(options.export)}\n")
    elif options.export or options.format:
        emit(export.render(summary, format))
    else:
        show(comparison)
    return summary
