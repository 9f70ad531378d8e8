"""Checks that a command can start, and builds the environment that records it."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from tracetui.job.guarantees import missing_environment
from tracetui.trace.metadata import Guarantee
from tracetui.trace.options import RecordingOptions

from .exits import CommandError

BOOT = Path(__file__).absolute().parent.parent / "boot"
OPTIONS_VARIABLE = "TRACETUI_RECORD"  # read by boot/_tracetui_hook.py
COMMAND_VARIABLE = "TRACETUI_COMMAND"  # read for the fingerprint, which masks secrets in it
LONGEST_VARIABLE = 30_000


def recording_environment(
    options: RecordingOptions, inherited: Mapping[str, str], command: Sequence[str] = ()
) -> dict[str, str]:
    """The environment in which every Python that imports torch records itself."""
    if os.pathsep in str(BOOT):
        raise CommandError(f"cannot put {BOOT} on PYTHONPATH: its name holds a {os.pathsep!r}")
    # An empty entry would add the working directory.
    search = os.pathsep.join(filter(None, (str(BOOT), inherited.get("PYTHONPATH"))))
    environment = {**inherited, "PYTHONPATH": search}
    environment[OPTIONS_VARIABLE] = json.dumps(options.to_json())
    if options.deterministic:
        environment |= missing_environment(options.guarantee or Guarantee.RERUN, inherited)
    environment.pop(COMMAND_VARIABLE, None)
    if command:
        environment[COMMAND_VARIABLE] = _as_json(command)
    return environment


def _as_json(command: Sequence[str]) -> str:
    """A list of its words, cut short where so long a variable would keep it from starting."""
    words = list(command)
    while len(text := json.dumps(words)) > LONGEST_VARIABLE:
        words = [*words[: (len(words) - 1) // 2], "..."]
    return text


def check_launchable(program: str) -> None:
    found = shutil.which(program)
    if found is None:
        raise CommandError(f"cannot run {program}: {_why_not(program)}")
    interpreter = _interpreter_of(found)
    if interpreter and shutil.which(interpreter) is None:
        raise CommandError(f"cannot run {program}: its interpreter {interpreter!r} is not found")


def _why_not(program: str) -> str:
    if os.path.isfile(program):
        if program.endswith(".py"):
            return f"write 'python {program}'"
        return f"write './{program}'" if os.access(program, os.X_OK) else "it is not executable"
    name, equals, _ = program.partition("=")
    if equals and name.isidentifier():
        return f"to set a variable, write 'env {program} ...'"
    if " " in program:
        return "command not found; write the command and its arguments without quotes"
    return "it is a folder" if os.path.isdir(program) else "command not found"


def _interpreter_of(program: str) -> str | None:
    try:
        with open(program, "rb") as file:
            line = file.readline(256)
    except OSError:
        return None
    if not line.startswith(b"#!"):
        return None
    # As the kernel splits it: a carriage return belongs to the name.
    words = os.fsdecode(line[2:]).rstrip("\n").replace("\t", " ").split(" ")
    words = [word for word in words if word]
    if len(words) == 2 and words[0] == "/usr/bin/env" and not words[1].startswith("-"):
        return words[1]
    return words[0] if words else None
