"""Masks what looks like a secret. The mask is a constant, so it gives no way to test a guess."""

import functools
import hashlib
import os
import re
import shlex
from collections.abc import Sequence

from .secret_names import Secrecy, is_plural, secrecy

MASK = "***"

_OVERRIDE_FLAGS = frozenset({"--set", "--opt", "--opts", "--option", "--override", "--param"})
_PLAIN = re.compile(r"|true|false|none|null|yes|no|[01]", re.IGNORECASE)
_QUANTITY = re.compile(r"[-+]?\d{0,7}(\.\d*)?(e[-+]?\d+)?[kmb]?", re.IGNORECASE)
# Digests and job ids look as random as keys do.
_PUBLIC_NAME = re.compile(r"(commit|revision|sha\d*|md5|checksum|(run|job|rdzv).id)$", re.I)
_DIGEST = re.compile(r"[0-9a-f-]+")

_NAME = r"(?<![\w.-])[\w.-]{1,200}"
_VALUE = r"""(?:\\"[^"]*"|"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s&;|"'])+|["'].*"""
_LIST = r"""\[(?:"[^"]*"|'[^']*'|[^\]"'])*\]"""
_NAMED = re.compile(rf"""({_NAME})(\\?["']?[ \t]*[=:][ \t]*|[ \t]+)(?=\S)""")
_NAMED_VALUE = re.compile(rf"(?:(?:Bearer|Basic|Token) +)?(?:{_LIST}|{_VALUE})", re.I | re.S)
_NEXT_VALUE = re.compile(rf"(?:[ \t]|\\\n)+({_VALUE})", re.S)
_ASSIGNMENT = re.compile(r"([+~]*[\w.-]+)=(.*)", re.S)
_FLAG = re.compile(r"--[A-Za-z][\w.-]*(=.*)?|-[A-Za-z]", re.S)
_FILE = re.compile(r"\.(py|sh|ya?ml|json|toml|txt)$")
_NO_VALUE = re.compile(r"--|\d?[<>].*|[#)].*|\.{0,2}/.*|python[\d.]*", re.S)
_SUBCOMMAND = re.compile(r"[a-z]{1,8}")
_SHELL_SCRIPT = re.compile(r"-[a-z]*c|--wrap")
_LITERAL = re.compile(
    rb"""((?:token|key|secret|passw(?:or)?d|passphrase|pwd)["']?[ \t]*[=:][ \t]*)"""
    rb"""(?:"[^"\n]*"|'[^'\n]*'|[^\s(\[]{1,200}(?=\r?$))|(://)[^\s/@]{1,200}@""",
    re.I | re.M,
)
_SHORTEST_KNOWN = 8  # a shorter value would match by chance

