"""Large made-up runs, written with the real writer: the input of the scale benchmarks.

Each maker returns a run `a`, an `equal` one and a `diverged` one, and keeps them for next time.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracetui.job.files import rank_path
from tracetui.store.writing.writer import StepEnd, TraceWriter
from tracetui.trace.digest import digest_bytes
from tracetui.trace.metadata import Ending, EndKind, Fingerprint, Header
from tracetui.trace.records import STATE_KINDS, Kind, Level, Phase, Placement, Record, Role, Slot
from tracetui.trace.selections import format_ranks

MODEL = "GPT"
OWNERS = ("tokens", "blocks.0.attn", "blocks.0.mlp", "blocks.1.attn", "blocks.1.mlp", "head")
OPS = ("aten.addmm", "aten.mul", "aten.add", "aten.bmm", "aten.native_layer_norm")
OPS_A_MODULE = 23
DIGESTS_AT_ONCE = 1 << 18
SHAPE = (256, 256)


class Runs(NamedTuple):
    a: Path
    equal: Path
    diverged: Path
    step: int  # where `diverged` parts from `a`
    rank: int


def many_ranks(directory: Path, scale: float = 1.0) -> Runs:
    """1,024 ranks by 1,000 steps of 40 digests. One rank's gradient goes wrong."""
    world, steps = max(round(1024 * scale), 2), 1000
    plan = _Plan(_step_records(world), steps, world, Level.STEP, Kind.LOCAL_GRADIENT)
    return _make(directory / f"ranks-{world}", plan)


def many_steps(directory: Path, scale: float = 1.0) -> Runs:
    """1,000,000 steps of 40 digests. One gradient goes wrong."""
    steps = max(round(1_000_000 * scale), 10)
    plan = _Plan(_step_records(1), steps, 1, Level.STEP, Kind.GRADIENT)
    return _make(directory / f"steps-{steps}", plan)


def many_kernels(directory: Path, scale: float = 1.0) -> Runs:
    """10,000,000 records at kernel level, 10,000 a step. One op's result goes wrong."""
    steps = max(round(1000 * scale), 5)
    around = _step_records(1)
    loss = next(at for at, record in enumerate(around) if record.kind is Kind.LOSS)
    records = (*around[:loss], *_forward(10_000 - len(around)), *around[loss:])
    return _make(directory / f"kernels-{steps}", _Plan(records, steps, 1, Level.KERNEL, Kind.OP))


def _tensor(name: str, shape: tuple[int, ...] = SHAPE, **fields: object) -> Slot:
    return Slot(name, Role.TENSOR, "float32", shape, "cuda")._replace(**fields)


def _step_records(world: int) -> tuple[Record, ...]:
    def record(kind: Kind, phase: Phase, name: str, module: str | None = None, **slots) -> Record:
        return Record(kind, phase, Level.STEP, name, module and MODEL, module, **slots)

    def values(dtype: str, *names: str) -> tuple[Slot, ...]:
        return tuple(Slot(name, Role.VALUE, dtype) for name in names)

    def each_weight(kind: Kind, phase: Phase, *outputs: Slot) -> list[Record]:
        return [record(kind, phase, "weight", owner, outputs=outputs) for owner in OWNERS]

    replica = Placement(SHAPE, (0, 0), format_ranks(range(world))) if world > 1 else None
    batch = tuple(_tensor(f"batch[{at}]", (8, 128), dtype="int64") for at in range(3))
    moments = ("exp_avg", "exp_avg_sq") if replica else ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    local = each_weight(Kind.LOCAL_GRADIENT, Phase.BACKWARD, _tensor("gradient"))
    return (
        record(Kind.CONTEXT, Phase.DATA, "rng", inputs=values("hash", "torch", "python", "numpy")),
        record(Kind.CONTEXT, Phase.DATA, "settings", inputs=values("int", "torch.num_threads")),
        record(Kind.BATCH, Phase.DATA, "batch", outputs=batch),
        record(Kind.LOSS, Phase.FORWARD, "loss", outputs=(_tensor("loss", ()),)),
        *(local if replica else ()),
        record(Kind.CONTEXT, Phase.OPTIMIZER, "AdamW group 0", inputs=values("float", "lr", "eps")),
        *each_weight(Kind.GRADIENT, Phase.OPTIMIZER, _tensor("gradient")),
        *each_weight(Kind.STATE, Phase.OPTIMIZER, _tensor("parameter", placement=replica)),
        *each_weight(
            Kind.OPTIMIZER_STATE,
            Phase.OPTIMIZER,
            *(_tensor(name, placement=replica) for name in moments),
        ),
    )


def _forward(count: int) -> Iterator[Record]:
    """Modules of ops, each of which takes the result before it."""
    for at in range(count):
        block, place = divmod(at, OPS_A_MODULE + 2)
        where = MODEL, f"blocks.{block // 4}.{('norm1', 'attn', 'norm2', 'mlp')[block % 4]}"
        if place == 0:
            taken = (_tensor("input 0", writer=2 if at else 0),)
            yield Record(Kind.INPUT, Phase.FORWARD, Level.LAYER, "Part", *where, inputs=taken)
        elif place > OPS_A_MODULE:
            given = (_tensor("output 0", writer=1),)
            yield Record(Kind.OUTPUT, Phase.FORWARD, Level.LAYER, "Part", *where, outputs=given)
        else:
            yield Record(
                *(Kind.OP, Phase.FORWARD, Level.KERNEL, OPS[place % len(OPS)], *where),
                source=f"model.py:{40 + place}",
                nested=True,
                inputs=(_tensor("input 0", writer=1 if place > 1 else 0), _tensor("input 1")),
                outputs=(_tensor("output 0"),),
            )


