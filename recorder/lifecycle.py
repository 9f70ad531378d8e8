"""Start and finish the one recording that a process can have."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from tracetui.job.replacing import mark_as_replaced
from tracetui.trace.metadata import Ending, EndKind

from . import against, wiring
from .adapters import find_adapters, unwrap_optimizer, updater_for
from .core.patches import Function, Patches
from .core.session import Session
from .messages import warn
from .options import Options
from .output.process import LOADER_MODULES, POOL_MODULES, Process, is_called_from, is_pool_task
from .output.sink import Sink
from .probes.exits import ExitWatcher, end_by

OLDEST_TORCH = (2, 6)
_NEVER_TRAIN = (*LOADER_MODULES, "subprocess")  # what these modules fork

_current: Session | None = None
_in_block = False  # this process was forked inside a `with` block
_forked_at = 0.0
_child_patches = Patches(on_failure=lambda error: None)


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

    if _current is not None and _in_block and _current.sink.lazy:
        _current.close(Ending(EndKind.FINISHED))  # the child has a trace of its own in mind
    if _current is not None and not _current.closed:
        if not _current.sink.lazy:
            raise RuntimeError(f"already recording to {_current.options.path}")
        warn(f"`tracetui record` is writing {_current.options.path}, so {options.path} is not made")
        session = _current
    else:
        sink = Sink(options, lazy=False)
        options.check_path(place := sink.note_place())
        if options.would_replace(place):
            mark_as_replaced(options.path, place[0])
        session = _begin(options, sink)
    for name, root in models:
        session.register_model(name, root)
    for name, inner, updater in optimizers:
        session.register_optimizer(name, inner, updater)
    return session


def successor(session: Session) -> Session:
    """In a forked child, the recording that took the place of the parent's."""
    is_inherited = _current is not None and _current.options is session.options
    return _current if _current is not None and is_inherited else session


def finish(session: Session, error: BaseException | None) -> None:
    """End a `with` block's recording."""
    session.close(*end_by(error))
    against.conclude(session, error)


def start_attached(options: Options) -> None:
    # Launchers and helper processes import torch too, so the file waits for a first step.
    if _current is None:
        if is_called_from(("multiprocessing.",)):
            _watch_child()
        _begin(options, Sink(options, lazy=True))


def _begin(options: Options, sink: Sink) -> Session:
    global _current
    release = str(torch.__version__).split(".")[:2]
    if all(map(str.isdigit, release)) and tuple(map(int, release)) < OLDEST_TORCH:
        warn(f"torch {torch.__version__} is older than 2.6; recording it is untested")
    _current = session = Session(options, sink)
    try:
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


def _at_exit() -> None:
    if _current is not None:
        error = getattr(sys, "last_value", None)
        exits = (each.latest for each in _current.listeners if isinstance(each, ExitWatcher))
        latest = next(exits, None) if error is None else None
        _current.close(*(latest or end_by(error)))


def _before_fork() -> None:
    global _forked_at
    _forked_at = time.time()  # by the parent's clock, its children are always in one order


def _after_fork() -> None:
    # The child may be a rank, or train on its own. It gets a file only if it does.
    global _current, _in_block
    session, _current = _current, None
    if session is None or session.closed:
        return
    session.abandon()
    if not is_called_from(_NEVER_TRAIN):
        _in_block |= not session.sink.lazy
        with suppress(Exception):
            _watch_child()
            process = Process.forked(_forked_at)
            _begin(session.options, Sink(session.options, lazy=True, process=process))


def _watch_child() -> None:
    """Hook a child's exit and its pool's results.

    For the rest of the process: a pool's worker binds `put` once, and records many tasks.
    """
    if not _child_patches.names():
        _child_patches.wrap(os, "_exit", _wrap_exit)
        _child_patches.wrap_on_import("multiprocessing.queues", "SimpleQueue", "put", _wrap_put)


def _wrap_exit(original: Function) -> Function:
    # A forked child leaves through `os._exit`, past atexit.

    def _exit(status: int) -> Any:
        try:
            if _current is not None and threading.current_thread() is threading.main_thread():
                failure = Ending(EndKind.EXCEPTION, f"SystemExit({status})")
                _current.close(failure if status else Ending(EndKind.FINISHED))
        finally:
            original(status)

    return _exit


def _wrap_put(original: Function) -> Function:
    # Each task of a pool is a training of its own, since any worker may be given it.

    def put(*args: Any, **kwargs: Any) -> Any:
        session, caller = _current, sys._getframe(1).f_globals.get("__name__")
        is_result = caller in POOL_MODULES and threading.current_thread() is threading.main_thread()
        is_own = session and session.sink.lazy and session.sink.is_alone
        if is_result and session and is_own and session.loop.has_trained and is_pool_task():
            session.close(Ending(EndKind.FINISHED))
            _begin(session.options, Sink(session.options, lazy=True, process=session.sink.process))
        return original(*args, **kwargs)

    return put


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
