"""The command line of `bisect`: its flags, its folder, and its report."""

import os
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tracetui.report import export
from tracetui.report.bisection import MOST_LISTED, Bisection, Commit, Outcome, addition
from tracetui.report.export import layout, text
from tracetui.report.export.model import Field, Section, paragraph
from tracetui.report.words import count
from tracetui.trace.metadata import Guarantee

from ..console import STANDARD_OUTPUT, CommandError, Exit, emit, say
from ..hunt.outputs import SUMMARY_FILE, claim, export_format
from ..hunt.process import Interrupted, interruptible, show_tail
from ..launch import check_launchable
from ..parsing import Parser, add_map, at_least, choice, nonempty, path_name
from .repository import Repository
from .runs import BisectRequest, CommitFailed, CommitRunner
from .search import Search
from .worktree import Worktree

USAGE = "tracetui bisect GOOD BAD [options] -- COMMAND..."

DESCRIPTION = """\
Find the commit between GOOD and BAD that changed the numbers, the place where
the runs first differ, and the commit's lines on the way there. Each run has a
temporary worktree, with copies of your untracked files: your checkout stays as
it is. GOOD runs twice, to see that it repeats itself. Every other run stops at
its first differing step, and commits that fail to run are skipped.

With --guarantee equivalent, commits that only change rounding are passed over."""

EPILOG = """\
examples:
  tracetui bisect v1.2 HEAD --max-steps 20 -- python train.py
  tracetui bisect v1.2 main --guarantee equivalent --link data -- torchrun train.py

exit codes: 0 BAD does not differ, 1 the commit was found, 2 error,
            3 GOOD does not repeat itself, or no one commit can be named"""

_GUARANTEES = Guarantee.RERUN.value, Guarantee.EQUIVALENT.value
_EXIT_CODES = {Outcome.FOUND: Exit.DIVERGED, Outcome.NO_CHANGE: Exit.OK}


def parse(arguments: Sequence[str]) -> BisectRequest:
    parser = Parser("tracetui bisect", USAGE, DESCRIPTION, EPILOG)
    add = parser.add_argument
    add("good", metavar="GOOD", type=nonempty, help="a commit with the numbers that you expect")
    add("bad", metavar="BAD", type=nonempty, help="a later commit with other numbers")
    folder = "a new folder for the traces and logs (default: one in the temporary folder)"
    add("-o", "--output", metavar="DIR", type=path_name, help=folder)
    steps = "end each run after N steps (under equivalent: 3)"
    add("--max-steps", metavar="N", type=at_least(1), help=steps)
    changes = "what counts as a change: any bit (the default), or more than rounding"
    add("--guarantee", **choice(_GUARANTEES), default=_GUARANTEES[0], help=changes)
    add_map(parser)
    link = "share this untracked file or folder with the runs, which may write to it; repeatable"
    add("--link", metavar="PATH", type=path_name, action="append", default=[], help=link)
    write = "also write the summary to this new file; the suffix gives the format"
    add("--export", metavar="FILE", type=path_name, help=write)

    options, command = parser.parse_before_command(arguments, "GOOD BAD -- python train.py")
    if not command or not command[0]:
        parser.error("there is no command after '--'")
    guarantee = Guarantee(options.guarantee)
    if options.map and guarantee is not Guarantee.EQUIVALENT:
        parser.error("--map needs --guarantee equivalent")
    return BisectRequest(**{**vars(options), "command": tuple(command), "guarantee": guarantee})


def run(request: BisectRequest) -> int:
    repository = Repository()
    good, bad = _ends(repository, request)
    links = [_link(repository, each) for each in request.link]
    if os.sep not in request.command[0]:  # a path may be to a file that only the commits have
        check_launchable(request.command[0])
    try:
        named = None if request.output is None else Path(request.output)
        format = export_format(request.export, named)
        folder = claim(named or Path(tempfile.mkdtemp(prefix="tracetui-bisect-")))
        with interruptible():
            try:
                found = _search(request, repository, (good, bad), links, folder)
            except Interrupted as stop:
                say(f"stopped by {stop.signal.name}; the traces so far are in {folder}")
                return 128 + stop.signal
        _report(found, request, folder, format)
    except export.ExportError as error:
        raise CommandError(str(error)) from None
    return _EXIT_CODES.get(found.outcome, Exit.INCONCLUSIVE)


