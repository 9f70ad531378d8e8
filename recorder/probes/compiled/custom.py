"""The user's own kernels: Triton launches, and functions marked with `recorder.kernel`."""

import inspect
import sys
import weakref
from functools import partial
from traceback import walk_stack
from typing import Any

from tracetui.trace.vocabulary import SlotName, numbered

from ...core.patches import Function
from ...sources import short_path
from ...torch_compat import inductor as private
from ...torch_compat.eager import hide_from_dynamo
from . import extensions
from .access import PointerAccess, triton_access
from .kernel_records import KernelArgument, KernelCall, KernelRecorder

_OURS = "recorder.tensors.digest"


class CustomKernels:
    def __init__(self, kernel_recorder: KernelRecorder) -> None:
        self._kernel_recorder = kernel_recorder
        self._accesses: weakref.WeakKeyDictionary[Any, PointerAccess] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        patches, recorders = self._kernel_recorder.session.patches, extensions.recorders
        recorders.append(self._run_marked)
        patches.add("recorder.kernel", lambda: recorders.remove(self._run_marked))
        for module, owner in private.USER_TRITON:
            patches.wrap_on_import(module, owner, "run", self._wrap_triton)
        for module, owner, method in private.TRIALS:
            patches.wrap_on_import(module, owner, method, self._wrap_trials)

    def _wrap_triton(self, original: Function) -> Function:
        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_ours = _OURS in (getattr(kernel.fn, "__module__", None) or "")
            if is_ours or kwargs.get("warmup"):
                return original(kernel, *args, **kwargs)
            describe = partial(self._describe_triton, kernel, args, kwargs)
            return self._kernel_recorder.call(describe, original, (kernel, *args), kwargs)

        return run

    def _wrap_trials(self, original: Function) -> Function:
        def run_trials(*args: Any, **kwargs: Any) -> Any:
            with self._kernel_recorder.muted():
                return original(*args, **kwargs)

        return run_trials

    def _describe_triton(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> KernelCall:
        if kernel.fn not in self._accesses:
            self._accesses[kernel.fn] = triton_access(kernel)
        access = self._accesses[kernel.fn]
        given = dict(zip(access.names, args, strict=False)) | kwargs
        arguments = [
            self._argument(
                name,
                private.pointed_at(value),
                name in access.loads or access.reads(name),
                access.writes(name),
            )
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
        return KernelCall(
            kernel.fn.__name__,
            arguments,
            source=_launching_line(),
            launch_settings=lambda: {"grid": grids[-1]},
        )

    def _run_marked(self, name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        describe = partial(self._describe_marked, name, function, args, kwargs)
        return self._kernel_recorder.call(describe, function, args, kwargs)

    hide_from_dynamo(_run_marked.__code__, callees_too=False)

    def _describe_marked(
        self, name: str, function: Function, args: Any, kwargs: dict[str, Any]
    ) -> KernelCall:
        try:
            given = inspect.signature(function).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):  # an extension's function may have no signature
            given = {numbered(SlotName.INPUT, at): value for at, value in enumerate(args)} | kwargs
        # Nothing says which of its tensors an extension writes.
        arguments = [self._argument(key, value, True, True) for key, value in given.items()]
        return KernelCall(name, arguments, returns_results=True)

    def _argument(
        self, name: str, value: object, is_read: bool, is_written: bool
    ) -> KernelArgument:
        tensors = [tensor for _, tensor in KernelArgument(name, value).tensors()]
        is_blank = bool(tensors) and all(
            map(self._kernel_recorder.session.reader.writers.is_blank, tensors)
        )
        return KernelArgument(name, value, is_read and not is_blank, is_written)


def _launching_line() -> str | None:
    """The nearest line of the user's, outside Triton's own code."""
    for frame, line in walk_stack(sys._getframe(1)):
        is_tritons = str(frame.f_globals.get("__name__")).startswith("triton.")
        if not is_tritons and (shown := short_path(frame.f_code.co_filename)):
            return f"{shown}:{line}"
    return None
