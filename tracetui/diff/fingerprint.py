"""The settings in which two runs differ."""

from tracetui.store.metadata import Guarantee
from tracetui.store.reader import RankTrace

from .result import SettingDifference


def setting_differences(
    a: RankTrace, b: RankTrace, guarantee: Guarantee
) -> tuple[SettingDifference, ...]:
    ours, theirs = a.fingerprint, b.fingerprint
    keys = dict.fromkeys([*ours, *theirs]) if ours and theirs else {}
    found = (SettingDifference(key, ours.get(key), theirs.get(key)) for key in keys)
    return tuple(each for each in found if each.a != each.b)
