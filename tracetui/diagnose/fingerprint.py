"""The settings in which two runs differ, ranked by what they can do to the bits."""

import re
import shlex
from fnmatch import fnmatchcase

from tracetui.job.guarantees import is_chosen_seed, uses_gpu
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Fingerprint, Guarantee, Setting
from tracetui.trace.vocabulary import without_ordinal

from .result import Relevance, SettingDifference
from .setting_rules import KERNEL_PACKAGES, RULES, SettingRule

_OUTPUT_FLAG = re.compile(
    r"(-o|-*(out|output|log|logging|save)([_.-]?(dir|path|file))?"
    r"|-*(run|job|exp|experiment|rdzv|master)[_.-](name|id|port|addr|endpoint))"
)
_RESUME_FLAG = re.compile(r"-*resume[\w-]*")


def setting_differences(
    a: RankTrace, b: RankTrace, guarantee: Guarantee
) -> tuple[SettingDifference, ...]:
    ours, theirs = a.fingerprint, _with_loaders_matched(b.fingerprint, a.fingerprint)
    keys = dict.fromkeys([*ours, *theirs]) if ours and theirs else {}
    found = []
    for key in keys:
        if _differs(key, ours, theirs):
            rule = next(rule for rule in RULES if _fits(rule, key))
            relevance, why = _relevance(key, rule, ours, theirs, guarantee)
            difference = SettingDifference(key, ours.get(key), theirs.get(key), relevance, why)
            found.append((list(Relevance).index(relevance), RULES.index(rule), difference))
    return tuple(each for *_, each in sorted(found, key=lambda row: row[:2]))


def _with_loaders_matched(theirs: Fingerprint, ours: Fingerprint) -> Fingerprint:
    """Loaders are numbered as they are first used, and a resumed run may skip a sanity check."""
    mine, other = _loaders(ours), _loaders(theirs)
    pairings = [
        (-len(settings.items() & our_settings.items()), name != our_name, name, our_name)
        for name, settings in other.items()
        for our_name, our_settings in mine.items()
    ]
    names: dict[str, str] = {}
    for *_, name, our_name in sorted(pairings):
        if name not in names and our_name not in names.values():
            names[name] = our_name
    spare = [name for name in other if name not in names.values()]
    names |= zip([name for name in other if name not in names], spare, strict=False)
    parts = ((*key.partition("."), value) for key, value in theirs.items())
    return {f"{names.get(name, name)}{dot}{rest}": value for name, dot, rest, value in parts}


def _loaders(fingerprint: Fingerprint) -> dict[str, Fingerprint]:
    found: dict[str, Fingerprint] = {}
    for key, value in fingerprint.items():
        name, _, setting = key.partition(".")
        if without_ordinal(name) == "loader":
            found.setdefault(name, {})[setting] = value
    return found


def _fits(rule: SettingRule, key: str) -> bool:
    return any(fnmatchcase(key, glob) for glob in rule.keys.split())


def _differs(key: str, ours: Fingerprint, theirs: Fingerprint) -> bool:
    # What only one run imported has no version or hash to compare.
    is_import = key.startswith(("package.", "code.")) and key not in KERNEL_PACKAGES
    if is_import and (key not in ours or key not in theirs):
        return False
    a, b = ours.get(key), theirs.get(key)
    return a != b and (a == a or b == b)  # NaN


def _relevance(
    key: str, rule: SettingRule, ours: Fingerprint, theirs: Fingerprint, guarantee: Guarantee
) -> tuple[Relevance, str]:
    a, b = ours.get(key), theirs.get(key)
    on_gpu = uses_gpu(ours), uses_gpu(theirs)
    if rule.relevance is Relevance.HARMLESS:
        return rule.relevance, rule.why
    if guarantee is Guarantee.RESHARD and not rule.affects_loading:
        return Relevance.HARMLESS, "Only the starting state is promised."
    if guarantee is rule.allowed_by:
        return Relevance.HARMLESS, "The checkpoint is meant to replace it."
    if rule.device == "gpu" and not any(on_gpu):
        return Relevance.HARMLESS, "Neither run used a GPU."
    if key.startswith("command") and _inputs(a, guarantee) == _inputs(b, guarantee):
        return Relevance.HARMLESS, "The arguments that differ seem to name only files or the job."
    if key == "seed.torch" and not (is_chosen_seed(a) or is_chosen_seed(b)):
        return rule.relevance, f"Neither run seems to seed torch. {rule.why}"
    if rule.relevance is Relevance.CHANGES_BITS:
        if rule.device == "cpu" and all(on_gpu):
            return Relevance.MAY_CHANGE_BITS, f"{rule.why} These runs train on a GPU."
        if not key.startswith("env.") and (key not in ours or key not in theirs):
            return Relevance.MAY_CHANGE_BITS, f"Only one trace holds it. {rule.why}"
        if guarantee is Guarantee.RESHARD:
            return Relevance.MAY_CHANGE_BITS, "It can change how a checkpoint is loaded."
    return rule.relevance, rule.why


def _inputs(command: Setting, guarantee: Guarantee) -> list[str]:
    """A command's words, without those that only say where its files go."""
    try:
        words = shlex.split(str(command))
    except ValueError:
        return [str(command)]
    kept, is_value = [], False
    for word in words:
        name, equals, _ = word.partition("=")
        resumes = guarantee is Guarantee.RESUME and _RESUME_FLAG.fullmatch(name)
        if (equals or word.startswith("-")) and (resumes or _OUTPUT_FLAG.fullmatch(name)):
            is_value = not equals
            continue
        if not is_value or word.startswith("-"):
            kept.append(word)
        is_value = False
    return kept