class _Plan:
    def __init__(
        self, records: tuple[Record, ...], steps: int, world: int, level: Level, faulty: Kind
    ) -> None:
        self.records, self.steps, self.world, self.level = records, steps, world, level
        self.bad_step, self.bad_rank = steps * 4 // 5, world * 2 // 3
        slots = [(record, slot) for record in records for slot in record.inputs + record.outputs]

        def where(test: Callable[[Record, Slot], object]) -> NDArray[np.intp]:
            return np.array([at for at, pair in enumerate(slots) if test(*pair)], np.intp)

        self.width = len(slots)
        self.loss = where(lambda record, _: record.kind is Kind.LOSS)[0]
        self.settings = where(lambda _, slot: slot.dtype in ("int", "float"))
        self.shared = where(lambda record, _: record.phase is Phase.OPTIMIZER)
        self.state = where(lambda record, _: record.kind in STATE_KINDS)
        self.linked = where(lambda _, slot: slot.writer)
        self.sources = np.arange(self.width)
        for at in self.linked:
            self.sources[at] = self.sources[at - slots[at][1].writer]
        self.computed = where(lambda record, _: record.kind not in (Kind.CONTEXT, Kind.BATCH))
        suspects = where(lambda record, slot: record.kind is faulty and slot in record.outputs)
        self.fault = suspects[len(suspects) // 2]
        starting = (each._replace(phase=Phase.INIT) for each in records if each.kind in STATE_KINDS)
        self.first_records = (*starting, *records)

    def digests(self, rank: int, steps: range, *, diverges: bool) -> NDArray[np.uint64]:
        def noise(*seed: int, width: int) -> NDArray[np.uint64]:
            return np.random.SFC64([steps.start, *seed]).random_raw((len(steps), width))

        rows = noise(0, rank, width=self.width)
        rows[:, self.shared] = noise(1, width=len(self.shared))
        rows[:, self.settings] = [8, *np.array([3e-4, 1e-8]).view(np.uint64)]
        numbers = np.array(steps)
        loss = 1.5 + 5 / (1 + numbers * 20 / self.steps) + rows[:, self.loss] / 2.0**67
        if diverges:
            spoiled = np.zeros(rows.shape, bool)
            spoiled[np.ix_(numbers > self.bad_step, self.computed)] = True
            is_reached = self.computed >= self.fault if rank == self.bad_rank else False
            reached = self.computed[is_reached | np.isin(self.computed, self.shared)]
            spoiled[np.ix_(numbers == self.bad_step, reached)] = True
            rows[spoiled] *= np.uint64(3)
            drift = 1e-6 * 1e5 ** ((numbers - self.bad_step) / (self.steps - self.bad_step))
            loss += spoiled[:, self.loss] * drift
        one = np.uint64(digest_bytes(np.ones(1, np.uint32).view(np.uint8)))
        rows[:, self.loss] = loss.astype(np.float32).view(np.uint32) * one
        return rows[:, self.sources] if len(self.linked) else rows


def _make(folder: Path, plan: _Plan) -> Runs:
    a, equal, diverged = (folder / f"{name}.trace" for name in Runs._fields[:3])
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        started = time.process_time()
        for path in partial / a.name, partial / diverged.name:
            for rank in range(plan.world):
                file = rank_path(path, rank) if plan.world > 1 else path
                file.parent.mkdir(exist_ok=True)
                _write(file, plan, rank, diverges=path.name == diverged.name)
        cost = (time.process_time() - started) / (2 * plan.world * plan.steps)
        print(f"made {folder}: the writer took {cost * 1e6:,.0f} µs of CPU a step", flush=True)
        copy = shutil.copytree if plan.world > 1 else shutil.copy
        copy(partial / a.name, partial / equal.name)
        partial.rename(folder)
    return Runs(a, equal, diverged, plan.bad_step, plan.bad_rank)


def _write(file: Path, plan: _Plan, rank: int, *, diverges: bool) -> None:
    host = f"node{rank // 8:03}"
    writer = TraceWriter(file, Header("job", plan.level, rank, plan.world, host=host))
    writer.fingerprint(_fingerprint())
    stride = max(DIGESTS_AT_ONCE // plan.width, 1)
    for start in range(0, plan.steps, stride):
        steps = range(start, min(start + stride, plan.steps))
        for number, row in zip(steps, plan.digests(rank, steps, diverges=diverges), strict=True):
            if number:
                writer.write(number, plan.level, plan.records, row, StepEnd.COMPLETE)
            else:
                starting = np.arange(1, len(plan.state) + 1, dtype=np.uint64)
                row = np.concatenate([starting, row])
                writer.write(number, plan.level, plan.first_records, row, StepEnd.COMPLETE)
    writer.close(Ending(EndKind.FINISHED))


def _fingerprint() -> Fingerprint:
    """As large as that of an environment with many packages."""
    return {f"package.library-{at}": f"{at % 7}.{at % 31}.{at % 3}" for at in range(400)}
