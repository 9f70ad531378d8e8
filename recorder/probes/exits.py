"""How a run ended, from what it raised or gave to `sys.exit`."""

import sys
import threading
import traceback
from typing import Any, NamedTuple

from tracetui.trace.metadata import Ending, EndKind

from ..core.listeners import Listener
from ..core.patches import Function
from ..core.session import Session
from ..interruptions import any_is_a_handler, is_interruption


class RunEnd(NamedTuple):
    """A trace's ending, and whether it came suddenly."""

    ending: Ending
    is_sudden: bool = False  # a signal caused it, so it may have come at any line


def end_by(error: BaseException | None, *, in_handler: bool = False) -> RunEnd:
    """How a run that raised this has ended.

    A script that calls `sys.exit` has finished, unless a signal or an error made it.
    """
    if error is None:
        return RunEnd(Ending(EndKind.FINISHED))
    earlier = error.__context__
    is_sudden = in_handler or any(is_interruption(each) for each in (error, earlier or error))
    if isinstance(error, SystemExit) and not is_sudden:
        if error.code in (None, 0):
            return RunEnd(Ending(EndKind.FINISHED))
        if earlier is None:
            code = int(error.code) if isinstance(error.code, int) else 1
            return RunEnd(Ending(EndKind.FINISHED, f"sys.exit({code})"))
    return RunEnd(Ending(EndKind.EXCEPTION, type(error).__name__), is_sudden)


class ExitWatcher(Listener):
    """Notes calls of `sys.exit`: Python shows an exit handler every uncaught error but that one."""

    def __init__(self, session: Session) -> None:
        self.latest: RunEnd | None = None
        self._session = session

    def install(self) -> None:
        self._session.patches.wrap(sys, "exit", self._wrap)
        self._session.listen(self)

    def update_begins(self) -> None:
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
