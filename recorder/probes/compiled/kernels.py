"""Hooks on the kernels that bypass the dispatcher: Inductor's, and the user's own."""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from traceback import walk_stack
from typing import Any

import torch

from tracetui.trace.vocabulary import SlotName, numbered

from ...core.patches import Function
from ...sources import short_path, source_line
from ...tensors import digest
from ...tensors.provenance import Owner
from ...tensors.slots import dense_storage
from ...torch_compat import inductor as private
from ...torch_compat.eager import hide_from_dynamo
from ...torch_compat.profiler import trial_range
from . import extensions
from .generated_module import BufferContent, CallLine, GeneratedModule
from .kernel_records import KernelArgument, KernelCall, KernelRecorder
from .kernel_source import PointerAccess, triton_access

_OURS = digest.__name__  # the package of the recorder's own Triton kernels


@dataclass(frozen=True)
class _WatchedGraph:
    filename: str
    caller: str | None  # the user's line, for what Inductor has none for
    code: GeneratedModule
    owners: dict[int, tuple[str, str]]  # of the inputs that are parameters

    def owner(self, line: CallLine) -> Owner | None:
        """The innermost module that holds every parameter used on this line."""
        owners = [self.owners[at] for at in line.inputs if at in self.owners]
        if len({model for model, _ in owners}) != 1:
            return None
        levels = zip(*(module.split(".") for _, module in owners), strict=False)
        shared = takewhile(lambda names: len(set(names)) == 1, levels)
        return owners[0][0], ".".join(names[0] for names in shared)


class GeneratedKernels:
    """Records Inductor's C++ and Triton kernels, each with the user's line and module."""

    def __init__(self, recorder: KernelRecorder) -> None:
        self._recorder = recorder
        self._graph: _WatchedGraph | None = None
        self._accesses: weakref.WeakKeyDictionary[Any, PointerAccess] = weakref.WeakKeyDictionary()
        self._owners: dict[int, tuple[str, str, str]] = {}
        self._owners_as_of: tuple[int, int] | None = None

    @contextlib.contextmanager
    def watching(
        self, graph: Any, code: GeneratedModule, inputs: Sequence[object]
    ) -> Iterator[None]:
        """Have the generated module call our wrappers of its C++ kernels, for this one run."""
        ids = self._recorder.session.buffer.ids
        newest = ids[-1] if ids else None
        filename = f"{private.graph_key(graph)}.py"
        current = _WatchedGraph(filename, source_line(), code, self._owners_of(inputs))
        del inputs  # the graph frees its inputs as it goes
        originals = [
            (namespace, name, namespace[name])
            for namespace in (private.namespaces(graph) if code.cpp_kernels else ())
            for name in code.cpp_kernels
        ]
        outer, self._graph = self._graph, current
        try:
            for namespace, name, kernel in originals:
                namespace[name] = partial(self._run_cpp, name, code.cpp_kernels[name], kernel)
            yield
        finally:
            self._graph = outer
            for namespace, name, kernel in originals:
                namespace[name] = kernel
        self._relocate_ops(current, newest)

    def wrap_triton(self, original: Function) -> Function:
        def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            if self._graph is None or kwargs.get("benchmark_run"):
                return original(tuner, *args, **kwargs)
            describe = partial(self._describe_triton, tuner, args)
            return self._recorder.call(describe, original, (tuner, *args), kwargs)

        return run

    def _run_cpp(self, name: str, access: PointerAccess, kernel: Function, *args: Any) -> Any:
        describe = partial(self._describe, name, access, access.names, args)
        return self._recorder.call(describe, kernel, args, {})

    def _describe_triton(self, tuner: Any, args: Sequence[object]) -> KernelCall | None:
        if tuner not in self._accesses:
            self._accesses[tuner] = triton_access(tuner.fn)
        name, names = private.generated_name(tuner), private.generated_arguments(tuner)
        call = self._describe(name, self._accesses[tuner], names, args)
        if call is not None:
            call.launch_settings = lambda: {"config": private.chosen_config(tuner)}
        return call

    def _describe(
        self, kernel: str, access: PointerAccess, names: list[str], args: Sequence[object]
    ) -> KernelCall | None:
        graph = self._graph
        if graph is None or (line := _calling_line(graph)) is None:
            return None
        arguments = []
        for at, value in enumerate(args):
            name = names[at] if at < len(names) else numbered(SlotName.ARGUMENT, at)
            content = line.arguments[at] if at < len(line.arguments) else BufferContent.REUSED
            arguments.append(_argument(name, private.pointed_at(value), access, content))
        owner, source = graph.owner(line), line.source or graph.caller
        return KernelCall(kernel, _without_own_results(arguments), owner, source, is_pure=True)

    def _owners_of(self, inputs: Sequence[object]) -> dict[int, tuple[str, str]]:
        session = self._recorder.session
        as_of = session.steps.number, len(session.models.known)
        if as_of != self._owners_as_of:
            self._owners_as_of, self._owners = as_of, session.state.owners()
        return {
            at: self._owners[id(each)][:2]
            for at, each in enumerate(inputs)
            if isinstance(each, torch.nn.Parameter) and id(each) in self._owners
        }

    def _relocate_ops(self, graph: _WatchedGraph, newest_before: int | None) -> None:
        """Give the graph's ops the user's lines: the dispatch mode saw the generated module's."""
        buffer = self._recorder.session.buffer
        for at in reversed(range(len(buffer))):
            if buffer.ids[at] == newest_before:
                return
            site = buffer.sites[at]
            filename, _, number = (site.source or "").rpartition(":")
            if filename.endswith(graph.filename):
                line = graph.code.call_lines.get(int(number), CallLine())
                model, module = graph.owner(line) or (site.model, site.module)
                source = line.source or graph.caller
                buffer.amend(at, source=source, model=model, module=module)


