"""Finds and opens a trace: a file or a directory of ranks, one attempt of it, or a golden one."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tracetui.store.encoding.chunks import open_source
from tracetui.store.encoding.notes import read_header
from tracetui.store.progress import Progress, share, silent
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.errors import HeaderMissing, TraceError, reason
from tracetui.trace.metadata import Header

_ATTEMPT = re.compile(r"(.+)@([0-9]{1,9})", re.DOTALL)
_RANK_FILE = re.compile(r"rank-([0-9]{5}|[1-9][0-9]{5,8})\.trace(?:@([2-9]|[1-9][0-9]{1,8}))?")


class RankFile(NamedTuple):
    rank: int
    attempt: int
    path: Path


def attempt_path(path: Path, attempt: int) -> Path:
    return path if attempt == 1 else path.with_name(f"{path.name}@{attempt}")


def rank_path(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank:05}.trace"


def split_attempt(path: Path) -> tuple[Path, int] | None:
    match = _ATTEMPT.fullmatch(path.name)
    return (path.parent / match[1], int(match[2])) if match else None


def later_attempts(file: Path) -> dict[int, Path]:
    """The files that are named as attempts of this one, whatever they hold."""
    try:
        names = [name for name in os.listdir(file.parent) if name.startswith(f"{file.name}@")]
    except OSError:  # a directory can let its files be opened and still refuse to be listed
        return {}
    numbers = [split[1] for name in names if (split := split_attempt(Path(name)))]
    paths = {number: attempt_path(file, number) for number in sorted(numbers) if number > 1}
    return {number: path for number, path in paths.items() if path.name in names}


def list_directory(directory: Path) -> tuple[list[RankFile], list[str]]:
    """Its rank files in order, and the names of all else in it."""
    files, others = [], []
    for name in os.listdir(directory):
        if match := _RANK_FILE.fullmatch(name):
            files.append(RankFile(int(match[1]), int(match[2] or 1), directory / name))
        else:
            others.append(name)
    return sorted(files), sorted(others)


def header_of(file: Path) -> Header:
    with open_source(file, str(file)) as source:
        return read_header(source, str(file))


def peek_header(file: Path) -> Header | None:
    try:
        return header_of(file)
    except TraceError:
        return None


@dataclass
class Trace:
    path: str  # as typed
    ranks: dict[int, RankTrace]  # those that could be opened, in order; never empty
    world_size: int
    attempt: int = 1
    attempts: int = 1
    damage: list[str] = field(default_factory=list)  # files that could not be used

    @property
    def first_rank(self) -> RankTrace:
        return next(iter(self.ranks.values()))


@dataclass(frozen=True)
class _Opener:
    progress: Progress
    live: bool
    known: dict[Path, RankTrace] = field(default_factory=dict)

    def header(self, file: Path) -> Header:
        earlier = self.known.get(file.absolute()) if self.known else None
        return earlier.header if earlier and earlier.is_current() else header_of(file)

    def rank(self, file: Path, progress: Progress) -> RankTrace:
        earlier = self.known.get(file.absolute())
        if earlier and earlier.is_current():
            return earlier
        return RankTrace(file, progress, live=self.live, earlier=earlier)

    def is_damage(self, error: TraceError) -> bool:
        return not (self.live and isinstance(error, HeaderMissing))


def open_trace(path: str | Path, progress: Progress | None = None, *, live: bool = False) -> Trace:
    """Open the latest attempt, or the one that `TRACE@N` names.

    With `live` the run may still go on, so what is only half written is not damage.
    """
    return _open(str(path), _Opener(progress or silent, live))


def refresh(trace: Trace, progress: Progress | None = None) -> Trace | None:
    """The trace as it is on disk, from its new bytes alone. None if nothing changed.

    `trace` stays as it is, and ranks that did not change are the same objects in both. A restart
    gives its new attempt, and `--force` the new job. Raises TraceError if the trace is gone.
    """
    known = {rank.file: rank for rank in trace.ranks.values()}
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
        if base.is_dir():
            return _open_directory(typed, base, attempt, opener)
        if not os.path.lexists(base):
            os.stat(base)  # says why: missing, or in a directory that we may not read
        return _open_file(typed, base, attempt, opener)
    except OSError as error:
        failed = "" if isinstance(error, FileNotFoundError) else "cannot be read: "
        raise TraceError(f"{typed}: {failed}{reason(error)}") from error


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
    return later.run_id == first.run_id and later.started >= first.started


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
            if _is_attempt_of(first, header_of(sibling)):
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
    files, _ = list_directory(directory)
    if not files:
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


def check_golden(golden: str | Path, output: str | Path) -> None:
    """Raise unless it can be used. Call this before `output` is claimed, which may replace it."""
    named = Path(golden)
    attempt = split_attempt(named)
    written = Path(os.path.realpath(output))
    for path in (named, attempt[0]) if attempt else (named,):
        read = Path(os.path.realpath(path))
        if read.is_relative_to(written) or written.is_relative_to(read):
            raise TraceError(
                f"{golden}: the trace to compare with cannot also be the output, "
                "nor lie inside or around it; record to another path"
            )
    try:
        sample = _open_rank_alone(named, 0)
        is_usable = sample is not None and _has_a_step(sample)
        sample = sample or next(iter(open_trace(golden).ranks.values()))
        is_usable = is_usable or any(map(_has_a_step, open_trace(golden).ranks.values()))
    except TraceError as error:
        raise TraceError(f"cannot compare with {error}") from error
    if sample.header.jitter is not None:
        raise TraceError(f"cannot compare with {golden}: --jitter changed the bits of its run")
    if not is_usable:
        raise TraceError(f"cannot compare with {golden}: it holds no complete step")


def golden_rank(golden: Path, rank: int) -> RankTrace | None:
    return _open_rank_alone(golden, rank) or open_trace(golden).ranks.get(rank)


def _open_rank_alone(directory: Path, rank: int) -> RankTrace | None:
    """A thousand ranks must not each open a thousand files. None if there are later attempts."""
    with suppress(OSError, TraceError):
        if all(file.attempt == 1 for file in list_directory(directory)[0]):
            found = RankTrace(rank_path(directory, rank))
            return found if found.header.rank == rank else None
    return None


def _has_a_step(rank: RankTrace) -> bool:
    return bool(rank.index["complete"].any())
