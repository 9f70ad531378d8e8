"""argparse, with one-line errors and suggestions."""

import argparse
import os
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any, NoReturn, TypeVar

from tracetui.comparison.equivalence.maps import checked_map
from tracetui.trace.metadata import Guarantee
from tracetui.trace.selections import parse_ranks, parse_window

from .console import CommandError, emit

Parsed = TypeVar("Parsed")


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, usage: str, description: str, epilog: str) -> None:
        # An abbreviation in a script would break with the next new option.
        super().__init__(prog, usage, description, epilog, allow_abbrev=False)
        self.formatter_class = argparse.RawDescriptionHelpFormatter

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        # Checked first, or a mistyped option is reported as a missing or surplus argument.
        known = list(self._option_string_actions)
        for argument in arguments:
            name = argument.partition("=")[0]
            if argument == "--" or name in ("-h", "--help"):
                break
            if name.startswith("--") and name not in known:
                meant = closest(name, known)
                self.error(f"unknown option {name}" + (f"; did you mean {meant}?" if meant else ""))
        # Intermixed parsing lets an option stand between two traces, but mishandles "--".
        if "--" in arguments:
            return self.parse_args(arguments)
        return self.parse_intermixed_args(arguments)

    def parse_before_command(
        self, arguments: Sequence[str], example: str
    ) -> tuple[argparse.Namespace, list[str]]:
        """Our own options, and what follows the first "--"."""
        own = list(arguments[: arguments.index("--")] if "--" in arguments else arguments)
        if "--" not in arguments and not {"-h", "--help"} & set(own):
            self.error(f"put the command after '--': {self.prog} {example}")
        return self.parse(own), list(arguments[len(own) + 1 :])

    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see '{self.prog} --help')")

    def _print_message(self, message: str, file: Any = None) -> None:
        emit(message)


def closest(word: str, known: Iterable[str]) -> str | None:
    """The known word that was most likely meant. Dashes and case count for nothing."""
    bare = word.lstrip("-").lower()
    by_bare = {each.lstrip("-"): each for each in known}
    matches = [each for each in by_bare if len(bare) > 1 and each.startswith(bare)]
    matches += get_close_matches(bare, by_bare, n=1, cutoff=0.65)
    return by_bare[matches[0]] if matches else None


def _reporting_errors(parse: Callable[[str], Parsed]) -> Callable[[str], Parsed]:
    """argparse would replace a ValueError's message with its own."""

    def read(text: str) -> Parsed:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


window = _reporting_errors(parse_window)
ranks = _reporting_errors(parse_ranks)
GUARANTEES = [each.value for each in Guarantee]


def add_map(parser: Parser) -> None:
    def checked(text: str) -> str:
        try:
            return checked_map(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    help = "under equivalent: pair these parameters or modules of A and B; may be repeated"
    add = parser.add_argument
    add("--map", metavar="GLOB_A=GLOB_B", type=checked, action="append", default=[], help=help)


def add_guarantee(parser: Parser, help: str) -> None:
    parser.add_argument("--guarantee", **choice(GUARANTEES), help=help)


def choice(choices: Sequence[str]) -> dict[str, Any]:
    """The keywords of `add_argument` for a flag that takes one of these."""
    return {"metavar": "|".join(choices), "type": one_of(choices)}


def one_of(choices: Sequence[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text in choices:
            return text
        meant = closest(text, choices)
        hint = f"; did you mean {meant}?" if meant else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}{hint}")

    return read


def at_least(minimum: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if text.isascii() and text.isdigit() and len(text) <= 18 and int(text) >= minimum:
            return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {minimum} or more")

    return read


def nonempty(text: str) -> str:
    """An unset shell variable must not come to mean the working directory."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def path_name(text: str) -> str:
    """A shell leaves `~` alone inside quotes, and after the `=` of `--export=~/a.md`."""
    return os.path.expanduser(nonempty(text))
