"""Start and finish the one recording that a process can have."""

import atexit
import os
import sys
from collections.abc import Mapping
from typing import TypeVar

import torch

from .core.endings import Exits, end_by
from .core.session import Session
from .messages import warn
from .options import Options
from .output.sink import Sink
from .probes.watchdog import Watchdog
from .wiring import install

OLDEST_TORCH = (2, 6)

T = TypeVar("T")
_current: Session | None = None
_exits: Exits | None = None


def start(options: Options, model: object, optimizer: object) -> Session:
    models = _named(model, torch.nn.Module, "model")
    # Trainers wrap optimizers in objects of their own; the real one is found when it steps.
    optimizers = _named(optimizer, object, "optimizer")
    for _, each in optimizers:
        if not hasattr(each, "param_groups"):
            raise TypeError(f"optimizer must be an optimizer, not {type(each).__name__}")

    if _current is not None and not _current.closed:
        if not _current.sink.lazy:
            raise RuntimeError(f"already recording to {_current.options.path}")
        warn(f"`tracetui record` is writing {_current.options.path}, so {options.path} is not made")
        session = _current
    else:
        sink = Sink(options, lazy=False)
        options.check_path(sink.note_place())
        session = _begin(options, sink)
    session.introduce(models, optimizers)
    return session


def start_attached(options: Options) -> None:
    # Launchers and helper processes import torch too, so the file waits for a first step.
    if _current is None:
        _begin(options, Sink(options, lazy=True))


def _begin(options: Options, sink: Sink) -> Session:
    global _current, _exits
    if _release(torch.__version__) < OLDEST_TORCH:
        warn(f"torch {torch.__version__} is older than 2.6; recording it is untested")
    _current = session = Session(options, sink)
    Watchdog(session)
    _exits = Exits(session) if sink.lazy else None
    try:
        install(session)
    except Exception as error:
        session.fail(error)
    return session


def _release(version: str) -> tuple[int, ...]:
    numbers = str(version).split(".")[:2]
    return tuple(map(int, numbers)) if all(map(str.isdigit, numbers)) else OLDEST_TORCH


def _named(given: object, kind: type[T], argument: str) -> list[tuple[str | None, T]]:
    pairs: list[tuple[str | None, object]]
    if isinstance(given, Mapping):
        pairs = [(str(name), each) for name, each in given.items()]
    elif isinstance(given, list | tuple):
        pairs = [(None, each) for each in given]
    else:
        pairs = [] if given is None else [(None, given)]
    checked = []
    for name, each in pairs:
        if not isinstance(each, kind):
            raise TypeError(f"{argument} must be a {kind.__name__}, not {type(each).__name__}")
        checked.append((name, each))
    return checked


def _at_exit() -> None:
    if _current is not None:
        error = getattr(sys, "last_value", None)
        by_exit = _exits.latest if _exits is not None and error is None else None
        _current.close(*(by_exit or end_by(error)))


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
