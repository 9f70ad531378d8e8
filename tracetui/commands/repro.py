"""`tracetui repro TRACE -o DIR`: a standalone script for each op that --replay caught."""

import json
import os
import re
import shlex
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracetui.job.traces import Trace, open_trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import TensorKey, UnstableOp
from tracetui.trace.text import clean

from .console import CommandError, Exit, emit, say
from .parsing import Parser, path_name

TEMPLATE = Path(__file__).absolute().parent.parent / "templates" / "repro.py"
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_OP = rf"{_NAME}\.{_NAME}\.(?!__){_NAME}"
_DEVICE = r"[a-z_]+(:[0-9]{1,3})?"
_OPS_THAT_OPEN_FILES = frozenset({"from_file", "save"})
_MOST_THREADS = 4096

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
    add("trace", metavar="TRACE", type=path_name, help="a trace recorded with --replay")
    add("-o", "--output", metavar="DIR", type=path_name, help="the folder for the scripts")
    add("--force", action="store_true", help="write into a folder that is not empty")
    options = parser.parse(arguments)
    if options.output is None:
        parser.error("name the folder to write with -o DIR")
    if options.output == "-":
        parser.error("scripts and their inputs need a folder, and cannot go to stdout")
    return options


def run(options: Namespace) -> int:
    trainings = open_trace(options.trace).each_training
    trace = next(filter(unstable_sites, trainings), trainings[-1])
    if not (sites := unstable_sites(trace)):
        raise CommandError(f"{trace.path}: {_why_nothing(trace)}")
    folder = Path(options.output)
    if not folder.is_dir() and os.path.lexists(folder):
        raise CommandError(f"{folder} is not a folder")
    if folder.is_dir() and not options.force and any(folder.iterdir()):
        raise CommandError(f"{folder} is not empty; use --force to write into it")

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
    ranks = trace.ranks.values()
    found = [(rank, op) for rank in ranks if rank.replays for op in rank.replays.unstable]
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
    arguments = _Arguments(stem)
    call = _checked_call(op.call, arguments)
    files = {}
    for key, name in arguments.inputs.items():
        if (data := rank.tensor(key)) is None:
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
    files[f"{stem}.json"] = (json.dumps({**call, "caught": caught}, indent=1) + "\n").encode()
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


class Unrepeatable(Exception):
    """No script can be written for an op. The message says why."""


def _checked_call(call: dict[str, Any], arguments: "_Arguments") -> dict[str, Any]:
    """The recorded call, rewritten for the script. A trace is untrusted input."""
    threads = _typed(call.get("threads"), int, "thread count")
    if not 1 <= threads <= _MOST_THREADS:
        raise _malformed("thread count")
    return {
        "op": _op(call.get("op")),
        "args": arguments.checked(_typed(call.get("args"), list, "argument list")),
        "kwargs": {
            _matching(name, _NAME, "keyword"): arguments.checked(value)
            for name, value in _typed(call.get("kwargs"), dict, "keyword list").items()
        },
        "threads": threads,
        "torch": _typed(call.get("torch"), str, "PyTorch version"),
        "seeded": _typed(call.get("seeded"), bool, "seeding flag"),
        "scratch": _counts(call.get("scratch"), "list of scratch results"),
    }


def _op(value: object) -> str:
    name = _matching(value, _OP, "op name")
    namespace, op, _ = name.split(".")
    if namespace != "aten":
        raise Unrepeatable("it is not an ATen op, so torch alone cannot run it")
    if op in _OPS_THAT_OPEN_FILES:
        raise Unrepeatable("it would open a file that the trace names")
    return name


class _Arguments:
    def __init__(self, stem: str) -> None:
        self._stem = stem
        self.inputs: dict[TensorKey, str] = {}  # the name of each tensor's file

    def checked(self, value: object) -> object:
        if isinstance(value, list):
            return [self.checked(each) for each in value]
        if not isinstance(value, dict):
            return value
        if len(value) != 1:
            raise _malformed("argument")
        ((kind, content),) = value.items()
        if kind in ("tensor", "empty"):
            return {kind: self._tensor(_typed(content, dict, "tensor"), is_kept=kind == "tensor")}
        if kind == "torch":
            return {kind: _matching(content, _NAME, "dtype or layout")}
        if kind == "device":
            return {kind: _matching(content, _DEVICE, "device")}
        if kind == "complex":
            parts = _typed(content, list, "complex number")
            if len(parts) == 2 and all(type(part) in (int, float) for part in parts):
                return {kind: parts}
        raise _malformed("argument")

    def _tensor(self, tensor: dict[str, Any], *, is_kept: bool) -> dict[str, Any]:
        dtype = _matching(tensor.get("dtype"), _NAME, "dtype")
        shape = _counts(tensor.get("shape"), "shape")
        strides = _counts(tensor.get("strides"), "list of strides")
        if len(strides) != len(shape):
            raise _malformed("list of strides")
        device = _matching(tensor.get("device"), _DEVICE, "device")
        checked = {"dtype": dtype, "shape": shape, "strides": strides, "device": device}
        if is_kept:
            digest = int(_matching(tensor.get("digest"), "[0-9a-f]{16}", "digest"), 16)
            unused = f"{self._stem}.input{len(self.inputs)}.bin"
            checked["file"] = self.inputs.setdefault(TensorKey(digest, dtype, tuple(shape)), unused)
        return checked


def _typed(value: object, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise _malformed(what)
    return value


def _matching(value: object, pattern: str, what: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise _malformed(what)
    return value


def _counts(value: object, what: str) -> list[int]:
    counts: list[int] = _typed(value, list, what)
    if not all(type(each) is int and 0 <= each < 1 << 63 for each in counts):
        raise _malformed(what)
    return counts


def _malformed(what: str) -> Unrepeatable:
    return Unrepeatable(f"its recorded call has a malformed {what}")
