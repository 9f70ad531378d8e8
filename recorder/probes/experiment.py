"""Applies the changes of one of `hunt`'s experiments that need torch, and marks the trace.

`tracetui/boot/_tracetui_changes.py` has applied the others. Without it, nothing is installed.
"""

import json
import sys
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from tracetui.trace.changes import EXPERIMENT_KEY, SETTERS, ChangeKind
from tracetui.trace.metadata import Setting

from .. import rng
from ..core.listeners import Listener
from ..core.patches import Function
from ..core.session import Session
from ..fingerprint.context import SETTINGS
from ..fingerprint.machine import read_one
from ..sources import short_path
from ..torch_compat import eager as private
from ..torch_compat import loaders
from .data_sources import EARLY_WATCHER, TorchGenerator

EARLY_CHANGES = "_tracetui_changes"
_THREADS, _ALGORITHMS = "torch.num_threads", "torch.deterministic_algorithms"


def install(session: Session) -> None:
    early = sys.modules.get(EARLY_CHANGES)
    if early is not None and early.EXPERIMENT:
        Experiment(session, early).install()


class Experiment(Listener):
    """Applies an experiment's settings, seeds and generator states.

    Its changes last as long as the process, which exists for nothing else.
    """

    def __init__(self, session: Session, early: Any) -> None:
        self._session, self._early, self._given = session, early, early.EXPERIMENT
        self._is_b = self._given["side"] == "b"
        self._settings = dict(early.changes(ChangeKind.COPY_SETTING)) if self._is_b else {}
        if early.changes(ChangeKind.DETERMINISTIC_ALGORITHMS):
            self._settings[_ALGORITHMS] = True
        self._restored = early.changes(ChangeKind.RESTORE_GENERATOR)
        self._followed = early.changes(ChangeKind.FOLLOW_GENERATOR)

    def install(self) -> None:
        early = self._early
        self._session.sink.describe({EXPERIMENT_KEY: self._given["text"]})
        self._session.listen(self)
        import_module("numpy.random")
        early.change_numpy()
        if "torch" in early.changes(ChangeKind.SEED_GLOBAL):
            torch.manual_seed(early.rank())
        if early.changes(ChangeKind.SEED_GENERATOR):
            seed = early.torch_seed(vars(torch.Generator)["seed"])
            loaders.set_method(torch.Generator, "seed", seed)
        if ops := early.changes(ChangeKind.DETERMINISTIC_OP):
            DeterministicOps(set(ops)).__enter__()
        # What the script computes before its first step may follow these too.
        for key, value in self._settings.items():
            apply_setting(key, value)
        if _THREADS in self._settings:
            self._session.patches.wrap(torch, "set_num_threads", self._keep_threads)
        if self._restored and self._is_b:
            for owner in torch.nn.Module, torch.optim.Optimizer:
                self._session.patches.wrap(owner, "load_state_dict", self._restore_after)

    def _restore_after(self, original: Function) -> Function:
        # A script may draw its batch between the load and what is seen to begin the step.

        def load_state_dict(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self._session.steps.in_setup:
                self._share_generators(set(self._restored), "saved")
            return result

        return load_state_dict

    @property
    def _step(self) -> int:
        """The open step's number, in A's numbering."""
        steps = self._session.steps
        return steps.running + steps.held_ends + int(self._given["offset"])

    def update_begins(self) -> None:
        if not self._is_b and self._step + 1 in self._restored.values():
            self._share_generators(set(self._restored), "saved")

    def _keep_threads(self, original: Function) -> Function:
        return lambda count: original(self._settings[_THREADS])

    def step_begins(self) -> None:
        for key, value in self._settings.items():
            if key not in SETTINGS or read_one(SETTINGS[key]) != value:
                apply_setting(key, value)
        step = self._step
        names = {name for name, at in self._restored.items() if step == at}
        names |= {name for name, at in self._followed.items() if step >= at}
        if names:
            self._share_generators(names, f"step-{step}")

    def _share_generators(self, names: set[str], moment: str) -> None:
        """A writes its generators' states, and B takes those with these names."""
        file = Path(self._given["states"], f"{self._session.sink.note_place()[0]}-{moment}.json")
        objects = _generator_objects(names)
        own = rng.rng_state(objects)
        if not self._is_b:
            file.parent.mkdir(exist_ok=True)
            file.write_text(json.dumps(own))
        elif file.exists():
            for name, state in json.loads(file.read_text())["states"].items():
                kind, has_number, _ = name.partition(":")  # as in "cuda:0"
                is_named = kind == "generator" or ("torch" if has_number else name) in names
                if is_named and name in own["states"]:
                    own["states"][name] = state
            rng.set_rng_state(own, objects)


def _generator_objects(lines: set[str]) -> dict[str, object]:
    """The generators made or seeded at these lines, as far as the watcher holds them."""
    found: dict[str, object] = {}
    for site in sys.modules[EARLY_WATCHER].WATCHER.sites.values():
        file, number = site.lines[0]
        if (line := f"{short_path(file) or file}:{number}") in lines:
            for at, (each, _) in enumerate(site.held):
                found[f"{line} {at}"] = each.generator if isinstance(each, TorchGenerator) else each
    return found


def apply_setting(key: str, value: Setting) -> None:
    path = SETTERS[key]
    if path.endswith("()"):
        attrgetter(path.removesuffix("()"))(torch)(value)
    else:
        owner, _, name = path.rpartition(".")
        setattr(attrgetter(owner)(torch), name, value)


class DeterministicOps(private.DispatchMode):  # type: ignore[misc]
    """Turns deterministic algorithms on while one of the named ops runs."""

    supports_higher_order_operators = True

    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self._names = names

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile silently runs eagerly

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        run = partial(op, *args, **(kwargs or {}))
        if str(getattr(op, "overloadpacket", "")) not in self._names:
            return run()
        was_on = torch.are_deterministic_algorithms_enabled()
        warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(True)
        try:
            return run()
        finally:
            torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
