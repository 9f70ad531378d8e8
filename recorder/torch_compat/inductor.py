"""The private names of Inductor and Triton.

tests/recorder/test_compiled.py and test_custom_kernels.py fail when one moves.
"""

import inspect
import sys
import textwrap
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from .features import COMPILER, find

# Each is a module and a class in it.
GRAPH = "torch._inductor.output_code", "CompiledFxGraph"
GENERATED_TRITON = "torch._inductor.runtime.triton_heuristics", "CachingAutotuner"
USER_TRITON = (
    ("triton.runtime.jit", "JITFunction"),
    ("triton.runtime.interpreter", "InterpretedFunction"),
)

# Methods that launch a kernel many times in order to time it.
TRIALS = (
    ("triton.runtime.autotuner", "Autotuner", "_bench"),
    ("torch._inductor.codegen.multi_kernel", "MultiKernelCall", "benchmark_sub_kernels"),
    (*GENERATED_TRITON, "autotune_to_one_config"),
    (*GENERATED_TRITON, "coordinate_descent_tuning"),
    (*GENERATED_TRITON, "_combo_sequential_autotune"),
)

WORKSPACES = ("ws_ptr", "sem_ptr")  # how Inductor names a kernel's scratch arguments
TRITON_LOADS = frozenset({"load", "gather", "_experimental_descriptor_load"})
TRITON_STORES = frozenset({"store", "scatter", "_experimental_descriptor_store"})

INDUCTOR_CONFIG = "torch._inductor.config"
INDUCTOR_OPTIONS = (
    "deterministic",
    "max_autotune",
    "max_autotune_gemm",
    "max_autotune_pointwise",
    "coordinate_descent_tuning",
    "benchmark_fusion",
    "shape_padding",
    "fallback_random",
    "emulate_precision_casts",
    "triton.cudagraphs",
)


def option_getters() -> dict[str, Callable[[], object]]:
    """A getter for each option in the fingerprint.

    Empty until something is compiled. A getter raises where the release lacks its option.
    """
    if COMPILER not in sys.modules:
        return {}
    config = sys.modules.get(INDUCTOR_CONFIG)
    return {name: partial(attrgetter(name), config) for name in INDUCTOR_OPTIONS}


def graph_key(graph: Any) -> str:
    """The hash of the generated module, which is also its file's name."""
    return str(graph.cache_key)


def source_and_stacks(graph: Any) -> tuple[str, list[tuple[int, str]]]:
    """The generated module, and the user's stack for each stretch of it, by its first line."""
    stacks = [(line, trace or "") for line, trace in graph.cache_linemap or ()]
    return getattr(graph, "source_code", None) or "", stacks


def mutated_inputs(graph: Any) -> list[int]:
    return sorted(graph.mutated_input_idxs)


def saves_for_backward(graph: Any) -> bool:
    return not (graph.fx_kwargs.get("is_backward") or graph.fx_kwargs.get("is_inference"))


def has_cpp_wrapper(graph: Any) -> bool:
    return bool(graph.fx_kwargs.get("cpp_wrapper") or graph.fx_kwargs.get("fx_wrapper"))


def uses_cuda_graphs(graph: Any) -> bool:
    info = graph.cudagraph_info
    return info is not None and not info.cudagraph_fail_reasons and "cuda" in graph.device_types


def namespaces(graph: Any) -> list[dict[str, Any]]:
    """The globals of the generated module. One with constants may be loaded several times."""
    key = graph_key(graph)
    direct: dict[str, Any] = getattr(graph.current_callable, "__globals__", {})
    if direct.get("key") == key:
        return [direct]
    modules = find("torch._inductor.codecache.PyCodeCache.modules", ())
    return [vars(module) for module in modules if getattr(module, "key", None) == key]


def compiled_graphs() -> int:
    """How many graphs Dynamo has made, for any backend."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def generated_name(tuner: Any) -> str:
    return str(tuner.inductor_meta.get("kernel_name") or tuner.fn.__name__)


def generated_arguments(tuner: Any) -> list[str]:
    """The kernel's parameters that are passed to it. Which constants are varies by release."""
    names: list[str] = tuner.fn.arg_names
    if tuner.launchers:
        code = tuner.launchers[0].__code__
        return [name for name in code.co_varnames[: code.co_argcount] if name in names]
    constant = {each.name for each in getattr(tuner.fn, "params", ()) if each.is_constexpr}
    constant |= {name for config in tuner.configs or () for name in config.kwargs}
    return [name for name in names if name not in constant]


def chosen_config(tuner: Any) -> str:
    config = tuner.launchers[0].config if tuner.launchers else tuner.configs[0]
    settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return " ".join(f"{name}={value}" for name, value in settings.items())


def is_triton_function(value: object) -> bool:
    return type(value).__module__.startswith("triton.") and hasattr(value, "arg_names")


def triton_source(kernel: Any) -> str:
    """A kernel's source, or empty. One that came from a compile worker has only its text."""
    try:
        return getattr(kernel, "src", None) or textwrap.dedent(inspect.getsource(kernel.fn))
    except (OSError, TypeError):
        return ""


def triton_globals(kernel: Any) -> dict[str, Any]:
    return getattr(kernel.fn, "__globals__", None) or {}


def pointed_at(argument: object) -> object:
    """The tensor inside a tensor descriptor or a `triton.reinterpret`."""
    is_tritons = type(argument).__module__.startswith("triton.")
    return getattr(argument, "base", argument) if is_tritons else argument
