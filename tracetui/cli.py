"""The entry point: pick a command, run it, and turn whatever goes wrong into an exit code."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from tracetui.commands.console import CommandError, Exit, prepare_streams, say
from tracetui.commands.parsing import closest
from tracetui.trace.errors import TraceError

COMMANDS = ("record", "level", "hunt", "bisect", "audit", "repro", "dump", "demo")
DEBUG_VARIABLE = "TRACETUI_DEBUG"


def main(argv: Sequence[str] | None = None) -> int:
    try:
        prepare_streams()
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (CommandError, TraceError) as error:
        say(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        # Left alone, Python would exit 1, which means "diverged".
        if os.environ.get(DEBUG_VARIABLE):
            sys.excepthook(type(error), error, error.__traceback__)
        say(f"internal error: {type(error).__name__}: {error} ({DEBUG_VARIABLE}=1 shows where)")
    return Exit.ERROR


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else ""
    if first == "help" and not os.path.lexists(first):
        return _dispatch([*arguments[1:2], "--help"])
    if first in COMMANDS:
        name, arguments = first, arguments[1:]
    else:
        _refuse_mistyped_command(first)
        name = "compare"
    # Imported late, so that a missing dependency is one line too.
    command = import_module(f"tracetui.commands.{name}")
    try:
        return int(command.run(command.parse(arguments)))
    except SystemExit as stop:  # --help and --version
        return stop.code if isinstance(stop.code, int) else Exit.ERROR


def _refuse_mistyped_command(word: str) -> None:
    if not word.isalpha() or Path(word).exists():
        return
    if word in ("diff", "compare", "view", "open", "show"):
        raise CommandError(f"there is no command {word!r}: traces open with 'tracetui A B'")
    if meant := closest(word, COMMANDS):
        raise CommandError(f"{word!r} is neither a command nor a trace; did you mean {meant!r}?")
