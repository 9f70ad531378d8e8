"""One recording: the parts that every hook uses, and the guard that keeps hooks harmless."""

from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch

from tracetui.trace.errors import TraceError
from tracetui.trace.metadata import CaveatKind, Ending, EndKind, Guarantee
from tracetui.trace.records import Kind, Level
from tracetui.trace.selections import name_matches
from tracetui.trace.vocabulary import SlotName

from ..buffer.records import OpenRecord
from ..buffer.step_buffer import StepBuffer
from ..interruptions import is_interruption, pass_on_interruption
from ..messages import warn
from ..options import Options
from ..output.process import is_pool_task
from ..output.sink import Sink
from ..sources import source_line
from ..state.registry import Model, ModelRegistry
from ..state.state import StateTracker
from ..state.updater import Updater
from ..tensors.cuda import streams, waits
from ..tensors.reader import SlotReader
from ..torch_compat import eager as private
from .listeners import Listener
from .loop import LoopState
from .patches import Patches
from .path_claim import PathClaim
from .steps import Steps, StopRun

# How long the close waits for a device. A script's traceback is printed only after it.
SECONDS_AT_THE_END = 60.0
SECONDS_AFTER_AN_ERROR = 5.0


class _InSession(Protocol):
    @property
    def session(self) -> "Session": ...


P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=_InSession)


