"""`--against`. The comparison is slow to import, so only a run with that option loads it."""

from ..core.session import Session


def install(session: Session) -> None:
    if session.options.against is not None:
        from .check import GoldenCheck

        check = GoldenCheck(session)
        session.sink.watchers.append(check)
        session.listen(check)


def conclude(session: Session, error: BaseException | None) -> None:
    """After the recording has closed: judge its last steps, and end the run if one differs."""
    if session.options.against is not None:
        from .check import GoldenCheck

        for check in session.sink.watchers:
            if isinstance(check, GoldenCheck):
                check.conclude(error)
