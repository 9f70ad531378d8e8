"""A temporary worktree, and the command and environment that run a commit there."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from .repository import GIT_LOCATIONS, GitError, Repository, git
from .untracked import survey

CHECKOUT_VARIABLE = "TRACETUI_CHECKOUT"  # read by boot/_tracetui_checkout.py
_SUBMODULE_MODE = "160000"
_PATH_END = r"""(?=$|[/\s:;,'")])"""


class Worktree:
    """Made anew for each run, so that none sees another's files, and always at the same path."""

    def __init__(self, repository: Repository, links: Sequence[Path], output: Path) -> None:
        self._repository, self._root, self._links = repository, repository.root, links
        self.untracked = survey(repository, {output.resolve(), *(self._root / at for at in links)})
        self._holder = Path(tempfile.mkdtemp(prefix="tracetui-worktree-")).resolve()
        self.path = self._holder / (self._root.name or "root")
        self.folder = self.path / repository.subfolder  # where the command starts
        environments = (self._root / each for each in self.untracked.environments)
        self._kept = [*environments, self._holder, output.resolve()]

    def check_out(self, commit: str) -> None:
        self._clear()
        git(self._root, "worktree", "add", "--quiet", "--detach", self.path, commit)
        _add_submodules(self._root, self.path)
        for link in self._links:
            if self._make_room(link):
                (self.path / link).symlink_to(self._root / link)
        for file in self.untracked.copied:
            source, copy = self._root / file, self.path / file
            with suppress(FileNotFoundError, PermissionError):
                if not self._make_room(file):
                    continue
                if source.is_symlink():
                    copy.symlink_to(self._moved(os.path.realpath(source)))
                else:
                    shutil.copy2(source, copy)
        self.folder.mkdir(parents=True, exist_ok=True)

    def _make_room(self, file: Path) -> bool:
        """False where the commit has a file of its own, or a link that leads out of the tree."""
        target = self.path / file
        if os.path.lexists(target) or not target.parent.resolve().is_relative_to(self.path):
            return False
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            return False
        return True

    def remove(self) -> None:
        self._clear()
        shutil.rmtree(self._holder, ignore_errors=True)

    def _clear(self) -> None:
        # Forced twice, as an interrupted `worktree add` leaves it locked.
        with suppress(GitError):
            git(self._root, "worktree", "remove", "--force", "--force", self.path)
        shutil.rmtree(self.path, ignore_errors=True)

    def command(self, words: Sequence[str]) -> list[str]:
        moved = [self._moved(self._anchored(word)) for word in words]
        return ["/bin/sh", "-c", 'cd "$0" && exec "$@"', str(self.folder), *moved]

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        kept = {name: value for name, value in inherited.items() if name not in GIT_LOCATIONS}
        for name in {"PATH", "PYTHONPATH"} & kept.keys():
            kept[name] = os.pathsep.join(map(self._anchored, kept[name].split(os.pathsep)))
        shared = [*self._kept, *(self._root / link for link in self._links)]
        places = json.dumps([str(each) for each in (self._root, self.path, *shared)])
        moved = {name: self._moved(value) for name, value in kept.items()}
        return moved | {CHECKOUT_VARIABLE: places}

    def _anchored(self, word: str) -> str:
        """A relative path to what no worktree holds becomes absolute, after a `--flag=` too."""
        before, equals, path = word.rpartition("=")
        if os.sep not in path or os.path.isabs(path):
            return word
        whole = Path(os.path.abspath(path))
        if path.startswith(os.pardir) or self._is_kept(whole):
            return f"{before}{equals}{whole}{os.sep * path.endswith(os.sep)}"
        return word

    def _is_kept(self, path: Path) -> bool:
        return any(path.is_relative_to(each) for each in self._kept)

    def _moved(self, text: str) -> str:
        """With the absolute paths into the checkout leading into the worktree."""

        def moved(match: re.Match[str]) -> str:
            whole = self._root / match[1].lstrip(os.sep)
            return match[0] if self._is_kept(whole) else f"{self.path}{match[1]}"

        roots = "|".join(re.escape(str(each)) for each in self._spellings())
        return re.sub(rf"""(?<![\w./~-])(?:{roots}){_PATH_END}([^\s:;,'")]*)""", moved, text)

    def _spellings(self) -> set[Path]:
        """Of the checkout's path: a shell's $PWD may reach it through a link."""
        typed = Path(os.environ.get("PWD") or self._root)
        return {self._root, *(at for at in (typed, *typed.parents) if at.resolve() == self._root)}


def _add_submodules(checkout: Path, tree: Path) -> None:
    """Those that the checkout has, at the commits that the tree names. Nothing is fetched."""
    if not (tree / ".gitmodules").exists():
        return
    for entry in git(tree, "ls-files", "-z", "--stage").split("\0")[:-1]:
        facts, _, name = entry.partition("\t")
        mode, commit, _ = facts.split()
        if mode == _SUBMODULE_MODE and (checkout / name / ".git").exists():
            git(tree, "clone", "--quiet", "--shared", "--no-checkout", checkout / name, tree / name)
            git(tree / name, "checkout", "--quiet", "--detach", commit)
            _add_submodules(checkout / name, tree / name)
