"""Check the request, hunt, and report."""

import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from tracetui.report import export
from tracetui.report.export.text import WIDTH
from tracetui.report.lines import LABEL_WIDTH, labelled, plain, wrap
from tracetui.trace.text import clean

from ..console import STANDARD_OUTPUT, emit, say
from ..exits import CommandError, Exit
from ..launch import check_launchable
from .arguments import Request
from .closer import MARGINS
from .folder import choose_folder, claim_folder
from .pairs import Pairs, PickedUp, RunFailed
from .plan import plan
from .process import Interrupted, interruptible
from .progress import show_tail
from .runs import Runner
from .search import Result, search

SUMMARY_FILE = "summary.txt"


def run(request: Request) -> int:
    if request.plan:
        emit(plan(request, choose_folder(request.output)))
        return Exit.OK
    for side in "ab":
        check_launchable(request.command_of(side)[0])
    try:
        format = _export_format(request)
        folder = claim_folder(request.output)
        with interruptible():
            try:
                _introduce(request, folder)
                result = search(Pairs(Runner(request, folder)))
            except Interrupted as stop:
                say(f"stopped by {stop.signal.name}; the traces so far are in {folder}")
                return 128 + stop.signal
        _report(result, folder, request.export, format)
    except RunFailed as error:
        show_tail(error.run.log)
        raise CommandError(str(error)) from None
    except PickedUp as error:
        say(f"inconclusive. {error}")
        return Exit.INCONCLUSIVE
    except export.ExportError as error:
        raise CommandError(str(error)) from None
    return result.code


def _export_format(request: Request) -> str:
    """Refuses now what would otherwise fail only after all the runs."""
    if request.export is None or request.export in STANDARD_OUTPUT:
        return "text"
    target = Path(request.export)
    try:
        format = export.format_for(request.export)
    except export.ExportError as error:  # its advice ends in --format, which hunt lacks
        raise CommandError(str(error).partition(", or pass")[0]) from None
    if target.is_file() or target.is_dir():
        raise CommandError(f"{target} exists: export to a new file")
    is_in_hunt = target.parent.resolve() == choose_folder(request.output).resolve()
    if not (is_in_hunt or target.exists() or os.access(target.parent, os.W_OK | os.X_OK)):
        raise CommandError(f"cannot write {target}: its folder is missing or read-only")
    return format


def _introduce(request: Request, folder: Path) -> None:
    pairs = 2 + len(MARGINS) + bool(request.versus)
    say(
        f"the command will run several times: twice, and up to {2 * pairs} times if the runs "
        f"differ. Traces and logs go to {folder}"
    )
    say("each run gets TRACETUI_RUN and TRACETUI_SIDE, to keep its outputs apart")
    if request.max_steps is None:
        say("the first run trains to its end; --max-steps N would cut it short")


def _report(result: Result, folder: Path, target: str | None, format: str) -> None:
    comparison = result.comparison
    summary = comparison.summary
    opening = shlex.join(["tracetui", *(clean(run.path) for run in summary.runs)])
    lines = [
        *labelled("Hunt", [x for each in result.findings for x in wrap(each, WIDTH - LABEL_WIDTH)]),
        *labelled("Browse", wrap(f"`{opening}`", WIDTH - LABEL_WIDTH)),
    ]
    text = export.render(summary, "text", comparison=comparison)
    text += "\n" + "".join(f"{plain(line)}\n" for line in lines)
    (folder / SUMMARY_FILE).write_text(text, "utf-8", "backslashreplace")
    emit("\n" * bool(sys.stdout and sys.stdout.isatty()) + text)
    if target is not None and target not in STANDARD_OUTPUT:
        noted = replace(summary, notes=(*result.findings, *summary.notes))
        is_ours = Path(target).resolve() == (folder / SUMMARY_FILE).resolve()
        export.write(noted, Path(target), format, force=is_ours, comparison=comparison)
        say(f"wrote {target}")
