"""Rehearse an op on copies of its inputs, then hold the real result against the rehearsal's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from tracetui.trace.replays import REPLAY_SLOT, Replays, UnstableOp

from ..buffer.columns import RecordColumns
from ..buffer.records import OpenRecord, value_slot
from ..fingerprint import context
from ..interruptions import pass_on_interruption
from ..output.keeping import Keeper
from ..output.sink import Sink
from ..probes.ops.op_facts import OpFacts
from ..tensors.leaves import tensors_in
from .copies import can_copy, copy_of, same_bits
from .recipe import recipe

MOST_UNSTABLE = 200
MOST_SKIPPED = 100

Named = list[tuple[str, Any]]
Site = tuple[object, ...]
Outputs = Callable[[OpFacts, Named, Any], list[tuple[str, torch.Tensor, bool]]]


@dataclass
class Rehearsal:
    op: Any
    positional: int
    arguments: Named  # as they were before either run
    outputs: dict[str, torch.Tensor]
    generators: list[torch.Generator]
    drawn: object  # the digest of their states afterwards


class Replayer:
    def __init__(self, sink: Sink, outputs_of: Outputs) -> None:
        self._sink = sink
        self._outputs_of = outputs_of
        self._keeper = Keeper(sink, "--replay")
        self._calls: dict[Site, int] = {}
        self._unstable: dict[Site, UnstableOp] = {}
        self._unnumbered: dict[int, Site] = {}  # by record id: first mismatches not yet written
        self._skipped: set[str] = set()

    def skip(self, name: str) -> None:
        if len(self._skipped) < MOST_SKIPPED:
            self._skipped.add(name)

    def rehearse(
        self, op: Any, run: Callable[..., Any], facts: OpFacts, arguments: Named, positional: int
    ) -> Rehearsal | None:
        """None for an op that is not run twice. `op` is None for a generated kernel."""
        names, values = [name for name, _ in arguments], [value for _, value in arguments]
        generators = _generators(facts, arguments)
        if facts.reads_nothing or generators is None or context.is_capturing_graph():
            return None
        if not ((op is None or _is_pure(facts)) and all(map(can_copy, tensors_in(values)))):
            return None

        states = [generator.get_state() for generator in generators]
        try:
            before = copy_of(values) if facts.written else values
            copies = list(zip(names, copy_of(values), strict=True))
            result = run([value for _, value in copies[:positional]], dict(copies[positional:]))
            drawn = context.generator_state("rng", generators).digest
        except Exception as error:  # out of memory, or one that the real op is about to raise
            pass_on_interruption(error)
            return None
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
        outputs = {name: tensor for name, tensor, _ in self._outputs_of(facts, copies, result)}
        return Rehearsal(
            op, positional, list(zip(names, before, strict=True)), outputs, generators, drawn
        )

    def check(
        self,
        rehearsal: Rehearsal,
        record: OpenRecord,
        facts: OpFacts,
        arguments: Named,
        result: Any,
    ) -> None:
        # Holes in a result are compared too: the copy had the same leftover bytes.
        pairs = [
            (name, real, rehearsal.outputs[name])
            for name, real, is_scratch in self._outputs_of(facts, arguments, result)
            if name in rehearsal.outputs and not is_scratch and can_copy(real)
        ]
        # Another thread may have drawn from the generator in between.
        if context.generator_state("rng", rehearsal.generators).digest != rehearsal.drawn:
            return
        if not pairs:
            if rehearsal.outputs:
                self.skip(facts.name)
            return
        site = record.name, record.phase, record.model, record.module, record.source
        self._calls[site] = self._calls.get(site, 0) + 1
        unequal = next((pair for pair in pairs if not same_bits(pair[1], pair[2])), None)
        if unequal is None:
            return
        name, real, again = unequal
        record.outputs.append(value_slot(REPLAY_SLOT, "text", text="differs"))
        known = self._unstable.get(site)
        if known is not None:
            self._unstable[site] = replace(known, mismatches=known.mismatches + 1)
        elif len(self._unstable) < MOST_UNSTABLE:
            call = None
            if rehearsal.op is not None:
                call = recipe(
                    rehearsal.op, facts, rehearsal.arguments, rehearsal.positional, self._keeper
                )
            ours, theirs = self._keeper.keep(real), self._keeper.keep(again)
            results = (ours, theirs) if ours and theirs else None
            self._unstable[site] = UnstableOp(*site, 0, 1, 0, name, results, call)
            self._unnumbered[record.id] = site

    def report(self, step: int, part: RecordColumns) -> None:
        """Called as a step is written, which is when its records' step and phase are final."""
        for record_id, site in list(self._unnumbered.items()):
            if (position := part.position(record_id)) is not None:
                del self._unnumbered[record_id]
                phase = part.sites[position].phase
                self._unstable[site] = replace(self._unstable[site], first_step=step, phase=phase)
        open_sites = set(self._unnumbered.values())
        unstable = tuple(
            replace(each, calls=self._calls[site])
            for site, each in self._unstable.items()
            if site not in open_sites
        )
        total = sum(self._calls.values())
        self._sink.replays = Replays(total, unstable, tuple(sorted(self._skipped)))


def _is_pure(facts: OpFacts) -> bool:
    """An op from elsewhere may be a collective, or have effects that its schema leaves out."""
    name = facts.name
    return name.startswith("aten.") and not name.startswith(("aten._assert", "aten._print"))


def _generators(facts: OpFacts, arguments: Named) -> list[torch.Generator] | None:
    """Those that the op may draw from, or None if one cannot be rewound.

    No other is touched: rewinding it would undo what another thread has drawn.
    """
    given = dict(arguments)
    if not facts.is_random or ("dropout_p" in facts.arguments and not given.get("dropout_p")):
        return []
    if isinstance(given.get("generator"), torch.Generator):
        return [given["generator"]]
    devices = {tensor.device for tensor in tensors_in(list(given.values()))}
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
