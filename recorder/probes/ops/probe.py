"""Record ATen ops, through a dispatch mode that is on only while kernel level is wanted."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Kind, Level, Phase, Role
from tracetui.trace.vocabulary import RecordName, SlotName, ValueType, draw_text, numbered

from ...buffer.records import OpenRecord, OpenSlot, value_slot
from ...buffer.step_buffer import StepBuffer
from ...core.listeners import Listener
from ...core.session import Session, guarded
from ...fingerprint import context
from ...replay.replayer import FirstRun, Replayer
from ...sources import source_line
from ...tensors.op_facts import Named, OpFacts, facts_about
from ...tensors.slots import read_value
from ...torch_compat import eager as private
from ..kernel_names import LaunchRecorder
from .copies import guard_copy, may_not_block
from .mode import OpMode
from .mode_effects import SENSITIVE_TANGENTS
from .operands import Operands

FIRST_DRAWS = 200
LAST_DRAWS = 20

# An enum's member is slow to look up.
_OP, _KERNEL, _OPTIMIZER = Kind.OP, Level.KERNEL, Phase.OPTIMIZER

# An op whose inputs have been read. It has no record if `--only` leaves it out.
_Started = tuple[OpenRecord | None, OpFacts, Named, FirstRun | None]


class OpCapture(Listener):
    """Makes a record of each op that the mode sees."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.launches = LaunchRecorder(session)
        self.replayer = Replayer(session.sink) if session.options.replay else None
        self.mode = OpMode(session, self)
        self._operands = Operands(session.reader)
        self._setup_draws = _SetupDraws()

    def install(self) -> None:
        self.mode.install()
        self.session.listen(self)
        self.level_may_change()

    def level_may_change(self) -> None:
        reader, steps = self.session.reader, self.session.steps
        wanted = steps.level is Level.KERNEL
        self.mode.want(wanted)
        if reader.follows_ops and not wanted:
            reader.writers.clear()
        reader.follows_ops = wanted
        self.launches.follow(wanted and not steps.in_setup)

    def before_write(self, step: int, part: StepBuffer) -> None:
        if self.replayer is not None:
            self.replayer.report(step, part)
        self._setup_draws.add_to(part)

    @guarded
    def claim_nodes(self, first: int) -> None:
        """Note that the op that has just run made the autograd nodes from this number on."""
        last = private.next_sequence_number() - 1
        if first <= last:
            sources, source = self.session.loop.timelines.here().sources, source_line()
            sources.note(first, source)
            sources.note(last, source)

    @guarded
    def before_node(self, name: str, gradients: Any) -> _Started:
        facts, arguments = OpFacts(name), [("grad", list(gradients))]
        return self._begin(facts, arguments), facts, arguments, None

    @guarded
    def before(self, op: Any, args: Any, kwargs: dict[str, Any], replays: bool) -> _Started | None:
        session, loop, facts = self.session, self.session.loop, facts_about(op)
        if facts is None or loop.ops_muted or not loop.on_training_thread() or private.is_faking():
            return None
        if facts.name in SENSITIVE_TANGENTS and self.mode.has_tangent(args):
            text = f"at kernel level, the forward-mode derivative of {facts.name} rounds otherwise"
            session.sink.caveat(CaveatKind.PERTURBED, text)
        names = facts.arguments or [numbered(SlotName.INPUT, at) for at in range(len(args))]
        arguments = [*zip(names, args)]  # noqa: B905, as a keyword makes the call slow
        if kwargs:
            arguments += kwargs.items()
        record, first_run = self._begin(facts, arguments), None
        # A replay would read the result of a copy that does not block.
        replays = replays and self.replayer is not None and not may_not_block(facts, arguments)
        if self.replayer and replays and record is not None and not session.steps.in_setup:
            run = partial(self.mode.call_as_without_mode, op)
            first_run = self.replayer.run_on_copies(op, run, facts, arguments, len(args))
        return record, facts, arguments, first_run

    def _begin(self, facts: OpFacts, arguments: Named) -> OpenRecord | None:
        record = self._locate(facts.name, arguments)
        if not self.session.wants(record.module, _KERNEL):
            return None
        generator = self._operands.read_inputs(record, facts, arguments)
        if facts.is_random:
            self._read_generator(record, generator)
        if facts.heeds_deterministic_mode:  # scripts switch it off around a single call
            mode = torch.get_deterministic_debug_mode()
            record.inputs.append(read_value(SlotName.DETERMINISTIC_MODE, mode))
        if facts.is_convolution and record.inputs:
            # `flags(enabled=False)` around one layer picks its kernel, under the same op name.
            library = "mkldnn" if record.inputs[0].site.device == "cpu" else "cudnn"
            is_enabled = getattr(torch.backends, library).enabled
            record.inputs.append(read_value(f"{library}.enabled", is_enabled))
        return record

    def _read_generator(self, record: OpenRecord, given: torch.Generator | None) -> None:
        generators = context.default_generators() if given is None else [given]
        state = context.generator_state(SlotName.RNG, generators)
        record.inputs.append(state)
        if given is not None:
            record.inputs.append(read_value(SlotName.GENERATOR_SEED, given.initial_seed()))
        elif self.session.steps.in_setup:
            self._setup_draws.note(record, state)

    def _locate(self, name: str, arguments: Named) -> OpenRecord:
        """A record with the op's phase, module and source line."""
        loop = self.session.loop
        call, graph = loop.call, loop.backward_timelines
        model = module = source = node = None
        if graph is not None and call is None and (node := private.current_node()) is not None:
            call, source = graph.calls.at(node), graph.sources.at(node)
        source = source or source_line(skip=4)  # _begin, before, its guard, the mode
        # Autograd has just made this op's node, if it needs one.
        loop.timelines.here().sources.note_once(private.next_sequence_number() - 1, source)
        if call is not None:
            model, module = call.model, call.module
        elif node is not None and hasattr(node, "variable"):
            model, module, _ = loop.parameter_owners.get(id(node.variable), (None, None, None))
        elif loop.phase is _OPTIMIZER and loop.in_update:
            model, module = self._operands.owner(arguments) or (None, None)
        nested = loop.is_nested
        return OpenRecord(_OP, loop.phase, _KERNEL, name, model, module, None, source, nested)

    def launching(self, started: _Started | None) -> AbstractContextManager[None]:
        record = started[0] if started else None
        return nullcontext() if record is None else self.launches.around(record)

    @guarded
    def after(self, started: _Started, result: Any) -> None:
        record, facts, arguments, first_run = started
        session = self.session
        owner = None
        if record is not None and record.module is not None and session.loop.in_update:
            owner = record.model, record.module
        is_copy = may_not_block(facts, arguments)
        if is_copy and guard_copy(session.reader.in_flight, facts, arguments, result):
            facts = replace(facts, reads_nothing=True)
        self._operands.read_outputs(record, facts, arguments, result, owner)
        if record is None:
            return
        if isinstance(result, (int, float, complex)):
            record.outputs.append(read_value(numbered(SlotName.OUTPUT, 0), result))
        if self.replayer is not None and first_run is not None:
            self.replayer.check(first_run, record, facts, arguments, result)
        elif self.replayer is not None and not (facts.reads_nothing or session.steps.in_setup):
            self.replayer.skip(facts.name)
        session.steps.add(record)


class _SetupDraws:
    """The lines that drew from the default generators before the first step.

    The ops that build a model are not kept, and one extra draw among them explains a lot.
    """

    def __init__(self) -> None:
        self._first: list[OpenSlot] = []
        self._last: deque[OpenSlot] = deque(maxlen=LAST_DRAWS)
        self._source: str | None = None

    def note(self, op: OpenRecord, state: OpenSlot) -> None:
        if op.source is None or op.source == self._source:
            return  # draws in a row from one line count as one
        self._source = op.source
        shapes = (each.site.shape for each in op.inputs if each.site.role is not Role.VALUE)
        text = draw_text(op.name, next(shapes, ()))
        slot = value_slot(op.source, ValueType.HASH, state.digest, text)
        (self._first if len(self._first) < FIRST_DRAWS else self._last).append(slot)

    def add_to(self, part: StepBuffer) -> None:
        """Put them in front of the first part that is written."""
        if self._first:
            record = OpenRecord(Kind.CONTEXT, Phase.DATA, Level.KERNEL, RecordName.SETUP_DRAWS)
            record.inputs = [*self._first, *self._last]
            part.add(record)
            part.move_to_front(len(part) - 1)
            self._first.clear()
            self._last.clear()
