"""The options of a recording.

A field of `RecordingOptions` is at once a flag of `tracetui record`, a keyword of
`recorder.record`, a key of what the recorded command is handed and, if `Header` has a field of
that name, a part of the trace's header.
"""

# ruff: noqa: RUF009
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

from .metadata import Guarantee, Header, checked_guarantee
from .records import Level
from .selections import Window, in_window, parse_ranks, window_of
from .version import VERSION

Self = TypeVar("Self", bound="RecordingOptions")
LEVELS = {level.label: level for level in Level}


class OptionType(Enum):
    SWITCH = auto()
    LEVEL = auto()
    STEPS = auto()
    GLOBS = auto()
    RANKS = auto()
    STEP_NUMBER = auto()
    STEP_COUNT = auto()
    SEED = auto()
    TRACE = auto()
    GUARANTEE = auto()
    RUN_ID = auto()
    FUNCTION = auto()


class OptionSpec(NamedTuple):
    type: OptionType
    help: str


class OptionConflict(ValueError):
    """Options that do not go together. `as_flags` says so to a user of the command line."""

    def __init__(self, as_keywords: str, as_flags: str) -> None:
        super().__init__(as_keywords)
        self.as_flags = as_flags


def _option(type: OptionType, help: str, default: object = None) -> Any:
    return field(default=default, metadata={"spec": OptionSpec(type, help)})


_switch = partial(_option, OptionType.SWITCH, default=False)
_globs = partial(_option, OptionType.GLOBS, default=())


@dataclass(frozen=True)
class RecordingOptions:
    path: Path  # absolute, as the run may change its working directory
    level: Level = _option(
        OptionType.LEVEL,
        "how closely to record (default: layer, or kernel with --replay)",
        Level.LAYER,
    )
    steps: Window | None = _option(
        OptionType.STEPS,
        "record these steps at --level, and the rest at step level; TO is left out",
    )
    every: int | None = _option(
        OptionType.STEP_COUNT,
        "read only the batch and the loss, except at every Nth step, the first and the last",
    )
    only: tuple[str, ...] = _globs(
        "record matching modules at --level, and the rest at step level; may be repeated"
    )
    ranks: tuple[int, ...] | None = _option(
        OptionType.RANKS, "record these ranks at --level, and the rest at step level"
    )
    stats: bool = _switch("add each tensor's norm, largest value, NaNs and Infs")
    keep: tuple[str, ...] = _globs(
        "store the tensors of matching modules, up to 256 MiB a rank; may be repeated"
    )
    replay: bool = _switch("run each op twice, to catch those that disagree")
    sketch: bool = _switch("add a sketch of each tensor, which tells how far apart two runs are")
    jitter: bool = _switch("--sketch, and CHANGE the run by rounding-sized noise, for --noise")
    jitter_seed: int | None = _option(
        OptionType.SEED, "which noise --jitter adds (default: another for each TRACE)"
    )
    first_step: int | None = _option(OptionType.STEP_NUMBER, "number the first step N, not 0")
    max_steps: int | None = _option(OptionType.STEP_COUNT, "end the run after N steps")
    step_on: str | None = _option(
        OptionType.FUNCTION, "end a step each time that this function or method returns"
    )
    against: Path | None = _option(
        OptionType.TRACE,
        "compare with this trace while training, and warn at the first differing step",
    )
    stop_on_divergence: bool = _switch("end the run there, with exit code 1")
    ignore: tuple[str, ...] = _globs(
        "with --against, waive differences in what matches; may be repeated"
    )
    guarantee: Guarantee | None = _option(
        OptionType.GUARANTEE, "which runs are meant to match (default: rerun)"
    )
    deterministic: bool = _switch("set what the guarantee needs")
    run_id: str = _option(
        OptionType.RUN_ID, "tasks with one id share TRACE (default: the scheduler's job id)", ""
    )
    force: bool = _switch("replace another job's TRACE, once a step is recorded")
    id_is_local: bool = False  # made up on this node, so ranks on other nodes do not know it
    receipts: str | None = None  # a file in which each rank lists the trace file that it made

    def __post_init__(self) -> None:
        if not self.run_id:
            object.__setattr__(self, "run_id", os.urandom(8).hex())

    @classmethod
    def checked(
        cls: type[Self], path: str | os.PathLike[str], given: Mapping[str, Any], job_id: str | None
    ) -> Self:
        """From keywords, parsed flags or `to_json`. Raises ValueError or TypeError."""
        values: dict[str, Any] = {
            name: _CHECKS[OPTIONS[name].type](name, value) if name in OPTIONS else value
            for name, value in given.items()
            if value is not None
        }
        if values.get("every") == 1:
            del values["every"]
        if values.get("replay"):
            values.setdefault("level", Level.KERNEL)
        if values.get("guarantee") is Guarantee.EQUIVALENT:
            values["sketch"] = True
        if values.get("jitter"):
            # From the path, on which the ranks of a run agree and two runs do not.
            named = crc32(os.fsencode(Path(path).absolute()))
            values |= {"sketch": True, "jitter_seed": values.get("jitter_seed", named)}
        if "run_id" not in values:
            values |= {"run_id": job_id or "", "id_is_local": job_id is None}
        options = cls(_absolute(path), **values)
        options._refuse_conflicts()
        return options

    def _refuse_conflicts(self) -> None:
        level = self.level.label
        if self.replay and self.level is not Level.KERNEL:
            raise OptionConflict(
                f"replay needs level 'kernel', not {level!r}",
                f"--replay needs --level kernel, as {level} level records no ops",
            )
        if self.keep and self.level is Level.STEP:
            raise OptionConflict(
                "keep needs level 'layer' or 'kernel'",
                "--keep needs --level layer or kernel, as step level records no module calls",
            )
        if self.every and self.sketch:
            reason = "as rounding is judged from one step to the next"
            raise OptionConflict(
                f"every does not go with sketch, jitter or the guarantee 'equivalent', {reason}",
                f"--every does not go with --sketch, --jitter or --guarantee equivalent, {reason}",
            )
        if self.jitter_seed is not None and not self.jitter:
            raise OptionConflict("jitter_seed needs jitter=True", "--jitter-seed needs --jitter")
        for name in "against", "replay":
            if self.jitter and getattr(self, name):
                reason = "which compares bits, as it changes the run's"
                raise OptionConflict(
                    f"jitter does not go with {name}, {reason}",
                    f"--jitter does not go with {flag_of(name)}, {reason}",
                )
        if self.against is not None and self.guarantee is Guarantee.EQUIVALENT:
            reason = "compares bits, so it does not go with the guarantee 'equivalent'"
            raise OptionConflict(f"against {reason}", f"--against {reason}")
        for name in "stop_on_divergence", "ignore":
            if getattr(self, name) and self.against is None:
                raise OptionConflict(
                    f"{name} needs a trace to compare with, in `against`",
                    f"{flag_of(name)} needs --against TRACE",
                )

    def to_json(self) -> dict[str, object]:
        values = {each.name: getattr(self, each.name) for each in fields(RecordingOptions)}
        # The command's Python may have a release without these options.
        for name in "ignore", "sketch", "jitter", "jitter_seed", "step_on", "every":
            if values[name] is getattr(RecordingOptions, name) or values[name] == ():
                del values[name]
        paths = {name: str(value) for name, value in values.items() if isinstance(value, Path)}
        return {**values, **paths, "level": self.level.label}

    def level_at(self, step: int) -> Level:
        return self.level if in_window(step, self.steps) else Level.STEP

    def on_rank(self: Self, rank: int) -> Self:
        """What `ranks` leaves this rank to record."""
        if self.ranks is None or rank in self.ranks:
            return self
        return replace(self, level=Level.STEP, steps=None, only=(), keep=(), replay=False)

    def header(self, rank: int, world_size: int, *, started: float, host: str = "") -> Header:
        own = self.on_rank(rank)
        chosen = {f.name: getattr(own, f.name) for f in fields(Header) if f.name in OPTIONS}
        chosen["jitter"] = self.jitter_seed
        return Header(
            **chosen, rank=rank, world_size=world_size, host=host, started=started, version=VERSION
        )


