"""What `tracetui record` says once its command has ended."""

import os
import shlex
import time
from pathlib import Path

from tracetui.store.errors import TraceError
from tracetui.store.metadata import Ending, EndKind, Header
from tracetui.store.paths import claim
from tracetui.store.records import Level
from tracetui.store.trace import Trace, open_trace
from tracetui.store.version import VERSION

from .console import say
from .launch import Recording
from .repro import unstable_sites

NO_STEP_REASONS = (
    "it never called optimizer.step(); an inference loop marks its steps with run.step()",
    "its Python ignores PYTHONPATH (-I, -E or -S), or a script replaced that variable",
    "it trains in a container or on another host; run 'tracetui record' there",
)


def report(recording: Recording, name: str, *, succeeded: bool) -> None:
    """Never raises: the exit code belongs to the command."""
    try:
        _report(recording, name, succeeded=succeeded)
    except TraceError as error:
        say(str(error))
    except Exception as error:
        say(f"cannot tell what {name} holds: {type(error).__name__}: {error}")


def _report(recording: Recording, name: str, *, succeeded: bool) -> None:
    path = Path(recording.path)
    if not path.exists() or (path.is_dir() and not os.listdir(path)):
        if succeeded:
            _write_empty(recording)
            _explain_no_step(name)
        else:
            say(f"no step was recorded: the command failed first, and {name} was not written")
        return
    trace = open_trace(path)
    rank = max(trace.ranks.values(), key=lambda each: len(each.index))
    if rank.header.run_id != recording.run_id:
        say(f"no step was recorded: something else wrote {name} while the command ran")
        return
    rows = rank.index[rank.index["complete"].astype(bool)]
    if not len(rows):
        if succeeded and rank.ending and rank.ending.kind is EndKind.FINISHED:
            _explain_no_step(name, NO_STEP_REASONS[:1])
        else:
            say(f"no step was recorded in {name}: {_how_it_ended(trace) or 'the command failed'}")
        if unstable_sites(trace):
            say(_replay_findings(trace, name))
        return

    first, last = int(rows["step"][0]), int(rows["step"][-1])
    start, stop = recording.steps or (first, None)
    missed = start > last or (stop is not None and stop <= first)
    level = Level.STEP.label if missed else recording.level
    ranks = _count(len(trace.ranks), "rank")
    if len(trace.ranks) < trace.world_size:
        ranks = f"{len(trace.ranks)} of {trace.world_size} ranks"
    size = _size(sum(each.file.stat().st_size for each in trace.ranks.values()))
    line = f"recorded {_count(len(rows), 'step')} of {ranks} at {level} level in {name} ({size})"
    attempts = f"that is the last of {trace.attempts} runs, and {name}@1 names the first"
    say("; ".join(filter(None, [line, _how_it_ended(trace), attempts * (trace.attempts > 1)])))
    if missed:
        say(
            f"warning: --steps {start}:{stop or ''} was never reached: "
            f"the run had steps {first} to {last}"
        )
    elif recording.keep and not any(each.keeps_tensors for each in trace.ranks.values()):
        say("warning: --keep stored no tensor: no recorded module matches, or none fits in 256 MiB")
    if recording.replay:
        say(_replay_findings(trace, name))


def _replay_findings(trace: Trace, name: str) -> str:
    sites = unstable_sites(trace)
    if not sites:
        calls = sum(rank.replays.calls for rank in trace.ranks.values() if rank.replays)
        if not calls:
            return "no op was replayed"
        return (
            f"0 ops disagreed with themselves in {_count(calls, 'replayed call')}; "
            "a rare race may need more steps, or a second run to compare with"
        )
    typed = shlex.quote(name)
    who, them = ("itself", "it") if len(sites) == 1 else ("themselves", "them")
    line = f"{_count(len(sites), 'op')} disagreed with {who}: run `tracetui {typed}` to see {them}"
    if any(op.call for sightings in sites for _, op in sightings):
        line += f", and `tracetui repro {typed} -o repro` for a script"
    return line


def _write_empty(recording: Recording) -> None:
    """So that the comparison which follows in a script says `inconclusive`, and why."""
    header = Header(
        recording.run_id,
        Level[recording.level.upper()],
        first_step=recording.first_step,
        steps=recording.steps,
        only=recording.only,
        started=time.time(),
        version=VERSION,
        stats=recording.stats,
        keep=recording.keep,
        replay=recording.replay,
    )
    claim(Path(recording.path), header, force=False).close(Ending(EndKind.FINISHED))


def _explain_no_step(name: str, reasons: tuple[str, ...] = NO_STEP_REASONS) -> None:
    say(f"no step was recorded in {name}, although the command succeeded. Most likely:")
    for reason in reasons:
        say(f"  - {reason}")


def _how_it_ended(trace: Trace) -> str:
    """Empty when every rank finished as planned."""
    for rank in trace.ranks.values():
        if rank.ending is None:
            return "the recording was cut short"
        if rank.ending.kind is EndKind.RECORDER_FAILED:
            return f"the recorder stopped early ({rank.ending.detail})"
        if rank.ending.kind is EndKind.EXCEPTION:
            return f"the run raised {rank.ending.detail or 'an exception'}"
    return ""


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(size: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} GB"
