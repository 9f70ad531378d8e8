"""Sees each module being built, copied and freed, and writes the final states as the run ends.

A module is read in a finalizer of its own. A weak reference's callback would have to hold its
tensors, and a tensor whose hook refers to the module would then keep both alive for ever.
"""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from tracetui.store.writing.writer import StepEnd
from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import CLOSING_STEP, Level

from ..buffer.step_buffer import StepBuffer
from ..core.functional_weights import FunctionalWeights
from ..core.listeners import Listener
from ..core.patches import Function, followed_by
from ..core.session import Session, guarded
from ..core.variables import variables_of
from ..interruptions import is_interruption
from ..output.freezing import Freezer
from ..sources import source_line
from ..state.final import FinalStates
from ..state.module_index import ModuleEntry
from ..state.plain_weights import PlainWeights
from ..state.registry import class_name, has_state, named_modules
from ..state.state_reader import own_tensors
from ..tensors.cuda.streams import reading_state
from ..tensors.digest.deferred import batched
from ..tensors.reader import SlotReader
from ..torch_compat import c10d
from ..torch_compat import eager as private
from ..torch_compat.entries import watch_scripting
from ..torch_compat.features import find
from .checkpoints import CheckpointCapture
from .constructors import on_return, outermost_constructor, watch_members

_IMPORTING_PROCESS = os.getpid()


