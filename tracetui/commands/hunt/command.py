"""The command line of `hunt`: its flags, its folder, and its report."""

import os
import re
import shlex
import sys
from argparse import ArgumentTypeError
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from tracetui.report import export
from tracetui.report.export import layout, text
from tracetui.report.export.model import Field, Section, paragraph
from tracetui.trace.metadata import Guarantee
from tracetui.trace.text import clean

from ..console import STANDARD_OUTPUT, CommandError, Exit, emit, say
from ..launch import check_launchable
from ..parsing import Parser, add_guarantee, add_map, at_least, path_name
from .outputs import SUMMARY_FILE, FolderTaken, check_free, claim, export_format
from .plan import bitwise_plan, rounding_plan
from .process import Interrupted, interruptible, show_tail
from .rounding import MOST_NOISE_RUNS, weigh
from .runs import (
    DEFAULT_EXPERIMENTS,
    CheckpointReused,
    HuntRequest,
    PairRunner,
    RunFailed,
)
from .search import MARGINS, HuntResult, search

USAGE = "tracetui hunt [options] -- COMMAND..."

DESCRIPTION = """\
Find where and why two runs of a command differ, and try the fix. The command
runs twice at layer level, again at kernel level around the step where the runs
part, and twice in deterministic mode. Then short runs test one suspect at a
time, to prove the cause. Each run gets TRACETUI_RUN (1, 2, ...), TRACETUI_SIDE
(a or b) and TRACETUI_HUNT (the folder), so that it can keep its outputs apart.
What it prints goes to a log in the folder.

With --guarantee equivalent, it tells rounding from a bug instead: each side
runs once, for three steps, and one of them again with --jitter."""

EPILOG = """\
examples:
  tracetui hunt -- python train.py
  tracetui hunt --max-steps 200 --export hunt.md -- torchrun train.py
  tracetui hunt --versus "python train.py --resume last.pt" -- python train.py
  tracetui hunt --guarantee equivalent --versus "torchrun train.py" -- python train.py
  tracetui hunt --plan -- python train.py

exit codes: 0 identical or equivalent, 1 diverged, 2 error,
            3 inconclusive, or seen once and not reproduced"""

_OF_TWO_COMMANDS = Guarantee.RESUME, Guarantee.RESHARD, Guarantee.EQUIVALENT
_SHELL_SYNTAX = re.compile(r"[$`|&;<>*?(\n]|(^|\s)~|^\s*\w+=")


def parse(arguments: Sequence[str]) -> HuntRequest:
    parser = Parser("tracetui hunt", USAGE, DESCRIPTION, EPILOG)
    add = parser.add_argument
    folder = "a new folder for the traces and logs (default: hunt-1, hunt-2, ...)"
    add("-o", "--output", metavar="DIR", type=path_name, help=folder)
    add(
        "--max-steps",
        metavar="N",
        type=at_least(1),
        help="end each run after N steps (under equivalent: 3)",
    )
    add(
        "--experiments",
        metavar="N",
        type=at_least(0),
        default=DEFAULT_EXPERIMENTS,
        help=f"test suspects in at most N pairs of runs (default: {DEFAULT_EXPERIMENTS})",
    )
    versus = "what side B runs: a resume, another branch, or another layout"
    add("--versus", metavar='"COMMAND"', type=_shell_command, help=versus)
    add_guarantee(parser, "which runs are meant to match (default: rerun, or resume if B resumes)")
    add_map(parser)
    add("--plan", action="store_true", help="print the commands, and run nothing")
    write = "also write the summary to this new file; the suffix gives the format"
    add("--export", metavar="FILE", type=path_name, help=write)

    options, command = parser.parse_before_command(arguments, "-- python train.py")
    if not command or not command[0]:
        parser.error("there is no command after '--'")
    if options.plan and options.export:
        parser.error("--plan runs nothing, so there is no summary to --export")
    guarantee = Guarantee(options.guarantee) if options.guarantee else None
    if options.map and guarantee is not Guarantee.EQUIVALENT:
        parser.error("--map needs --guarantee equivalent")
    if guarantee in _OF_TWO_COMMANDS and options.versus is None:
        parser.error(f'--guarantee {options.guarantee} needs --versus "COMMAND" for the other run')
    return HuntRequest(**{**vars(options), "command": tuple(command), "guarantee": guarantee})


