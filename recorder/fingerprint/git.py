"""The commit that the script is in, and a hash of what is not committed."""

import functools
import os
import re
import subprocess

from tracetui.job.code_hash import short_hash
from tracetui.trace.metadata import Fingerprint

SECONDS = 2  # for each of two commands
MOST_BYTES = 4 << 20

_GIT = ("git", "-c", "core.fsmonitor=false", "-c", "core.bigFileThreshold=1m")
# Not `git diff`, which locks the index to refresh it.
_CHANGES = ("diff-index", "--patch", "--no-ext-diff", "--no-textconv", "--ignore-submodules=dirty")
_QUIET = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_TERMINAL_PROMPT": "0"}
_BLOB_HASHES = re.compile(rb"^index .*\n", re.MULTILINE)


def _ask(folder: str, *arguments: str) -> bytes | None:
    try:
        return subprocess.run(
            [*_GIT, "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **_QUIET},
            timeout=SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


@functools.cache
def checkout(folder: str) -> Fingerprint:
    commit = _ask(folder, "rev-parse", "--verify", "HEAD")
    if not commit:
        return {}
    patch = _ask(folder, *_CHANGES, "HEAD", "--")
    if patch is None:
        changes = "unknown"
    else:
        changes = short_hash(_BLOB_HASHES.sub(b"", patch[:MOST_BYTES])) if patch else "none"
    return {"git.commit": commit.decode(errors="replace").strip(), "git.changes": changes}
