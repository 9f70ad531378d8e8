"""How a run ended, from what it raised."""

import sys
import threading
import traceback
from typing import Any, NamedTuple

from tracetui.trace.metadata import Ending, EndKind

from ..interruptions import any_is_a_handler, is_interruption
from .patches import Function, patch
from .session import Session


class End(NamedTuple):
    ending: Ending
    is_sudden: bool = False  # a signal brought it about, at no line of the script's choosing


def end_by(error: BaseException | None, *, in_handler: bool = False) -> End:
    """A script that calls `sys.exit` has finished, unless a signal or an error made it."""
    if error is None:
        return End(Ending(EndKind.FINISHED))
    earlier = error.__context__
    is_sudden = in_handler or any(is_interruption(each) for each in (error, earlier or error))
    if isinstance(error, SystemExit) and not is_sudden:
        if error.code in (None, 0):
            return End(Ending(EndKind.FINISHED))
        if earlier is None:
            code = int(error.code) if isinstance(error.code, int) else 1
            return End(Ending(EndKind.FINISHED, f"sys.exit({code})"))
    return End(Ending(EndKind.EXCEPTION, type(error).__name__), is_sudden)


class Exits:
    """Python shows an exit handler every uncaught exception but SystemExit, so this looks on."""

    def __init__(self, session: Session) -> None:
        self.latest: End | None = None
        patch(session, sys, "exit", self._wrap)
        session.steps.before_update.append(self._forget)

    def _forget(self) -> None:
        self.latest = None  # the script caught it, and trains on

    def _wrap(self, original: Function) -> Function:
        def exit(*status: Any) -> Any:
            try:
                return original(*status)
            except SystemExit as error:
                if threading.current_thread() is threading.main_thread():
                    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
                    self.latest = end_by(error, in_handler=any_is_a_handler(callers))
                raise

        return exit