OPTIONS: dict[str, OptionSpec] = {
    each.name: each.metadata["spec"] for each in fields(RecordingOptions) if each.metadata
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def _check_level(name: str, given: str) -> Level:
    if given not in LEVELS:
        raise ValueError(f"level must be 'step', 'layer' or 'kernel', not {given!r}")
    return LEVELS[given]


def _check_globs(name: str, given: str | Iterable[str]) -> tuple[str, ...]:
    globs = (given,) if isinstance(given, str) else tuple(given or ())
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"{name} takes module names or globs, such as 'blocks.*.attn'")
    return globs


def _check_ranks(name: str, given: str | int | Iterable[int]) -> tuple[int, ...]:
    return parse_ranks(str(given) if isinstance(given, str | int) else ",".join(map(str, given)))


def _check_count(name: str, given: object, *, least: int) -> int:
    if not (isinstance(given, int) and least <= given < 2**62):
        raise ValueError(f"{name} must be a whole number from {least} up, not {given!r}")
    return given


def _check_run_id(name: str, given: object) -> str:
    if not isinstance(given, str | int) or given == "":
        raise ValueError(f"run_id must be text, such as the job's id, not {given!r}")
    return str(given)


def _check_function(name: str, given: object) -> str:
    parts = given.replace(":", ".").split(".") if isinstance(given, str) else [""]
    if not all(part.isidentifier() for part in parts):
        raise ValueError(
            f"{name} takes a name such as 'train_step' or 'Solver.step', not {given!r}"
        )
    return str(given)


_CHECKS: dict[OptionType, Callable[[str, Any], object]] = {
    OptionType.SWITCH: lambda _, given: bool(given),
    OptionType.LEVEL: _check_level,
    OptionType.STEPS: lambda _, given: window_of(given),
    OptionType.GLOBS: _check_globs,
    OptionType.RANKS: _check_ranks,
    OptionType.STEP_NUMBER: partial(_check_count, least=0),
    OptionType.STEP_COUNT: partial(_check_count, least=1),
    OptionType.SEED: partial(_check_count, least=0),
    OptionType.TRACE: lambda _, given: _absolute(given),
    OptionType.GUARANTEE: lambda _, given: checked_guarantee(given),
    OptionType.RUN_ID: _check_run_id,
    OptionType.FUNCTION: _check_function,
}
