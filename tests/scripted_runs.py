"""Traces written by the real writer from a formula, so that a test knows every step's answer."""

import math
import zlib
from dataclasses import dataclass, field

import numpy as np

from tracetui.job.paths import claim
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.store.writing.writer import StepEnd
from tracetui.trace.digest import digest_bytes
from tracetui.trace.metadata import Ending, EndKind, Header
from tracetui.trace.records import Kind, Level, Phase, Record, Role, Slot

LAYERS = ("embed", "blocks.0.attn", "blocks.0.mlp", "blocks.1.attn", "blocks.1.mlp", "head")


def usual_loss(step):
    return 1 + 3 * math.exp(-step / 150) + 0.05 * math.sin(step / 9)


@dataclass
class Script:
    """B parts from A at step `parts`, in the output of layer number `layer`."""

    steps: range = range(12)
    parts: int | None = 4
    layer: int = 3
    layers: tuple = LAYERS
    level: Level = Level.LAYER
    loss_differs: object = ()  # the steps where it does
    losses: object = lambda step: [usual_loss(step)]
    stats: bool = False
    ranks: int = 1
    faulty_ranks: tuple = (0,)
    b_steps: object = None
    b_model: str = "Net"
    b_fingerprint: dict = field(default_factory=dict)

    def compare(self, directory, **options):
        return Comparison(*map(open_trace, self.write(directory)), **options)

    def write(self, directory):
        for side in "ab":
            for rank in range(self.ranks):
                self._write(directory / f"{side}.trace", side == "b", rank)
        return directory / "a.trace", directory / "b.trace"

    def _write(self, path, is_b, rank):
        steps = self.b_steps if is_b and self.b_steps is not None else self.steps
        header = Header(
            str(path), self.level, rank, self.ranks, first_step=steps[0], stats=self.stats
        )
        writer = claim(path, header, force=False)
        writer.fingerprint({"torch.num_threads": 1} | (self.b_fingerprint if is_b else {}))
        layouts = {}
        parts = self.parts if is_b and rank in self.faulty_ranks else None
        for step in steps:
            items = list(self._items(step, parts, self.b_model if is_b else "Net"))
            records = tuple(record for record, _, _ in items)
            digests = np.array([digest for _, digest, _ in items], np.uint64)
            stats = np.array([[norm, 1, 0, 0] for *_, norm in items]) if self.stats else None
            records = layouts.setdefault(records, records)
            writer.write(step, self.level, records, digests, StepEnd.COMPLETE, stats)
        writer.close(Ending(EndKind.FINISHED))

    def _items(self, step, parts, model):
        since = -1 if parts is None else step - parts

        def item(kind, phase, name, module, differs, level=Level.STEP):
            slots = (Slot("value", Role.TENSOR, "float32", (4,), "cpu"),)
            owner = None if module is None else model
            record = Record(kind, phase, level, name, owner, module, outputs=slots)
            digest = zlib.crc32(f"{kind.value} {module} {step} {differs}".encode())
            return record, digest, 1 + differs * 2 * 10.0 ** min(0, since - 8)

        yield item(Kind.BATCH, Phase.DATA, "batch", None, False)
        for at, layer in enumerate(self.layers if self.level > Level.STEP else ()):
            differs = since > 0 or (since == 0 and at >= self.layer)
            yield item(Kind.OUTPUT, Phase.FORWARD, "Linear", layer, differs, Level.LAYER)
        for loss in self.losses(step):
            if since >= 0 and step in self.loss_differs:
                loss += min(0.5, 1e-6 * 1.08 ** min(since, 400))
            slots = (Slot("loss", Role.TENSOR, "float32", (), "cpu"),)
            record = Record(Kind.LOSS, Phase.FORWARD, Level.STEP, "loss", outputs=slots)
            yield record, digest_bytes(np.array([loss], np.float32).view(np.uint8)), loss
        for kind in (Kind.GRADIENT, Kind.STATE):
            for at, layer in enumerate(self.layers):
                differs = since > 0 or (since == 0 and at <= self.layer)
                yield item(kind, Phase.OPTIMIZER, "weight", layer, differs)