def _search(
    request: BisectRequest,
    repository: Repository,
    ends: tuple[Commit, Commit],
    links: Sequence[Path],
    folder: Path,
) -> Bisection:
    worktree = Worktree(repository, links, folder)
    try:
        runner = CommitRunner(request, worktree, folder)
        _announce(repository, runner, ends, folder)
        return Search(repository, runner, *ends).run()
    except CommitFailed as failure:
        if failure.log:
            show_tail(failure.log)
        hint = "; if it needs a file that was too large to copy, pass --link"
        hint *= bool(worktree.untracked.too_large)
        raise CommandError(f"GOOD and BAD must both run, and {failure}{hint}") from None
    finally:
        try:
            worktree.remove()
        except Interrupted:  # only the first signal raises
            worktree.remove()
            raise


def _ends(repository: Repository, request: BisectRequest) -> tuple[Commit, Commit]:
    good, bad = repository.resolve(request.good), repository.resolve(request.bad)
    if good == bad:
        raise CommandError(f"GOOD and BAD are the same commit, {good}")
    if (fork := repository.merge_base(good.hash, bad.hash)) == good.hash:
        return good, bad
    if fork is None:
        advice = "they share no history, or the clone is too shallow to show it"
    elif fork == bad.hash:
        advice = "name the older commit first"
    else:
        advice = f"start from {repository.commit(fork).short}, where they fork"
    raise CommandError(f"{request.good} is not an ancestor of {request.bad}: {advice}")


def _link(repository: Repository, name: str) -> Path:
    whole = Path(name).absolute().parent.resolve() / Path(name).name
    if not whole.exists():
        raise CommandError(f"--link {name}: there is no such file or folder")
    if whole.name == os.pardir or repository.root not in whole.parents:
        raise CommandError(f"--link {name}: it is not inside {repository.root}")
    path = whole.relative_to(repository.root)
    if repository.tracks(path):
        raise CommandError(f"--link {name}: git tracks it or files in it; name what is untracked")
    return path


def _announce(
    repository: Repository, runner: CommitRunner, ends: tuple[Commit, Commit], folder: Path
) -> None:
    commits = len(repository.oldest_first(ends[1].hash, [ends[0].hash]))
    runs = 3 + (commits - 1).bit_length() + 2 + (not runner.is_bitwise)
    say(f"{count(commits, 'commit')} to search, in about {runs} runs; traces and logs: {folder}")
    untracked = runner.worktree.untracked
    if untracked.copied:
        say(f"each run gets a copy of {count(len(untracked.copied), 'untracked file')}")
    if names := [os.path.relpath(repository.root / each) for each in untracked.too_large]:
        listed = ", ".join(names[:MOST_LISTED]) + ", ..." * (len(names) > MOST_LISTED)
        say(f"too large to copy, and missing from the runs without --link: {listed}")
    if repository.has_uncommitted_changes():
        say("your uncommitted changes to tracked files are in no run")
    if runner.steps is None:
        say("GOOD trains to its end, twice; --max-steps N would cut it short")


def _report(found: Bisection, request: BisectRequest, folder: Path, format: str) -> None:
    comparison, summary = found.comparison, found.comparison.summary
    added = addition(found, is_bitwise=request.guarantee is not Guarantee.EQUIVALENT)
    opening = shlex.join(["tracetui", *(run.path for run in summary.runs)])
    if summary.equivalence:
        opening += f" --guarantee equivalent {summary.compared_with}".rstrip()
    browse = Section("", [Field("Browse", [paragraph(f"`{opening}`")])])
    document = layout.build(summary, comparison=comparison)
    report = text.render(replace(document, blocks=[*document.blocks, browse, *added.blocks]))
    (folder / SUMMARY_FILE).write_text(report, "utf-8", "backslashreplace")
    emit(report)
    if request.export is not None and request.export not in STANDARD_OUTPUT:
        target = Path(request.export)
        is_ours = target.resolve() == (folder / SUMMARY_FILE).resolve()
        export.write(summary, target, format, force=is_ours, comparison=comparison, addition=added)
        say(f"wrote {target}")
