"""`tracetui repro TRACE -o DIR`: a standalone script for each op that --replay caught."""

import json
import shlex
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from tracetui.job.traces import Trace, open_trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.replays import UnstableOp
from tracetui.trace.text import clean

from .console import CommandError, Exit, emit, say
from .parsing import Parser, nonempty
from .repro_call import Unrepeatable, script_call

TEMPLATE = Path(__file__).absolute().parent.parent / "templates" / "repro.py"

Catches = list[tuple[RankTrace, UnstableOp]]  # of one op at one place, by each rank

DESCRIPTION = """\
Write a standalone script for each op that 'tracetui record --replay' caught
disagreeing with itself, with its inputs as raw files. A script needs only
torch. It runs the op many times, and exits 1 if the results are not all equal."""

EPILOG = """\
examples:
  tracetui record -o a.trace --replay -- python train.py
  tracetui repro a.trace -o repro
  python repro/repro.py --runs 1000
  python repro/repro.py --deterministic"""


def parse(arguments: Sequence[str]) -> Namespace:
    parser = Parser("tracetui repro", "tracetui repro TRACE -o DIR [--force]", DESCRIPTION, EPILOG)
    add = parser.add_argument
    add("trace", metavar="TRACE", type=nonempty, help="a trace recorded with --replay")
    add("-o", "--output", metavar="DIR", type=nonempty, help="the folder for the scripts")
    add("--force", action="store_true", help="write into a folder that is not empty")
    options = parser.parse(arguments)
    if options.output is None:
        parser.error("name the folder to write with -o DIR")
    if options.output == "-":
        parser.error("scripts and their inputs need a folder, and cannot go to stdout")
    return options


def run(options: Namespace) -> int:
    trace = open_trace(options.trace)
    sites = unstable_sites(trace)
    if not sites:
        raise CommandError(f"{trace.path}: {_why_nothing(trace)}")
    folder = Path(options.output)
    _check_folder(folder, force=options.force)

    scripts: list[Path] = []
    refusals: list[str] = []
    for catches in sites:
        stem = f"repro_{len(scripts) + 1}" if scripts else "repro"
        name = _describe(catches[0][1])
        try:
            files = _first_repeatable(catches, stem)
        except Unrepeatable as error:
            refusals.append(f"no script for {name}: {error}")
            continue
        _write(folder, files)
        scripts.append(folder / f"{stem}.py")
        emit(clean(f"{scripts[-1]}: {name}") + "\n")
    if not scripts:
        others = f" (nor for {len(refusals) - 1:,} more)" if refusals[1:] else ""
        raise CommandError(f"{trace.path}: {refusals[0]}{others}")
    for refusal in refusals:
        say(refusal)
    emit(clean(f"Run: python {shlex.quote(str(scripts[0]))}") + "\n")
    return Exit.OK


def unstable_sites(trace: Trace) -> list[Catches]:
    """The caught ops by place, earliest first. Ranks run the same code, so they share one."""
    found = [
        (rank, op) for rank in trace.ranks.values() if rank.replays for op in rank.replays.unstable
    ]
    sites: dict[tuple[object, ...], Catches] = {}
    for rank, op in sorted(found, key=lambda each: each[1].first_step):
        sites.setdefault((op.op, op.phase, op.model, op.module, op.source), []).append((rank, op))
    return list(sites.values())


def _why_nothing(trace: Trace) -> str:
    ranks = trace.ranks.values()
    if not any(rank.header.replay or rank.replays for rank in ranks):
        return "not recorded with --replay; run 'tracetui record --replay' first"
    calls = sum(rank.replays.calls for rank in ranks if rank.replays)
    if damage := [*trace.damage, *(sentence for rank in ranks for sentence in rank.damage)]:
        return f"what can be read of it names no op that --replay caught. {damage[0]}"
    if not calls:
        return "nothing was caught, as no op was replayed"
    return f"nothing was caught: all {calls:,} replayed op calls agreed with themselves"


def _check_folder(folder: Path, *, force: bool) -> None:
    if folder.is_dir():
        if not force and any(folder.iterdir()):
            raise CommandError(f"{folder} is not empty; use --force to write into it")
    elif folder.exists() or folder.is_symlink():
        raise CommandError(f"{folder} is not a folder")


def _describe(op: UnstableOp) -> str:
    module = f" in {op.module}" if op.module else ""
    return f"{op.op}{module} ({', '.join(filter(None, (op.phase.value, op.source)))})"


def _first_repeatable(catches: Catches, stem: str) -> dict[str, bytes]:
    errors = []
    for rank, op in catches:
        try:
            return _files(rank, op, stem)
        except Unrepeatable as error:
            errors.append(error)
    raise errors[0]


def _files(rank: RankTrace, op: UnstableOp, stem: str) -> dict[str, bytes]:
    if op.call is None:
        raise Unrepeatable(
            "it is a generated kernel, or its inputs were not kept: too large, or not plain data"
        )
    call = script_call(op.call, stem)
    files = {}
    for key, name in call.inputs.items():
        data = rank.tensor(key)
        if data is None:
            raise Unrepeatable(f"one of its inputs is {'damaged' if rank.damage else 'not kept'}")
        files[name] = data
    caught = {
        "module": op.module,
        "phase": op.phase.value,
        "source": op.source,
        "rank": rank.header.rank,
        "step": op.first_step,
        "calls": op.calls,
        "mismatches": op.mismatches,
    }
    files[f"{stem}.json"] = (json.dumps({**call.data, "caught": caught}, indent=1) + "\n").encode()
    files[f"{stem}.py"] = TEMPLATE.read_bytes()
    return files


def _write(folder: Path, files: dict[str, bytes]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # All go first: a link is then not written through, and a failure leaves no old script.
        for name in reversed(files):
            (folder / name).unlink(missing_ok=True)
        for name, data in files.items():
            (folder / name).write_bytes(data)
    except OSError as error:
        raise CommandError(f"cannot write {error.filename or folder}: {error.strerror}") from None
