"""Run an op on copies of its inputs first, then compare the real result with that one."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from tracetui.comparison.step.unwritten import LEAVE_ROWS
from tracetui.trace.metadata import Replays, UnstableOp
from tracetui.trace.records import Phase
from tracetui.trace.vocabulary import REPLAY_DIFFERS, SlotName

from ..buffer.records import OpenRecord, text_slot
from ..buffer.step_buffer import StepBuffer
from ..fingerprint import context
from ..fingerprint.machine import is_capturing_graph
from ..interruptions import pass_on_interruption
from ..output.keeper import Keeper
from ..output.sink import Sink
from ..tensors.leaves import tensors_in
from ..tensors.op_facts import Named, OpFacts, outputs_of
from .arguments import can_copy, copy_of, recipe, same_bits

MOST_UNSTABLE = 200
MOST_SKIPPED = 100

CallSite = tuple[str, Phase, str | None, str | None, str | None]  # as `UnstableOp` begins


@dataclass
class FirstRun:
    """An op's run on copies of its arguments."""

    op: Any
    positional: int
    arguments: Named  # as they were before either run
    outputs: dict[str, torch.Tensor]
    generators: list[torch.Generator]
    drawn: object  # the digest of their states afterwards


class Replayer:
    """Counts the replayed calls of each op and source line, and those that disagreed."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._keeper = Keeper(sink, "--replay")
        self._calls: Counter[CallSite] = Counter()
        self._unstable: dict[CallSite, UnstableOp] = {}
        self._unwritten: dict[int, CallSite] = {}  # by record id: first mismatches not yet written
        self._skipped: set[str] = set()

    def skip(self, name: str) -> None:
        if len(self._skipped) < MOST_SKIPPED:
            self._skipped.add(name)

    def run_on_copies(
        self, op: Any, run: Callable[..., Any], facts: OpFacts, arguments: Named, positional: int
    ) -> FirstRun | None:
        """Run it on copies. None if it is not run twice. `op` is None for a generated kernel."""
        generators = _generators(facts, arguments)
        if facts.reads_nothing or generators is None or is_capturing_graph():
            return None
        if facts.name in LEAVE_ROWS:  # two results would differ in those
            return None
        if not ((op is None or _is_pure(facts)) and all(map(can_copy, tensors_in(arguments)))):
            return None

        states = [generator.get_state() for generator in generators]
        try:
            before = copy_of(arguments) if facts.written else arguments
            copies = copy_of(arguments)
            result = run([value for _, value in copies[:positional]], dict(copies[positional:]))
            drawn = context.generator_state(SlotName.RNG, generators).digest
        except Exception as error:  # out of memory, or one that the real op is about to raise
            pass_on_interruption(error)
            return None
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
        outputs = {name: tensor for name, tensor, _ in outputs_of(facts, copies, result)}
        return FirstRun(op, positional, before, outputs, generators, drawn)

    def check(
        self, first: FirstRun, record: OpenRecord, facts: OpFacts, arguments: Named, result: Any
    ) -> None:
        """Compare the real result with the first run's, and mark the record if they differ."""
        # Holes in a result are compared too: the copy had the same leftover bytes.
        pairs = [
            (name, real, first.outputs[name])
            for name, real, is_scratch in outputs_of(facts, arguments, result)
            if name in first.outputs and not is_scratch and can_copy(real)
        ]
        # Another thread may have drawn from the generator in between.
        if context.generator_state(SlotName.RNG, first.generators).digest != first.drawn:
            return
        if not pairs:
            if first.outputs:
                self.skip(facts.name)
            return
        site = record.name, record.phase, record.model, record.module, record.source
        self._calls[site] += 1
        unequal = next((pair for pair in pairs if not same_bits(pair[1], pair[2])), None)
        if unequal is None:
            return
        name, real, again = unequal
        record.outputs.append(text_slot(SlotName.REPLAY, REPLAY_DIFFERS))
        if (known := self._unstable.get(site)) is not None:
            self._unstable[site] = replace(known, mismatches=known.mismatches + 1)
        elif len(self._unstable) < MOST_UNSTABLE:
            call = None
            if first.op is not None:
                call = recipe(first.op, facts, first.arguments, first.positional, self._keeper)
            ours, theirs = self._keeper.keep(real), self._keeper.keep(again)
            results = (ours, theirs) if ours and theirs else None
            self._unstable[site] = UnstableOp(*site, 0, 1, 0, name, results, call)
            self._unwritten[record.id] = site

    def report(self, step: int, part: StepBuffer) -> None:
        """Update the findings as a step is written: only then are step and phase final."""
        for record_id, site in list(self._unwritten.items()):
            if (position := part.position(record_id)) is not None:
                del self._unwritten[record_id]
                phase = part.sites[position].phase
                self._unstable[site] = replace(self._unstable[site], first_step=step, phase=phase)
        open_sites = set(self._unwritten.values())
        unstable = tuple(
            replace(each, calls=self._calls[site])
            for site, each in self._unstable.items()
            if site not in open_sites
        )
        self._sink.replays = Replays(self._calls.total(), unstable, tuple(sorted(self._skipped)))


def _is_pure(facts: OpFacts) -> bool:
    """Whether it may run twice. Outside ATen, it may be a collective or have hidden effects."""
    name = facts.name
    return name.startswith("aten.") and not name.startswith(("aten._assert", "aten._print"))


def _generators(facts: OpFacts, arguments: Named) -> list[torch.Generator] | None:
    """The generators that the op may draw from, or None if one cannot be rewound.

    No other is touched: rewinding it would undo what another thread has drawn.
    """
    given = dict(arguments)
    if not facts.is_random or ("dropout_p" in facts.arguments and not given.get("dropout_p")):
        return []
    if isinstance(given.get("generator"), torch.Generator):
        return [given["generator"]]
    devices = {tensor.device for tensor in tensors_in(arguments)}
    if given.get("device") is not None:
        devices.add(torch.device(given["device"]))
    generators = []
    for device in devices or {torch.device("cpu")}:
        if device.type == "cpu":
            generators.append(torch.default_generator)
        elif device.type == "cuda" and torch.cuda.default_generators:
            index = torch.cuda.current_device() if device.index is None else device.index
            generators.append(torch.cuda.default_generators[index])
        else:
            return None
    return generators