# Secrets that no name gives away: well-known token formats, and text that looks random.
_PREFIXES = (
    *("hf_", "api_org_", "gh[pousr]_", "github_pat_", "gl(?:pat|rt|dt)-", "sk-", "[sr]k_live_"),
    *("xox[a-z]-", "pypi-", "npm_", "wandb_v1_", "nvapi-", "dapi", "dckr_pat_", "AIza", r"ya29\."),
)
# The first group stays.
_FORMATS = tuple(
    re.compile(pattern, re.S)
    for pattern in (
        r"()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z)",
        r"(://)[^\s/@]+(?:@[^\s/@]+)*(?=@)",
        r"(://)[^\s/@:]+:(?!\d+/)[^\s@]{1,200}(?=@)",  # a password with a slash in it
        r"((?:^|\s)(?:-u|--user)[ =]['\"]?)[^\s:]+:[^\s'\"]+",
        r"(hooks\.slack\.com/|discord(?:app)?\.com/api/webhooks/)[\w/-]+",
        r"(\b[Bb]earer +)[\w.~+/=-]+",
        r"()(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
        r"()\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
        rf"()(?<![A-Za-z0-9])(?:{'|'.join(_PREFIXES)})(?=[\w-]{{0,40}}[A-Za-z0-9]{{16}})[\w-]+",
        r"()(?<!GPU-)(?<!MIG-)\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",
    )
)
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{24,}")
_UNBROKEN = re.compile(r"[A-Za-z0-9]{20,}")
_HEX = re.compile(r"[0-9a-fA-F]{32,}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_NUMBER = re.compile(r"\d+")
_HUB_REVISION = "snapshots/"


def is_secret_name(name: str) -> bool:
    return secrecy(name) is not Secrecy.PUBLIC


def is_secret(name: str, value: str) -> bool:
    """Whether the name marks this value as a secret."""
    level = secrecy(name)
    if level is Secrecy.PUBLIC or _PLAIN.fullmatch(value):
        return False
    return level is Secrecy.SECRET or not _QUANTITY.fullmatch(value)


def mask_setting(name: str, value: str) -> str:
    """The value of a variable, flag or hyperparameter, as it may be shown."""
    if is_secret(name, value):
        return MASK
    if _PUBLIC_NAME.search(name) and _DIGEST.fullmatch(value):
        return _mask_known(value)
    return mask_text(value)


def mask_value(name: str, value: object, depth: int = 4) -> object:
    """A hyperparameter of any type, with what is secret inside it masked."""
    if isinstance(value, str):
        return _mask_cached(name, value)
    if depth and type(value) is dict:
        return {key: mask_value(str(key), each, depth - 1) for key, each in value.items()}
    if depth and isinstance(value, list | tuple):
        return [mask_value(name, each, depth - 1) for each in value]
    return MASK if type(value) in (int, bytes) and _is_secret_data(name, value) else value


def _is_secret_data(name: str, value: object) -> bool:
    return secrecy(name) is Secrecy.SECRET or (isinstance(value, bytes) and is_secret_name(name))


_mask_cached = functools.lru_cache(maxsize=4096)(mask_setting)  # they recur at every step


def mask_text(text: str) -> str:
    """Mask inside free text, such as a shell script, a URL or JSON."""
    text = _mask_named(_mask_known(text))
    for pattern in _FORMATS:
        text = pattern.sub(rf"\1{MASK}", text)
    text = _BASE64.sub(lambda run: MASK if _is_base64(run[0]) else run[0], text)
    return _UNBROKEN.sub(lambda run: MASK if _is_random(run) else run[0], text)


def mask_command(arguments: Sequence[str]) -> str:
    """The command as a shell would take it."""
    masked: list[str] = []
    listing = ""  # the flag whose values are being masked
    words = zip(["", "", *arguments], ["", *arguments], arguments, strict=False)
    for flag, before, argument in words:
        assignment = _ASSIGNMENT.fullmatch(argument)
        is_named = _takes_value(before) or (flag in _OVERRIDE_FLAGS and before.isalpha())
        name = before if is_named and not _FLAG.fullmatch(argument) else ""
        if listing and _is_further_value(listing, argument):
            masked.append(MASK)
            continue
        given = (assignment[1], assignment[2]) if assignment and not name else (name, argument)
        listing = given[0] if given[0].startswith("-") and is_secret(*given) else ""
        if name in ("-u", "--user") and ":" in argument:
            masked.append(MASK)
        elif is_secret_name(name) or not assignment or mask_text(assignment[1]) != assignment[1]:
            masked.append(mask_setting(name, argument))
        elif _SHELL_SCRIPT.fullmatch(before):  # bash -c 'TOKEN=x python train.py'
            masked.append(mask_text(argument))
        else:
            masked.append(f"{assignment[1]}={mask_setting(assignment[1], assignment[2])}")
    return shlex.join(masked)


def without_literal_secrets(source: bytes) -> bytes:
    """Source code that is safe to hash: a password in it cannot be found by trying hashes."""
    return _LITERAL.sub(rb"\1\2", source)


def _takes_value(word: str) -> bool:
    """A flag, or a name in a `NAME value` list of overrides."""
    if not re.fullmatch(r"[\w.-]+", word):
        return False
    # A token itself may read as a name, as `github_pat_11A...` does.
    is_name = secrecy(word) is Secrecy.SECRET or (is_secret_name(word) and not _NUMBER.search(word))
    is_override = is_name and (word.isupper() or "." in word or "_" in word)
    return word.startswith("-") or word == "login" or (is_override and not _FILE.search(word))


def _is_further_value(flag: str, word: str) -> bool:
    """Whether a word after a secret flag's value is another, and not the rest of the command."""
    assignment = _ASSIGNMENT.fullmatch(word)
    if assignment and assignment[2].strip("="):  # base64 ends with `=`
        return False
    if _FLAG.fullmatch(word) or _NO_VALUE.fullmatch(word) or _FILE.search(word):
        return False
    return is_plural(flag) or not _SUBCOMMAND.fullmatch(word)


def _mask_known(text: str) -> str:
    """The shell expands `--with $HF_TOKEN` before we see it, but the variable is still there."""
    found = [
        value
        for name, value in os.environ.copy().items()
        if len(value) >= _SHORTEST_KNOWN and value in text and is_secret(name, value)
    ]
    for value in sorted(found, key=len, reverse=True):
        if not os.path.exists(value):
            text = text.replace(value, MASK)
    return text


def _mask_named(text: str) -> str:
    pieces, done = [], 0
    for named in _NAMED.finditer(text):
        name, spaced = named[1], named[2].isspace()
        if named.start() < done or not is_secret_name(name) or (spaced and not _takes_value(name)):
            continue
        value = _NAMED_VALUE.match(text, named.end())
        if not value or not is_secret(name, value[0].rstrip(",}")) or _FLAG.fullmatch(value[0]):
            continue
        pieces += [text[done : value.start()], MASK]
        done = value.end()
        while name.startswith("-") and (more := _NEXT_VALUE.match(text, done)):
            if not _is_further_value(name, more[1]):
                break
            pieces += [text[done : more.start(1)], MASK]
            done = more.end()
    return "".join([*pieces, text[done:]])


def _mean_syllable(text: str) -> float:
    """Names are made of words. Random text changes between cases and digits every few letters."""
    syllables = _SYLLABLE.findall(text)
    return sum(map(len, syllables)) / max(1, len(syllables))


def _is_base64(run: str) -> bool:
    capitals, small = sum(map(str.isupper, run)), sum(map(str.islower, run))
    is_dense = sum(map(str.isalnum, run)) > 0.84 * len(run)
    return is_dense and min(capitals, small) > len(run) / 6 and _mean_syllable(run) < 2.8


def _is_random(run: re.Match[str]) -> bool:
    text = run[0]
    if text.isdecimal() or run.string.endswith(_HUB_REVISION, 0, run.start()):
        return False
    vowels = sum(letter in "aeiouy" for letter in text.lower())
    is_mixed = min(sum(map(str.isupper, text)), sum(map(str.islower, text))) > len(text) / 4
    return (
        _HEX.search(text) is not None
        or _mean_syllable(text) < (4 if is_mixed else 3.3)
        or vowels < len(text) / 5
        or len(_NUMBER.findall(text)) >= 4
    )


def short_hash(source: bytes) -> str:
    return hashlib.sha256(without_literal_secrets(source)).hexdigest()[:12]