def _shell_command(text: str) -> tuple[str, ...]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ArgumentTypeError(f"it is not a command: {str(error).lower()}") from None
    if not words or not words[0]:
        raise ArgumentTypeError("it is empty")
    return ("sh", "-c", text) if _SHELL_SYNTAX.search(text) else tuple(words)


def run(request: HuntRequest) -> int:
    is_bitwise = request.guarantee is not Guarantee.EQUIVALENT
    if request.plan:
        emit(
            (bitwise_plan if is_bitwise else rounding_plan)(request, _choose_folder(request.output))
        )
        return Exit.OK
    for side in "ab":
        check_launchable(request.command_of(side)[0])
    try:
        format = export_format(request.export, _choose_folder(request.output))
        folder = _claim_folder(request.output)
        with interruptible():
            try:
                _announce(request, folder)
                result = (search if is_bitwise else weigh)(PairRunner(request, folder))
            except Interrupted as stop:
                say(f"stopped by {stop.signal.name}; the traces so far are in {folder}")
                return 128 + stop.signal
        _report(result, folder, request.export, format)
    except RunFailed as error:
        show_tail(error.run.log)
        raise CommandError(str(error)) from None
    except CheckpointReused as error:
        say(f"inconclusive. {error}")
        return Exit.INCONCLUSIVE
    except export.ExportError as error:
        raise CommandError(str(error)) from None
    return result.code


def _announce(request: HuntRequest, folder: Path) -> None:
    pairs = 2 + len(MARGINS) + bool(request.versus) + request.experiments
    often = f"twice, and up to {2 * pairs} times if the runs differ"
    if request.experiments:
        often += f", {2 * request.experiments} of them to test suspects"
    if is_rounding := request.guarantee is Guarantee.EQUIVALENT:
        often = f"each side once, and one with noise, up to {MOST_NOISE_RUNS} times for a near case"
    say(f"the command will run several times: {often}. Traces and logs go to {folder}")
    say("each run gets TRACETUI_RUN and TRACETUI_SIDE, to keep its outputs apart")
    if request.max_steps is None and not is_rounding:
        say("the first run trains to its end; --max-steps N would cut it short")


def _report(result: HuntResult, folder: Path, target: str | None, format: str) -> None:
    comparison, summary = result.comparison, result.comparison.summary
    if result.proof and summary.cause:
        summary = replace(summary, cause=replace(summary.cause, proof=result.proof))
    opening = shlex.join(["tracetui", *(clean(run.path) for run in summary.runs)])
    opening += f" --guarantee equivalent {clean(summary.compared_with)}".rstrip() * bool(
        summary.equivalence
    )
    notes = Field("Hunt", [paragraph(note.text) for note in result.notes])
    own = Section("", [notes, Field("Browse", [paragraph(f"`{opening}`")])])
    document = layout.build(summary, comparison=comparison)
    report = text.render(replace(document, blocks=[*document.blocks, own]))
    (folder / SUMMARY_FILE).write_text(report, "utf-8", "backslashreplace")
    emit("\n" * bool(sys.stdout and sys.stdout.isatty()) + report)
    if target is not None and target not in STANDARD_OUTPUT:
        noted = summary.with_notes(result.notes)
        is_ours = Path(target).resolve() == (folder / SUMMARY_FILE).resolve()
        export.write(noted, Path(target), format, force=is_ours, comparison=comparison)
        say(f"wrote {target}")


def _choose_folder(named: str | None) -> Path:
    """A new or empty folder, and so never that of an earlier hunt."""
    if named is None:
        numbered = (Path(f"hunt-{number}") for number in count(1))
        return next(path for path in numbered if not os.path.lexists(path))
    return check_free(Path(named))


def _claim_folder(named: str | None) -> Path:
    while named is None:
        with suppress(FolderTaken):  # another hunt has just begun there
            return claim(_choose_folder(None))
    return claim(Path(named))
