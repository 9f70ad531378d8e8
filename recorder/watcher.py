"""Sees generators being made and directories being listed, and the line that asked.

`tracetui record` runs this file as Python starts, since a script may do both before it imports
torch. So it imports nothing of the recorder's, and little else.
"""

from __future__ import annotations

import os
import sys
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

MOST_SITES, MOST_CALLS = 64, 64  # the calls are those of one site's generators
MOST_HELD, MOST_LISTINGS, MOST_NAMES = 8, 16, 16  # of one site, and of one listing
NAMES_READ = 200_000  # after this many, a line that lists again and again costs nothing more
GENERATOR, LISTING = "generator", "listing"

_THIS_FILE = __file__
_OURS = os.path.dirname(os.path.abspath(__file__)) + os.sep
_BOOT = os.path.join(os.path.dirname(_OURS[:-1]), "tracetui", "boot", "")
_STANDARD = os.path.dirname(os.__file__) + os.sep
# They only pass the call on. What the rest of Python, NumPy and torch do is for their own ends.
_FORWARDING = ("os", "glob", "pathlib", "random", "torch.random")
_INTERNAL = ("torch", "numpy", "tracetui")


class WatchedLine:
    """What one line has done in this process."""

    def __init__(self, kind: str, function: str, lines: list[tuple[str, int]]) -> None:
        self.kind, self.function = kind, function
        self.lines = lines  # the call's, and then the script's own if that is in a library
        self.calls = self.unseeded = self.names_read = 0
        self.seed: int | None = None  # the first
        self.held: list[tuple[Any, int]] = []  # generators, each with an earlier state
        # By a hash of the names: a hash of their order, then some names' hashes in that order.
        self.listings: dict[int, list[int]] = {}


