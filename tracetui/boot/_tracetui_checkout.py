"""Under `tracetui bisect`, imports from the commit's worktree what would come from the checkout.

An editable install, a `.pth` file or a line that adds to `sys.path` can each lead there.
"""

from __future__ import annotations

import json
import os
import sys
from importlib.util import spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

CHECKOUT_VARIABLE = "TRACETUI_CHECKOUT"  # the checkout, the worktree, and folders to leave alone
INSTALLED = ("site-packages", "dist-packages")


def install() -> None:
    checkout, worktree, *kept = json.loads(os.environ[CHECKOUT_VARIABLE])
    sys.meta_path.insert(0, Redirect(checkout, worktree, kept))


class Redirect:
    """An import finder that asks the later ones, and moves what they find."""

    def __init__(self, checkout: str, worktree: str, kept: Sequence[str]) -> None:
        self._checkout, self._worktree = checkout, worktree
        self._kept = [*kept, os.path.dirname(os.path.realpath(__file__))]
        self._known: dict[str, str] = {}
        self._finding: set[str] = set()

    def _moved(self, path: str) -> str:
        if not isinstance(path, str) or not os.path.isabs(path):
            return path
        if path not in self._known:
            real = os.path.realpath(path)
            inside = real[len(self._checkout) :]
            stays = any(_is_inside(real, each) for each in self._kept)
            stays |= any(part in INSTALLED for part in inside.split(os.sep))
            moves = _is_inside(real, self._checkout) and not stays
            self._known[path] = self._worktree + inside if moves else path
        return self._known[path]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._finding or name.startswith(("tracetui", "_tracetui")):
            return None
        self._refuse_the_checkouts_script()
        moved = [self._moved(entry) for entry in sys.path]
        if moved != sys.path:
            sys.path[:] = moved
        path = path and [self._moved(entry) for entry in path]
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        self._finding.add(name)  # another hook may start the search again from the top
        try:
            finders = [finder for finder in later if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is None or not spec.origin or self._moved(spec.origin) == spec.origin:
            return spec
        file = self._moved(spec.origin)
        if not os.path.exists(file):
            raise ModuleNotFoundError(f"No module named {name!r} in this commit", name=name)
        return spec_from_file_location(name, file)

    def _refuse_the_checkouts_script(self) -> None:
        """Every commit would look the same."""
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        if script and self._moved(script) != script:
            raise SystemExit(
                f"tracetui: {script} is the checkout's file, and not the commit's: "
                "start it by a relative path"
            )


def _is_inside(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder + os.sep)
