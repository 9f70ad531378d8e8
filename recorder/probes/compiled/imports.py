"""Hook a module when it is imported, so that a run which never uses it never loads it."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ...core.patches import Function, patch
from ...core.session import Session

Wrap = Callable[[Function], Function]


class LatePatches:
    """A finder that finds nothing itself."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._waiting: dict[str, list[tuple[str, str, Wrap]]] = defaultdict(list)
        self._finding: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        self._session.undo.append(lambda: sys.meta_path.remove(self))

    def patch(self, module: str, owner: str, method: str, wrap: Wrap) -> None:
        self._waiting[module].append((owner, method, wrap))
        if module in sys.modules:
            self._apply(sys.modules[module], module)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)  # another hook may start the search again from the top
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _Loader(spec.loader, lambda module: self._apply(module, name))
            spec.loader = loader
        return spec

    def _apply(self, module: ModuleType, name: str) -> None:
        # Not `guarded`, which stands down while compiling: that is when Inductor is imported.
        try:
            for owner, method, wrap in self._waiting.pop(name, ()):
                found = getattr(module, owner, None)
                if hasattr(found, method) and not self._session.closed:
                    patch(self._session, found, method, wrap)
        except Exception as error:
            self._session.fail(error)


class _Loader:
    """Stands in for a loader until the module runs."""

    def __init__(self, loader: Any, loaded: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._loaded(module)
