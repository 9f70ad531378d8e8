"""What `tracetui record` says once its command has ended, with the verdict of --against."""

import os
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from tracetui.comparison.result import Verdict
from tracetui.job.files import is_marker, list_directory, peek_header
from tracetui.job.launchers import current_job_context, place
from tracetui.job.paths import claim
from tracetui.job.traces import Trace, open_trace
from tracetui.report.comparison import Comparison
from tracetui.report.recording import against_lines, replay_words
from tracetui.report.words import count
from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import Ending, EndKind, Guarantee
from tracetui.trace.options import RecordingOptions
from tracetui.trace.records import Level
from tracetui.trace.selections import format_ranks, format_window

from .console import Exit, say
from .repro import unstable_sites

MOST_TRAININGS_LISTED = 10
NO_STEP_REASONS = (
    "it ran no model, or trained with no optimizer.step() and no change to a weight; "
    "name a step's function with --step-on, or call run.step()",
    "its Python ignores PYTHONPATH (-I, -E or -S), or a script replaced that variable",
    "it trains in a container or on another host; run 'tracetui record' there",
)


def report(
    options: RecordingOptions, name: str, *, succeeded: bool, began: float = 0.0
) -> str | None:
    """Return the run id of what was recorded. Never raises: the exit code is the command's."""
    try:
        if trace := own_ranks(options, began):
            for each in trace.trainings[:MOST_TRAININGS_LISTED]:
                _report(options, f"{name}@{each.attempt}", each, succeeded=succeeded, is_one=False)
            if trace.trainings:
                say(f"{name} holds {len(trace.trainings):,} trainings, and all will be compared")
            else:
                _report(options, name, trace, succeeded=succeeded, is_one=True)
            return trace.first_rank.header.run_id
        _report_nothing(options, name, began, succeeded=succeeded)
    except TraceError as error:
        say(str(error))
    except Exception as error:
        say(f"cannot tell what {name} holds: {type(error).__name__}: {error}")
    return None


def own_ranks(options: RecordingOptions, began: float) -> Trace | None:
    """The ranks that this command wrote. Those of other nodes may still run, in thousands."""
    path = options.path
    files = current_job_context(id_is_local=False, receipts=options.receipts).files()
    listed = list_directory(path)[0] if files and path.is_dir() else []
    if own := {file.path for file in listed}.intersection(files):
        return open_trace(path, only=own)
    if _is_vacant(path) or (not files and place(os.environ)[1] > 1):
        return None
    try:
        trace = open_trace(path)
    except TraceError:
        if files or not options.force:
            raise
        return None
    # With no receipt, the ranks may have run on other hosts.
    header = trace.first_rank.header
    is_new = options.id_is_local or header.started >= began
    return trace if files or (header.run_id == options.run_id and is_new) else None


def _is_vacant(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not os.listdir(path))


def _is_marked(path: Path) -> bool:
    try:
        return is_marker(open_trace(path).first_rank.header)
    except TraceError:
        return False


def _is_in_use(options: RecordingOptions, began: float) -> bool:
    """Whether other nodes of this job may be writing the trace."""
    path = options.path
    files = list_directory(path)[0] if path.is_dir() else []
    headers = filter(None, (peek_header(file.path) for file in files))
    return any(header.run_id == options.run_id or header.started >= began for header in headers)


def _report_nothing(options: RecordingOptions, name: str, began: float, *, succeeded: bool) -> None:
    path = options.path
    task, tasks = place(os.environ)
    if not succeeded:
        outcome = "was not written" if _is_vacant(path) else "still holds what another run wrote"
        outcome += ", marked as replaced" * (options.force and _is_marked(path))
        say(f"no step was recorded: the command failed first, and {name} {outcome}")
    elif tasks > 1:
        say(f"no step was recorded in {name} by task {task} of {tasks}")
    elif _is_vacant(path) or (options.force and not _is_in_use(options, began)):
        # An empty trace, so that the comparison which follows in a script says `inconclusive`.
        header = options.header(0, 1, started=time.time())
        claim(path, header, force=options.force).close(Ending(EndKind.FINISHED))
        _explain_no_step(name, _reasons(options))
    else:
        say(f"no step was recorded: {name} holds what another run wrote")


def _report(
    options: RecordingOptions, name: str, trace: Trace, *, succeeded: bool, is_one: bool
) -> None:
    rank = max(trace.ranks.values(), key=lambda each: len(each.index))
    rows = rank.index[rank.index["complete"].astype(bool)]
    if not len(rows):
        if succeeded and rank.ending and rank.ending.kind is EndKind.FINISHED:
            _explain_no_step(name, _reasons(options)[:1])
        else:
            say(f"no step was recorded in {name}: {_how_it_ended(trace) or 'the command failed'}")
        if unstable_sites(trace):
            say(_replay_findings(trace, name))
        return

    first, last = int(rows["step"][0]), int(rows["step"][-1])
    start, stop = options.steps or (first, None)
    missed = start > last or (stop is not None and stop <= first)
    levels = {number: each.header.level for number, each in trace.ranks.items()}
    level = Level.STEP.label if missed else max(levels.values()).label
    ranks = count(len(trace.ranks), "rank")
    if len(trace.ranks) < trace.world_size:
        ranks = f"{_name_ranks(trace.ranks)} (of {trace.world_size:,})"
    size = _size(sum(each.file.stat().st_size for each in trace.ranks.values()))
    line = f"recorded {count(len(rows), 'step')} of {ranks} at {level} level in {name} ({size})"
    if (reached := rank.level) > max(levels.values()):
        line += f", raised to {reached.label} level while it ran"
    coarse = [number for number, each in levels.items() if each.label != level and not missed]
    is_restart = is_one and trace.attempts > 1
    remarks = [
        f"{_name_ranks(coarse)} at step level" if coarse else "",
        f"one step in {options.every} is read whole" if options.every else "",
        _how_it_ended(trace),
        f"that is attempt {trace.attempt}, and {name}@N names an earlier one" * is_restart,
    ]
    say("; ".join(filter(None, [line, *remarks])))
    if absent := [number for number in options.ranks or () if number >= trace.world_size]:
        has = count(trace.world_size, "rank")
        say(f"warning: --ranks names {_name_ranks(absent)}, and the run has only {has}")
    keeping = [each for each in trace.ranks.values() if each.header.keep]
    if missed:
        window = format_window((start, stop))
        say(f"warning: --steps {window} was never reached: the run had steps {first} to {last}")
    elif keeping and not any(each.keeps_tensors for each in keeping):
        say("warning: --keep stored no tensor: no recorded module matches, or none fits in 256 MiB")
    if options.replay and level != Level.STEP.label:
        say(_replay_findings(trace, name))


