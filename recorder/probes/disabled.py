"""Say once, to the user and in the trace, what a run goes without."""

import sys

import torch

from tracetui.trace.metadata import CaveatKind

from ..core.listeners import Listener
from ..core.session import Session
from ..fingerprint.machine import is_distributed
from ..messages import warn
from ..torch_compat.features import FEATURES, Feature


class DisabledFeatures(Listener):
    """Warns only as a step is written, so that a launcher, which writes none, stays silent."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._unchecked = list(FEATURES)
        self._failures: list[tuple[str, CaveatKind, str]] = []

    def note_failure(self, error: Exception, kind: CaveatKind, loss: str) -> None:
        """A probe could not be installed."""
        self._failures.append((f"could not be hooked ({error!r})", kind, loss))

    def before_write(self, step: int, part: object) -> None:
        found, self._failures = self._failures, []
        for feature in [each for each in self._unchecked if self._is_wanted(each, step)]:
            self._unchecked.remove(feature)
            if missing := feature.missing():
                found.append(
                    (f"has no {missing[0].replace('|', ' or ')}", feature.kind, feature.loss)
                )
        for cause in dict.fromkeys(cause for cause, _, _ in found):
            self._warn(cause, [(kind, loss) for each, kind, loss in found if each == cause])

    def _is_wanted(self, feature: Feature, step: int) -> bool:
        return (
            feature.module in sys.modules
            and self._session.options.level_at(step) >= feature.level
            and (not feature.is_distributed or is_distributed())
        )

    def _warn(self, cause: str, losses: list[tuple[CaveatKind, str]]) -> None:
        cause = f"torch {torch.__version__} {cause}"
        for kind, loss in losses:
            self._session.sink.caveat(kind, f"{loss}: {cause}", quietly=True)
        text = "; ".join(
            f"{loss} are not recorded" if kind is CaveatKind.UNSEEN else loss
            for kind, loss in losses
        )
        is_unread = any(kind is CaveatKind.UNREAD for kind, _ in losses)
        verdict = ", but this trace cannot prove two runs identical" if is_unread else ""
        warn(f"{cause}, so {text}. The rest is recorded{verdict}.")
