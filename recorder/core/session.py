"""One recording: the state that every hook shares, and the guard that keeps hooks harmless."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch

from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import CaveatKind, Ending, EndKind, Guarantee
from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.window import name_matches

from ..adapters.trainers import real_optimizer
from ..buffer.records import OpenRecord
from ..buffer.step_buffer import StepBuffer
from ..interruptions import ignoring_failure, is_interruption, pass_on_interruption
from ..messages import warn
from ..options import Options
from ..output.claim import Claim
from ..output.sink import Sink
from ..probes.launches import LaunchRecorder
from ..sources import source_line
from ..state.registry import Model, Models
from ..state.state import State
from ..tensors.reader import SlotReader
from ..torch_compat import eager as private
from .calls import Call, Timelines
from .setup_updates import SetupUpdates
from .steps import Steps, StopRun

STOPPED = (EndKind.MAX_STEPS, EndKind.DIVERGED)


class _InSession(Protocol):
    @property
    def session(self) -> "Session": ...


P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=_InSession)


def guarded(hook: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R | None]:
    """A hook's failure stops the recording and never reaches the training code."""

    def run_hook(owner: S, /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        if torch.compiler.is_compiling():
            return None
        session = owner.session
        if session.closed:
            return None
        dynamo = private.switch_dynamo(None)
        try:
            return hook(owner, *args, **kwargs)
        except StopRun as stop:
            session.close(stop.ending)
            raise SystemExit(stop.exit_code) from None
        except Exception as error:
            session.fail(error)
            return None
        except BaseException as error:
            session.interrupt(error)
            raise
        finally:
            private.switch_dynamo(dynamo)

    private.hide_from_dynamo(run_hook.__code__, callees_too=True)
    return run_hook


class Session:
    def __init__(self, options: Options, sink: Sink) -> None:
        self.options = options
        self.sink = sink
        self.closed = False
        self.buffer = StepBuffer()
        self.reader = SlotReader(
            self.buffer,
            lambda text: sink.caveat(CaveatKind.UNREAD, text),
            stats=options.stats,
            keeps=bool(options.keep),
        )
        self.models = Models()
        self.state = State(self.models, self.reader)
        self.steps = Steps(options, sink, self.state, self.buffer)
        self.launches = LaunchRecorder(
            lambda text: sink.caveat(CaveatKind.UNSEEN, text), self.buffer
        )
        self.steps.before_write.append(lambda _, part: self.launches.settle(part))
        self.setup_updates = SetupUpdates()
        self._claim = Claim(options, sink, self.steps)
        self.timelines = Timelines()
        self.thread = threading.get_ident()
        self.phase = Phase.DATA
        self.call: Call | None = None  # the innermost module that is running
        self.backward_depth = 0
        self.has_trained = False
        self.graph_owners: dict[int, tuple[str, str, str]] = {}  # as of the last backward pass
        self.update_frame: FrameType | None = None  # of the optimizer.step() that is running
        self.in_loader = False
        self.collective: tuple[str, str, int] | None = None  # the latest: name, group and number
        self.undo: list[Callable[[], object]] = [self.launches.close]
        self.undo_at_close: list[Callable[[], object]] = []  # and not when a hook fails
        self.undo_again: list[Callable[[], object]] = []  # may not take at the first try
        self.before_breaking_off: Callable[[], None] = lambda: None
        self.follow_level: Callable[[], None] = lambda: None  # turns op capture on and off
        self.before_forward: list[Callable[[], None]] = []  # of each outermost call
        self._introduced: list[Any] = []
        self._unmet: list[weakref.ref[Any]] = []  # optimizers that were passed in
        self._wanted: dict[str | None, bool] = {}

    @property
    def session(self) -> "Session":
        return self

    @property
    def in_update(self) -> bool:
        return self.update_frame is not None

    def forget_failed_update(self) -> None:
        """A step() that raised fires no post hook, but its frame has left the stack."""
        if self.update_frame is None:
            return
        # Not this frame: held in its own local, it would keep the whole stack's tensors alive.
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame is self.update_frame:
                return
            frame = frame.f_back
        self.update_frame = None

    def on_training_thread(self) -> bool:
        """Other threads run in no fixed order, so only the trainer and autograd's are heard."""
        return threading.get_ident() == self.thread or (
            self.backward_depth > 0 and private.in_backward()
        )

    def wants(self, module: str | None, level: Level) -> bool:
        if self.steps.level < level:
            return False
        if not self.options.only:
            return True
        if module not in self._wanted:
            self._wanted[module] = module is not None and name_matches(module, self.options.only)
        return self._wanted[module]

    def add(self, *entries: OpenRecord) -> None:
        for entry in entries:
            self.steps.add(entry)

    def work_begins(self, *, new_batch: bool = False) -> None:
        self.forget_failed_update()
        if self.in_update:
            return
        self.setup_updates.has_computed |= not new_batch
        self.reader.boundaries.clear()
        written = self.steps.written
        self.steps.work_begins(new_batch=new_batch)
        if self.steps.written != written:
            self.timelines.age()
        self.follow_level()
        self.start_introduced()

    def is_setting_up(self, optimizer: Any, frame: FrameType, *, has_closure: bool) -> bool:
        """Whether the `optimizer.step()` that runs in this frame is no step of training."""
        self.setup_updates.has_computed |= self.has_trained
        return self.setup_updates.includes(optimizer, frame, has_closure=has_closure)

    def start_model(self, model: Model) -> None:
        if not model.started:
            self.add(*self.state.start_model(model))
            self.state.twins.watch()

    def start_introduced(self) -> None:
        while self._introduced:
            self.start_model(self._introduced.pop(0))

    @guarded
    def introduce(
        self,
        models: list[tuple[str | None, torch.nn.Module]],
        optimizers: list[tuple[str | None, object]],
    ) -> None:
        self._introduced += [self.models.add(model, name) for name, model in models]
        for name, wrapper in optimizers:
            optimizer = real_optimizer(wrapper)
            self._unmet.append(weakref.ref(optimizer))
            if name is not None:
                self.state.label(optimizer, name)

    @guarded
    def mark(self, name: str, value: object) -> None:
        if not self.on_training_thread():
            self.sink.caveat(CaveatKind.UNSEEN, f"mark {name!r} came from another thread")
            return
        entry = OpenRecord(Kind.MARK, self.phase, Level.STEP, str(name), source=source_line())
        if self.call is not None:
            entry.model, entry.module = self.call.model, self.call.module
        entry.nested = self.call is not None or self.backward_depth > 0
        entry.outputs = self.reader.read("value", value, thorough=True)
        if not entry.outputs:
            self.sink.caveat(CaveatKind.UNSEEN, f"mark {name!r} held no tensor or value")
        self.add(entry)

    @guarded
    def end_step_by_hand(self) -> None:
        self.start_introduced()
        self.steps.end_by_hand()
        self.timelines.age()
        self.phase = Phase.DATA
        self.follow_level()

    def close(self, ending: Ending, is_sudden: bool = False) -> None:
        was_closed = self.closed
        self._unhook(self.undo, self.undo_at_close, list(self.undo_again))
        if was_closed:
            with ignoring_failure():
                self.launches.close()  # after a failure inside backward, it could not stop then
            return
        try:
            self._write_the_rest(ending, is_sudden)
            self.sink.close(ending)
        except Exception as error:
            self._give_up(error)
            pass_on_interruption(error)
            return
        if self.steps.written or self.sink.lazy or ending.kind is not EndKind.FINISHED:
            return
        if self.options.guarantee is not Guarantee.RESHARD:
            warn(
                f"{self.options.path} holds no step: no optimizer stepped. "
                "A loop without one ends its steps with run.step()."
            )

    def _write_the_rest(self, ending: Ending, is_sudden: bool) -> None:
        broke_off = ending.kind is EndKind.EXCEPTION
        if broke_off:
            self.before_breaking_off()
        self._warn_of_idle_globs()
        if not self._claim.settle(ending) or ending.kind in STOPPED:
            return
        if broke_off:
            self.steps.break_off(is_sudden=is_sudden)
        else:
            self._read_unused_state()
            self.steps.finish()

    def _read_unused_state(self) -> None:
        """A run that only loads a checkpoint has a starting state all the same."""
        if self.steps.holds_a_step or self.has_trained:
            return
        self.start_introduced()
        for optimizer in filter(None, (reference() for reference in self._unmet)):
            if isinstance(optimizer, torch.optim.Optimizer):
                self.add(*self.state.start_optimizer(optimizer))

    def _warn_of_idle_globs(self) -> None:
        names = self.models.module_names
        for option, globs in ("--only", self.options.only), ("--keep", self.options.keep):
            for glob in globs if names else ():
                if not any(name_matches(name, [glob]) for name in names):
                    some = ", ".join(sorted(filter(None, names), key=len)[:4])
                    warn(f"{option} {glob!r} matched no module; their names are like {some}")

    def interrupt(self, error: BaseException) -> None:
        """It was raised in the middle of a hook, so the open step may be in any state."""
        if not self.closed:
            name = type(error).__name__
            warn(f"{name} interrupted the recorder, so the trace ends in step {self.steps.number}")
            self.steps.discard()
            self.close(Ending(EndKind.EXCEPTION, name), is_sudden=True)

    def fail(self, error: Exception) -> None:
        """Raises what a signal handler of the script's raised, and nothing else."""
        if is_interruption(error):
            self.interrupt(error)
            raise error
        if not self.closed:
            self._unhook(self.undo)
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, TraceError) else f"a bug in tracetui: {error!r}"
        warn(f"recording stopped at step {self.steps.number}, and training goes on: {reason}")
        self.steps.discard()
        try:
            self.sink.close(Ending(EndKind.RECORDER_FAILED, reason))
        except Exception:
            self.sink.abandon()

    def abandon(self) -> None:
        """In a forked child: the trace belongs to the parent."""
        self._unhook(self.undo, self.undo_at_close)
        self.sink.abandon()

    def _unhook(self, *undos: list[Callable[[], object]]) -> None:
        self.closed = True
        for undo in undos:
            while undo:
                with contextlib.suppress(Exception):  # a hook that stays is inert
                    undo.pop()()
        self.reader.boundaries.clear()
