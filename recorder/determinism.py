"""`recorder.deterministic(...)`: set what a guarantee needs, and say what came too late.

Some variables must be set before torch loads, so what needs torch is imported where it is used.
"""

import gc
import operator
import os
import random
import sys
from collections.abc import Callable

from tracetui.job.guarantees import (
    FLASH_ARGUMENT,
    CheckStatus,
    check,
    is_chosen_seed,
    missing_environment,
    requirements,
)
from tracetui.job.launchers import seeding_rank
from tracetui.report.guarantees import REQUIREMENT_WORDS
from tracetui.trace.metadata import Fingerprint, Guarantee, checked_guarantee

from .fingerprint.process import mode as mode
from .fingerprint.process import numpy_is_seeded
from .messages import warn
from .options import Options

_DRAWN_UNSEEDED = (
    "the seed came too late: torch has already drawn random numbers, such as initial weights. "
    "Call recorder.deterministic() before building the model and the data."
)


def deterministic(seed: int | None = 0, guarantee: str = "rerun") -> tuple[str, ...]:
    """Seed torch, Python and NumPy, and set what `guarantee` needs. Call it first in the script.

    `seed=None` leaves the generators alone. Whatever could not take effect is printed and
    returned, so an empty result means that everything did.
    """
    chosen = checked_guarantee(guarantee)
    if seed is None:
        return _report(_switch_on(chosen))
    number = operator.index(seed) if hasattr(seed, "__index__") else -1
    if isinstance(seed, bool) or not 0 <= number < 2**32:
        raise ValueError(f"seed must be None or a whole number from 0 to 2**32 - 1, not {seed!r}")
    return _report(_switch_on(chosen) + _seed(number, python=True, numpy=True))


def apply_options(options: Options, *, at_import: bool) -> None:
    """For `--deterministic`, which seeds only what the script has not."""
    if not options.deterministic:
        return
    guarantee = options.guarantee or mode.guarantee or Guarantee.RERUN
    problems = _switch_on(guarantee)
    mode.seeded_python |= at_import

    import torch

    # Restored generators look unseeded, and seeding them would undo the checkpoint.
    may_be_restored = not at_import and (guarantee is Guarantee.RESUME or options.first_step)
    if not may_be_restored and not is_chosen_seed(torch.initial_seed()):
        # Unseeded ranks draw different numbers, and so should seeded ones.
        seed = seeding_rank(os.environ)
        # Under `tracetui record`, Python's was seeded at start-up, before the script could.
        problems += _seed(seed, python=not at_import, numpy=not numpy_is_seeded())
    _report(problems)


def set_flag(key: str) -> None:
    """Give one of PyTorch's switches the value that the guarantees need."""
    import torch

    setters: dict[str, Callable[[], None]] = {
        "torch.deterministic_algorithms": lambda: torch.use_deterministic_algorithms(True),
        "cudnn.benchmark": lambda: setattr(torch.backends.cudnn, "benchmark", False),
    }
    setters[key]()


def _switch_on(guarantee: Guarantee) -> list[str]:
    mode.guarantee = guarantee
    added = missing_environment(guarantee, os.environ)
    mode.late |= {name: reason for name in added if (reason := _already_read(name))}
    # Before torch is imported, if it is not yet. Child processes gain from the late ones too.
    os.environ.update(added)

    from .fingerprint.context import fingerprint

    for each in requirements(guarantee):
        if each.variable is None and each.value is not None:
            set_flag(each.key)
    problems = _unreached()
    for found in check(fingerprint() | _packages(), guarantee):
        name, words = found.requirement.variable, REQUIREMENT_WORDS[found.requirement.id]
        if name is None or found.status is CheckStatus.MET:
            continue
        if name in mode.late or found.value is None:
            state = f"came too late, as {mode.late.get(name, 'Python has started')}"
        else:
            state = f"is {found.value!r}, and was left so"
        problems.append(f"{name} {state}. {words.why} Before the command, run: {words.fix}")
    return problems


def report_unreached() -> None:
    """For a library that the script has imported since deterministic mode was set."""
    _report(_unreached())


def _unreached() -> list[str]:
    need, words = FLASH_ARGUMENT, REQUIREMENT_WORDS[FLASH_ARGUMENT.id]
    is_new = mode.guarantee in need.guarantees and need.key not in mode.unreached
    if not is_new or not need.when.holds(_packages()):
        return []
    mode.unreached.add(need.key)
    return [f"{words.why} Ask for it in every call: {words.fix}"]


def _packages() -> Fingerprint:
    loaded = (name for name, module in sys.modules.copy().items() if module is not None)
    return {f"package.{name}": "imported" for name in loaded if "." not in name}


def _has_racing_attention() -> bool:
    """Whether Transformer Engine has built an attention module, which keeps what it read then."""
    attention = getattr(sys.modules.get("transformer_engine.pytorch"), "DotProductAttention", None)
    return isinstance(attention, type) and any(
        issubclass(type(each), attention) and not getattr(each, "deterministic", False)
        for each in gc.get_objects()
    )


def _already_read(variable: str) -> str | None:
    if variable == "PYTHONHASHSEED":
        return "Python has started" if sys.flags.hash_randomization else None
    if sys.modules.get("torch") is None:
        return None

    from .fingerprint.machine import cuda_is_up, group_is_up

    readers: dict[str, tuple[Callable[[], bool], str]] = {
        "OMP": (lambda: True, "torch is imported"),
        "CUBLAS": (cuda_is_up, "CUDA has started"),
        "NCCL": (group_is_up, "the process group exists"),
        "NVTE": (_has_racing_attention, "Transformer Engine's attention is built"),
        "FLASH": (lambda: False, ""),  # Transformers reads it at each call
    }
    has_read, reason = readers[variable.partition("_")[0]]
    return reason if has_read() else None


def _seed(seed: int, *, python: bool, numpy: bool) -> list[str]:
    """Returns the problem, if torch has already drawn numbers with no seed."""
    import numpy as np
    import torch

    earlier = torch.initial_seed()
    untouched = torch.Generator().manual_seed(earlier).get_state()
    is_late = not is_chosen_seed(earlier) and not torch.equal(untouched, torch.get_rng_state())
    torch.manual_seed(seed)
    if python:
        random.seed(seed)
        mode.seeded_python = True
    if numpy:
        np.random.seed(seed)
    return [_DRAWN_UNSEEDED] if is_late else []


def _report(problems: list[str]) -> tuple[str, ...]:
    for problem in problems:
        warn(f"deterministic mode: {problem}")
    return tuple(problems)
