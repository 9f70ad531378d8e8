"""What a trace says about the run's code, settings and machine. Reading it changes nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..core.session import Session


def install(session: Session) -> None:
    # The session itself imports this package, through `context`.
    from ..probes.fingerprint import Describer
    from ..probes.guarantee import Watch

    Describer(session).install()
    Watch(session).install()
