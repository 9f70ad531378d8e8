"""The code that runs: imported packages' versions, hashes of the user's files, and the commit."""

import contextlib
import functools
import os
import re
import subprocess
import sys
from types import ModuleType

from tracetui.job.secrets import mask_text, short_hash
from tracetui.trace.metadata import Fingerprint

from ..sources import STANDARD_LIBRARY, site_of

MOST_FILES = 300
MOST_BYTES = 1 << 20  # of one file
GIT_SECONDS = 2  # for each of two commands
MOST_PATCH_BYTES = 4 << 20

_OURS = (__name__.partition(".")[0], "tracetui", "_tracetui_hook")
_LISTED_APART = ("torch", "numpy", "__main__", "__mp_main__")

_GIT = ("git", "-c", "core.fsmonitor=false", "-c", "core.bigFileThreshold=1m")
# Not `git diff`, which locks the index to refresh it.
_CHANGES = ("diff-index", "--patch", "--no-ext-diff", "--no-textconv", "--ignore-submodules=dirty")
_QUIET = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_TERMINAL_PROMPT": "0"}
_BLOB_HASHES = re.compile(rb"^index .*\n", re.MULTILINE)


def _module_attribute(module: object, attribute: str) -> str | None:
    """A module's string attribute, read without the lookup that makes a lazy module import."""
    if not issubclass(type(module), ModuleType):
        return None
    value = object.__getattribute__(module, "__dict__").get(attribute)
    return str(value) if issubclass(type(value), str) else None


def _is_the_users(file: str) -> bool:
    return site_of(file) is None and not file.startswith(STANDARD_LIBRARY)


def script() -> str | None:
    """The main script, unless it belongs to an installed tool."""
    file = _module_attribute(sys.modules.get("__main__"), "__file__")
    return file if file and file.endswith(".py") and _is_the_users(file) else None


@functools.cache
def _file_hash(path: str) -> str | None:
    # Cached, since a later edit does not change the code that this process runs.
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return short_hash(file.read(MOST_BYTES))
    return None


@functools.cache
def _distributions(site: str) -> dict[str, tuple[str, str]]:
    # One listing, where importlib.metadata would open every package's files on every rank.
    found = {}
    with contextlib.suppress(OSError):
        for entry in sorted(os.listdir(site)):
            if entry.endswith(".dist-info"):
                name, _, version = entry.removesuffix(".dist-info").rpartition("-")
                found[name.lower()] = version, os.path.join(site, entry)
    return found


@functools.cache
def _renamed(site: str) -> dict[str, str]:
    """The versions of packages that are installed under one name and imported under another."""
    found: dict[str, str] = {}
    for name, (version, folder) in _distributions(site).items():
        if name not in sys.modules:
            with contextlib.suppress(OSError, ValueError), open(f"{folder}/top_level.txt") as file:
                found.update(dict.fromkeys(file.read().split(), version))
    return found


def _version(package: str, site: str | None) -> str | None:
    declared = _module_attribute(sys.modules.get(package), "__version__")
    if declared or site is None:
        return declared
    listed = _distributions(site).get(package.lower())
    return listed[0] if listed else _renamed(site).get(package, "unknown")


class Imports:
    """Describes each imported module once."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._packages: set[str] = set()
        self._files = 0

    def describe_new(self) -> Fingerprint:
        modules = sys.modules.copy()
        found: Fingerprint = {}
        if not self._seen and (main := script()):
            found["code.script"] = _file_hash(main)
        for name in sorted(modules.keys() - self._seen):
            self._seen.add(name)
            package = name.partition(".")[0]
            is_skipped = package in _OURS or package in _LISTED_APART
            if not is_skipped and (file := _module_attribute(modules[name], "__file__")):
                found.update(self._describe(name, package, file))
        return found

    def _describe(self, name: str, package: str, file: str) -> Fingerprint:
        found: Fingerprint = {}
        site, is_the_users = site_of(file), _is_the_users(file)
        if (site or is_the_users) and package not in self._packages:
            self._packages.add(package)
            version = _version(package, site)
            if version is not None and not package.startswith("_"):
                found[f"package.{package}"] = mask_text(version)
        if is_the_users and file.endswith(".py") and self._files < MOST_FILES:
            self._files += 1
            found[f"code.{name}"] = _file_hash(file)
        return found


def _git(folder: str, *arguments: str) -> bytes | None:
    try:
        return subprocess.check_output(
            [*_GIT, "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **_QUIET},
            timeout=GIT_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return None


@functools.cache
def checkout(folder: str) -> Fingerprint:
    """The commit that the folder is in, and a hash of what is not committed."""
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    if not commit:
        return {}
    patch = _git(folder, *_CHANGES, "HEAD", "--")
    if patch is None:
        changes = "unknown"
    else:
        changes = short_hash(_BLOB_HASHES.sub(b"", patch[:MOST_PATCH_BYTES])) if patch else "none"
    return {"git.commit": commit.decode(errors="replace").strip(), "git.changes": changes}
