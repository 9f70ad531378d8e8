"""`tracetui level TRACE LEVEL`: change the level of a job that is running."""

import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from tracetui.job.files import split_attempt
from tracetui.job.level_requests import (
    Answer,
    LevelRequest,
    NamedSteps,
    Proposal,
    attempt_of,
    folder_of,
    look_seconds,
)
from tracetui.job.traces import Trace, open_trace
from tracetui.report import level as words
from tracetui.trace.options import LEVELS
from tracetui.trace.records import Level
from tracetui.trace.selections import Window

from .console import CommandError, Exit, StatusLine, emit
from .parsing import Parser, at_least, choice, path_name, window

WAIT_SECONDS = 90  # NFS may remember for 60 that a folder was not there
READING_SECONDS = 5
POLL_SECONDS = 0.05
POLLS_BETWEEN_OPENINGS = 40

USAGE = "tracetui level TRACE step|layer|kernel [--steps FROM:TO] [--wait SECONDS]"

DESCRIPTION = """\
Raise or lower the level of the job that is writing TRACE, with no restart. All
ranks change at the same step, or none does. Run it on any machine that shares
TRACE's file system with the job."""

EPILOG = """\
examples:
  tracetui level a.trace layer
  tracetui level a.trace kernel --steps 5000:5002
  tracetui level a.trace step"""


def parse(arguments: Sequence[str]) -> Namespace:
    parser = Parser("tracetui level", USAGE, DESCRIPTION, EPILOG)
    add = parser.add_argument
    add("trace", metavar="TRACE", type=path_name, help="as the job was given it")
    add("level", **choice(list(LEVELS)), help="how closely to record")
    add(
        "--steps",
        metavar="FROM:TO",
        type=window,
        help="only these, and each of them under --every (default: from a few seconds on)",
    )
    help = f"how long the ranks have to answer (default: {WAIT_SECONDS})"
    add("--wait", metavar="SECONDS", type=at_least(1), default=WAIT_SECONDS, help=help)
    return parser.parse(arguments)


def run(options: Namespace) -> int:
    trace, steps = _running(options.trace), options.steps
    file, level = trace.first_rank.file, LEVELS[options.level]
    for rank, each in trace.ranks.items() if steps else ():
        if each.last_step is not None and each.last_step >= steps[0]:
            raise CommandError(words.is_past(trace, steps[0], rank, each.last_step))
    path = file.parent if file.name.startswith("rank-") else _without_attempt(file)
    deadline = time.monotonic() + options.wait
    proposal = Proposal(attempt_of(file), level, steps, lead=look_seconds(trace.world_size) + 0.5)
    with StatusLine() as status:
        while (agreed := _agree(trace, folder_of(path), proposal, deadline, status)) is None:
            if steps is not None or time.monotonic() > deadline:
                raise CommandError(words.overtaken(trace.path, steps))
            proposal = proposal._replace(lead=2 * proposal.lead)
    start, named = agreed
    covered = steps or (start, None)
    emit(words.changed(trace, level, covered, is_named=steps is not None) + "\n")
    skips_steps = steps is None and bool(trace.first_rank.header.every)
    for lost in _replaced(named, level, covered, skips_steps=skips_steps):
        emit(words.replaced(trace, lost) + "\n")
    return Exit.OK


def _replaced(
    named: Sequence[NamedSteps], level: Level, steps: Window, *, skips_steps: bool
) -> Iterator[NamedSteps]:
    """The named steps of which the change records less than was asked for."""
    for each in named:
        start = max(each.steps[0], steps[0])
        stop = min((end for end in (each.steps[1], steps[1]) if end is not None), default=None)
        if (skips_steps or level < each.level) and (stop is None or start < stop):
            yield NamedSteps(each.level, (start, stop))


def _without_attempt(file: Path) -> Path:
    return split[0] if (split := split_attempt(file)) and split[0].exists() else file


def _running(path: str) -> Trace:
    trace = open_trace(path, live=True)
    if ended := [each for each in trace.ranks.values() if each.ending is not None]:
        raise CommandError(words.has_ended(trace, ended[0]))
    return trace


def _agree(
    trace: Trace, folder: Path, proposal: Proposal, deadline: float, status: StatusLine
) -> tuple[int, list[NamedSteps]] | None:
    """The change's first step, and the steps named before. None if a rank got there too soon."""
    request = LevelRequest.propose(folder, proposal)
    try:
        answers = _await_answers(trace, request, proposal.steps, deadline, status)
        if not answers or not request.accept(start := max(each.earliest for each in answers)):
            return None
        # The decision must stay until every rank has read it.
        deadline = time.monotonic() + READING_SECONDS
        while request.answers() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return start, request.named()
    finally:
        request.withdraw()
        if request.accepted_start() is None or not request.answers():
            request.remove()


def _await_answers(
    trace: Trace, request: LevelRequest, steps: Window | None, deadline: float, status: StatusLine
) -> list[Answer]:
    """Every rank's, or none if the request was withdrawn."""
    polls = 0
    while True:
        is_open, answers = request.is_open(), request.answers()
        if steps and (late := [each for each in answers if each.earliest > steps[0]]):
            raise CommandError(words.is_past(trace, steps[0], late[0].rank, late[0].step))
        silent = sorted(set(range(trace.world_size)) - {each.rank for each in answers})
        if not (is_open and silent):
            return answers if is_open else []
        polls += 1
        if not polls % POLLS_BETWEEN_OPENINGS:
            _running(str(trace.first_rank.file))
            status.draw(words.waiting(trace, silent))
        if time.monotonic() > deadline:
            raise CommandError(words.no_answer(trace, silent))
        time.sleep(POLL_SECONDS)
