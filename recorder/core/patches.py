"""The registry of all that a recording changes in the process, and of how to undo it.

The hooks given to `preceded_by` and `followed_by` should be `guarded` methods themselves. Dynamo
may compile a plain function in between, and a guarded hook does nothing while it compiles.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any, TypeVar, cast

from ..interruptions import ignoring_failure
from ..torch_compat import eager as private

T = TypeVar("T")
Function = Callable[..., Any]
Wrap = Callable[[Function], Function]


def preceded_by(hook: Callable[[Any], object]) -> Wrap:
    """Wraps a method, so that the hook is given its object before it runs."""

    def wrap(original: Function) -> Function:
        def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            hook(owner)
            return original(owner, *args, **kwargs)

        return _with_own_code(method)

    return wrap


def followed_by(hook: Callable[[Any, Any], object]) -> Wrap:
    """Wraps a function, so that the hook is given its first positional argument and its result."""

    def wrap(original: Function) -> Function:
        def function(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if args:
                hook(args[0], result)
            return result

        return _with_own_code(function)

    return wrap


def enclosed_by(begin: Callable[[Any], T | None], end: Callable[[T], object]) -> Wrap:
    """Wraps a method in two hooks. `end` gets what `begin` returned, unless that is None."""

    def wrap(original: Function) -> Function:
        def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            begun = begin(owner)
            try:
                return original(owner, *args, **kwargs)
            finally:
                if begun is not None:
                    end(begun)

        return _with_own_code(method)

    return wrap


def _with_own_code(wrapper: Function) -> Function:
    # Dynamo is told by code object whether to skip callees, and patches differ in that.
    wrapper.__code__ = wrapper.__code__.replace()
    return wrapper


@dataclass(eq=False)
class _Patch:
    name: str
    undo: Callable[[], object]
    until_close: bool
    keep_while: Callable[[], bool] | None
    is_due: bool = False


@dataclass(eq=False)
class _Awaited:
    """A method to wrap once its class exists."""

    module: str
    owner: str
    method: str
    wrap: Wrap


class Patches:
    """A recording's changes to the process. They are undone when it stops, the latest first."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._patches: list[_Patch] = []
        self._awaited: list[_Awaited] = []
        self._imports = _ImportWatcher(self._awaited, self.apply_awaited)

    def names(self) -> list[str]:
        """What is in place, in the order in which it was added."""
        return [patch.name for patch in self._patches]

    def add(
        self,
        name: str,
        undo: Callable[[], object],
        *,
        until_close: bool = False,
        keep_while: Callable[[], bool] | None = None,
    ) -> None:
        """Register a change that the caller has made.

        `until_close` keeps it when a hook fails. While `keep_while()` holds it cannot be undone
        yet, and is left for `retry` or for the close.
        """
        self._patches.append(_Patch(name, undo, until_close, keep_while))

    def wrap(
        self,
        owner: Any,
        name: str,
        wrap: Wrap,
        *,
        native: bool = False,
        keep_while: Callable[[], bool] | None = None,
    ) -> None:
        """Replace a function or method by `wrap(original)`.

        `native` is for a class written in C++, and does nothing if it has no such method.
        """

        def current() -> Any:
            return vars(owner).get(name) if native else getattr(owner, name)

        if (original := current()) is None:
            return
        wrapper = wrap(original.__get__(None, owner) if native else original)
        if wrapper is original:
            return
        functools.update_wrapper(wrapper, original)
        private.hide_from_dynamo(wrapper.__code__, callees_too=native)
        replacement = _NativeMethod(owner, original, wrapper) if native else wrapper
        setattr(owner, name, replacement)

        def undo() -> None:
            # If someone has wrapped ours since, it stays, and passes calls through.
            if current() is replacement:
                setattr(owner, name, original)

        self.add(f"{_path(owner)}.{name}", undo, keep_while=keep_while)

    def wrap_on_import(self, module: str, owner: str, method: str, wrap: Wrap) -> None:
        """Wrap `module.owner.method` if the script imports it. Does nothing if there is none.

        With an empty `owner`, `method` is a function of the module itself.
        """
        awaited = _Awaited(module, owner, method, wrap)

        def cancel() -> None:
            if awaited in self._awaited:
                self._awaited.remove(awaited)

        if self._imports not in sys.meta_path:
            sys.meta_path.insert(0, self._imports)
            self.add("sys.meta_path", lambda: sys.meta_path.remove(self._imports))
        self._awaited.append(awaited)
        self.add(f"import of {module}.{owner}.{method}", cancel)
        self.apply_awaited(module)

    def apply_awaited(self, module: str | None = None) -> None:
        """Wrap the awaited methods whose classes now exist.

        Call this as the loop runs too: a module may import torch before it defines its class.
        """
        # Not `guarded`, which does nothing while compiling: that is when Inductor is imported.
        try:
            for each in [each for each in self._awaited if module in (None, each.module)]:
                found = sys.modules.get(each.module)
                owner = getattr(found, each.owner, None) if each.owner else found
                if not each.owner and not hasattr(found, each.method):
                    continue  # the module may still be running
                if owner is not None:
                    self._awaited.remove(each)
                    if hasattr(owner, each.method):
                        self.wrap(owner, each.method, each.wrap)
        except Exception as error:
            self._on_failure(error)

    def undo(self, *, closing: bool, start: int = 0) -> None:
        """Undo the patches from this position on."""
        for patch in reversed(self._patches[start:]):
            patch.is_due |= closing or not patch.until_close
            with contextlib.suppress(Exception):  # a hook that stays is inert
                self._undo_if_due(patch)

    def retry(self) -> None:
        """Undo those that `keep_while` has kept, if it no longer does."""
        for patch in self._patches[::-1]:
            with ignoring_failure():  # this may run inside the script's backward()
                self._undo_if_due(patch)

    def _undo_if_due(self, patch: _Patch) -> None:
        if patch.is_due and not (patch.keep_while and patch.keep_while()):
            self._patches.remove(patch)
            patch.undo()


def _path(owner: object) -> str:
    if isinstance(owner, ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__name__}"


class _NativeMethod:
    """A wrapper that Python subclasses do not inherit: C++ would take it for their override."""

    def __init__(self, owner: type, original: Any, wrapper: Function) -> None:
        self._owner, self._original, self._wrapper = owner, original, wrapper

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        if type(instance) is self._owner:
            return MethodType(self._wrapper, instance)
        return self._original.__get__(instance, kind)


private.hide_from_dynamo(_NativeMethod.__get__.__code__, callees_too=True)


class _ImportWatcher:
    """A finder that leaves the search to the others, and reports when an awaited module has run."""

    def __init__(self, awaited: list[_Awaited], imported: Callable[[str], None]) -> None:
        self._awaited = awaited
        self._imported = imported
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._finding or all(each.module != name for each in self._awaited):
            return None
        self._finding.add(name)  # another hook may start the search again from the top
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = cast(Any, _ReportingLoader(spec.loader, lambda: self._imported(name)))
        return spec


class _ReportingLoader:
    """Takes a loader's place until the module runs."""

    def __init__(self, loader: Any, imported: Callable[[], None]) -> None:
        self._loader = loader
        self._imported = imported

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._imported()
