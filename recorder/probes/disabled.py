"""Say once, to the user and in the trace, what a run goes without."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from tracetui.trace.metadata import CaveatKind

from ..core.session import Session
from ..messages import warn
from ..torch_compat.features import FEATURES, Feature
from .distributed.groups import is_distributed


class DisabledFeatures:
    """It speaks as a step is written, so a launcher or a run that misses nothing hears nothing."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._unchecked = list(FEATURES)
        self._failures: list[tuple[str, CaveatKind, str]] = []
        session.steps.before_write.append(self._report)

    @contextlib.contextmanager
    def alone(self, loss: str, kind: CaveatKind = CaveatKind.UNREAD) -> Iterator[None]:
        """If the hooks that are installed inside fail, they alone are taken off again."""
        undo = self._session.undo
        before = len(undo)
        try:
            yield
        except Exception as error:
            while len(undo) > before:
                with contextlib.suppress(Exception):
                    undo.pop()()
            self._failures.append((f"could not be hooked ({error!r})", kind, loss))

    def _report(self, step: int, _: object) -> None:
        found, self._failures = self._failures, []
        for feature in [each for each in self._unchecked if self._is_wanted(each, step)]:
            self._unchecked.remove(feature)
            if missing := feature.missing():
                found.append(
                    (f"has no {missing[0].replace('|', ' or ')}", feature.kind, feature.loss)
                )
        for cause in dict.fromkeys(cause for cause, _, _ in found):
            self._say(cause, [(kind, loss) for each, kind, loss in found if each == cause])

    def _is_wanted(self, feature: Feature, step: int) -> bool:
        return (
            feature.module in sys.modules
            and self._session.options.level_at(step) >= feature.level
            and (not feature.is_distributed or is_distributed())
        )

    def _say(self, cause: str, losses: list[tuple[CaveatKind, str]]) -> None:
        cause = f"torch {torch.__version__} {cause}"
        for kind, loss in losses:
            self._session.sink.caveat(kind, f"{loss}: {cause}", quietly=True)
        told = "; ".join(
            f"{loss} are not recorded" if kind is CaveatKind.UNSEEN else loss
            for kind, loss in losses
        )
        is_blind = any(kind is CaveatKind.UNREAD for kind, _ in losses)
        verdict = ", but this trace cannot prove two runs identical" if is_blind else ""
        warn(f"{cause}, so {told}. The rest is recorded{verdict}.")
