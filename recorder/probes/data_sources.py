"""Puts what `watcher.py` sees into the fingerprint: generator objects and directory listings.

A loader's workers append theirs to a temporary file, which the training process reads.
"""

import json
import linecache
import os
import random
import re
import sys
import tempfile
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from tracetui.trace import sources
from tracetui.trace.sources import GeneratorSite, ListingSite
from tracetui.trace.vocabulary import SlotName

from .. import watcher
from ..buffer.step_buffer import StepBuffer
from ..core.listeners import Listener
from ..core.patches import Function, preceded_by
from ..core.session import Session, guarded
from ..interruptions import ignoring_failure
from ..output.process import LOADER_MODULES, is_called_from
from ..sources import short_path
from ..torch_compat import eager as private
from ..torch_compat import loaders
from ..watcher import WatchedLine

EARLY_WATCHER = "_tracetui_watcher"  # the module in which `tracetui record` has started one
_REPORT = "tracetui_sources"  # the file's path, among what workers inherit
_NUMPY_NAMES = re.compile(
    r"\b(default_rng|RandomState|SeedSequence|PCG64DXSM|PCG64|MT19937|Philox|SFC64|seed)\("
)
_LISTS = re.compile(r"(listdir|scandir|walk|glob|iterdir)\(")
_ASSIGNS = re.compile(r"(\s*)([\w.]+) = ")
MOST_READ = 1 << 20
_UNDRAWN = (623, 624)  # where seeding leaves a Mersenne Twister

Described = GeneratorSite | ListingSite


class TorchGenerator(NamedTuple):
    """A `torch.Generator`, with the method by which the watcher reads a `random.Random`."""

    generator: torch.Generator

    def getstate(self) -> tuple[None, int]:
        with private.unobserved():
            return None, zlib.crc32(self.generator.get_state().numpy().data)