class LifetimeCapture(Listener):
    """Hooks the building, copying and freeing of modules."""

    def __init__(self, session: Session, functional: FunctionalWeights) -> None:
        self.session = session
        self._functional = functional
        self._module_index = session.models.module_index
        slots = SlotReader(
            StepBuffer(),
            lambda text: session.sink.caveat(CaveatKind.UNSEEN, f"saved or final state: {text}"),
            stats=False,
            keeps=False,
            sketches=False,
        )
        slots.in_flight = session.reader.in_flight
        self._slots = slots
        self._finals = FinalStates(
            self._module_index, session.state.reader, slots, session.sink.caveat
        )
        self._plain = PlainWeights(
            partial(session.state.reader.reading_with, slots),
            lambda: self._step,
            private.hidden_from_dynamo(self._without_raising),
        )
        self.checkpoints = CheckpointCapture(session, slots, self._finals)
        self._constructing: dict[
            int, tuple[list[ModuleEntry], str | None]
        ] = {}  # by thread, with line
        self._unread: list[ModuleEntry] = []  # whose state as built waits for the next pass or step
        self._classes = weakref.WeakSet[type]()
        self._hooked: set[tuple[type, str]] = set()
        self._failure: BaseException | None = None

    def install(self) -> None:
        session, patches = self.session, self.session.patches
        session.listen(self)
        self._module_index.on_new = self._hook_class
        session.state.on_plain_weights = self._plain.add
        watch_members(patches, self._is_being_built)
        patches.wrap(nn.Module, "__setstate__", self._wrap_restore)
        patches.wrap(nn.Module, "to_empty", self._wrap_to_empty)
        patches.add("TorchScript's modules", watch_scripting(self._copied))
        earlier = vars(nn.Module).get("__del__")
        if earlier is None:
            nn.Module.__del__ = self._wrap_finalizer(id)  # type: ignore[attr-defined]
            patches.add("nn.Module.__del__", lambda: delattr(nn.Module, "__del__"))
        else:
            patches.wrap(nn.Module, "__del__", self._wrap_finalizer)
        patches.wrap_on_import(*c10d.ANY_PIPELINE_STAGE, "__init__", followed_by(self._stage_built))
        # Under `tracetui record` the hooks are there from torch's import on, except after a fork.
        if not session.sink.lazy or os.getpid() != _IMPORTING_PROCESS:
            self._module_index.add_older(find(".".join(c10d.ANY_PIPELINE_STAGE)))
            self._unread = [entry for entry, _ in self._module_index.living()]

    def _hook_class(self, module: nn.Module) -> None:
        # A class may free or copy its modules by methods that do not call Module's.
        if (kind := type(module)) in self._classes:
            return
        self._classes.add(kind)
        for name, wrap in ("__del__", self._wrap_finalizer), ("__deepcopy__", self._wrap_copy):
            owner = next((each for each in kind.__mro__ if name in vars(each)), nn.Module)
            is_own = owner is not nn.Module and issubclass(owner, nn.Module)
            if is_own and (owner, name) not in self._hooked:
                self._hooked.add((owner, name))
                self.session.patches.wrap(owner, name, wrap)

    def _wrap_restore(self, original: Function) -> Function:
        def restore(module: nn.Module, state: Any) -> None:
            original(module, state)
            if not torch.compiler.is_compiling():
                self._copied(module)

        return restore

    def _wrap_copy(self, original: Function) -> Function:
        def copy(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            result = original(module, *args, **kwargs)
            if not torch.compiler.is_compiling() and isinstance(result, nn.Module):
                self._copied(result)
            return result

        return copy

    def _wrap_to_empty(self, original: Function) -> Function:
        def to_empty(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            result = original(module, *args, **kwargs)
            self._emptied(module)
            return result

        return to_empty

    def _wrap_finalizer(self, original: Function) -> Function:
        # Not `guarded`: the collector may run while Dynamo compiles, and nothing can be raised.
        @private.hidden_from_dynamo
        def finalize(module: nn.Module) -> None:
            if not self.session.closed:
                self._without_raising(self._freed, module)
            original(module)

        return finalize

    def _freed(self, module: nn.Module) -> None:
        holds_tensors = private.is_built(module) and any(own_tensors("", module)[1:3])
        with reading_state(may_be_current=True) if holds_tensors else nullcontext():
            self._finals.freed(module, self._step)

    @guarded
    def _stage_built(self, stage: object, _: object) -> None:
        self._module_index.add_stage(stage)

    def _without_raising(self, function: Callable[..., object], *args: object) -> None:
        # Python drops what a finalizer raises, so it is kept for the next hook.
        try:
            function(*args)
        except BaseException as error:
            # Its traceback would keep the module alive; an interruption is known by that.
            self._failure = error if is_interruption(error) else error.with_traceback(None)

    @property
    def _step(self) -> int:
        return self.session.steps.after_held

    def _add(self, module: nn.Module, line: str | None) -> ModuleEntry:
        entry = self._module_index.add(module)
        entry.built_in = None if self.session.steps.in_setup else self._step
        entry.built_at = line
        return entry

    @guarded
    def _is_being_built(self, module: nn.Module, member: object) -> None:
        # The modules that one constructor builds are read together, once it has returned.
        given = (each for each in (module, member) if isinstance(each, nn.Module))
        new = [each for each in given if self._module_index.get(each) is None]
        if not new or private.is_faking():
            return
        thread = threading.get_ident()
        if thread in self._constructing:
            entries, line = self._constructing[thread]
            entries += [self._add(each, line) for each in new]
            return
        outermost, depth = outermost_constructor()
        line = source_line(depth)
        entries = [self._add(each, line) for each in new]
        if outermost is not None and self.session.loop.has_trained:
            self._note_if_derived(outermost)
        returned = partial(self._without_raising, self._constructor_returned, thread, entries)
        if outermost is not None and on_return(outermost, returned):
            self._constructing[thread] = entries, line
        elif outermost is None and isinstance(member, torch.Tensor) and not has_state(module):
            entries[0].as_built = []  # its constructor has returned, and left it empty
        else:
            self._unread += entries

    def _note_if_derived(self, constructor: FrameType) -> None:
        # Only the module itself: a child that it builds may be a new head, drawn at random.
        code, variables, models = constructor.f_code, variables_of(constructor), self.session.models
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        module, *arguments = (variables.get(name) for name in names)
        given: list[Any] = [each for each in arguments if issubclass(type(each), nn.Module)]
        is_derived = any(models.get(each) is not None for each in given)
        given = [each for each in arguments if type(each) in (torch.Tensor, nn.Parameter)]
        if shapes := {tuple(each.shape) for each in given if each.dim() > 1 and not each.is_nested}:
            read = (record for model in models.known for record in model.last_state)
            is_derived |= any(s.site.shape in shapes for record in read for s in record.outputs)
        if (
            is_derived
            and isinstance(module, nn.Module)
            and (entry := self._module_index.get(module))
        ):
            entry.is_derived = True

    def _constructor_returned(self, thread: int, entries: list[ModuleEntry]) -> None:
        if self._constructing.get(thread, [None])[0] is entries:
            del self._constructing[thread]
        if not self.session.closed:
            self._read_as_built(entries)

    @guarded
    def _copied(self, module: nn.Module) -> None:
        if private.is_faking() or self._module_index.get(module) is not None:
            return
        if (building := self._constructing.get(threading.get_ident())) is not None:
            building[0].append(entry := self._add(module, building[1]))
        else:
            self._read_as_built([entry := self._add(module, source_line())])
        entry.is_copy = True

    @guarded
    def _emptied(self, root: nn.Module) -> None:
        # Giving a module its memory is a part of building it.
        entries = [self._module_index.add(module) for _, module in named_modules(root)]
        for entry in entries:
            entry.as_built = None
        if threading.get_ident() not in self._constructing:
            self._read_as_built(entries)

    @batched()
    def _read_as_built(self, entries: list[ModuleEntry]) -> None:
        for entry in entries:
            module = entry.module()
            if module is not None and entry.as_built is None and private.is_built(module):
                entry.class_name = class_name(module)
                entry.as_built = self._finals.read(module) if entry.place is None else []

    def step_begins(self) -> None:
        # Training may run inside a constructor, so what that has built so far counts as built.
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure
        building = self._constructing.pop(threading.get_ident(), None)
        if building or self._unread:
            unread, self._unread = self._unread, []
            with reading_state(may_be_current=True):
                self._read_as_built([*unread, *(building[0] if building else ())])

    @reading_state(may_be_current=True)
    def run_finished(self) -> None:
        session, sink = self.session, self.session.sink
        if self._failure is not None:
            raise self._failure
        if not sink.has_file:
            return
        closing, steps = StepBuffer(), session.steps
        plain = list(self._plain.close(steps.number - 1))
        plain += self._functional.close(session.state.reader.reading_with(self._slots))
        finals = self._finals.close(steps.number - 1, plain)
        for record in finals + self.checkpoints.close(steps.number):
            closing.add(record)
        sink.write(CLOSING_STEP, Level.STEP, Freezer().freeze(closing, Level.STEP), StepEnd.PARTIAL)
