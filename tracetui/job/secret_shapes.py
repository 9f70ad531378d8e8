"""Secrets that no name gives away: well-known token formats, and text that looks random."""

import re

MASK = "***"

_PREFIXES = (
    *("hf_", "api_org_", "gh[pousr]_", "github_pat_", "gl(?:pat|rt|dt)-", "sk-", "[sr]k_live_"),
    *("xox[a-z]-", "pypi-", "npm_", "wandb_v1_", "nvapi-", "dapi", "dckr_pat_", "AIza", r"ya29\."),
)
# The first group stays.
_SHAPES = tuple(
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


def mask_shapes(text: str) -> str:
    for shape in _SHAPES:
        text = shape.sub(rf"\1{MASK}", text)
    text = _BASE64.sub(lambda run: MASK if _is_base64(run[0]) else run[0], text)
    return _UNBROKEN.sub(lambda run: MASK if _is_random(run) else run[0], text)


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
