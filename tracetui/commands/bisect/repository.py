"""What a bisection asks git about the user's repository."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from tracetui.report.bisection import Commit

from ..console import CommandError

# Inherited from a hook or an alias, these would point git in a worktree at the user's checkout.
GIT_LOCATIONS = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"
_GIT = "git", "-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false"
_QUIET = {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "GIT_LITERAL_PATHSPECS": "1"}


class GitError(CommandError):
    """A git command failed."""


def git(folder: Path, *arguments: str | Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in GIT_LOCATIONS}
    try:
        done = subprocess.run(
            [*_GIT, "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment | _QUIET,
            start_new_session=True,  # a second Ctrl+C must not end the cleaning up
        )
    except FileNotFoundError:
        raise CommandError("bisect needs git, which is not on PATH") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip() or f"exit code {done.returncode}"
        raise GitError(f"git {arguments[0]} failed: {said}")
    return os.fsdecode(done.stdout)


class Repository:
    """The repository that the working directory is in. Nothing here writes to it."""

    def __init__(self) -> None:
        try:
            top = git(Path(), "rev-parse", "--show-toplevel").removesuffix("\n")
        except GitError as error:
            raise CommandError(f"run bisect inside a git checkout: {error}") from None
        self.root = Path(top).resolve()
        self.subfolder = Path.cwd().resolve().relative_to(self.root)

    def resolve(self, name: str) -> Commit:
        try:
            found = git(self.root, "rev-parse", "--verify", "--end-of-options", name).strip()
            return self.commit(git(self.root, "rev-parse", "--verify", f"{found}^{{commit}}")[:-1])
        except GitError:
            raise CommandError(f"{name!r} is not a commit of {self.root}") from None

    def commit(self, hash: str) -> Commit:
        layout = "--format=%H%x00%h%x00%an%x00%as%x00%s%x00%P"
        shown = git(self.root, "log", "-1", "--no-show-signature", layout, hash, "--")
        # Reports are UTF-8, which an old commit's author or subject need not be.
        full, short, author, date, subject, parents = readable(shown).split("\0")
        return Commit(full, short, author, date, subject, tuple(parents.split()))

    def merge_base(self, one: str, other: str) -> str | None:
        try:
            return git(self.root, "merge-base", one, other).strip()
        except GitError:
            return None

    def candidates(self, bad: str, goods: Iterable[str]) -> list[str]:
        """The commits that may be the first bad one. Those that halve them best come first."""
        listed = git(self.root, "rev-list", "--bisect-all", bad, "--not", *goods, "--")
        return [line.split()[0] for line in listed.splitlines()]

    def oldest_first(self, bad: str, goods: Iterable[str]) -> list[str]:
        order = "--topo-order", "--reverse"
        return git(self.root, "rev-list", *order, bad, "--not", *goods, "--").split()

    def files(self, commit: str) -> list[str]:
        return git(self.root, "ls-tree", "-r", "-z", "--name-only", commit).split("\0")[:-1]

    def text(self, commit: str, file: str) -> str:
        """Empty if the commit has no such file."""
        try:
            return readable(git(self.root, "cat-file", "blob", f"{commit}:{file}"))
        except GitError:
            return ""

    def changed_files(self, old: str, new: str) -> list[str]:
        return git(self.root, "diff-tree", "-r", "-z", "--name-only", old, new).split("\0")[:-1]

    def patch(self, old: str, new: str, file: str) -> str:
        return readable(git(self.root, "diff-tree", "-r", "-p", "-U0", old, new, "--", file))

    def untracked(self) -> list[str]:
        """Files and whole folders, ignored ones too."""
        listed = git(self.root, "ls-files", "-z", "--others", "--directory")
        return [name.rstrip("/") for name in listed.split("\0")[:-1]]

    def tracks(self, path: Path) -> bool:
        return bool(git(self.root, "ls-files", "--", path))

    def has_uncommitted_changes(self) -> bool:
        return bool(git(self.root, "status", "--porcelain", "--untracked-files=no"))


def readable(text: str) -> str:
    return os.fsencode(text).decode(errors="replace")
