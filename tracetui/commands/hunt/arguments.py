"""What the user asked `hunt` for."""

import re
import shlex
from argparse import ArgumentTypeError
from collections.abc import Sequence
from dataclasses import dataclass

from tracetui.trace.metadata import Guarantee

from ..parsing import Parser, add_guarantee, at_least, nonempty

USAGE = "tracetui hunt [options] -- COMMAND..."

DESCRIPTION = """\
Find where and why two runs of a command differ, and try the fix. The command
runs twice at layer level, again at kernel level around the step where the runs
part, and then twice in deterministic mode. Each run gets TRACETUI_RUN (1, 2,
...), TRACETUI_SIDE (a or b) and TRACETUI_HUNT (the folder), so that it can
keep its outputs apart. What it prints goes to a log in the folder."""

EPILOG = """\
examples:
  tracetui hunt -- python train.py
  tracetui hunt --max-steps 200 --export hunt.md -- torchrun train.py
  tracetui hunt --versus "python train.py --resume last.pt" -- python train.py
  tracetui hunt --plan -- python train.py

exit codes: 0 identical, 1 diverged, 2 error,
            3 inconclusive, or seen once and not reproduced"""

_SHELL_SYNTAX = re.compile(r"[$`|&;<>*?(\n]|(^|\s)~|^\s*\w+=")


@dataclass(frozen=True)
class HuntRequest:
    command: tuple[str, ...]
    versus: tuple[str, ...] | None
    output: str | None
    max_steps: int | None
    guarantee: Guarantee | None
    export: str | None
    plan: bool

    def command_of(self, side: str) -> tuple[str, ...]:
        return self.versus if side == "b" and self.versus else self.command


def parse(arguments: Sequence[str]) -> HuntRequest:
    parser = Parser("tracetui hunt", USAGE, DESCRIPTION, EPILOG)
    add = parser.add_argument
    add(
        "-o",
        "--output",
        metavar="DIR",
        type=nonempty,
        help="a new folder for the traces and logs (default: hunt-1, hunt-2, ...)",
    )
    add("--max-steps", metavar="N", type=at_least(1), help="end each run after N steps")
    add(
        "--versus",
        metavar='"COMMAND"',
        type=_shell_command,
        help="what side B runs: a resume, or another branch",
    )
    add_guarantee(parser, "which runs are meant to match (default: rerun, or resume if B resumes)")
    add("--plan", action="store_true", help="print the commands, and run nothing")
    add(
        "--export",
        metavar="FILE",
        type=nonempty,
        help="also write the summary to this new file; the suffix gives the format",
    )

    options, command = parser.parse_before_command(arguments, "-- python train.py")
    if not command or not command[0]:
        parser.error("there is no command after '--'")
    if options.plan and options.export:
        parser.error("--plan runs nothing, so there is no summary to --export")
    guarantee = Guarantee(options.guarantee) if options.guarantee else None
    if guarantee in (Guarantee.RESUME, Guarantee.RESHARD) and options.versus is None:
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
