"""The folder of one hunt, which is never that of an earlier one."""

import os
from itertools import count
from pathlib import Path

from tracetui.trace.errors import reason

from ..exits import CommandError

COMMANDS_FILE = "commands.txt"


def choose_folder(named: str | None) -> Path:
    if named is None:
        numbered = (Path(f"hunt-{number}") for number in count(1))
        return next(path for path in numbered if not os.path.lexists(path))
    if os.path.lexists(named) and not (os.path.isdir(named) and not os.listdir(named)):
        raise _taken(Path(named))
    return Path(named)


def claim_folder(named: str | None) -> Path:
    while True:
        folder = choose_folder(named)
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