def _calling_line(graph: _WatchedGraph) -> CallLine | None:
    for frame, number in walk_stack(sys._getframe(1)):
        if frame.f_code.co_filename.endswith(graph.filename):
            return graph.code.call_lines.get(number, CallLine())
    return None


def _argument(
    name: str, value: object, access: PointerAccess, content: BufferContent
) -> KernelArgument:
    if name.startswith(private.WORKSPACES):
        return KernelArgument(name, value, is_read=False)
    if content is BufferContent.REUSED:
        is_read = access.reads(name)
    else:  # a kernel that stores into a live buffer may keep a part of it
        is_read = content not in (BufferContent.UNINITIALISED, BufferContent.SCRATCH)
    return KernelArgument(name, value, is_read, access.writes(name))


def _without_own_results(arguments: list[KernelArgument]) -> list[KernelArgument]:
    # A fused kernel may fill the parts of a concatenation and then read the whole.
    results = (each.value for each in arguments if each.is_written and not each.is_read)
    filled = set(map(dense_storage, results)) - {None}
    return [
        replace(each, is_read=False) if dense_storage(each.value) in filled else each
        for each in arguments
    ]


class CustomKernels:
    """Records the user's Triton launches, and functions marked with `recorder.kernel`."""

    def __init__(self, recorder: KernelRecorder) -> None:
        self._recorder = recorder
        self._accesses: weakref.WeakKeyDictionary[Any, PointerAccess] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        patches, recorders = self._recorder.session.patches, extensions.recorders
        recorders.append(self._run_marked)
        patches.add("recorder.kernel", lambda: recorders.remove(self._run_marked))
        for module, owner in private.USER_TRITON:
            patches.wrap_on_import(module, owner, "run", self._wrap_triton)
        for module, owner, method in private.TRIALS:
            patches.wrap_on_import(module, owner, method, self._wrap_trials)

    def _wrap_triton(self, original: Function) -> Function:
        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _OURS in (getattr(kernel.fn, "__module__", None) or "") or kwargs.get("warmup"):
                return original(kernel, *args, **kwargs)
            describe = partial(self._describe_triton, kernel, args, kwargs)
            return self._recorder.call(describe, original, (kernel, *args), kwargs)

        return run

    def _wrap_trials(self, original: Function) -> Function:
        def run_trials(*args: Any, **kwargs: Any) -> Any:
            with self._recorder.muted(), trial_range():
                return original(*args, **kwargs)

        return run_trials

    def _describe_triton(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> KernelCall:
        if kernel.fn not in self._accesses:
            self._accesses[kernel.fn] = triton_access(kernel)
        access = self._accesses[kernel.fn]
        given = dict(zip(access.names, args, strict=False)) | kwargs
        arguments = [
            self._argument(name, private.pointed_at(value), access)
            for name, value in given.items()
            if name not in ("grid", "warmup")
        ]
        grids = [kwargs.get("grid")]
        if callable(choose := grids[0]):
            # The launch itself asks, so that the user's function runs once.
            def choose_and_note(meta: Any) -> Any:
                grids.append(choose(meta))
                return grids[-1]

            kwargs["grid"] = choose_and_note
        call = KernelCall(kernel.fn.__name__, arguments, source=_launching_line())
        call.launch_settings = lambda: {"grid": grids[-1]}
        return call

    def _run_marked(self, name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        describe = partial(self._describe_marked, name, function, args, kwargs)
        return self._recorder.call(describe, function, args, kwargs)

    hide_from_dynamo(_run_marked.__code__, callees_too=False)

    def _describe_marked(
        self, name: str, function: Function, args: Any, kwargs: dict[str, Any]
    ) -> KernelCall:
        try:
            given = inspect.signature(function).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):  # an extension's function may have no signature
            given = {numbered(SlotName.INPUT, at): value for at, value in enumerate(args)} | kwargs
        # Nothing says which of its tensors an extension writes.
        arguments = [self._argument(key, value, PointerAccess()) for key, value in given.items()]
        return KernelCall(name, arguments, returns_results=True)

    def _argument(self, name: str, value: object, access: PointerAccess) -> KernelArgument:
        is_read = name in access.loads or access.reads(name)
        tensors = [tensor for _, tensor in KernelArgument(name, value).tensors()]
        writers = self._recorder.session.reader.writers
        is_blank = bool(tensors) and all(map(writers.is_blank, tensors))
        return KernelArgument(name, value, is_read and not is_blank, access.writes(name))


def _launching_line() -> str | None:
    """The nearest line of the user's, outside Triton's own code."""
    for frame, line in walk_stack(sys._getframe(1)):
        is_tritons = str(frame.f_globals.get("__name__")).startswith("triton.")
        if not is_tritons and (shown := short_path(frame.f_code.co_filename)):
            return f"{shown}:{line}"
    return None
