"""The lines of a commit that lie on the path to the origin."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from tracetui.comparison.step.place import Place
from tracetui.report.bisection import PathLine, Relation
from tracetui.report.comparison import Comparison
from tracetui.trace.records import Kind, Phase, Record

from .repository import Repository, readable
from .statements import Statement, statements

MOST_FILES = 200
MOST_LINKS = 3  # in a chain of names, from a line that ran to a changed one
_READ = ".py", ".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin", ".sh"
_HUNK = re.compile(r"^@@ -(\d+)\S* \+(\d+)\S* @@.*\n", re.MULTILINE)


def lines_on_path(
    repository: Repository,
    commits: tuple[str, str],
    worktree: Path,
    found: Comparison,
    closer: Comparison,
) -> list[PathLine]:
    """`found` has the origin, and `closer` its step at kernel level, in the parent and commit."""
    place = found.summary.first
    assert place is not None
    sources: list[dict[str, Relation]] = []
    for side, trace in enumerate(closer.traces(place.rank or min(closer.result.a.ranks))):
        step = trace.get(place.step) if trace else None
        sources.append(_sources(step.records if step else (), place))
        if found is closer and place.op and (first := closer.result.first):
            event = (first.origin.pair.a, first.origin.pair.b)[side]
            if event and event.record.source:
                sources[side][event.record.source] = Relation.ORIGIN
    # Starting weights have no line, and are reached by their module's name.
    names = {*(place.module or "").split(".")[-1:], place.tensor or ""} if not place.op else set()
    return changed_lines(repository, commits, worktree, sources, names)


def _sources(records: Sequence[Record], place: Place) -> dict[str, Relation]:
    def is_on_path(record: Record) -> bool:
        is_ours = record.model == place.model and record.module is not None
        encloses = record.module == "" or f"{place.module}.".startswith(f"{record.module}.")
        if is_ours and record.kind is Kind.INPUT and encloses:
            return True
        if place.op and place.phase is not Phase.BACKWARD:  # the op's own line says more
            return False
        if place.module is not None and place.phase in (Phase.FORWARD, Phase.BACKWARD):
            return is_ours and record.module == place.module
        in_phase = record.phase is (Phase.FORWARD if place.phase is Phase.BACKWARD else place.phase)
        return in_phase and (record.module is None or record.phase is not Phase.FORWARD)

    return {each.source: Relation.RAN for each in records if each.source and is_on_path(each)}


def changed_lines(
    repository: Repository,
    commits: tuple[str, str],
    worktree: Path,
    sources: Sequence[Mapping[str, Relation]],
    names: set[str],
) -> list[PathLine]:
    """`sources` has the "file:line" that ran on the path, in the parent and in the commit."""
    files = [each for each in repository.changed_files(*commits) if each.endswith(_READ)]
    files = sorted(files, key=lambda file: not file.endswith(".py"))[:MOST_FILES]
    old, new = (
        _related(repository, commit, worktree, files, ran, names)
        for commit, ran in zip(commits, sources, strict=True)
    )
    found = []
    for file in files:
        for removed, added in _hunks(repository.patch(*commits, file)):
            before = [old.get((file, at)) for at, _ in removed]
            after = [new.get((file, at)) for at, _ in added]
            if len(before) == len(after):  # a line and its replacement are shown together
                pairs = zip(before, after, strict=True)
                before = after = [min((r for r in p if r is not None), default=None) for p in pairs]
            for is_added, lines, relations in (False, removed, before), (True, added, after):
                found += [
                    PathLine(readable(file), at, is_added, text, relation)
                    for (at, text), relation in zip(lines, relations, strict=True)
                    if relation is not None and text.strip()[:1] not in ("", "#")
                ]
    return sorted(found, key=lambda line: line.relation)


def _related(
    repository: Repository,
    commit: str,
    worktree: Path,
    changed: Sequence[str],
    ran: Mapping[str, Relation],
    names: set[str],
) -> dict[tuple[str, int], Relation]:
    @cache
    def parsed(file: str) -> list[Statement]:
        return statements(file, repository.text(commit, file))

    tracked, files, wanted = repository.files(commit), set(changed), set(names)
    related: dict[tuple[str, int], Relation] = {}

    def add(file: str, lines: Sequence[int], relation: Relation) -> None:
        for line in lines:
            related[file, line] = min(relation, related.get((file, line), relation))

    for source, relation in ran.items():
        shown, _, number = source.rpartition(":")
        if number.isdecimal() and (file := _file(shown, tracked, worktree, repository.subfolder)):
            files.add(file)
            add(file, [int(number)], relation)
            for each in parsed(file):
                if int(number) in each.lines:
                    add(file, each.lines, relation)
                    wanted |= each.reads
    for _ in range(MOST_LINKS):
        setting = [(file, each) for file in files for each in parsed(file) if each.sets & wanted]
        for file, each in setting:
            add(file, each.lines, Relation.NAME)
            wanted |= each.reads
    return related


def _file(shown: str, tracked: Sequence[str], worktree: Path, subfolder: Path) -> str | None:
    """A trace's path is absolute, or starts at the working directory or at the script's folder."""
    whole = worktree / subfolder / shown
    if whole.is_relative_to(worktree) and (file := str(whole.relative_to(worktree))) in tracked:
        return file
    matches = [file for file in tracked if f"/{file}".endswith(f"/{shown}")]
    return matches[0] if len(matches) == 1 else None


def _hunks(patch: str) -> Iterator[list[list[tuple[int, str]]]]:
    """The removed and the added lines of each, with their numbers."""
    parts = _HUNK.split(patch)[1:]
    for old, new, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        rows = body.split("\n")
        yield [
            list(enumerate((row[1:].rstrip() for row in rows if row[:1] == sign), int(start)))
            for sign, start in (("-", old), ("+", new))
        ]
