"""The folder and the export of a command that makes many runs, checked before the first of them."""

import os
from pathlib import Path

from tracetui.report import export
from tracetui.trace.errors import reason

from ..console import STANDARD_OUTPUT, CommandError
from .runs import COMMANDS_FILE

SUMMARY_FILE = "summary.txt"


class FolderTaken(CommandError):
    def __init__(self, folder: Path) -> None:
        if os.path.exists(folder / COMMANDS_FILE):
            what = "holds an earlier hunt or bisection: name a new folder"
        else:
            what = "is in the way: name a new or an empty folder"
        super().__init__(f"{folder} {what} with -o")


def export_format(name: str | None, folder: Path | None) -> str:
    """The format of --export, which may lie in the `folder` that is still to be made."""
    if name is None or name in STANDARD_OUTPUT:
        return "text"
    target = Path(name)
    format = export.format_for(name, has_format_flag=False)
    if target.is_file() or target.is_dir():
        raise CommandError(f"{target} exists: export to a new file")
    is_inside = folder is not None and target.parent.resolve() == folder.resolve()
    if not (is_inside or target.exists() or os.access(target.parent, os.W_OK | os.X_OK)):
        raise CommandError(f"cannot write {target}: its folder is missing or read-only")
    return format


def check_free(folder: Path) -> Path:
    if os.path.lexists(folder) and not (os.path.isdir(folder) and not os.listdir(folder)):
        raise FolderTaken(folder)
    return folder


def claim(folder: Path) -> Path:
    """Of two commands that begin at once, one gets the folder."""
    try:
        is_new = not check_free(folder).exists()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / COMMANDS_FILE).touch(exist_ok=False)
        if is_new:  # or its files would show as uncommitted changes
            (folder / ".gitignore").write_text("*\n")
    except FileExistsError:
        raise FolderTaken(folder) from None
    except OSError as error:
        raise CommandError(f"{folder}: cannot be written: {reason(error)}") from None
    return folder
