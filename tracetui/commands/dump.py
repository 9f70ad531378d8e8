"""`tracetui dump TRACE`: everything a trace holds, as JSON lines."""

import json
import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import count, islice, repeat

from tracetui.comparison.shared_steps import held_by
from tracetui.job.masked import shown_text
from tracetui.job.traces import Trace, open_trace
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.digest import recover
from tracetui.trace.metadata import Setting, TensorKey, UnstableOp
from tracetui.trace.records import STATISTICS, Record, Role, Slot, Step, number_in
from tracetui.trace.selections import Window
from tracetui.trace.sketch import Sketch
from tracetui.trace.vocabulary import ValueType

from .console import Exit, emit, say
from .parsing import Parser, path_name, window

JsonLine = dict[str, object]

LINES_PER_WRITE = 256

DESCRIPTION = """\
Print a trace as JSON lines. For each rank: the header, the fingerprint, the
caveats, every record in execution order, what --replay found, the whereabouts
of a run that broke off, and the ending; "type" says which. If the command
trained more than once, "training" numbers them from 1.
If a part of the trace is lost, the rest is printed and the exit code is 3."""

EPILOG = """\
examples:
  tracetui dump a.trace | head -2
  tracetui dump a.trace --steps 3 | jq 'select(.module == "blocks.1.attn")'
  tracetui dump a.trace | jq 'select(.kind == "loss") | .outputs[0].value'"""


def parse(arguments: Sequence[str]) -> Namespace:
    parser = Parser("tracetui dump", "tracetui dump TRACE [--steps FROM:TO]", DESCRIPTION, EPILOG)
    add = parser.add_argument
    add("trace", metavar="TRACE", type=path_name, help="a file, or a folder of ranks")
    add("--steps", metavar="FROM:TO", type=window, help="print these steps only; TO is left out")
    return parser.parse(arguments)


def run(options: Namespace) -> int:
    trainings = open_trace(options.trace).each_training
    lines = (
        line | {"training": number} if trainings[1:] else line
        for number, trace in enumerate(trainings, 1)
        for rank in trace.ranks.values()
        for line in _lines(rank, options.steps)
    )
    while batch := list(islice(lines, LINES_PER_WRITE)):
        if not emit("".join(json.dumps(line, allow_nan=False) + "\n" for line in batch)):
            return Exit.PIPE_CLOSED
    is_whole = [_say_what_is_lost(trace, options.steps) for trace in trainings]
    return Exit.OK if all(is_whole) else Exit.INCONCLUSIVE


def _say_what_is_lost(trace: Trace, steps: Window | None) -> bool:
    """Return whether the trace is whole."""
    problems = list(trace.damage)
    if len(trace.ranks) < trace.world_size:
        problems.append(f"{trace.path} holds {len(trace.ranks)} of {trace.world_size} ranks.")
    for number, rank in trace.ranks.items():
        where = trace.path if trace.world_size == 1 else f"{trace.path}, rank {number}"
        problems += [f"{where}: {sentence}" for sentence in rank.damage]
        if rank.ending is None and not rank.damage:
            unended = "The trace has no ending: its run was killed or still goes on."
            problems.append(f"{where}: {unended}")
    for problem in problems:
        say(problem)
    if steps and not any(len(held_by(r, steps).rows) for r in trace.ranks.values()):
        say(f"{trace.path} holds none of the steps that --steps names")
    return not problems


def _lines(trace: RankTrace, steps: Window | None) -> Iterator[JsonLine]:
    rank = trace.header.rank
    header = {**asdict(trace.header), "level": trace.header.level.label}
    yield {"type": "header", "rank": rank, **header, "started": _strict(trace.header.started)}
    yield {"type": "fingerprint", "rank": rank, "settings": _strict(dict(trace.fingerprint))}
    for caveat in trace.caveats:
        yield {"type": "caveat", "rank": rank, "kind": caveat.kind.value, "text": caveat.text}
    for number in map(int, held_by(trace, steps).steps):
        if step := trace.get(number):
            yield from _records(trace, step)
    if steps is None and (closing := trace.closing()):
        for line in _records(trace, closing):
            del line["step"], line["complete"]
            yield line | {"type": "closing"}
    if replays := trace.replays:
        found = {"calls": replays.calls, "unstable": [_unstable(op) for op in replays.unstable]}
        yield {"type": "replays", "rank": rank, **found, "skipped": replays.skipped}
    if place := trace.last_position:
        yield {"type": "whereabouts", "rank": rank, **asdict(place), "phase": place.phase.value}
    if ending := trace.ending:
        yield {"type": "ending", "rank": rank, "kind": ending.kind.value, "detail": ending.detail}


def _records(trace: RankTrace, step: Step) -> Iterator[JsonLine]:
    stats = repeat(None) if step.stats is None else (row.tolist() for row in step.stats)
    values = zip(map(int, step.digests), stats, map(step.sketch, count()), strict=False)
    for record in step.records:
        yield {
            "type": "record",
            "rank": trace.header.rank,
            "step": step.number,
            "complete": step.complete,
            "phase": record.phase.value,
            "kind": record.kind.value,
            "name": record.name,
            "model": record.model,
            "module": record.module,
            "source": record.source,
            "inputs": [_slot(trace, slot, *next(values)) for slot in _shown_inputs(record)],
            "outputs": [_slot(trace, slot, *next(values)) for slot in record.outputs],
            "kernels": [kernel._asdict() for kernel in record.kernels],
        }


def _shown_inputs(record: Record) -> Iterator[Slot]:
    return (s._replace(text=shown_text(record, s)) if s.text else s for s in record.inputs)


def _slot(
    trace: RankTrace, slot: Slot, digest: int, stats: list[float] | None, sketch: Sketch | None
) -> JsonLine:
    is_tensor = slot.role is not Role.VALUE
    line: JsonLine = {
        "name": slot.name,
        "role": slot.role.value,
        "dtype": slot.dtype,
        "shape": slot.shape if is_tensor else None,
        "device": slot.device if is_tensor else None,
        "digest": None if slot.role is Role.UNREAD else f"0x{digest:016x}",
    }
    if slot.role is not Role.UNREAD and (value := _value(slot, digest)) is not None:
        line["value"] = _strict(value)
    if slot.placement:
        line["placement"] = placement = slot.placement._asdict()
        if slot.placement.start is None:
            del placement["box"], placement["start"]
    if stats and not all(map(math.isnan, stats)):
        line["stats"] = dict(zip(STATISTICS, map(_strict, stats), strict=True))
    if sketch:
        margins = {"columns": sketch.columns, "rows": sketch.rows}
        pairs = {name: margin.view(float).tolist() for name, margin in margins.items()}
        line["sketch"] = _strict({**vars(sketch), **pairs})
    if trace.keeps_tensors and slot.role in (Role.TENSOR, Role.HELD):
        line["kept"] = trace.keeps(TensorKey(digest, slot.dtype, slot.shape))
    return line


def _unstable(op: UnstableOp) -> JsonLine:
    results = op.results and [
        {**key._asdict(), "digest": f"0x{key.digest:016x}"} for key in op.results
    ]
    return {**vars(op), "phase": op.phase.value, "results": results, "call": _strict(op.call)}


def _value(slot: Slot, digest: int) -> Setting:
    if slot.role is not Role.VALUE:
        return recover(digest, slot.dtype, slot.shape)
    return slot.text if slot.dtype == ValueType.TEXT else number_in(slot, digest)


def _strict(value: object) -> object:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_strict(each) for each in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
