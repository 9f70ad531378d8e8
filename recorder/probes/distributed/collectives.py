"""Hooks on every collective, and every wait for one.

All of torch.distributed's functions end in a method of ProcessGroup, however they were imported.
Functional collectives, which DTensor and compiled code use, go from an op straight to C++.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tracetui.trace.vocabulary import POINT_TO_POINT, CollectiveName

from ...core.patches import Function, followed_by
from ...core.session import guarded
from ...tensors.cuda import captures, streams
from ...tensors.in_flight import extent
from ...tensors.leaves import tensors_in
from ...torch_compat import c10d as private
from ...torch_compat.eager import hide_from_dynamo
from .collective_calls import CollectiveCall, describe_batch, describe_functional, describe_method
from .collective_records import CollectiveRecorder, PendingCollective

Launched = list[PendingCollective]  # by one call


class CollectiveCapture:
    """Follows each collective from its launch to the wait that completes it."""

    def __init__(self, collectives: CollectiveRecorder) -> None:
        self.session = collectives.session
        self._collectives = collectives
        self._awaited: dict[int, tuple[weakref.ref[Any], Launched]] = {}  # by Work or Future
        self._derived: set[int] = set()  # of those, the futures whose callbacks may write too
        self._coalescing: dict[int, Launched] = {}  # by group

    def install(self) -> None:
        session, group = self.session, dist.ProcessGroup
        for method in private.METHODS:
            session.patches.wrap(group, method, partial(self._wrap_method, method), native=True)
        for owner, method, hook in (
            (group, private.START_COALESCING, self._coalescing_started),
            (group, private.END_COALESCING, self._coalescing_ended),
            (dist.Work, "get_future", self._future_made),
            (dist.Work, "is_completed", self._polled),
            (private.Future, "then", lambda future, derived: self._chained([future], derived)),
        ):
            session.patches.wrap(owner, method, followed_by(hook), native=True)
        for module, function, then in (
            (*private.COLLECT_FUTURES, self._chained),
            (*private.REGISTER_WORK, self._work_registered),
        ):
            if hasattr(module, function):
                session.patches.wrap(module, function, followed_by(then))
        session.patches.wrap(dist.Work, "wait", self._wrap_wait, native=True)
        session.patches.wrap(private.Future, "wait", self._wrap_wait, native=True)
        session.patches.wrap(dist, private.BROADCAST_COALESCED, self._wrap_broadcast)
        exchange = partial(self._functional, CollectiveName.ALL_TO_ALL, waits=True)
        kernels: dict[str, private.Interceptor] = {
            **{op: partial(self._functional, name) for op, name in private.FUNCTIONAL_OPS.items()},
            private.SHARD_EXCHANGE: exchange,
            private.BATCHED_TRANSFERS: self._batched,
            private.WAIT: self._wait_tensor,
        }
        session.patches.add("functional collectives", private.intercept(kernels))

    @guarded
    def _launch(self, describe: Callable[[], list[CollectiveCall]]) -> Launched:
        if not self._collectives.is_recording():
            return []
        try:
            calls = describe()
        except (RuntimeError, ValueError):  # no such group: the call is about to raise
            return []
        return [pending for pending in map(self._collectives.launch, calls) if pending is not None]

    def _run(self, launched: Launched, call: Callable[[], Any]) -> Any:
        # The backend's own copies are not the script's ops.
        muted = self.session.loop.mute_ops(True)
        try:
            return call()
        except BaseException:
            for pending in launched:
                self._collectives.drop(pending)
            raise
        finally:
            self.session.loop.mute_ops(muted)

    def _run_to_end(
        self, launched: Launched | None, call: Callable[[], Any], handle: Any = None
    ) -> Any:
        """Run a call that has waited for its collectives by the time that it returns."""
        if not launched:
            return call()
        result = self._run(launched, call)
        self._complete(launched, handle if isinstance(handle, dist.Work) else None)
        return result

    hide_from_dynamo(_run.__code__, callees_too=True)
    hide_from_dynamo(_run_to_end.__code__, callees_too=True)

    def _wrap_method(self, method: str, original: Function) -> Function:
        def collective(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            launched = self._launch(lambda: [describe_method(method, group, args, kwargs)])
            if not launched:
                return original(group, *args, **kwargs)
            work = self._run(launched, partial(original, group, *args, **kwargs))
            self._returned(group, launched, work)
            return work

        return collective

    def _wrap_broadcast(self, original: Function) -> Function:
        def describe(group: Any, tensors: Any, _size: int, src: int = 0) -> list[CollectiveCall]:
            sent = list(tensors)
            return [CollectiveCall(CollectiveName.BROADCAST, group, sent, sent, src)]

        def broadcast(*args: Any, **kwargs: Any) -> Any:
            launched = None if kwargs else self._launch(partial(describe, *args))
            return self._run_to_end(launched, partial(original, *args, **kwargs))

        return broadcast

    @guarded
    def _returned(self, group: Any, launched: Launched, work: Any) -> None:
        if id(group) in self._coalescing:  # nothing starts until the batch is closed
            self._coalescing[id(group)] += launched
        elif work is None:  # it ran on the current stream
            self._complete(launched)
        else:
            self._await(work, launched)

    def _await(self, handle: Any, launched: Launched) -> None:
        key = id(handle)

        def forget(_: object) -> None:
            # With its last handle gone, the script can no longer wait for it.
            self._derived.discard(key)
            for pending in self._awaited.pop(key, (None, []))[1]:
                if all(future() is None for future in pending.futures):
                    self._collectives.drop(pending)

        earlier = self._awaited.get(key, (None, []))[1]
        self._awaited[key] = weakref.ref(handle, forget), earlier + launched

    @guarded
    def _coalescing_started(self, group: Any, _: object) -> None:
        self._coalescing[id(group)] = []

    @guarded
    def _coalescing_ended(self, group: Any, work: Any) -> None:
        if launched := self._coalescing.pop(id(group), None):
            self._returned(group, launched, work)

    @guarded
    def _future_made(self, work: Any, future: Any) -> None:
        if id(work) in self._awaited:
            launched = self._awaited[id(work)][1]
            for pending in launched:
                pending.futures.append(weakref.ref(future))
            self._await(future, launched)

    @guarded
    def _chained(self, futures: Any, derived: Any) -> None:
        # The script may keep only the derived future, and wait for that.
        for future in futures if self._awaited else ():
            if id(future) in self._awaited:
                self._derived.add(id(derived))
                self._future_made(future, derived)

    @guarded
    def _work_registered(self, tensor: torch.Tensor, _: object) -> None:
        """An op of a library, such as symmetric memory's, writes this until `wait_tensor`."""
        self.session.reader.in_flight.begin_unheld(tensor, lambda: False)

    @guarded
    def _polled(self, work: Any, is_completed: bool) -> None:
        # Gloo may copy the result out only in wait(), so that still fills the record in.
        for pending in self._awaited.get(id(work), (None, []))[1] if is_completed else ():
            self.session.reader.in_flight.end(pending)

    def _wrap_wait(self, original: Function) -> Function:
        def wait(handle: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = partial(original, handle, *args, **kwargs)
            launched = self._take_pending(handle)
            is_own = id(handle) not in self._derived and self.session.loop.on_training_thread()
            if is_own or not launched:
                return self._run_to_end(launched, call, handle)
            try:
                return call()
            finally:
                self._waited_unread(launched)

        return wait

    @guarded
    def _take_pending(self, handle: Any) -> Launched:
        return self._awaited.pop(id(handle), (None, []))[1]

    @guarded
    def _waited_unread(self, launched: Launched) -> None:
        for pending in launched:
            self._note_stream(pending)
            self._collectives.drop(pending)

    def _note_stream(self, pending: PendingCollective) -> None:
        # On a device, a wait holds back the current stream alone. State is read on another.
        on_device = next((each for each in pending.outputs if each.is_cuda), None)
        if on_device is not None and not captures.is_open():
            stream = torch.cuda.current_stream(on_device.device)
            if not streams.writes_state(stream) and self._collectives.holds_state(pending.outputs):
                streams.note_writer(stream)

    @guarded
    def _complete(self, launched: Launched, work: Any = None) -> None:
        collectives = self._collectives
        for pending in launched:
            self._note_stream(pending)
            collectives.complete(pending, work)
            if pending.record.name != CollectiveName.BARRIER:
                continue
            # Gloo's barrier waits for its own group's collectives, and not for a device.
            for earlier in list(collectives.pending):
                is_awaited = earlier.group == pending.group and earlier.is_on_host
                if is_awaited and earlier.record.name not in POINT_TO_POINT:
                    self.session.reader.in_flight.end(earlier)

    def _functional(
        self, name: str, call: Callable[[], Any], given: dict[str, Any], *, waits: bool = False
    ) -> Any:
        launched = self._launch(lambda: [describe_functional(name, given)])
        if not launched:
            return call()
        result = self._run(launched, call)
        self._expect(launched[0], [] if name == CollectiveName.SEND else list(tensors_in(result)))
        if waits or name == CollectiveName.SEND:
            self._complete(launched)
        return result

    @guarded
    def _expect(self, pending: PendingCollective, outputs: list[torch.Tensor]) -> None:
        self._collectives.expect(pending, outputs)

    def _batched(self, call: Callable[[], Any], given: dict[str, Any]) -> Any:
        launched = self._launch(partial(describe_batch, given))
        return self._run(launched, call) if launched else call()

    def _wait_tensor(self, call: Callable[[], Any], given: dict[str, Any]) -> Any:
        result = self._run_to_end(self._writing_to(given["tensor"]), call)
        self._tensor_awaited(given["tensor"])
        return result

    @guarded
    def _tensor_awaited(self, tensor: torch.Tensor) -> None:
        if (in_flight := self.session.reader.in_flight).writes:
            in_flight.end_unheld(tensor)

    @guarded
    def _writing_to(self, tensor: torch.Tensor) -> Launched:
        # PyTorch finds the work to wait for by the tensor's storage.
        storage = extent(tensor).storage
        if not storage or not self.session.loop.on_training_thread():
            return []
        by_handle = {each for _, launched in list(self._awaited.values()) for each in launched}
        return [
            pending
            for pending in list(self._collectives.pending)
            if pending not in by_handle
            if any(extent(output).storage == storage for output in pending.outputs)
        ]
