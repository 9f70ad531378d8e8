"""The private PyTorch names behind the profiler. tests/recorder/test_launches.py pins them.

`torch.profiler.profile` will not do: it sets a flag that changes how compiled code runs, and it
cannot leave out the script's `record_function` ranges, which may span the end of a step.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from traceback import walk_stack
from typing import Any

import torch
import torch.autograd.profiler

from .features import find

with contextlib.suppress(ImportError):
    import torch.autograd.profiler_legacy

_C: Any = torch._C
_autograd: Any = torch.autograd
_LOG_LEVEL = "KINETO_LOG_LEVEL"
_DYNAMO_ENTRY = os.path.join("_dynamo", "eval_frame.py")

# Every profiler that a script can start goes through these.
PREPARE = (torch.autograd.profiler, "_prepare_profiler")
ENABLE = (torch.autograd.profiler, "_enable_profiler")
DISABLE = (torch.autograd.profiler, "_disable_profiler")
ENABLE_LEGACY = (find("torch.autograd.profiler_legacy"), "_enable_profiler_legacy")

# Unlike `record_function`, it does not go through the dispatcher.
named_range: Callable[[str], AbstractContextManager[None]] = find(
    "torch._C._profiler._RecordFunctionFast", contextlib.nullcontext
)
OWN_PREFIX = "tracetui_"  # of the recorder's own kernels and ranges


def own_range() -> AbstractContextManager[None]:
    """Tell a profiler that these kernels are ours, whatever their names. Free when none runs."""
    return named_range("tracetui_digest")


def trial_range() -> AbstractContextManager[None]:
    """Tell a profiler that these kernels only time a launch, and so belong to no op."""
    return named_range("tracetui_autotuning")


def any_profiler_runs() -> bool:
    flagged = torch.autograd.profiler._is_profiler_enabled  # set for every thread
    return bool(flagged or _autograd._profiler_enabled())


def prepare(config: Any, activities: Any) -> None:
    _autograd._prepare_profiler(config, activities)


def start(*, on_device: bool) -> None:
    # Kineto logs each start and stop, unless this is set when it is first used.
    was_set = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        settings: Any = torch.autograd.profiler.profile(
            use_device="cuda" if on_device else None, use_kineto=True
        )
        config, activities = settings.config(), settings.kineto_activities
        prepare(config, activities)
    finally:
        if not was_set:
            del os.environ[_LOG_LEVEL]
    _autograd._enable_profiler(config, activities, {_C._profiler.RecordScope.FUNCTION})


def stop() -> Callable[[str], None]:
    """Stop the profiler. Returns a function that saves the chrome trace to a path."""
    save: Callable[[str], None] = _autograd._disable_profiler().save
    return save


def mute() -> None:
    """Stop this thread's events without touching the profiler or the device."""
    _autograd._enable_record_function(False)


def in_compiled_call() -> bool:
    callers = walk_stack(sys._getframe(1))
    return any(frame.f_code.co_filename.endswith(_DYNAMO_ENTRY) for frame, _ in callers)
