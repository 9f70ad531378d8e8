"""What to record, checked before the run starts."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tracetui.store.records import Level
from tracetui.store.window import Window, in_window, parse_window

Steps = str | int | range | tuple[int, int | None] | list[int | None] | None


@dataclass(frozen=True)
class Options:
    path: Path
    level: Level
    steps: Window | None
    only: tuple[str, ...]
    first_step: int | None
    max_steps: int | None
    force: bool
    run_id: str

    def level_at(self, step: int) -> Level:
        return self.level if in_window(step, self.steps) else Level.STEP


def checked_options(
    path: str | os.PathLike[str],
    *,
    level: str,
    steps: Steps,
    only: str | Iterable[str] | None,
    first_step: int | None,
    max_steps: int | None,
    run_id: str,
    force: bool = False,
) -> Options:
    levels = {each.label: each for each in Level}
    if level not in levels:
        raise ValueError(f"level must be 'step', 'layer' or 'kernel', not {level!r}")
    globs = (only,) if isinstance(only, str) else tuple(only or ())
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError("only takes module names or globs, such as 'blocks.*.attn'")
    return Options(
        # Absolute, as the script may change directory before the trace is opened.
        path=Path(path).absolute(),
        level=levels[level],
        steps=_window(steps),
        only=globs,
        first_step=_count("first_step", first_step, least=0),
        max_steps=_count("max_steps", max_steps, least=1),
        force=force,
        run_id=run_id,
    )


def _count(name: str, value: int | None, *, least: int) -> int | None:
    if value is not None and not (isinstance(value, int) and least <= value < 2**62):
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    return value


def _window(steps: Steps) -> Window | None:
    if steps is None:
        return None
    if isinstance(steps, range) and steps.step == 1:
        steps = (steps.start, steps.stop)
    if isinstance(steps, tuple | list) and len(steps) == 2:
        steps = ":".join("" if bound is None else str(bound) for bound in steps)
    return parse_window(str(steps))
