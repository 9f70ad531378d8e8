"""Hear every collective, and every wait for one.

All of torch.distributed's functions end in a method of ProcessGroup, however they were imported.
Functional collectives, which DTensor and compiled code use, go from an op straight to C++.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ...core.patches import Function, patch
from ...core.session import guarded
from ...tensors.in_flight import extent
from ...tensors.leaves import tensors_in
from ...torch_compat import c10d as private
from ...torch_compat.eager import hide_from_dynamo
from . import signatures
from .native import followed_by, patch_native
from .signatures import POINT_TO_POINT, Request
from .traffic import CollectiveRecorder, Flight


class CollectiveCapture:
    def __init__(self, traffic: CollectiveRecorder) -> None:
        self.session = traffic.session
        self._traffic = traffic
        self._awaited: dict[int, tuple[weakref.ref[Any], list[Flight]]] = {}  # by Work or Future
        self._coalescing: dict[int, list[Flight]] = {}  # by group

    def install(self) -> None:
        session, group = self.session, dist.ProcessGroup
        for method in signatures.METHODS:
            patch_native(session, group, method, partial(self._wrap_method, method))
        for owner, method, then in (
            (group, private.START_COALESCING, self._coalescing_started),
            (group, private.END_COALESCING, self._coalescing_ended),
            (dist.Work, "get_future", self._future_made),
            (dist.Work, "is_completed", self._polled),
        ):
            patch_native(session, owner, method, partial(followed_by, then))
        patch_native(session, dist.Work, "wait", self._wrap_wait)
        patch_native(session, private.Future, "wait", self._wrap_wait)
        patch(session, dist, private.BROADCAST_COALESCED, self._wrap_broadcast)
        kernels: dict[str, private.Kernel] = {
            op: partial(self._functional, name) for op, name in signatures.FUNCTIONAL_OPS.items()
        }
        kernels[signatures.SHARD_EXCHANGE] = partial(self._functional, "all_to_all", waits=True)
        kernels[signatures.BATCHED_TRANSFERS] = self._batched
        kernels[private.WAIT] = self._wait_tensor
        session.undo.append(private.intercept(kernels.items()))

    @guarded
    def _launch(self, describe: Callable[[], list[Request]]) -> list[Flight]:
        if not self._traffic.is_heard():
            return []
        try:
            requests = describe()
        except (RuntimeError, ValueError):  # no such group: the call is about to say so itself
            return []
        return [flight for flight in map(self._traffic.launch, requests) if flight is not None]

    def _run(self, flights: list[Flight], call: Callable[[], Any]) -> Any:
        """The backend's own copies are not the script's ops."""
        muted = self._traffic.mute(True)
        try:
            return call()
        except BaseException:
            for flight in flights:
                self._traffic.drop(flight)
            raise
        finally:
            self._traffic.mute(muted)

    hide_from_dynamo(_run.__code__, callees_too=True)

    def _wrap_method(self, method: str, original: Function) -> Function:
        def collective(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            flights = self._launch(lambda: [signatures.of_method(method, group, args, kwargs)])
            if not flights:
                return original(group, *args, **kwargs)
            work = self._run(flights, partial(original, group, *args, **kwargs))
            self._returned(group, flights, work)
            return work

        return collective

    def _wrap_broadcast(self, original: Function) -> Function:
        def describe(group: Any, tensors: Any, buffer_size: int, src: int = 0) -> list[Request]:
            return [Request("broadcast", group, list(tensors), list(tensors), src)]

        def broadcast(*args: Any, **kwargs: Any) -> Any:
            flights = None if kwargs else self._launch(partial(describe, *args))
            if not flights:
                return original(*args, **kwargs)
            result = self._run(flights, partial(original, *args))
            self._land(flights)
            return result

        return broadcast

    @guarded
    def _returned(self, group: Any, flights: list[Flight], work: Any) -> None:
        if id(group) in self._coalescing:  # nothing starts until the batch is closed
            self._coalescing[id(group)] += flights
        elif work is None:  # it ran on the current stream
            self._land(flights)
        else:
            self._await(work, flights)

    def _await(self, handle: Any, flights: list[Flight]) -> None:
        key = id(handle)

        def forget(_: object) -> None:
            # With its last handle gone, the script can no longer wait for it.
            for flight in self._awaited.pop(key, (None, []))[1]:
                if flight.future is None or flight.future() is None:
                    self._traffic.drop(flight)

        earlier = self._awaited.get(key, (None, []))[1]
        self._awaited[key] = weakref.ref(handle, forget), earlier + flights

    @guarded
    def _coalescing_started(self, group: Any, _: object) -> None:
        self._coalescing[id(group)] = []

    @guarded
    def _coalescing_ended(self, group: Any, work: Any) -> None:
        flights = self._coalescing.pop(id(group), None)
        if flights:
            self._returned(group, flights, work)

    @guarded
    def _future_made(self, work: Any, future: Any) -> None:
        if id(work) in self._awaited:
            flights = self._awaited[id(work)][1]
            for flight in flights:
                flight.future = weakref.ref(future)
            self._await(future, flights)

    @guarded
    def _polled(self, work: Any, is_completed: bool) -> None:
        # Gloo may copy the result out only in wait(), so that still fills the record in.
        for flight in self._awaited.get(id(work), (None, []))[1] if is_completed else ():
            self.session.observer.in_flight.end(flight)

    def _wrap_wait(self, original: Function) -> Function:
        def wait(handle: Any, /, *args: Any, **kwargs: Any) -> Any:
            flights = self._claim(handle)
            if not flights:
                return original(handle, *args, **kwargs)
            result = self._run(flights, partial(original, handle, *args, **kwargs))
            self._land(flights, handle if isinstance(handle, dist.Work) else None)
            return result

        return wait

    @guarded
    def _claim(self, handle: Any) -> list[Flight]:
        flights = self._awaited.pop(id(handle), (None, []))[1]
        if self.session.on_training_thread():
            return flights
        for flight in flights:
            self._traffic.drop(flight)
        return []

    @guarded
    def _land(self, flights: list[Flight], work: Any = None) -> None:
        traffic = self._traffic
        for flight in flights:
            traffic.land(flight, work)
            for earlier in list(traffic.flights) if flight.entry.name == "barrier" else ():
                if earlier.ranks == flight.ranks and earlier.entry.name not in POINT_TO_POINT:
                    self.session.observer.in_flight.end(earlier)

    def _functional(
        self, name: str, call: Callable[[], Any], given: dict[str, Any], *, waits: bool = False
    ) -> Any:
        flights = self._launch(lambda: [signatures.of_functional(name, given)])
        if not flights:
            return call()
        result = self._run(flights, call)
        self._expect(flights[0], [] if name == "send" else list(tensors_in(result)))
        if waits or name == "send":
            self._land(flights)
        return result

    @guarded
    def _expect(self, flight: Flight, outputs: list[torch.Tensor]) -> None:
        self._traffic.expect(flight, outputs)

    def _batched(self, call: Callable[[], Any], given: dict[str, Any]) -> Any:
        flights = self._launch(partial(signatures.of_batch, given))
        return self._run(flights, call) if flights else call()

    def _wait_tensor(self, call: Callable[[], Any], given: dict[str, Any]) -> Any:
        flights = self._writing_to(given["tensor"])
        if not flights:
            return call()
        result = self._run(flights, call)
        self._land(flights)
        return result

    @guarded
    def _writing_to(self, tensor: torch.Tensor) -> list[Flight]:
        """PyTorch finds the work to wait for by the tensor's storage."""
        storage = extent(tensor).storage
        if not storage or not self.session.on_training_thread():
            return []
        by_handle = {flight for _, flights in list(self._awaited.values()) for flight in flights}
        return [
            flight
            for flight in list(self._traffic.flights)
            if flight not in by_handle
            if any(extent(output).storage == storage for output in flight.outputs)
        ]
