"""Starts the recorder once torch has been imported, in an interpreter that may lack tracetui.

Every Python under `tracetui record` loads this, so it imports next to nothing until then.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

OPTIONS_VARIABLE = "TRACETUI_RECORD"
WARNED_VARIABLE = "TRACETUI_WARNED"
EXPERIMENT_VARIABLE = "TRACETUI_EXPERIMENT"
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
CHANGES = "_tracetui_changes"
ALIAS = "_tracetui_recorder"
WATCHER = "_tracetui_watcher"
WATCHED = ("random", "numpy.random")
NEEDED = ("msgpack", "numpy", "zstandard")
ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def install() -> None:
    options = os.environ.get(OPTIONS_VARIABLE)
    if not options or any(isinstance(finder, Hook) for finder in sys.meta_path):
        return
    if '"deterministic": true' in options:
        # Seeded here, as the script may seed it, or draw from it, before it imports torch.
        import random

        random.seed(rank())
    if os.environ.get(EXPERIMENT_VARIABLE):
        __import__(CHANGES).install(os.environ[EXPERIMENT_VARIABLE], options)
    _start_watcher()
    hook = Hook(options)
    sys.meta_path.insert(0, hook)
    if "torch" in sys.modules:  # a .pth file came first
        hook.attach()


def rank() -> int:
    """As `tracetui.job.launchers.seeding_rank`, which cannot be imported this early."""
    found = (os.environ.get(name, "") for name in RANK_VARIABLES)
    return next((int(text) for text in found if text.isdecimal()), 0)


def _start_watcher() -> None:
    """Before torch is imported, a script may make a generator, or import `listdir` by name."""
    try:
        from importlib.machinery import SourceFileLoader

        module: Any = type(sys)(WATCHER)
        module.__file__ = os.path.join(ROOT, "recorder", "watcher.py")
        SourceFileLoader(WATCHER, module.__file__).exec_module(module)
        del module.__file__  # or the fingerprint would take it for a part of the script
        module.WATCHER = module.Watcher()
        sys.modules[WATCHER] = module
        module.WATCHER.watch()
    except Exception:  # an old Python, which `Hook.attach` reports
        return


def _execute_and_watch(loader: Any, module: ModuleType) -> None:
    loader.exec_module(module)
    if CHANGES in sys.modules:
        sys.modules[CHANGES].change_numpy()
    try:
        sys.modules[WATCHER].WATCHER.watch(module.__name__)
    except Exception:  # what it sees is only evidence
        return


class Hook:
    """An import finder that wraps the loaders of torch and the recorder.

    It stays installed after it has found torch, as a look-up is not yet an import.
    """

    def __init__(self, options: str) -> None:
        self.options = options
        self.finding: set[str] = set()
        self.loading = 0
        self.attached = False
        self.aliased: str | None = None  # the folder of the package loaded as ALIAS

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_torch = name == "torch" and not self.attached
        is_watched = name in WATCHED and not self.attached
        is_wanted = is_torch or is_watched or name.partition(".")[0] == "recorder"
        if not is_wanted or name in self.finding:
            return None
        self.finding.add(name)  # another hook may start the search again from the top
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self.finding.discard(name)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        loader: Any = spec.loader
        if is_watched:
            loader = WrappedLoader(loader, _execute_and_watch)
        elif self.aliased and _is_inside(spec.origin, self.aliased):
            loader = WrappedLoader(loader, _reuse_aliased)
        elif is_torch or (not self.attached and _is_our_recorder(name, spec)):
            loader = WrappedLoader(loader, self._execute)
        spec.loader = loader
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        # When one of the recorder's modules imports torch, attaching waits until it is loaded.
        self.loading += 1
        try:
            loader.exec_module(module)
        finally:
            self.loading -= 1
        if not self.loading and not self.attached and "torch" in sys.modules:
            self.attach()

    def attach(self) -> None:
        self.attached = True
        try:
            import json
            from importlib import import_module
            from importlib.util import find_spec

            missing = " ".join(name for name in NEEDED if find_spec(name) is None)
            if sys.hexversion < 0x030A0000:
                _warn_once(f"{sys.executable} is older than Python 3.10")
            elif missing:
                _warn_once(f"packages are missing; run: {sys.executable} -m pip install {missing}")
            else:
                import_module(self._load_recorder() + ".attach").attach(json.loads(self.options))
        except Exception as error:
            _warn_once(f"the recorder did not start: {type(error).__name__}: {error}")

    def _load_recorder(self) -> str:
        """Return the name under which our recorder is loaded."""
        folder = os.path.join(_load_tracetui(), "recorder")
        if _is_inside(getattr(sys.modules.get("recorder"), "__file__", None), folder):
            return "recorder"
        # The name may be the user's, now or after a change to sys.path.
        _load_package(ALIAS, folder)
        self.aliased = folder
        return ALIAS


class WrappedLoader:
    """A loader that puts the real one back before the module runs."""

    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader = loader
        self._execute = execute

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._execute(self._loader, module)


def _reuse_aliased(loader: Any, module: ModuleType) -> None:
    """Answer `import recorder` with the copy that is already recording."""
    from importlib import import_module

    sys.modules[module.__name__] = import_module(ALIAS + module.__name__[len("recorder") :])


def _is_inside(file: str | None, folder: str) -> bool:
    return file is not None and os.path.realpath(file).startswith(os.path.realpath(folder) + os.sep)


def _is_installation(root: str) -> bool:
    files = ("tracetui/__init__.py", "recorder/attach.py")  # as every release has them
    return all(os.path.isfile(os.path.join(root, file)) for file in files)


def _is_our_recorder(name: str, spec: ModuleSpec) -> bool:
    loaded = getattr(sys.modules.get("recorder"), "__file__", "")
    top = spec.origin if name == "recorder" else loaded
    return bool(top) and _is_installation(os.path.dirname(os.path.dirname(str(top))))


def _load_tracetui() -> str:
    """Return the folder that holds both packages: this interpreter's own, or else ours."""
    from importlib.util import find_spec

    spec = find_spec("tracetui")
    if spec is not None and spec.origin:
        root = os.path.dirname(os.path.dirname(spec.origin))
        if _is_installation(root):
            return root
        raise ImportError(f"{spec.origin} takes the name of the tracetui package")
    _load_package("tracetui", os.path.join(ROOT, "tracetui"))
    return ROOT


def _load_package(name: str, folder: str) -> None:
    """Load one package without putting its neighbours, such as another torch, on sys.path."""
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location(name, os.path.join(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)


def _warn_once(reason: str) -> None:
    """Workers and ranks inherit the variable, and so stay quiet."""
    if os.environ.get(WARNED_VARIABLE) == sys.executable:
        return
    os.environ[WARNED_VARIABLE] = sys.executable
    line = " ".join(f"tracetui: training goes on unrecorded: {reason}".split()) + "\n"
    if sys.stderr is not None:
        from contextlib import suppress

        with suppress(OSError, ValueError):
            sys.stderr.write(line)
