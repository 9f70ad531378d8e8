"""`recorder.record(...)` and the object it returns."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from tracetui.trace.options import OPTIONS
from tracetui.trace.selections import GivenSteps

from .determinism import apply_options, mode
from .messages import warn
from .options import Options, checked_options

if TYPE_CHECKING:
    from .core.session import Session


class Run:
    """A recording, active inside its `with` block."""

    def __init__(self, options: Options, model: object, optimizer: object) -> None:
        self._options = options
        self._subjects = (model, optimizer)
        self._session: Session | None = None

    def __enter__(self) -> Run:
        if self._options.against:
            from tracetui.job.golden import check_golden  # slow to import, and seldom needed

            check_golden(self._options.against, self._options.path)
        self._options = replace(self._options, guarantee=self._options.guarantee or mode.guarantee)
        apply_options(self._options, at_import=False)

        from . import lifecycle  # which imports torch, and `import recorder` must not

        (model, optimizer), self._subjects = self._subjects, (None, None)
        self._session = lifecycle.start(self._options, model, optimizer)
        self._session.note_run()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        from . import lifecycle

        session, self._session = self._active(), None
        if session is not None and session.options is self._options:
            lifecycle.finish(session, error)

    def mark(self, name: str, value: object) -> None:
        """Record a tensor, a module's state, a Python value, or a container of them."""
        if (session := self._active()) is None:
            warn(f"mark {name!r} is outside the `with` block and is not recorded")
        else:
            session.mark(name, value)

    def step(self) -> None:
        """End a step by hand. From the first call on, optimizers no longer end steps."""
        if (session := self._active()) is not None:
            session.end_step_manually()

    def _active(self) -> Session | None:
        if self._session is None or not self._session.closed:
            return self._session
        from . import lifecycle

        return lifecycle.successor(self._session)


def record(
    path: str | os.PathLike[str],
    model: object = None,
    optimizer: object = None,
    *,
    level: str | None = None,
    steps: GivenSteps | None = None,
    every: int | None = None,
    only: str | Iterable[str] | None = None,
    first_step: int | None = None,
    max_steps: int | None = None,
    step_on: str | None = None,
    stats: bool = False,
    keep: str | Iterable[str] | None = None,
    replay: bool = False,
    sketch: bool = False,
    jitter: bool = False,
    jitter_seed: int | None = None,
    ranks: str | int | Iterable[int] | None = None,
    against: str | os.PathLike[str] | None = None,
    stop_on_divergence: bool = False,
    ignore: str | Iterable[str] | None = None,
    guarantee: str | None = None,
    deterministic: bool = False,
    run_id: str | None = None,
    force: bool = False,
) -> Run:
    """Record the training inside the `with` block to `path`.

    `level` is "layer" unless given, or "kernel" with `replay`. `jitter` is the one option that
    changes the run's bits.

    `model` and `optimizer` are found as they run; pass them (alone, in a list, or in a dict of
    names) to name them, or to cover one that never runs. Bad arguments and an existing trace
    raise before the block starts. After that the recorder never raises, except for the
    `SystemExit` that ends the run: 0 at `max_steps`, 1 under `stop_on_divergence`, and 2 if
    another job takes the path before the first update.
    """
    keywords = {name: value for name, value in locals().items() if name in OPTIONS}
    return Run(checked_options(path, **keywords), model, optimizer)