def _replay_findings(trace: Trace, name: str) -> str:
    sites = unstable_sites(trace)
    replayed = sum(rank.replays.calls for rank in trace.ranks.values() if rank.replays)
    can_repeat = any(op.call for calls in sites for _, op in calls)
    return replay_words(name, len(sites), replayed, can_repeat=can_repeat)


def _reasons(options: RecordingOptions) -> tuple[str, ...]:
    if options.step_on is None:
        return NO_STEP_REASONS
    never = f"it never called {options.step_on}, or no Python function has that name (--step-on)"
    return never, *NO_STEP_REASONS[1:]


def _explain_no_step(name: str, reasons: tuple[str, ...]) -> None:
    say(f"no step was recorded in {name}, although the command succeeded. Most likely:")
    for reason in reasons:
        say(f"  - {reason}")


def _how_it_ended(trace: Trace) -> str:
    """Empty when every rank finished as planned."""
    endings: dict[str, list[int]] = {}
    for number, rank in trace.ranks.items():
        if words := _ending_words(rank.ending) if rank.ending else "the recording was cut short":
            endings.setdefault(words, []).append(number)
    return "; ".join(
        words if len(ranks) == len(trace.ranks) else f"on {_name_ranks(ranks)}, {words}"
        for words, ranks in endings.items()
    )


def _ending_words(ending: Ending) -> str:
    return {
        EndKind.FINISHED: f"the run finished with {ending.detail}" if ending.detail else "",
        EndKind.RECORDER_FAILED: f"the recorder stopped early ({ending.detail})",
        EndKind.EXCEPTION: f"the run raised {ending.detail or 'an exception'}",
        EndKind.SIGNAL: f"the run was ended by {ending.detail or 'a signal'}",
    }.get(ending.kind, "")


def _name_ranks(ranks: Collection[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {format_ranks(ranks)}"


def _size(size: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} GB"


def conclude(options: RecordingOptions, golden: str, name: str, code: int) -> int:
    """Compare in full, say the verdict, and return the exit code. Never raises.

    The recorder's live check sees one rank and no coverage, and cannot stop a run that has
    already ended.
    """
    try:
        if (ours := own_ranks(options, 0.0)) is None:
            return code
        theirs = open_trace(golden)
        # Other nodes' ranks may still be running, and their own `record` judges them.
        is_part = len(ours.ranks) < ours.world_size and ours.ranks.keys() <= theirs.ranks.keys()
        if is_part:
            theirs = _on_ranks(theirs, {rank for each in ours.each_training for rank in each.ranks})
        summary = compare_shared_steps(theirs, ours, options.guarantee, options.ignore).summary
    except TraceError as error:
        if code == 0:
            say(f"not compared with {golden}: {error}")
        return code
    except Exception as error:
        say(f"not compared with {golden}: {type(error).__name__}: {error}")
        return code
    for line in against_lines(summary, golden, name, options.ignore, is_part=is_part):
        say(line)
    if summary.verdict is not Verdict.DIVERGED:
        return code
    # A launcher may hide the stopped rank's exit code, or report the signal that ended the rest.
    endings = (rank.ending for each in ours.each_training for rank in each.ranks.values())
    was_stopped = any(ending and ending.kind is EndKind.DIVERGED for ending in endings)
    return Exit.DIVERGED if was_stopped or (options.stop_on_divergence and not code) else code


def _on_ranks(trace: Trace, wanted: Collection[int]) -> Trace:
    ranks = {number: rank for number, rank in trace.ranks.items() if number in wanted}
    trainings = (_on_ranks(each, wanted) for each in trace.trainings)
    return replace(trace, ranks=ranks or trace.ranks, trainings=tuple(trainings))


def compare_shared_steps(
    a: Trace, b: Trace, guarantee: Guarantee | None, ignore: Sequence[str] = ()
) -> Comparison:
    """Where --max-steps cut a run off, the steps that only the other holds are no gap."""
    whole = Comparison(a, b, ignore=ignore, guarantee=guarantee)
    summary = whole.summary
    first, last = summary.compared.first_step, summary.compared.last_step
    if summary.verdict is not Verdict.INCONCLUSIVE or first is None or last is None:
        return whole
    sides = (whole.result.a, 0), (whole.result.b or b, summary.compared.offset)
    if any(_was_cut_off_after(trace, last - offset) for trace, offset in sides):
        return Comparison(a, b, steps=(first, last + 1), ignore=ignore, guarantee=guarantee)
    return whole


def _was_cut_off_after(trace: Trace, step: int) -> bool:
    return all(
        rank.ending is not None
        and rank.ending.kind is EndKind.MAX_STEPS
        and rank.index["step"][-1:].tolist() == [step]
        for rank in trace.ranks.values()
    )
