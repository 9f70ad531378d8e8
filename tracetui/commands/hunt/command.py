"""Check the request, claim a folder, hunt, and report."""

import os
import shlex
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

from tracetui.report import export
from tracetui.report.export import layout, text
from tracetui.report.export.model import Field, Section, paragraph
from tracetui.trace.errors import reason
from tracetui.trace.text import clean

from ..console import STANDARD_OUTPUT, CommandError, Exit, emit, say
from ..launch import check_launchable
from .arguments import HuntRequest
from .pairs import CheckpointReused, PairRunner, RunFailed
from .plan import plan
from .process import Interrupted, interruptible, show_tail
from .runs import COMMANDS_FILE, Runner
from .search import MARGINS, HuntResult, search

SUMMARY_FILE = "summary.txt"


def run(request: HuntRequest) -> int:
    if request.plan:
        emit(plan(request, _choose_folder(request.output)))
        return Exit.OK
    for side in "ab":
        check_launchable(request.command_of(side)[0])
    try:
        format = _export_format(request)
        folder = _claim_folder(request.output)
        with interruptible():
            try:
                _announce(request, folder)
                result = search(PairRunner(Runner(request, folder)))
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


def _export_format(request: HuntRequest) -> str:
    """The format of --export. Refuses now what would otherwise fail after all the runs."""
    if request.export is None or request.export in STANDARD_OUTPUT:
        return "text"
    target = Path(request.export)
    format = export.format_for(request.export, has_format_flag=False)
    if target.is_file() or target.is_dir():
        raise CommandError(f"{target} exists: export to a new file")
    is_in_hunt = target.parent.resolve() == _choose_folder(request.output).resolve()
    if not (is_in_hunt or target.exists() or os.access(target.parent, os.W_OK | os.X_OK)):
        raise CommandError(f"cannot write {target}: its folder is missing or read-only")
    return format


def _announce(request: HuntRequest, folder: Path) -> None:
    pairs = 2 + len(MARGINS) + bool(request.versus)
    say(
        f"the command will run several times: twice, and up to {2 * pairs} times if the runs "
        f"differ. Traces and logs go to {folder}"
    )
    say("each run gets TRACETUI_RUN and TRACETUI_SIDE, to keep its outputs apart")
    if request.max_steps is None:
        say("the first run trains to its end; --max-steps N would cut it short")


def _report(result: HuntResult, folder: Path, target: str | None, format: str) -> None:
    comparison = result.comparison
    summary = comparison.summary
    opening = shlex.join(["tracetui", *(clean(run.path) for run in summary.runs)])
    own = [
        Field("Hunt", [paragraph(note.text) for note in result.notes]),
        Field("Browse", [paragraph(f"`{opening}`")]),
    ]
    document = layout.build(summary, comparison=comparison)
    report = text.render(replace(document, blocks=[*document.blocks, Section("", own)]))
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
    if os.path.lexists(named) and not (os.path.isdir(named) and not os.listdir(named)):
        raise _taken(Path(named))
    return Path(named)


def _claim_folder(named: str | None) -> Path:
    while True:
        folder = _choose_folder(named)
        is_new = not folder.exists()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / COMMANDS_FILE).touch(exist_ok=False)
            if is_new:  # or the hunt's own files would show as uncommitted changes
                (folder / ".gitignore").write_text("*\n")
        except FileExistsError:  # another hunt has just begun here
            if named is not None:
                raise _taken(folder) from None
        except OSError as error:
            raise CommandError(f"{folder}: cannot be written: {reason(error)}") from None
        else:
            return folder


def _taken(folder: Path) -> CommandError:
    if os.path.exists(folder / COMMANDS_FILE):
        return CommandError(f"{folder} holds an earlier hunt: name a new folder with -o")
    return CommandError(f"{folder} is in the way: name a new or an empty folder with -o")
