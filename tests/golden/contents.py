"""All that a trace holds, in few enough bytes to keep beside a golden trace."""

import hashlib
import json
from dataclasses import astuple

import numpy as np

from tracetui.job.traces import open_trace
from tracetui.trace.metadata import TensorKey

RECORD_FIELDS = ("kind", "phase", "level", "name", "model", "module", "caller", "source")
SLOT_FIELDS = ("name", "role", "dtype", "shape", "device", "strides", "text", "writer", "seen")


def contents(path):
    trace = open_trace(path).ranks[0]
    trace.verify()
    return {
        "damage": trace.damage,
        "ending": trace.ending.kind.value,
        "window": list(trace.header.steps),
        "fingerprint": trace.fingerprint,
        "replayed": trace.replays.calls,
        "steps": [_step(trace, step) for step in _steps(trace)],
    }


def job_contents(path):
    """For the runs of record_jobs.py: several ranks, or no orderly end."""
    ranks = open_trace(path).ranks.values()
    for rank in ranks:
        rank.verify()
    found = [
        {
            "damage": rank.damage,
            "guarantee": rank.header.guarantee,
            "ending": rank.ending and astuple(rank.ending),
            "whereabouts": rank.last_position and astuple(rank.last_position),
            **({} if rank.header.jitter is None else {"jitter": rank.header.jitter}),
            "complete": rank.index["complete"].tolist(),
            "steps": [_step(rank, step) | _sharing(step) for step in _steps(rank)],
        }
        for rank in ranks
    ]
    return json.loads(json.dumps(found))


def _steps(trace):
    steps = [trace.read(number) for number in trace.index["step"].tolist()]
    return [*steps, closing] if (closing := trace.closing()) else steps


def _sharing(step):
    placements = {slot.placement for record in step.records for slot in record.outputs} - {None}
    boxes = (each[:3] if each.start is None else each for each in placements)
    return {
        "kinds": " ".join(sorted({record.kind.value for record in step.records})),
        "placements": " ".join(sorted(json.dumps(each) for each in boxes)),
    }


def _step(trace, step):
    slots = [slot for record in step.records for slot in (*record.inputs, *record.outputs)]
    structure = [
        [
            [getattr(record, name) for name in (*RECORD_FIELDS, "nested", "live")]
            for record in step.records
        ],
        [[getattr(slot, name) for name in SLOT_FIELDS] for slot in slots],
    ]
    keys = (
        TensorKey(digest, slot.dtype, slot.shape)
        for slot, digest in zip(slots, step.digests.tolist(), strict=True)
    )
    parts = {
        "structure": json.dumps(structure).encode(),
        "digests": step.digests.tobytes(),
        "stats": json.dumps(None if step.stats is None else step.stats.tolist()).encode(),
        "kept": b"".join(trace.tensor(key) or b"" for key in keys),
    }
    if step.sketches is not None:  # from version 2 on, as are flat pieces
        found = filter(None, map(step.sketch, range(len(slots))))
        rows = (
            np.hstack(
                [*astuple(each)[:-3], each.share or 0, each.is_partial + 2 * each.is_weighted]
            )
            for each in found
        )
        parts["sketches"] = step.sketches.numbers.astype(bool).tobytes() + b"".join(
            map(bytes, rows)
        )
    if pieces := [s.placement for s in slots if s.placement and s.placement.start is not None]:
        parts["pieces"] = json.dumps(pieces).encode()
    hashes = {name: hashlib.sha256(data).hexdigest()[:16] for name, data in parts.items()}
    return {"number": step.number, "records": len(step.records), **hashes}
