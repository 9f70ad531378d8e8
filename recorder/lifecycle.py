"""Start and finish the one recording that a process can have, and tell how its run ended."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tracetui.trace.metadata import Ending, EndKind

from . import against, wiring
from .adapters import find_adapters, unwrap_optimizer, updater_for
from .core.listeners import Listener
from .core.patches import Function
from .core.session import Session
from .interruptions import any_is_a_handler, is_interruption
from .messages import warn
from .options import Options
from .output.sink import Sink

OLDEST_TORCH = (2, 6)

_current: Session | None = None


def start(options: Options, model: object, optimizer: object) -> Session:
    """Start recording for a `with` block, or join the recording of `tracetui record`."""
    adapters = find_adapters()
    models = _named(model, torch.nn.Module, "model")
    optimizers = []
    for name, given in _named(optimizer, object, "optimizer"):
        inner = unwrap_optimizer(adapters, given)
        updater = updater_for(adapters, inner)
        # It may be a wrapper that no adapter knows. The optimizer inside is found as it steps.
        if updater is None and not hasattr(given, "param_groups"):
            raise TypeError(f"optimizer must be an optimizer, not {type(given).__name__}")
        optimizers.append((name, inner, updater))

    if _current is not None and not _current.closed:
        if not _current.sink.lazy:
            raise RuntimeError(f"already recording to {_current.options.path}")
        warn(f"`tracetui record` is writing {_current.options.path}, so {options.path} is not made")
        session = _current
    else:
        sink = Sink(options, lazy=False)
        options.check_path(sink.note_place())
        session = _begin(options, sink)
    for name, root in models:
        session.register_model(name, root)
    for name, inner, updater in optimizers:
        session.register_optimizer(name, inner, updater)
    return session


def finish(session: Session, error: BaseException | None) -> None:
    """End a `with` block's recording."""
    session.close(*end_by(error))
    against.conclude(session, error)


def start_attached(options: Options) -> None:
    # Launchers and helper processes import torch too, so the file waits for a first step.
    if _current is None:
        _begin(options, Sink(options, lazy=True))


def _begin(options: Options, sink: Sink) -> Session:
    global _current
    release = str(torch.__version__).split(".")[:2]
    if all(map(str.isdigit, release)) and tuple(map(int, release)) < OLDEST_TORCH:
        warn(f"torch {torch.__version__} is older than 2.6; recording it is untested")
    _current = session = Session(options, sink)
    try:
        if sink.lazy:  # a `with` block sees a SystemExit itself
            session.listen(ExitWatcher(session))
        wiring.install(session)
    except Exception as error:
        session.fail(error)
    return session


def _named(given: object, kind: type, argument: str) -> list[tuple[str | None, Any]]:
    pairs: list[tuple[str | None, Any]]
    if isinstance(given, Mapping):
        pairs = [(str(name), each) for name, each in given.items()]
    elif isinstance(given, list | tuple):
        pairs = [(None, each) for each in given]
    else:
        pairs = [] if given is None else [(None, given)]
    for _, each in pairs:
        if not isinstance(each, kind):
            raise TypeError(f"{argument} must be a {kind.__name__}, not {type(each).__name__}")
    return pairs


class RunEnd(NamedTuple):
    ending: Ending
    is_sudden: bool = False  # a signal caused it, so it may have come at any line


def end_by(error: BaseException | None, *, in_handler: bool = False) -> RunEnd:
    """A script that calls `sys.exit` has finished, unless a signal or an error made it."""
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
        session.patches.wrap(sys, "exit", self._wrap)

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


def _at_exit() -> None:
    if _current is not None:
        error = getattr(sys, "last_value", None)
        exits = (each.latest for each in _current.listeners if isinstance(each, ExitWatcher))
        latest = next(exits, None) if error is None else None
        _current.close(*(latest or end_by(error)))


def _after_fork() -> None:
    global _current
    session, _current = _current, None
    if session is None or session.closed:
        return
    session.abandon()
    # A parent that has not trained may be a launcher, and this child one of its ranks.
    if session.sink.lazy and session.steps.untouched:
        from multiprocessing import util

        child = _begin(session.options, Sink(session.options, lazy=True))
        # multiprocessing leaves a forked child through os._exit, past atexit.
        util.register_after_fork(child, lambda _: util.Finalize(None, _at_exit, exitpriority=0))


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
