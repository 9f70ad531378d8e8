"""Applies the changes of one of `hunt`'s experiments that cannot wait until torch is imported.

`recorder/probes/experiment.py` applies the others. No ordinary recording loads this file.
"""

from __future__ import annotations

import json
import os
import random
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

WATCHER = "_tracetui_watcher"

EXPERIMENT: dict[str, Any] = {}  # empty unless this process is a part of one
_calls: dict[str, int] = {}  # by line
_changed: set[str] = set()  # modules


def install(text: str, options: str) -> None:
    """An experiment names its recording, so that another one which inherits it is left alone."""
    experiment = json.loads(text)
    if experiment["recording"] != options:
        return
    EXPERIMENT.update(experiment)
    _restart_with(changes("set-variable"))
    if changes("sort-listing"):
        _sort_listings()
    if changes("seed-generator"):
        _seed_python()
    if "python" in changes("seed-global"):
        random.seed(rank())
    change_numpy()


def changes(kind: str) -> dict[str, Any]:
    """The values of this kind's changes, by their targets."""
    return {target: value for each, target, value in EXPERIMENT["changes"] if each == kind}


def rank() -> int:
    return int(__import__("_tracetui_hook").rank())


def _restart_with(variables: dict[str, str | None]) -> None:
    """The command may set a variable itself, and Python has read some of them by now."""
    if all(os.environ.get(name) == value for name, value in variables.items()):
        return
    wanted = {name: x for name, x in {**os.environ, **variables}.items() if x is not None}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], wanted)


def _calling_line(kind: str) -> str | None:
    """The line that is calling, if a change of this kind names it."""
    watcher = sys.modules.get(WATCHER)
    frame = watcher.calling_frame()[0] if watcher else None
    if frame is None:
        return None
    line = f"{os.sep}{os.path.normpath(frame.f_code.co_filename)}:{frame.f_lineno}"
    return next((each for each in changes(kind) if line.endswith(os.sep + each)), None)


def next_seed() -> int | None:
    """Another one for each call and each rank, as the system would give. None on other lines."""
    line = _calling_line("seed-generator")
    if line is None:
        return None
    _calls[line] = _calls.get(line, 0) + 1
    return random.Random(f"{line} {rank()} {_calls[line]}").getrandbits(63)


def _seed_python() -> None:
    source: Any = random
    seed_object, seed_global = random.Random.seed, random.seed

    def of_object(self: Any, a: Any = None, version: int = 2) -> None:
        seed_object(self, next_seed() if a is None else a, version)

    def of_global(a: Any = None, version: int = 2) -> None:
        seed_global(next_seed() if a is None else a, version)

    def of_system(self: Any, *args: object, **named: object) -> None:
        seed = next_seed()
        if seed is not None:
            seeded = random.Random(seed)
            self.random, self.getrandbits = seeded.random, seeded.getrandbits
            self.randbytes = seeded.randbytes

    source.Random.seed, source.seed, source.SystemRandom.seed = of_object, of_global, of_system


def change_numpy() -> None:
    """Does nothing before `numpy.random` is imported, or a second time."""
    if not EXPERIMENT or "numpy.random" not in sys.modules or "numpy.random" in _changed:
        return
    _changed.add("numpy.random")
    if "numpy" in changes("seed-global"):
        sys.modules["numpy.random"].seed(rank())
    if changes("seed-generator"):
        source: Any = sys.modules["numpy.random.bit_generator"]
        from_system = source.randbits

        def randbits(count: int) -> Any:
            seed = next_seed()
            return from_system(count) if seed is None else seed

        source.randbits = randbits


def torch_seed(original: Callable[[Any], int]) -> Callable[[Any], int]:
    """What takes the place of `torch.Generator.seed`."""

    def seed(generator: Any) -> int:
        chosen = next_seed()
        if chosen is None:
            return original(generator)
        generator.manual_seed(chosen)
        return chosen

    return seed


def _sort_listings() -> None:
    list_names, scan = os.listdir, os.scandir

    def listdir(*args: Any, **named: Any) -> Any:
        names = list_names(*args, **named)
        return sorted(names) if _calling_line("sort-listing") else names

    def scandir(*args: Any, **named: Any) -> Any:
        entries = scan(*args, **named)
        return _SortedEntries(entries) if _calling_line("sort-listing") else entries

    for original, replacement in (list_names, listdir), (scan, scandir):
        if original in os.supports_fd:
            os.supports_fd.add(replacement)
        setattr(os, replacement.__name__, replacement)


class _SortedEntries:
    """What `os.scandir` returns, in the order of the names."""

    def __init__(self, entries: Any) -> None:
        with entries:
            self._entries: Iterator[Any] = iter(sorted(entries, key=lambda each: each.name))

    def __iter__(self) -> _SortedEntries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _SortedEntries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
