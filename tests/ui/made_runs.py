"""Small runs of a made-up model, written with the real writer. Unlike samples, they stay."""

import hashlib
from functools import cache
from pathlib import Path

import numpy as np

from tracetui.job.paths import claim
from tracetui.store.writing.writer import StepEnd
from tracetui.trace.digest import digest_bytes
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.trace.records import Kind, Level, Phase, Record, Role, Slot

BLOCKS = 6
STEPS = 6
BAD_STEP, BAD_BLOCK = 2, 1


@cache
def tensor(name, writer=0, shape=(4, 8)):
    return Slot(name, Role.TENSOR, "float32", shape, "cpu", writer=writer)


@cache
def bits(*seed):
    return int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:8], "little")


@cache
def shared(records):
    """The same object for equal records, which the writer then encodes once."""
    return records


@cache
def step_of(number, is_faulty, source="model.py"):
    """Records and digests. In a faulty run, one op's output goes wrong and spreads."""
    records, digests = [], []

    def add(kind, phase, name, module, values, level=Level.STEP, **fields):
        model = None if module is None else "Net"
        records.append(Record(kind, phase, level, name, model, module, **fields))
        digests.extend(values)

    def weight(block, step):
        return bits("weight", block, step, is_faulty and step > BAD_STEP)

    x = bits("batch", number)
    add(Kind.BATCH, Phase.DATA, "batch", None, [x], outputs=(tensor("batch"),))
    for block in range(BLOCKS):
        module, w = f"blocks.{block}", weight(block, number)
        y = bits(x, w, is_faulty and (number, block) == (BAD_STEP, BAD_BLOCK))
        ops = {"level": Level.KERNEL, "nested": True, "outputs": (tensor("output 0"),)}
        taken = (tensor("input 0", 2 if block else 0),)
        add(Kind.INPUT, Phase.FORWARD, "Block", module, [x], Level.LAYER, inputs=taken)
        inputs = (tensor("self", 3 if block else 0), tensor("weight"))
        where = f"{source}:3"
        add(
            Kind.OP, Phase.FORWARD, "aten.mm", module, [x, w, y], inputs=inputs, source=where, **ops
        )
        x, inputs = bits(y), (tensor("self", 1),)
        add(Kind.OP, Phase.FORWARD, "aten.relu", module, [y, x], inputs=inputs, **ops)
        given = {"outputs": (tensor("output 0", 1),), "nested": True}
        add(Kind.OUTPUT, Phase.FORWARD, "Block", module, [x], Level.LAYER, **given)
    loss = np.array([3 / (number + 1) + (is_faulty and number > 3) / 8], np.float32)
    digest = digest_bytes(loss.view(np.uint8))
    add(Kind.LOSS, Phase.FORWARD, "loss", None, [digest], outputs=(tensor("loss", shape=()),))
    for block in range(BLOCKS):
        state = {"outputs": (tensor("parameter"),)}
        add(
            Kind.STATE,
            Phase.OPTIMIZER,
            "weight",
            f"blocks.{block}",
            [weight(block, number + 1)],
            **state,
        )
    return shared(tuple(records)), np.array(digests, np.uint64)


class Run:
    """Trains a step at a time."""

    def __init__(self, name, *, is_faulty=False, source="model.py", settings=None, **header):
        self.path, self._next, self._kind = Path(name), 0, (is_faulty, source)
        header = Header(self.path.name, Level.KERNEL, **header)
        self._writer = claim(self.path, header, force=False)
        self._writer.fingerprint({"torch.version": "2.6.0", **(settings or {})})

    def train(self, steps):
        for number in range(self._next, self._next + steps):
            records, digests = step_of(number, *self._kind)
            self._writer.write(number, Level.KERNEL, records, digests, StepEnd.COMPLETE)
        self._next += steps
        return self

    def finish(self):
        self._writer.close(Ending(EndKind.FINISHED))
        return self.path


def make_pair(steps=STEPS, *, ranks=1, faulty=(0,), **options):
    for rank in range(ranks):
        place = {"rank": rank, "world_size": ranks, "host": f"node{rank // 4}", **options}
        a = Run("a.trace", **place).train(steps).finish()
        b = Run("b.trace", is_faulty=rank in faulty, **place).train(steps).finish()
    return a, b