def guarded(hook: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R | None]:
    """Make a method a hook: its failure stops the recording, and never reaches the script."""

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
            if is_pool_task():  # its pool would wait for ever for a worker that has exited
                return None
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
    """One recording, and the parts of it that every hook uses.

    Other files read its attributes and call its methods, and assign to none.
    """

    def __init__(self, options: Options, sink: Sink) -> None:
        self.session = self  # for `guarded`
        self.options = options
        self.sink = sink
        self.closed = False
        self.has_run = False  # the script holds a `Run`, and so may end steps by hand
        self._has_saved = False
        self.loop = LoopState()
        self.patches = Patches(on_failure=self.fail)
        self.buffer = StepBuffer()
        self.reader = SlotReader(
            self.buffer,
            lambda text: sink.caveat(CaveatKind.UNREAD, text),
            stats=options.stats,
            keeps=bool(options.keep),
            sketches=options.sketch,
        )
        self.models = ModelRegistry()
        self.state = StateTracker(self.models, self.reader)
        self.steps = Steps(options, sink, self.buffer, self.state)
        self.listeners = self.steps.listeners
        self._claim = PathClaim(options, sink, self.steps)
        self._unstarted_models: list[Model] = []  # of those that the script passed in
        self._given_updaters: list[Callable[[], Updater | None]] = []
        self._wanted: dict[str | None, bool] = {}
        self.listen(self._claim)

    def note_run(self) -> None:
        self.has_run = True

    def note_save(self) -> None:
        self._has_saved = True
        self.steps.read_state()  # a run that resumes from this checkpoint is compared with it

    def listen(self, listener: Listener) -> None:
        self.listeners.append(listener)

    def wants(self, module: str | None, level: Level) -> bool:
        """Whether this module's records of this level are captured at this moment."""
        if self.steps.level < level:
            return False
        if not self.steps.schedule.options.only:
            return True
        if module not in self._wanted:
            self._wanted[module] = module is not None and name_matches(module, self.options.only)
        return self._wanted[module]

    def add(self, *records: OpenRecord) -> None:
        for record in records:
            self.steps.add(record)

    def work_begins(self, *, new_batch: bool = False) -> None:
        """A batch is about to be fetched, or an outermost forward or backward pass to run."""
        self.loop.forget_failed_update()
        if self.loop.in_update:
            return
        if not new_batch:
            self.loop.note_computation()
        self.patches.apply_awaited()
        self.reader.boundaries.clear()
        self.state.models_may_change()
        written = self.steps.written
        for listener in self.listeners:
            listener.work_begins(new_batch=new_batch)
        self.steps.work_begins(new_batch=new_batch)
        if self.steps.written != written:
            self.loop.timelines.forget_old_step()
        self.follow_level()
        self.start_registered_models()

    def follow_level(self) -> None:
        """Let the probes start or stop what only some levels need."""
        for listener in self.listeners:
            listener.level_may_change()

    def add_empty_step(self, parameters: Iterable[torch.Tensor]) -> None:
        """Count a step in which only other ranks update these parameters."""
        if self.steps.is_manual:
            self.steps.end_manually()
        else:
            # No optimizer steps here. The set takes the place of one that is freed at once.
            updated = set(map(id, parameters))
            self.steps.update_ended(optimizer=updated, parameters=updated)
            self.state.expect_snapshot()

    def start_model(self, model: Model) -> None:
        """Record its starting state, once."""
        if not model.started:
            self.add(*self.state.start_model(model))
            self.state.idle.start()

    def start_registered_models(self) -> None:
        while self._unstarted_models:
            self.start_model(self._unstarted_models.pop(0))

    @guarded
    def register_model(self, name: str | None, model: torch.nn.Module) -> None:
        self._unstarted_models.append(self.models.add(model, name))

    @guarded
    def register_optimizer(
        self, name: str | None, optimizer: object, updater: Updater | None
    ) -> None:
        if updater is not None:
            self._given_updaters.append(updater.weak())
        if name is not None:
            self.state.label(optimizer, name)

    @guarded
    def mark(self, name: str, value: object) -> None:
        loop = self.loop
        if not loop.on_training_thread():
            self.sink.caveat(CaveatKind.UNSEEN, f"mark {name!r} came from another thread")
            return
        record = OpenRecord(Kind.MARK, loop.phase, Level.STEP, str(name), source=source_line())
        if loop.call is not None:
            record.model, record.module = loop.call.model, loop.call.module
        record.nested = loop.is_nested
        record.outputs = self.reader.read(SlotName.VALUE, value, thorough=True)
        if not record.outputs:
            self.sink.caveat(CaveatKind.UNSEEN, f"mark {name!r} held no tensor or value")
        self.add(record)

    @guarded
    def end_step_manually(self) -> None:
        self.start_registered_models()
        self.steps.end_manually()
        self.loop.timelines.forget_old_step()
        self.loop.begin_data()
        self.follow_level()

    def close(self, ending: Ending, is_sudden: bool = False) -> None:
        """Undo every patch and finish the trace. `is_sudden`: a signal ended the run."""
        was_closed, has_failed = self.closed, ending.kind is EndKind.EXCEPTION
        if not was_closed:
            waits.limit(SECONDS_AFTER_AN_ERROR if has_failed else SECONDS_AT_THE_END)
        # With the hooks off, a module that the collector freed now would never be read.
        modules = self.models.module_index.living()
        self._stop(closing=True)
        if was_closed:
            return
        try:
            ending = self._write_the_rest(ending, is_sudden)
            del modules
            self.sink.close(ending)
        except Exception as error:
            self._close_after_failure(error, ending if has_failed else None)
            pass_on_interruption(error)
            return
        expects_steps = not self.sink.lazy and self.options.guarantee is not Guarantee.RESHARD
        if expects_steps and ending.kind is EndKind.FINISHED and not self.steps.written:
            warn(
                f"{self.options.path} holds no step: no optimizer stepped, no weight changed after "
                "a backward pass, and no model ran alone. End steps with run.step() or step_on."
            )

    def _write_the_rest(self, ending: Ending, is_sudden: bool) -> Ending:
        has_failed = ending.kind is EndKind.EXCEPTION
        for listener in self.listeners if has_failed else ():
            listener.run_failed()
        streams.wait_for_digests()
        self._warn_of_unmatched_globs()
        self.steps.read_state()
        was_stopped = ending.kind in (EndKind.MAX_STEPS, EndKind.DIVERGED)
        for listener in () if was_stopped else self.listeners:
            listener.run_ends(has_failed=has_failed)
        # What such a script saves is its one step. A child or a rank may save for another process.
        only_saves = self._has_saved and not (self.steps.holds_a_step or has_failed)
        only_saves &= self.sink.note_place()[1] == 1 and not self.sink.process.is_child
        if not self._claim.settle(ending, only_saves=only_saves) or was_stopped:
            return ending
        if self.steps.held_ends:
            self.steps.release_ends(can_stop=False)
            if self.steps.is_at_max_steps:
                return Ending(EndKind.MAX_STEPS)
        if has_failed:
            self.steps.finish_failed(is_sudden=is_sudden)
            return ending
        # A run that only loads a checkpoint has a starting state all the same.
        if not (self.steps.holds_a_step or self.loop.has_trained):
            self.start_registered_models()
            for updater in filter(None, (reference() for reference in self._given_updaters)):
                self.add(*self.state.start_optimizer(updater))
        if only_saves:
            self.steps.end_manually(can_stop=False)
        self.steps.finish()
        for listener in self.listeners:
            listener.run_finished()
        return ending

    def _warn_of_unmatched_globs(self) -> None:
        names = self.models.module_names
        for option, globs in ("--only", self.options.only), ("--keep", self.options.keep):
            for glob in globs if names else ():
                if not any(name_matches(name, [glob]) for name in names):
                    some = ", ".join(sorted(filter(None, names), key=len)[:4])
                    warn(f"{option} {glob!r} matched no module; their names are like {some}")

    def interrupt(self, error: BaseException) -> None:
        """End the trace for an error raised inside a hook, which may have left the step broken."""
        if not self.closed:
            name = type(error).__name__
            warn(f"{name} interrupted the recorder, so the trace ends in step {self.steps.number}")
            self.steps.discard()
            self.close(Ending(EndKind.EXCEPTION, name), is_sudden=True)

    def fail(self, error: Exception) -> None:
        """Stop recording. Raises the error only if a signal handler of the script's raised it."""
        if is_interruption(error):
            self.interrupt(error)
            raise error
        if not self.closed:
            waits.limit(SECONDS_AT_THE_END)
            self._stop(closing=False)
            self._close_after_failure(error)

    def _close_after_failure(self, error: Exception, failure: Ending | None = None) -> None:
        """Warn, and close the trace with the reason.

        `failure` is the script's own, which says more than that its device was lost.
        """
        if (lost := waits.device_failure(error)) is not None:
            waits.limit(0)
            error = lost
        elif isinstance(error, torch.OutOfMemoryError):
            error = TraceError("the device is out of memory")
        reason = str(error) if isinstance(error, TraceError) else f"a bug in tracetui: {error!r}"
        goes_on = "" if lost else ", and training goes on"
        warn(f"recording stopped at step {self.steps.number}{goes_on}: {reason}")
        self.steps.discard()
        try:
            self.sink.close(
                failure if lost and failure else Ending(EndKind.RECORDER_FAILED, reason)
            )
        except Exception:
            self.sink.abandon()

    def abandon(self) -> None:
        """Stop without writing. For a forked child: the trace belongs to the parent."""
        self._stop(closing=True)
        self.sink.abandon()

    def _stop(self, *, closing: bool) -> None:
        self.closed = True
        self.patches.undo(closing=closing)
        self.reader.boundaries.clear()
