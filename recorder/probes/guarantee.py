"""Notice a script that switches off what its guarantee needs. `--deterministic` overrules it."""

import sys
from typing import Any

import torch

from tracetui.job.guarantees import Requirement, requirements
from tracetui.report.guarantees import REQUIREMENT_WORDS
from tracetui.trace.metadata import Guarantee

from .. import determinism
from ..core.listeners import Listener
from ..core.patches import Function
from ..core.session import Session, guarded
from ..fingerprint.context import SETTINGS
from ..fingerprint.machine import read_one
from ..messages import warn
from ..sources import source_line

_ALGORITHMS = "torch.deterministic_algorithms"


class GuaranteeWatcher(Listener):
    """Checks PyTorch's determinism flags as each step begins."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._flags = [each for each in requirements(Guarantee.RERUN) if each.key in SETTINGS]
        self._was_satisfied: set[str] = set()
        self._reported: set[str] = set()
        self._uses_warn_only = False  # in place of the script's False, until the next step
        self._begun = 0

    def install(self) -> None:
        self.session.listen(self)
        if not self._is_enforced:
            return

        def wrap(original: Function) -> Function:
            def use_deterministic_algorithms(mode: Any, **options: Any) -> Any:
                # The script may be about to run an op that has no deterministic kernel.
                caller = str(sys._getframe(1).f_globals.get("__name__"))
                if self._overrules(mode, bool(options.get("warn_only")), caller):
                    return original(True, warn_only=True)
                return original(mode, **options)

            return use_deterministic_algorithms

        self.session.patches.wrap(torch, "use_deterministic_algorithms", wrap)

    @property
    def _guarantee(self) -> Guarantee | None:
        """The one that deterministic mode was set up for, if its switches were set."""
        chosen = determinism.mode.guarantee
        return None if chosen is Guarantee.RESHARD else chosen

    @property
    def _is_enforced(self) -> bool:
        return self.session.options.deterministic and self._guarantee is not None

    @guarded
    def _overrules(self, mode: object, warn_only: bool, caller: str) -> bool:
        if mode is False:
            is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
            self._uses_warn_only = (self._uses_warn_only or is_strict) and not warn_only
            self._note_overruled(_ALGORITHMS, False, source_line() or "the script")
        elif not caller.startswith("torch."):  # Dynamo only puts back what it found
            self._uses_warn_only = False
        return mode is False

    def step_begins(self) -> None:
        self._begun += 1
        if self._begun <= 2:  # a library may be imported at its first use
            determinism.report_unreached()
        if self._uses_warn_only:
            self._uses_warn_only = False
            determinism.set_flag(_ALGORITHMS)
        for flag in self._flags:
            value = read_one(SETTINGS[flag.key])
            if flag.accepts(value):
                self._was_satisfied.add(flag.key)
            elif self._is_enforced and flag.value is not None:
                determinism.set_flag(flag.key)
                self._note_overruled(flag.key, value, "the script")
            elif flag.key not in self._reported:
                self._note_changed(flag, value)

    def _note_overruled(self, key: str, value: object, where: str) -> None:
        if key not in self._reported:
            self._reported.add(key)
            self.session.sink.describe({f"overruled.{key}": where})
            warn(f"deterministic mode: {where} sets {key} to {value}, which is overruled")

    def _note_changed(self, flag: Requirement, value: object) -> None:
        self._reported.add(flag.key)
        step = self.session.steps.number
        if flag.key in self._was_satisfied:
            self.session.sink.describe({f"changed.{flag.key}": f"{value} from step {step}"})
        if self._guarantee is not None:
            words = REQUIREMENT_WORDS[flag.id]
            warn(
                f"deterministic mode: the script has set {flag.key} to {value} by step {step}. "
                f"{words.why} To undo that: {words.fix}"
            )