class Watcher:
    """Wraps the functions that make generators and list directories.

    The wrappers pass every call on as it is, and never fail by themselves.
    """

    def __init__(self) -> None:
        self.sites: dict[tuple[str, str, int], WatchedLine] = {}
        self.on_change: Callable[[WatchedLine], object] = lambda site: None
        self._undo: list[Callable[[], object]] = []
        self._watched: set[str] = set()
        self._drawn: tuple[WatchedLine, int, int] | None = (
            None  # NumPy's last entropy, and by which call
        )

    def watch(self, *names: str) -> None:
        """Wrap these modules, or all three, as far as they have been imported."""
        modules = {"os": self._os, "random": self._python, "numpy.random": self._numpy}
        for name, wrap in modules.items():
            if name in (names or modules) and name in sys.modules and name not in self._watched:
                self._watched.add(name)
                wrap(sys.modules[name])

    def stop(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._watched.clear()
        self.on_change = lambda site: None

    def entry_points(self) -> tuple[CodeType, ...]:
        """The code through which the script's calls come in."""
        return _Function.__call__.__code__, _Entries.__next__.__code__, followed(id, id).__code__

    def _replace(self, owner: Any, name: str, replacement: object) -> None:
        original = getattr(owner, name)
        setattr(owner, name, replacement)

        def undo() -> None:
            if getattr(owner, name) is replacement:
                setattr(owner, name, original)

        self._undo.append(undo)

    def _follow(self, module: Any, name: str, then: Callable[..., Any]) -> None:
        if hasattr(module, name):
            self._replace(module, name, _Function(module, name, then))

    def _os(self, module: Any) -> None:
        for name, then in ("listdir", self._listed), ("scandir", self._scanned):
            takes_descriptors = getattr(module, name) in os.supports_fd
            self._follow(module, name, then)
            if takes_descriptors:  # shutil asks, to choose how it removes a tree
                self._declare_descriptors(getattr(module, name))

    def _declare_descriptors(self, function: Callable[..., Any]) -> None:
        os.supports_fd.add(function)
        self._undo.append(lambda: os.supports_fd.discard(function))

    def _python(self, module: Any) -> None:
        for kind, name in (("Random", "seed"), ("Random", "setstate"), ("SystemRandom", "seed")):
            owner = getattr(module, kind)
            self._replace(owner, name, followed(getattr(owner, name), self._python_seeded))
        self._follow(module, "seed", self._global_seeded)

    def _numpy(self, module: Any) -> None:
        self._follow(module, "default_rng", self._numpy_made)
        # All of NumPy's generators take their entropy here, `RandomState(0)` too.
        self._follow(sys.modules.get("numpy.random.bit_generator"), "randbits", self._entropy)
        # That one then passes its seed through `operator.index`, and overwrites the state.
        legacy = sys.modules.get("numpy.random._mt19937")
        if legacy is not None and hasattr(legacy, "operator"):
            operator = type(sys)("operator")
            vars(operator).update(vars(legacy.operator))
            vars(operator)["index"] = followed(operator.index, self._legacy_seeded, first=True)
            self._replace(legacy, "operator", operator)

    def _site(self, kind: str, function: str) -> WatchedLine | None:
        frame, through = calling_frame()
        if frame is None:
            return None
        key = kind, frame.f_code.co_filename, frame.f_lineno
        if key not in self.sites and len(self.sites) < MOST_SITES and (lines := _lines(frame)):
            name = through if kind == LISTING and through else function
            self.sites[key] = WatchedLine(kind, name, lines)
        return self.sites.get(key)

    def made(
        self, function: str, seed: object = None, generator: object = None
    ) -> WatchedLine | None:
        site = self._site(GENERATOR, function)
        if site is None or site.calls >= MOST_CALLS:
            return None
        site.calls += 1
        site.unseeded += seed is None
        if site.calls == 1 and type(seed) is int:
            site.seed = seed % 2**64
        _hold(site, generator)
        self.on_change(site)
        return site

    def _python_seeded(
        self, _: object, generator: Any, a: object = None, *rest: Any, **k: Any
    ) -> None:
        for site in self.sites.values():
            for at, (held, _state) in enumerate(site.held):
                if held is generator and site.unseeded and a is not None:
                    site.unseeded -= 1
                    site.held[at] = held, state_of(held)
                    self.on_change(site)
                    return
        random = sys.modules["random"]
        if isinstance(generator, random.SystemRandom):
            self.made("random.SystemRandom")
        elif type(a) is not tuple and not k.get("state"):  # which `setstate` is given
            self.made("random.Random", a, generator if type(generator) is random.Random else None)

    def _global_seeded(self, _: object, a: object = None, *rest: Any, **named: Any) -> None:
        if a is None:
            self.made("random.seed")

    def torch_seeded(self, _: object, generator: object) -> None:
        """Note a call of `torch.Generator.seed`. One never seeded starts from a constant."""
        is_default = generator is sys.modules["torch"].default_generator
        self.made("torch.seed" if is_default else "torch.Generator.seed")

    def torch_given_seed(
        self, view: Callable[[Any], object], generator: Any, _: Any, seed: int
    ) -> None:
        """Note a call of `torch.Generator.manual_seed`. A generator belongs to the latest one."""
        frame, through = calling_frame()
        if frame is not None and not through:  # or it is torch that seeds one
            held = view(generator)
            for site in self.sites.values():
                site.held = [each for each in site.held if each[0] != held]
            if generator is not sys.modules["torch"].default_generator:
                self.made("torch.Generator", seed, held)

    def _entropy(self, *_: object) -> None:
        site = self.made("numpy.random")
        self._drawn = None if site is None else (site, *_call())

    def _drawn_in_this_call(self) -> WatchedLine | None:
        drawn, self._drawn = self._drawn, None
        return drawn[0] if drawn is not None and drawn[1:] == _call() else None

    def _legacy_seeded(self, _: object, seed: object) -> None:
        if site := self._drawn_in_this_call():
            site.unseeded -= 1
            site.seed = seed if site.calls == 1 and type(seed) is int else site.seed
            self.on_change(site)

    def _numpy_made(self, generator: object, seed: object = None) -> None:
        site = self._drawn_in_this_call()
        if site is not None and seed is None:
            _hold(site, generator)
        elif seed is not None and seed is not generator:
            self.made("numpy.random.default_rng", seed, generator)

    def _listed(self, names: list[Any], *_: object, **named: object) -> None:
        if len(names) > 1 and (site := self._site(LISTING, "os.listdir")):
            self._note_order(site, names)

    def _scanned(self, entries: object, *_: object, **named: object) -> _Entries | None:
        if (site := self._site(LISTING, "os.scandir")) is None or site.names_read > NAMES_READ:
            return None
        return _Entries(entries, lambda names: self._note_order(site, names))

    def _note_order(self, site: WatchedLine, names: list[Any]) -> None:
        # Those with the lowest hashes are kept, so that two runs keep the same ones.
        if site.names_read > NAMES_READ:
            return
        site.names_read += len(names)
        hashes = list(map(zlib.crc32, map(os.fsencode, names)))
        key = sum(each * each for each in hashes) % 2**32
        is_full = len(site.listings) >= MOST_LISTINGS
        if len(hashes) < 2 or key in site.listings or (is_full and key > max(site.listings)):
            return
        highest = sorted(hashes)[:MOST_NAMES][-1]
        some = [each for each in hashes if each <= highest][:MOST_NAMES]
        site.listings[key] = [zlib.crc32(repr(hashes).encode()), *some]
        if is_full:
            del site.listings[max(site.listings)]
        self.on_change(site)


def state_of(generator: Any) -> int:
    if hasattr(generator, "bit_generator"):
        return zlib.crc32(repr(generator.bit_generator.state).encode())
    return hash(generator.getstate()[1])


def _hold(site: WatchedLine, generator: object) -> None:
    if generator is not None and len(site.held) < MOST_HELD:
        site.held.append((generator, state_of(generator)))


def followed(
    original: Callable[..., Any], then: Callable[..., Any], *, first: bool = False
) -> Callable[..., Any]:
    """A wrapper that calls `then` after the original, or before it if `first`.

    `then` gets the result and the arguments. If it returns something, that is the result.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        result = None if first else original(*args, **kwargs)
        other = _harmlessly(then, result, *args, **kwargs)
        return original(*args, **kwargs) if first else result if other is None else other

    for name in "__module__", "__name__", "__qualname__", "__doc__":
        if hasattr(original, name):
            setattr(call, name, getattr(original, name))
    vars(call)["__wrapped__"] = original
    return call


def _harmlessly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if _is_from_a_signal_handler(error):
            raise
        return None


def _is_from_a_signal_handler(error: Exception) -> bool:
    signal = sys.modules.get("signal")
    handlers = map(signal.getsignal, signal.valid_signals()) if signal else ()
    codes, at = [getattr(each, "__code__", None) for each in handlers], error.__traceback__
    while at is not None and at.tb_frame.f_code not in codes:
        at = at.tb_next
    return at is not None


class _Function:
    """A wrapper of a module's function.

    Like a built-in function and unlike a Python one, it does not bind as a class attribute.
    """

    def __init__(self, module: Any, name: str, then: Callable[..., Any]) -> None:
        self._path = f"{module.__name__}:{name}"
        self._call = followed(getattr(module, name), then)
        for key in "__module__", "__name__", "__qualname__", "__doc__", "__wrapped__":
            setattr(self, key, getattr(self._call, key))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __reduce__(self) -> tuple[object, ...]:
        from pkgutil import resolve_name

        return resolve_name, (self._path,)


class _Entries:
    """What `os.scandir` returns. It reports the names once all have been taken."""

    def __init__(self, entries: Any, report: Callable[[list[Any]], object]) -> None:
        self._entries, self._report = entries, report
        self._names: list[Any] = []

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        if (entry := next(self._entries, None)) is None:
            self.close()
            raise StopIteration
        self._names.append(entry.name)
        return entry

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()
        names, self._names = self._names, []
        _harmlessly(self._report, names)


def _is_installed(file: str) -> bool:
    return f"-packages{os.sep}" in file


def _is_standard(file: str) -> bool:
    return file.startswith((_STANDARD, "<frozen")) and not _is_installed(file)


def calling_frame() -> tuple[FrameType | None, str]:
    """The frame that asked, and the function of the standard library that it called for it."""
    frame: FrameType | None = sys._getframe(1)
    through = ""
    while frame is not None:
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        package, name = module.partition(".")[0], frame.f_code.co_name
        if file == _THIS_FILE or file.startswith(_BOOT):
            pass
        elif not (_is_standard(file) or package in _INTERNAL or file.startswith(_OURS)):
            return frame, through
        elif module not in _FORWARDING and package != "pathlib":
            break
        elif name.isidentifier() and not name.startswith("_") and "select" not in name:
            through = f"{'Path' if package == 'pathlib' else package}.{name}"
        frame = frame.f_back
    return None, ""


def _call() -> tuple[int, int]:
    frame = calling_frame()[0]
    return (0, 0) if frame is None else (id(frame.f_code), frame.f_lasti)


def _lines(frame: FrameType) -> list[tuple[str, int]]:
    """The call's line, then the script's if that is in a library. Empty during an import."""
    lines = [(frame.f_code.co_filename, frame.f_lineno)]
    outer: FrameType | None = frame
    while outer is not None:
        file = outer.f_code.co_filename
        if file.startswith("<frozen importlib"):
            return []
        if not (_is_installed(file) or _is_standard(file) or file.startswith((_OURS, _BOOT))):
            return lines if outer is frame else [*lines, (file, outer.f_lineno)]
        outer = outer.f_back
    return lines
