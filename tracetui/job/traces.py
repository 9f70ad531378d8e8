"""Finds and opens a trace: a file or a directory of ranks, its trainings, or one attempt."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from tracetui.store.progress import Progress, share, silent
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import HeaderMissing, TraceError, reason
from tracetui.trace.metadata import Header

from .archives import describe_archive
from .files import (
    RankFile,
    header_of,
    is_marker,
    later_attempts,
    list_directory,
    peek_header,
    split_attempt,
)
from .masked import MaskedRankTrace
from .trainings import broke_off, is_idle, trainings_among


@dataclass
class Trace:
    path: str  # as typed
    ranks: dict[int, RankTrace]  # those that could be opened, in order; never empty
    world_size: int
    attempt: int = 1
    attempts: int = 1
    damage: list[str] = field(default_factory=list)  # files that could not be used
    # All of them, if the command trained more than once. The fields above are then the last's.
    trainings: tuple["Trace", ...] = ()
    # Of the first release, whose files do not say whether they are restarts or further trainings.
    finished_attempts: tuple["Trace", ...] = ()

    @property
    def each_training(self) -> tuple["Trace", ...]:
        return self.trainings or (self,)

    @property
    def first_rank(self) -> RankTrace:
        return next(iter(self.ranks.values()))


@dataclass(frozen=True)
class _Opener:
    progress: Progress
    live: bool
    known: dict[Path, RankTrace] = field(default_factory=dict)
    only: Collection[Path] | None = None  # the files of a directory that are wanted
    headers: dict[Path, Header] = field(default_factory=dict)  # all that were read

    def header(self, file: Path) -> Header:
        if file not in self.headers:
            earlier = self.known.get(file.absolute()) if self.known else None
            is_known = earlier is not None and earlier.is_current()
            self.headers[file] = earlier.header if earlier and is_known else _header(file)
        return self.headers[file]

    def rank(self, file: Path, progress: Progress) -> RankTrace:
        earlier = self.known.get(file.absolute())
        if earlier and earlier.is_current():
            return earlier
        return MaskedRankTrace(file, progress, live=self.live, earlier=earlier)

    def is_damage(self, error: TraceError) -> bool:
        return not (self.live and isinstance(error, HeaderMissing))


def _header(file: Path) -> Header:
    try:
        return header_of(file)
    except TraceError:
        if archive := describe_archive(file):
            raise TraceError(f"{file}: {archive}") from None
        raise


def open_trace(
    path: str | Path,
    progress: Progress | None = None,
    *,
    live: bool = False,
    only: Collection[Path] | None = None,
) -> Trace:
    """Open the latest attempt of each training, or the one recording that `TRACE@N` names.

    With `live` the run may still go on, so what is only half written is not damage. Of a
    directory, `only` names the files to look at.
    """
    return _open(os.path.expanduser(path), _Opener(progress or silent, live, only=only))


def refresh(trace: Trace, progress: Progress | None = None) -> Trace | None:
    """The trace as it is on disk, from its new bytes alone. None if nothing changed.

    `trace` stays as it is, and ranks that did not change are the same objects in both. A restart
    gives its new attempt, and `--force` the new job. Raises TraceError if the trace is gone.
    """
    recordings = (*trace.finished_attempts, *trace.each_training)
    known = {rank.file: rank for each in recordings for rank in each.ranks.values()}
    try:
        fresh = _open(trace.path, _Opener(progress or silent, True, known))
    except HeaderMissing:
        return None
    return None if fresh == trace else fresh


def _open(typed: str, opener: _Opener) -> Trace:
    if not typed or "\0" in typed:
        raise TraceError(f"{typed!r}: not a path")
    try:
        base, attempt = _locate(Path(typed))
        if not os.path.lexists(base):
            os.stat(base)  # says why: missing, or in a directory that we may not read
        trace = _open_attempt(typed, base, attempt, opener)
        if is_marker(trace.first_rank.header):
            return _as_replaced(trace, opener)
        return _with_trainings(trace, base, opener) if attempt is None else trace
    except OSError as error:
        failed = "" if isinstance(error, FileNotFoundError) else "cannot be read: "
        raise TraceError(f"{typed}: {failed}{reason(error)}") from error


def _open_attempt(typed: str, base: Path, attempt: int | None, opener: _Opener) -> Trace:
    return (_open_directory if base.is_dir() else _open_file)(typed, base, attempt, opener)


def _as_replaced(trace: Trace, opener: _Opener) -> Trace:
    sentence = (
        f"{trace.path}: the run that replaces it under --force has written no step; "
        f"delete {trace.first_rank.file.name} to read the earlier run again"
    )
    if opener.live:
        raise HeaderMissing(sentence)
    return replace(trace, damage=[f"{sentence}.", *trace.damage])


def _with_trainings(latest: Trace, base: Path, opener: _Opener) -> Trace:
    """Add what else the same start of the command recorded."""
    if latest.attempts == 1:
        return latest
    ours = latest.first_rank.header
    ids = {each.header.launch and each.header.launch.id for each in latest.ranks.values()}
    numbers = {
        split[1] if file != base and (split := split_attempt(file)) else 1
        for file, header in opener.headers.items()
        if header.run_id == ours.run_id and (header.launch and header.launch.id) in ids
    }
    name, recordings, damage = latest.path.rstrip(os.sep), [], list(latest.damage)
    for number in range(min(numbers), latest.attempt):
        try:
            recordings.append(_open_attempt(f"{name}@{number}", base, number, opener))
        except TraceError as error:
            damage += [f"{error}."] if ours.launch and opener.is_damage(error) else []
    if ours.launch is None:
        finished = (each for each in recordings if not (broke_off(each) or is_idle(each)))
        return replace(latest, finished_attempts=tuple(finished))
    recordings.append(replace(latest, path=f"{name}@{latest.attempt}", damage=[]))
    trainings = trainings_among(recordings)
    if latest.attempts == len(trainings) + sum(map(is_idle, recordings)):  # nothing was restarted
        trainings = [replace(each, attempts=1) for each in trainings]
    last = trainings[-1] = replace(trainings[-1], damage=damage + trainings[-1].damage)
    return replace(last, path=latest.path, trainings=tuple(trainings) if trainings[1:] else ())


def _locate(path: Path) -> tuple[Path, int | None]:
    split = split_attempt(path)
    if split is None or not split[0].exists():
        return path, None
    if not path.exists():
        return split
    first, later = peek_header(split[0]), peek_header(path)
    return split if first and later and _is_attempt_of(first, later) else (path, None)


def _is_attempt_of(first: Header, later: Header) -> bool:
    # An older sibling was left behind when the first attempt was deleted and recorded anew.
    is_one_command = first.launch and later.launch and first.launch.id == later.launch.id
    return later.run_id == first.run_id and bool(is_one_command or later.started >= first.started)


def _choose(typed: str, attempts: set[int], wanted: int | None) -> int:
    if wanted is not None and wanted not in attempts:
        known = ", ".join(map(str, sorted(attempts)))
        raise TraceError(f"{typed}: there is no attempt {wanted}; the trace has {known}")
    return max(attempts) if wanted is None else wanted


def _open_file(typed: str, file: Path, wanted: int | None, opener: _Opener) -> Trace:
    first = opener.header(file)
    files, unreadable = {1: file}, {}
    for number, sibling in later_attempts(file).items():
        try:
            if _is_attempt_of(first, opener.header(sibling)):
                files[number] = sibling
        except TraceError as error:
            if opener.is_damage(error):
                unreadable[number] = f"{error}."
    attempt = _choose(typed, set(files), wanted)
    damage = [line for number, line in unreadable.items() if wanted is None and number > attempt]
    rank = opener.rank(files[attempt], opener.progress)
    header = rank.header
    return Trace(typed, {header.rank: rank}, header.world_size, attempt, max(files), damage)


def _open_directory(typed: str, directory: Path, wanted: int | None, opener: _Opener) -> Trace:
    files, others = list_directory(directory)
    files = [file for file in files if opener.only is None or file.path in opener.only]
    if not files:
        packed = next((directory / name for name in others if name.startswith("rank-")), None)
        if packed and (archive := describe_archive(packed)):
            raise TraceError(f"{packed}: {archive}")
        raise HeaderMissing(f"{typed}: not a trace: the directory holds no rank-NNNNN.trace file")
    headers: dict[RankFile, Header] = {}
    problems: dict[RankFile, TraceError] = {}
    listing, loading = (share(opener.progress, part, 2) for part in range(2))
    for done, file in enumerate(files):
        listing(done, len(files))
        try:
            headers[file] = opener.header(file.path)
        except TraceError as error:
            problems[file] = error
    if not headers:
        raise problems[files[0]]

    # Ranks replace their files one by one under --force, so the newest job is the one meant.
    run_id = max(headers.values(), key=lambda header: header.started).run_id
    attempts = {file.attempt for file, header in headers.items() if header.run_id == run_id}
    attempt = _choose(typed, attempts, wanted)
    chosen = {file: header for file, header in headers.items() if file.attempt == attempt}
    world_size = next(each.world_size for each in chosen.values() if each.run_id == run_id)
    ranks = {}
    for done, (file, header) in enumerate(chosen.items()):
        try:
            if header.run_id != run_id:
                ids = f"{header.run_id}, not {run_id}"
                raise TraceError(f"{file.path}: belongs to another job ({ids})")
            if (header.rank, header.world_size) != (file.rank, world_size):
                raise TraceError(
                    f"{file.path}: holds rank {header.rank} of {header.world_size}, "
                    f"not rank {file.rank} of {world_size}"
                )
            ranks[file.rank] = opener.rank(file.path, share(loading, done, len(chosen)))
        except TraceError as error:
            problems[file] = error
    damage = [
        problem
        for file, problem in sorted(problems.items())
        if file.attempt == attempt or (wanted is None and file.attempt > attempt)
    ]
    if not ranks:
        raise damage[0]
    sentences = [f"{problem}." for problem in damage if opener.is_damage(problem)]
    return Trace(typed, ranks, world_size, attempt, max(attempts), sentences)
