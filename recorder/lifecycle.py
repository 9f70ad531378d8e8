"""Start and finish the one recording that a process can have."""

import atexit
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from . import against, wiring
from .adapters import find_adapters, unwrap_optimizer, updater_for
from .core.session import Session
from .messages import warn
from .options import Options
from .output.sink import Sink
from .probes.exits import ExitWatcher, end_by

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
