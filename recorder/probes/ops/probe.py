"""ATen ops, through a dispatch mode that is on only while kernel level is wanted."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Kind, Level, Phase

from ...buffer.records import OpenRecord, OpenSlot
from ...core.calls import ThreadTimelines
from ...core.session import Session, guarded
from ...fingerprint import context
from ...replay import replayer
from ...sources import source_line
from ...tensors.reading import read_value
from ...torch_compat import eager as private
from ..launches.kernel_names import LaunchRecorder
from .dispatch_keys import call_as_without_mode, has_tangent
from .draws import SetupDraws
from .installer import DispatchModeInstaller
from .mode import Mode
from .mode_effects import SENSITIVE_TANGENTS
from .op_facts import Named, OpFacts, facts_about, lands_later
from .operands import Operands

Begun = tuple[OpenRecord | None, OpFacts, Named]


class OpCapture:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.muted = False
        self.graph: ThreadTimelines | None = None  # of the backward pass that is running
        self.replayer = replayer.Replayer(session.sink) if session.options.replay else None
        self.launches = LaunchRecorder(session)
        self._mode = Mode(self)
        self.presence = DispatchModeInstaller(session, self._mode)
        self._operands = Operands(session.reader)
        self._setup_draws = SetupDraws()

    def install(self) -> None:
        session = self.session
        self.presence.divert_composites()
        if self.replayer is not None:
            session.steps.before_write.append(self.replayer.report)
        session.steps.before_write.append(self._setup_draws.report)
        session.follow_level = self._follow_level
        self._follow_level()

    def _follow_level(self) -> None:
        reader = self.session.reader
        wanted = self.session.steps.level is Level.KERNEL
        self.presence.want(wanted)
        if reader.follows_ops and not wanted:
            reader.writers.clear()
        reader.follows_ops = wanted
        self.launches.follow(wanted and not self.session.steps.untouched)

    def run_outside_mode(self, node: Any) -> list[Any]:
        return self._mode.divert_node(node)

    @guarded
    def claim_nodes(self, first: int) -> None:
        """The nodes from this number on were made by the op that has just run."""
        last = private.next_sequence_number() - 1
        if first <= last:
            sources, source = self.session.timelines.here().sources, source_line()
            sources.note(first, source)
            sources.note(last, source)

    @guarded
    def before_node(self, name: str, gradients: Any) -> Begun:
        return self._begin(OpFacts(name), [("grad", list(gradients))])

    @guarded
    def before(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Begun | None:
        facts = facts_about(op)
        if (
            facts is None
            or self.muted
            or self.session.loop.ops_muted
            or not self.session.on_training_thread()
            or private.is_faking()
        ):
            return None
        if facts.name in SENSITIVE_TANGENTS and has_tangent(self._mode, args):
            text = f"at kernel level, the forward-mode derivative of {facts.name} rounds otherwise"
            self.session.sink.caveat(CaveatKind.PERTURBED, text)
        names = facts.arguments or [f"input {at}" for at in range(len(args))]
        arguments = [*zip(names, args, strict=False), *kwargs.items()]
        if lands_later(facts, arguments):
            facts = replace(facts, reads_nothing=True)
        return self._begin(facts, arguments)

    def _begin(self, facts: OpFacts, arguments: Named) -> Begun:
        session = self.session
        record = self._locate(facts.name, arguments)
        if not session.wants(record.module, Level.KERNEL):
            return None, facts, arguments
        generator = self._operands.read_inputs(record, facts, arguments)
        if facts.is_random:
            self._read_generators(record, None if generator is None else [generator])
        if facts.heeds_deterministic_mode:  # scripts switch it off around a single call
            mode = torch.get_deterministic_debug_mode()
            record.inputs.append(read_value("deterministic mode", mode))
        if facts.name.startswith("aten.convolution") and record.inputs:
            record.inputs += _convolution_flags(record.inputs[0].site.device)
        return record, facts, arguments

    def _read_generators(self, record: OpenRecord, own: list[torch.Generator] | None) -> None:
        state = context.generator_state("rng", own or context.default_generators())
        record.inputs.append(state)
        if own:
            record.inputs.append(read_value("generator seed", own[0].initial_seed()))
        elif self.session.steps.untouched:
            self._setup_draws.note(record, state)

    def _locate(self, name: str, arguments: Named) -> OpenRecord:
        session = self.session
        record = OpenRecord(Kind.OP, session.phase, Level.KERNEL, name)
        call = session.call
        record.nested = call is not None or session.backward_depth > 0
        node = private.current_node() if self.graph is not None and call is None else None
        if node is not None and self.graph is not None:
            call, record.source = self.graph.calls.at(node), self.graph.sources.at(node)
        record.source = record.source or source_line(skip=4)  # _begin, before, its guard, the mode
        # Autograd has just made this op's node, if it needs one.
        session.timelines.here().sources.note_once(
            private.next_sequence_number() - 1, record.source
        )
        if call is not None:
            record.model, record.module = call.model, call.module
        elif node is not None and hasattr(node, "variable"):
            record.model, record.module = session.graph_owners.get(id(node.variable), (None,) * 3)[
                :2
            ]
        elif session.phase is Phase.OPTIMIZER and session.in_update:
            record.model, record.module = self._operands.owner(arguments) or (None, None)
        return record

    def launching(self, begun: Begun | None) -> AbstractContextManager[None]:
        record = begun[0] if begun else None
        return nullcontext() if record is None else self.launches.around(record)

    @guarded
    def rehearse(self, begun: Begun, op: Any, positional: int) -> replayer.FirstRun | None:
        record, facts, arguments = begun
        if record is None or self.replayer is None or self.session.steps.untouched:
            return None
        run = partial(call_as_without_mode, self._mode, op)
        return self.replayer.rehearse(op, run, facts, arguments, positional)

    @guarded
    def after(self, begun: Begun, result: Any, rehearsal: replayer.FirstRun | None = None) -> None:
        record, facts, arguments = begun
        session = self.session
        owner = None
        if record is not None and record.module is not None and session.in_update:
            owner = record.model, record.module
        self._operands.read_outputs(record, facts, arguments, result, owner)
        if record is None:
            return
        if isinstance(result, (int, float, complex)):
            record.outputs.append(read_value("output 0", result))
        if self.replayer is not None and rehearsal is not None:
            self.replayer.check(rehearsal, record, facts, arguments, result)
        elif self.replayer is not None and not (facts.reads_nothing or session.steps.untouched):
            self.replayer.skip(facts.name)
        session.steps.add(record)


def _convolution_flags(device: str) -> list[OpenSlot]:
    """`flags(enabled=False)` around one layer picks its kernel, and leaves the op's name alone."""
    backends: Any = torch.backends
    library = "mkldnn" if device == "cpu" else "cudnn"
    return [read_value(f"{library}.enabled", getattr(backends, library).enabled)]
