"""What the wording of one piece of evidence is, and the phrases that several share."""

from collections.abc import Iterable
from typing import NamedTuple

from tracetui.comparison.step.align import Values
from tracetui.diagnose.result import SettingDifference
from tracetui.trace.records import Record

from ..words import change, subject

SORT_SETS = "names = sorted(set(names))  # and sorted(os.listdir(path)); or set PYTHONHASHSEED=0"


class Wording(NamedTuple):
    """A cause joins those of its evidence, in order. Evidence that only leads in has no fix."""

    text: str
    fix: str = ""
    snippet: str = ""
    records_again: bool = False  # the snippet holds the commands for a closer look


def placed(record: Record) -> str:
    """The record and its line, as a sentence names them."""
    return f"{subject(record)} at {record.source}" if record.source else subject(record)


def listed(names: Iterable[str], most: int = 3) -> str:
    some = list(dict.fromkeys(names))
    if len(some) > most:
        some = [*some[:most], f"{len(some) - most:,} more"]
    return " and ".join(filter(None, [", ".join(some[:-1]), *some[-1:]]))


def changes_words(changes: Iterable[Values]) -> str:
    return "; ".join(list(dict.fromkeys(map(change, changes)))[:3])


def setting_words(setting: SettingDifference) -> str:
    a, b = ("not set" if value is None else value for value in (setting.a, setting.b))
    return f"{setting.key.removeprefix('env.')} is {a} in A and {b} in B"


def save_and_load(part: str) -> str:
    return (
        f'checkpoint["{part}"] = {part}.state_dict()  # when saving\n'
        f'{part}.load_state_dict(checkpoint["{part}"])  # on resume'
    )
