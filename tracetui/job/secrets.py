"""Mask what looks like a secret. The mask is a constant, so it gives no way to test a guess."""

import functools
import os
import re
import shlex
from collections.abc import Sequence

from .secret_shapes import MASK, mask_shapes

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ALWAYS_SECRET = re.compile(r"secret|passw(or)?d|passphrase|credential|apikey|authorization")
# These are also words of the trade, so they count only at the end of a name.
_SECRET_ENDING = re.compile(
    r"\w*token|(access|auth|private|license|wandb|ssh)?keys?|pass|pwd?|auth|bearer|cookies?|creds"
    r"|sig|signature|dsn|webhook|pat|sas|jwt|login"
)
_TRAILING = frozenset({"id", "value", "string", "str", "url", "ro", "rw", "read", "write"})
_GRANTS = frozenset({"access", "api", "auth", "bearer", "hf", "hub", "refresh"})
_LOCATIONS = frozenset({"file", "path", "dir", "name"})
_OF_THE_TRADE = frozenset(
    {"pad", "eos", "bos", "unk", "mask", "cls", "sep", "start", "stop", "end", "next", "per"}
    | {"max", "min", "num", "image", "text", "label", "input", "target", "sort", "metric"}
    | {"forward", "backward", "placeholder", "json"}
)
_OVERRIDE_FLAGS = frozenset({"--set", "--opt", "--opts", "--option", "--override", "--param"})
_PLAIN = re.compile(r"|true|false|none|null|yes|no|[01]", re.IGNORECASE)
# Digests and job ids look as random as keys do.
_PUBLIC_NAME = re.compile(r"(commit|revision|sha\d*|md5|checksum|(run|job|rdzv).id)$", re.I)
_DIGEST = re.compile(r"[0-9a-f-]+")

_NAME = r"(?<![\w.-])[\w.-]{1,200}"
_VALUE = r"""(?:\\"[^"]*"|"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s&;|"'])+|["'].*"""
_NAMED = re.compile(rf"""({_NAME})(\\?["']?[ \t]*[=:][ \t]*|[ \t]+)(?=\S)""")
_NAMED_VALUE = re.compile(rf"(?:(?:Bearer|Basic|Token) +)?(?:{_VALUE})", re.I | re.S)
_ASSIGNMENT = re.compile(r"([+~]*[\w.-]+)=(.*)", re.S)
_FLAG = re.compile(r"--[A-Za-z][\w.-]*(=.*)?|-[A-Za-z]", re.S)
_FILE = re.compile(r"\.(py|sh|ya?ml|json|toml|txt)$")
_SHELL_SCRIPT = re.compile(r"-[a-z]*c|--wrap")
_LITERAL = re.compile(
    rb"""((?:token|key|secret|passw(?:or)?d|passphrase|pwd)["']?[ \t]*[=:][ \t]*)"""
    rb"""(?:"[^"\n]*"|'[^'\n]*'|[^\s(\[]{1,200}(?=\r?$))|(://)[^\s/@]{1,200}@""",
    re.I | re.M,
)
_SHORTEST_KNOWN = 8  # a shorter value would match by chance


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _LOCATIONS or name == "PWD":
        return False
    if _ALWAYS_SECRET.search("".join(words)):
        return True
    while len(words) > 1 and words[-1] in _TRAILING:
        words.pop()
    if words[-1] == "tokens":  # nearly always a count
        return len(words) > 1 and words[-2] in _GRANTS
    is_trade = len(words) > 1 and words[-2] in _OF_THE_TRADE
    return not is_trade and _SECRET_ENDING.fullmatch(words[-1]) is not None


def mask_setting(name: str, value: str) -> str:
    """The value of a variable, flag or hyperparameter, as it may be shown."""
    if is_secret_name(name) and not _PLAIN.fullmatch(value):
        return MASK
    if _PUBLIC_NAME.search(name) and _DIGEST.fullmatch(value):
        return _mask_known(value)
    return mask_text(value)


def mask_value(name: str, value: object, depth: int = 4) -> object:
    """A hyperparameter of any type, with what is secret inside it masked."""
    if isinstance(value, str):
        return _mask_remembered(name, value)
    if depth and type(value) is dict:
        return {key: mask_value(str(key), each, depth - 1) for key, each in value.items()}
    if depth and isinstance(value, list | tuple):
        return [mask_value(name, each, depth - 1) for each in value]
    return MASK if type(value) in (int, bytes) and is_secret_name(name) else value


_mask_remembered = functools.lru_cache(maxsize=4096)(mask_setting)  # they recur at every step


def mask_text(text: str) -> str:
    """Mask inside free text, such as a shell script, a URL or JSON."""
    return mask_shapes(_mask_named(_mask_known(text)))


def mask_command(arguments: Sequence[str]) -> str:
    """The command as a shell would take it."""
    masked = []
    words = zip(["", "", *arguments], ["", *arguments], arguments, strict=False)
    for flag, before, argument in words:
        assignment = _ASSIGNMENT.fullmatch(argument)
        is_named = _takes_value(before) or (flag in _OVERRIDE_FLAGS and before.isalpha())
        name = before if is_named and not _FLAG.fullmatch(argument) else ""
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
    is_override = is_secret_name(word) and (word.isupper() or "." in word or "_" in word)
    return word.startswith("-") or word == "login" or (is_override and not _FILE.search(word))


def _mask_known(text: str) -> str:
    """The shell expands `--with $HF_TOKEN` before we see it, but the variable is still there."""
    found = [
        value
        for name, value in os.environ.copy().items()
        if len(value) >= _SHORTEST_KNOWN and value in text and is_secret_name(name)
    ]
    for value in sorted(found, key=len, reverse=True):
        if not os.path.exists(value):
            text = text.replace(value, MASK)
    return text


def _mask_named(text: str) -> str:
    pieces, done = [], 0
    for named in _NAMED.finditer(text):
        name, is_spaced = named[1], named[2].isspace()
        if named.start() < done or not is_secret_name(name):
            continue
        if is_spaced and not _takes_value(name):
            continue
        value = _NAMED_VALUE.match(text, named.end())
        if value and not _PLAIN.fullmatch(value[0]) and not _FLAG.fullmatch(value[0]):
            pieces += [text[done : value.start()], MASK]
            done = value.end()
    return "".join([*pieces, text[done:]])