class SourceCapture(Listener):
    """Describes the lines that make generators and list directories, as the watcher finds them."""

    def __init__(self, session: Session) -> None:
        self.session = session
        early = getattr(sys.modules.get(EARLY_WATCHER), "WATCHER", None)
        self._watcher: watcher.Watcher = early or watcher.Watcher()
        self._is_early = early is not None
        self._process = os.getpid()
        self._changed: set[WatchedLine] = set(self._watcher.sites.values())
        self._undrawn: set[WatchedLine] = set()
        self._known: dict[str, Described] = {}
        self._report: tuple[int, str] | None = None
        self._read_to = 0
        self._unwritten: list[Described] = []
        self._has_begun = False

    def install(self) -> None:
        patches = self.session.patches
        self._watcher.on_change = self._note
        self._watcher.watch()
        followers: dict[str, Function] = {
            "seed": self._watcher.torch_seeded,
            "manual_seed": partial(self._watcher.torch_given_seed, TorchGenerator),
        }
        originals = {name: vars(torch.Generator)[name] for name in followers}
        for code in self._watcher.entry_points():
            private.hide_from_dynamo(code, callees_too=True)
        for name, then in followers.items():
            loaders.set_method(torch.Generator, name, watcher.followed(originals[name], then))

        def undo() -> None:
            for name, original in originals.items():
                loaders.set_method(torch.Generator, name, original)
            self._watcher.stop()

        patches.add("the watcher of generators and listings", undo, keep_while=self._is_in_worker)
        patches.wrap_on_import(*loaders.WITH_WORKERS, "__init__", preceded_by(self._open_report))
        patches.wrap_on_import("numpy.random", "", "default_rng", self._numpy_imported)
        self.session.listen(self)

    def _numpy_imported(self, original: Function) -> Function:
        self._watcher.watch("numpy.random")
        return original

    def _is_in_worker(self) -> bool:
        return os.getpid() != self._process and is_called_from(LOADER_MODULES)

    @guarded
    def _open_report(self, iterator: object) -> None:
        if self._report is None:
            with suppress(OSError):
                self._report = tempfile.mkstemp(prefix="tracetui-workers-")
                loaders.inherited_settings()[_REPORT] = self._report[1]
                self.session.patches.add("the workers' report", self._close_report)

    def _close_report(self) -> None:
        if self._report is not None and os.getpid() == self._process:
            loaders.inherited_settings().pop(_REPORT, None)
            try:
                self._unwritten = self._from_workers()  # patches go before the last step does
            finally:
                (file, path), self._report = self._report, None
                os.close(file)
                os.unlink(path)

    def _note(self, site: WatchedLine) -> None:
        if get_worker_info() is None:
            self._changed.add(site)
        elif path := loaders.inherited_settings().get(_REPORT):
            key, text = sources.entry(replace(_describe(site), in_worker=True))
            file = os.open(path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(file, f"{json.dumps([key, text])}\n".encode())
            finally:
                os.close(file)

    def step_begins(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            with ignoring_failure():
                self.session.sink.describe({sources.DRAWN_IN_SETUP: " ".join(_globals_drawn_on())})
                self.session.sink.describe({sources.FROM_THE_START: self._is_early})
                self._collect(self.session.steps.number - 1, ends_setup=True)

    def before_write(self, step: int, part: StepBuffer) -> None:
        if self._changed or self._undrawn or self._report or self._unwritten:
            with ignoring_failure():
                self._collect(step)

    def _collect(self, step: int, *, ends_setup: bool = False) -> None:
        found, self._unwritten = self._unwritten + self._from_workers(), []
        drawn = {site for site in self._undrawn if _was_drawn_on(site)}
        changed, self._changed = self._changed, set()
        for site in changed | drawn:
            described = _describe(site)
            if isinstance(described, GeneratorSite) and site.held:
                is_drawn = site in drawn or _was_drawn_on(site)
                is_idle = not is_drawn and len(site.held) == site.calls
                described = replace(described, is_idle=is_idle)
                if ends_setup:
                    site.held = [(each, watcher.state_of(each)) for each, _ in site.held]
                    described = replace(described, state=site.held[0][1], drawn_in_setup=is_drawn)
                elif is_drawn:
                    described = replace(described, drawn_in=step)
                (self._undrawn.add if ends_setup or not is_drawn else self._undrawn.discard)(site)
            found.append(described)
        entries: dict[str, str] = {}
        for each in found:
            key = sources.entry(each)[0]
            before = self._known.get(key)
            if before is not None or len(self._known) < 2 * watcher.MOST_SITES:
                self._known[key] = merged = _merged(before, each, step)
                entries |= dict([sources.entry(merged)]) if merged != before else {}
        if entries:
            self.session.sink.describe(dict(entries))

    def _from_workers(self) -> list[Described]:
        if self._report is None or os.fstat(self._report[0]).st_size <= self._read_to:
            return []
        os.lseek(self._report[0], self._read_to, os.SEEK_SET)
        lines = os.read(self._report[0], MOST_READ).rpartition(b"\n")[0].splitlines()
        self._read_to += sum(len(line) + 1 for line in lines)
        return [site for line in lines if (site := sources.site_in(*json.loads(line)))]


def _merged(before: Described | None, now: Described, step: int) -> Described:
    if isinstance(before, ListingSite) and isinstance(now, ListingSite):
        listings = sorted((dict(now.listings) | dict(before.listings)).items())
        return replace(before, listings=tuple(listings[: watcher.MOST_LISTINGS]))
    if isinstance(before, GeneratorSite) and isinstance(now, GeneratorSite):
        drawn_in = now.drawn_in if before.drawn_in is None else before.drawn_in
        is_idle = now.is_idle and before.is_idle
        now = replace(now, step=before.step, drawn_in=drawn_in, is_idle=is_idle)
        return replace(now, state=before.state, drawn_in_setup=before.drawn_in_setup)
    return replace(now, step=step)


def _was_drawn_on(site: WatchedLine) -> bool:
    return any(watcher.state_of(generator) != state for generator, state in site.held)


def _describe(site: WatchedLine) -> Described:
    source, *outer = (f"{short_path(file) or file}:{line}" for file, line in site.lines)
    (file, line), caller = site.lines[0], next(iter(outer), None)
    if site.kind == watcher.LISTING:
        is_sorted = _sorts(linecache.getline(file, line), linecache.getline(file, line + 1))
        listings = tuple((key, tuple(order)) for key, order in sorted(site.listings.items()))
        return ListingSite(site.function, source, caller, is_sorted=is_sorted, listings=listings)
    function = site.function
    if function == "numpy.random":  # NumPy's compiled code leaves no frame that would tell
        names = _NUMPY_NAMES.findall(linecache.getline(file, line))
        function = f"numpy.random.{names[-1] if names else 'Generator'}"
    seed = site.seed if site.calls == 1 else None
    return GeneratorSite(function, source, caller, is_unseeded=site.unseeded > 0, seed=seed)


def _sorts(line: str, following: str) -> bool:
    """Whether the listing is surely sorted at once. A key may leave ties, and a branch may not."""
    if "key=" not in line and line.count("sorted(") >= len(_LISTS.findall(line)) > 0:
        return True
    if (assigned := _ASSIGNS.match(line)) is None:
        return False
    indent, name = assigned.groups()
    return following.rstrip() in (f"{indent}{name}.sort()", f"{indent}{name} = sorted({name})")


def _globals_drawn_on() -> list[str]:
    """Those of Python's and NumPy's global generators that were drawn on since their seeding."""
    state: Any = np.random.get_state(legacy=False)["state"] if "numpy.random" in sys.modules else {}
    places = {SlotName.PYTHON_RNG: random.getstate()[1][-1], SlotName.NUMPY_RNG: state.get("pos")}
    return [name for name, at in places.items() if at is not None and at not in _UNDRAWN]
