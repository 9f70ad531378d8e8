"""What to record, checked before the run starts."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from tracetui.job import paths
from tracetui.job.launchers import Launch, current_launch, job_id
from tracetui.store.writing.writer import TraceWriter
from tracetui.trace.errors import TraceExists
from tracetui.trace.groups import parse_ranks
from tracetui.trace.metadata import Guarantee, Header, checked_guarantee
from tracetui.trace.records import Level
from tracetui.trace.window import GivenSteps, Window, in_window, window_of

Steps = GivenSteps | None


@dataclass(frozen=True)
class Options:
    path: Path
    level: Level
    steps: Window | None
    only: tuple[str, ...]
    first_step: int | None
    max_steps: int | None
    stats: bool
    keep: tuple[str, ...]
    replay: bool
    force: bool
    run_id: str
    ranks: tuple[int, ...] | None = None
    guarantee: Guarantee | None = None
    deterministic: bool = False
    against: Path | None = None
    stop_on_divergence: bool = False
    launch: Launch = paths.NAMED_JOB

    def level_at(self, step: int) -> Level:
        return self.level if in_window(step, self.steps) else Level.STEP

    def on_rank(self, rank: int) -> "Options":
        if self.ranks is None or rank in self.ranks:
            return self
        return replace(self, level=Level.STEP, steps=None, only=(), keep=(), replay=False)

    def check_path(self, place: tuple[int, int]) -> None:
        """Raise if this rank may not write the trace."""
        if self.force:
            paths.check_replaceable(self.path)
        else:
            paths.check_free(self.path, run_id=self.run_id, place=place, launch=self.launch)

    def would_replace(self, place: tuple[int, int]) -> bool:
        """Whether opening the trace would delete an earlier job's."""
        if not self.force:
            return False
        try:
            paths.check_free(self.path, run_id=self.run_id, place=place, launch=self.launch)
        except TraceExists:
            return True
        return False

    def claim(self, header: Header) -> TraceWriter:
        """Create the file of the header's rank, which says what `ranks` leaves it to record."""
        own = self.on_rank(header.rank)
        header = replace(
            header,
            level=own.level,
            steps=own.steps,
            only=own.only,
            keep=own.keep,
            replay=own.replay,
        )
        return paths.claim(self.path, header, force=self.force, launch=self.launch)


def checked_options(
    path: str | os.PathLike[str],
    *,
    level: str | None,
    steps: Steps,
    only: str | Iterable[str] | None,
    first_step: int | None,
    max_steps: int | None,
    run_id: str | None,
    stats: bool = False,
    keep: str | Iterable[str] | None = None,
    replay: bool = False,
    force: bool = False,
    ranks: str | int | Iterable[int] | None = None,
    guarantee: str | None = None,
    deterministic: bool = False,
    against: str | os.PathLike[str] | None = None,
    stop_on_divergence: bool = False,
    id_is_local: bool = False,
    receipts: str | None = None,
) -> Options:
    levels = {each.label: each for each in Level}
    level = ("kernel" if replay else "layer") if level is None else level
    if level not in levels:
        raise ValueError(f"level must be 'step', 'layer' or 'kernel', not {level!r}")
    if replay and level != "kernel":
        raise ValueError(f"replay needs level 'kernel', not {level!r}")
    if keep and level == "step":
        raise ValueError("keep needs level 'layer' or 'kernel'")
    if stop_on_divergence and against is None:
        raise ValueError("stop_on_divergence needs a trace to compare with, in `against`")
    if run_id is not None and (not isinstance(run_id, str | int) or run_id == ""):
        raise ValueError(f"run_id must be text, such as the job's id, not {run_id!r}")
    run_id = job_id(os.environ) if run_id is None else str(run_id)
    return Options(
        # Absolute, as the script may change directory before the trace is opened.
        path=Path(path).absolute(),
        level=levels[level],
        steps=window_of(steps),
        only=_globs("only", only),
        first_step=_count("first_step", first_step, least=0),
        max_steps=_count("max_steps", max_steps, least=1),
        stats=bool(stats),
        keep=_globs("keep", keep),
        replay=bool(replay),
        force=force,
        run_id=run_id or os.urandom(8).hex(),
        ranks=_ranks(ranks),
        guarantee=None if guarantee is None else checked_guarantee(guarantee),
        deterministic=bool(deterministic),
        against=None if against is None else Path(against).absolute(),
        stop_on_divergence=bool(stop_on_divergence),
        launch=current_launch(id_is_local=id_is_local or run_id is None, receipts=receipts),
    )


def _ranks(given: str | int | Iterable[int] | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    return parse_ranks(str(given) if isinstance(given, str | int) else ",".join(map(str, given)))


def _globs(name: str, given: str | Iterable[str] | None) -> tuple[str, ...]:
    globs = (given,) if isinstance(given, str) else tuple(given or ())
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"{name} takes module names or globs, such as 'blocks.*.attn'")
    return globs


def _count(name: str, value: int | None, *, least: int) -> int | None:
    if value is not None and not (isinstance(value, int) and least <= value < 2**62):
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    return value
