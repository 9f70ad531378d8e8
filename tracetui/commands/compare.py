"""`tracetui A B` and `tracetui A`."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tracetui.comparison.result import Verdict
from tracetui.job.files import peek_header
from tracetui.report import export
from tracetui.report.comparison import Comparison
from tracetui.report.views.following import Feed, Update
from tracetui.trace.metadata import Guarantee
from tracetui.trace.text import clean
from tracetui.trace.version import VERSION

from .console import STANDARD_OUTPUT, CommandError, Exit, StatusLine, emit, is_interactive, say
from .opening import Request
from .parsing import Parser, add_guarantee, add_map, choice, nonempty, path_name, window

EXIT_CODES = {
    Verdict.IDENTICAL: Exit.OK,
    Verdict.EQUIVALENT: Exit.OK,
    Verdict.DIVERGED: Exit.DIVERGED,
    Verdict.INCONCLUSIVE: Exit.INCONCLUSIVE,
}

USAGE = """\
tracetui A [B] [options]
       tracetui record -o TRACE [options] -- COMMAND...
       tracetui level TRACE LEVEL [--steps FROM:TO]
       tracetui hunt [options] -- COMMAND...
       tracetui bisect GOOD BAD [options] -- COMMAND...
       tracetui audit TRACE [--guarantee G]
       tracetui repro TRACE -o DIR
       tracetui dump TRACE [--steps FROM:TO]
       tracetui demo"""

DESCRIPTION = """\
Find the step, layer and op where two PyTorch training runs stop being
bit-identical. On a terminal the traces open in a browser of steps, layers and
ops; otherwise the summary is printed.

commands (each has its own --help):
  record    run a training command, unmodified, and write its trace
  level     raise or lower the level of a job that is being recorded
  hunt      run a command until the step, layer and kernel that diverge are found
  bisect    find the commit that changed the numbers
  audit     say whether one recorded run is set up to be reproduced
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
  tracetui hunt -- python train.py
  tracetui audit a.trace --guarantee cluster
  tracetui a.trace b.trace --follow
  tracetui whole.trace resumed.trace --guarantee resume
  tracetui one.trace eight.trace --guarantee equivalent --noise noise.trace

exit codes: 0 identical or equivalent, 1 diverged, 2 error, 3 inconclusive"""


def parse(arguments: Sequence[str]) -> Namespace:
    parser = Parser("tracetui", USAGE, DESCRIPTION, EPILOG)
    add = parser.add_argument
    add("a", metavar="A", nargs="?", type=path_name, help="a trace: a file, or a folder of ranks")
    add("b", metavar="B", nargs="?", type=path_name, help="the trace to compare it with")
    write = "write the summary and open nothing; the suffix gives the format, and - is stdout"
    add("--export", metavar="FILE", type=path_name, help=write)
    formats = choice(export.FORMATS)
    add("--format", **formats, help="the summary's format; without --export, print it")
    add("--steps", metavar="FROM:TO", type=window, help="compare these steps only; TO is left out")
    waive = "waive differences in what has a matching name; may be repeated"
    add("--ignore", metavar="GLOB", type=nonempty, action="append", default=[], help=waive)
    add_guarantee(parser, "which runs are meant to match; by default, as the traces say")
    noise = "under equivalent: a --jitter recording of either run; may be repeated"
    add("--noise", metavar="TRACE", type=path_name, action="append", default=[], help=noise)
    add_map(parser)
    follow = "wait for runs that are still training, and announce the first divergence"
    add("--follow", action="store_true", help=follow)
    add("--verify", action="store_true", help="read and check every step, equal ones too")
    add("--force", action="store_true", help="let --export replace an existing file")
    add("--version", action="version", version=f"tracetui {VERSION}")
    options = parser.parse(arguments)
    if options.a is None:
        parser.error("name one or two traces, or try 'tracetui demo'")
    return options


def run(options: Namespace) -> int:
    try:
        return EXIT_CODES[_compare(options).comparison.summary.verdict]
    except export.ExportError as error:
        raise CommandError(str(error)) from None


def show(comparison: Comparison) -> None:
    """Open the UI, or print the summary where there is no terminal."""
    if is_interactive():
        _browse(lambda report: iter([Update(comparison)]))
    else:
        emit(export.render(comparison.summary, "text", comparison=comparison))


def _compare(options: Namespace) -> Update:
    target = None if options.export in (None, *STANDARD_OUTPUT) else Path(options.export)
    if target and target.is_file() and peek_header(target):
        raise CommandError(f"{target} is a trace: export to another file")
    if target and options.follow and target.is_file() and not options.force:  # not hours later
        raise CommandError(f"{target} exists: pass --force to overwrite it")
    format = options.format or (export.format_for(options.export) if target else "text")
    paths = [path for path in (options.a, options.b) if path is not None]
    guarantee = options.guarantee and Guarantee(options.guarantee)
    request = Request(paths, options.steps, options.ignore, options.verify, guarantee)
    request = replace(request, noise=options.noise, maps=options.map)
    if is_interactive() and not (options.export or options.format):
        return _browse(request.follow if options.follow else request.once)
    update = _await_verdict(request, follow=options.follow)
    summary = update.comparison.summary
    if target:
        export.write(summary, target, format, force=options.force, comparison=update.comparison)
        emit(f"{summary.headline}\nWrote {clean(options.export)}\n")
    else:
        emit(export.render(summary, format, comparison=update.comparison))
    return update


def _browse(feed: Feed) -> Update:
    from tracetui import ui

    update = ui.run(feed)
    emit(update.headline + "\n")
    return update


def _await_verdict(request: Request, *, follow: bool) -> Update:
    said = ""

    def log_wait(reason: str) -> None:
        """A log has no bar, and should still show why nothing happens."""
        nonlocal said
        if reason != said:
            said = reason
            say(reason[0].lower() + reason[1:])

    with StatusLine() as line:
        request = request if line.is_shown else replace(request, on_wait=log_wait)
        updates = (request.follow if follow else request.once)(line.progress)
        return next(update for update in updates if not update.is_open)
