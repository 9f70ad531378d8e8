"""Which names of flags, variables and hyperparameters say that their value is a secret."""

import functools
import re
from enum import IntEnum

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ALWAYS_SECRET = re.compile(r"secret|passw(or)?d|passphrase|credential|apikey|authorization")
_GRANT = (
    r"access|api|auth|bearer|refresh|private|license|ssh|hf|hub|huggingface|wandb|comet|neptune"
    r"|mlflow|openai|anthropic|aws|azure|gcp|github|gitlab|slack|kaggle"
)
# These are also ordinary words in ML, so the words around them decide.
_SECRET_WORD = re.compile(
    rf"\w*token|({_GRANT})?keys?|(token|key)s?({_GRANT})|({_GRANT})tokens"
    r"|pass|pwd?|auth|bearer|cookies?|creds|dsn|webhook|pat|sas|jwt"
)
_SECRET_ENDINGS = frozenset({"sig", "signature", "login"})
_TRAILING = frozenset({"id", "value", "string", "str", "url", "ro", "rw", "read", "write"})
_LOCATIONS = frozenset({"file", "path", "dir", "name"})
# Before a secret word, as in `pad_token`.
_ML_QUALIFIERS = frozenset(
    {"pad", "eos", "bos", "unk", "mask", "cls", "sep", "start", "stop", "end", "next", "per"}
    | {"max", "min", "num", "image", "text", "label", "input", "target", "sort", "metric"}
    | {"forward", "backward", "placeholder", "json"}
)
# After one, as in `token_dropout`.
_ML_PROPERTY = re.compile(
    r"(dim|size|len|length|count|budget|limit|type|kind|mode|method|strategy|format|level|id|index"
    r"|column|col|field|prefix|suffix|sep|separator|pattern|order|map|mapping|file|path|dir|name"
    r"|drop|dropout|prob|rate|ratio|weight|loss|scale|norm|bias|head|layer|proj|cache|dtype|init"
    r"|emb|embed|embedding|encoder|mixer|mixing|pool|pooling|padding|mask|masking|merging|pruning"
    r"|shift|choice|dispatcher|routing|selection|classification|vocab|frame|point|metric|through"
    r"|at|to|per|env|var|reduction|average|mean|sum|policy|schedule|model|data|dataset)s?"
)


class Secrecy(IntEnum):
    PUBLIC = 0
    UNLESS_NUMBER = 1  # `token_hf`, `key_prod`, and any property of tokens that is not listed
    SECRET = 2


@functools.lru_cache(maxsize=4096)
def secrecy(name: str) -> Secrecy:
    words = _words(name)
    if not words or words[-1] in _LOCATIONS or name == "PWD":
        return Secrecy.PUBLIC
    if _ALWAYS_SECRET.search("".join(words)):
        return Secrecy.SECRET
    while len(words) > 1 and words[-1] in _TRAILING:
        words.pop()
    if _is_secret_word(words, len(words) - 1):
        return Secrecy.SECRET
    for at in range(len(words) - 1):
        if _is_secret_word(words, at) and not any(map(_ML_PROPERTY.fullmatch, words[at + 1 :])):
            return Secrecy.UNLESS_NUMBER
    return Secrecy.PUBLIC


def is_plural(name: str) -> bool:
    return any(word.endswith("s") or word == "list" for word in _words(name))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _is_secret_word(words: list[str], at: int) -> bool:
    word, before = words[at], words[at - 1] if at else ""
    if word == "tokens":  # nearly always a count
        beside = (before, *words[at + 1 : at + 2])
        return before not in _ML_QUALIFIERS and any(re.fullmatch(_GRANT, each) for each in beside)
    is_ending = word in _SECRET_ENDINGS and at == len(words) - 1
    return before not in _ML_QUALIFIERS and (is_ending or bool(_SECRET_WORD.fullmatch(word)))
