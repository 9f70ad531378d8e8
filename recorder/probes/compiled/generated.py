"""The kernels that Inductor generated: C++ on the CPU, Triton on a GPU."""

import contextlib
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any

import torch

from ...buffer.entries import Entry
from ...core.patches import Function
from ...sources import source_line
from ...tensors.provenance import Owner
from ...tensors.reading import is_dense
from ...torch_compat import inductor as private
from .access import Access, triton_access
from .launcher import Argument, Launcher, Plan
from .program import Holds, Program, Site


@dataclass(frozen=True)
class _Graph:
    filename: str
    caller: str | None  # the user's line, for what Inductor has none for
    program: Program
    owners: dict[int, tuple[str, str]]  # of the inputs that are parameters

    def owner(self, site: Site) -> Owner | None:
        """The innermost module that holds every parameter used on this line."""
        owners = [self.owners[at] for at in site.inputs if at in self.owners]
        if len({model for model, _ in owners}) != 1:
            return None
        levels = zip(*(module.split(".") for _, module in owners), strict=False)
        shared = takewhile(lambda names: len(set(names)) == 1, levels)
        return owners[0][0], ".".join(names[0] for names in shared)


class GeneratedKernels:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._graph: _Graph | None = None
        self._accesses: weakref.WeakKeyDictionary[Any, Access] = weakref.WeakKeyDictionary()
        self._owners: dict[int, tuple[str, str, str]] = {}
        self._owners_as_of: tuple[int, int] | None = None

    @contextlib.contextmanager
    def watching(self, graph: Any, program: Program, inputs: Sequence[object]) -> Iterator[None]:
        """The generated module calls our stand-ins for its C++ kernels, for this one run."""
        entries = self._launcher.session.steps.journal.entries
        newest = entries[-1] if entries else None
        current = _Graph(
            f"{private.graph_key(graph)}.py", source_line(), program, self._owners_of(inputs)
        )
        del inputs, entries  # the graph frees its inputs as it goes
        originals = [
            (namespace, name, namespace[name])
            for namespace in (private.namespaces(graph) if program.cpp_kernels else ())
            for name in program.cpp_kernels
        ]
        outer, self._graph = self._graph, current
        try:
            for namespace, name, kernel in originals:
                namespace[name] = partial(self._run_cpp, name, program.cpp_kernels[name], kernel)
            yield
        finally:
            self._graph = outer
            for namespace, name, kernel in originals:
                namespace[name] = kernel
        self._place_ops(current, newest)

    def wrap_triton(self, original: Function) -> Function:
        def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            if self._graph is None or kwargs.get("benchmark_run"):
                return original(tuner, *args, **kwargs)
            plan = partial(self._plan_triton, tuner, args)
            return self._launcher.call(plan, original, (tuner, *args), kwargs)

        return run

    def _run_cpp(self, name: str, access: Access, kernel: Function, *args: Any) -> Any:
        plan = partial(self._plan, name, access, access.names, args)
        return self._launcher.call(plan, kernel, args, {})

    def _plan_triton(self, tuner: Any, args: Sequence[object]) -> Plan | None:
        if tuner not in self._accesses:
            self._accesses[tuner] = triton_access(tuner.fn)
        name, names = private.generated_name(tuner), private.generated_arguments(tuner)
        plan = self._plan(name, self._accesses[tuner], names, args)
        if plan is not None:
            plan.settled = lambda: {"config": _spelled(private.chosen_config(tuner))}
        return plan

    def _plan(
        self, kernel: str, access: Access, names: list[str], args: Sequence[object]
    ) -> Plan | None:
        graph = self._graph
        if graph is None or (site := _calling_site(graph)) is None:
            return None
        arguments = []
        for at, value in enumerate(args):
            name = names[at] if at < len(names) else f"argument {at}"
            holds = site.arguments[at] if at < len(site.arguments) else Holds.LEFTOVERS
            arguments.append(_argument(name, private.pointed_at(value), access, holds))
        return Plan(
            kernel,
            _without_own_results(arguments),
            graph.owner(site),
            site.source or graph.caller,
            is_pure=True,
        )

    def _owners_of(self, inputs: Sequence[object]) -> dict[int, tuple[str, str]]:
        session = self._launcher.session
        as_of = session.steps.number, len(session.models.known)
        if as_of != self._owners_as_of:
            self._owners_as_of, self._owners = as_of, session.state.owners()
        return {
            at: self._owners[id(each)][:2]
            for at, each in enumerate(inputs)
            if isinstance(each, torch.nn.Parameter) and id(each) in self._owners
        }

    def _place_ops(self, graph: _Graph, newest_before: Entry | None) -> None:
        """The dispatch mode took the generated module for the user's code."""
        for entry in reversed(self._launcher.session.steps.journal.entries):
            if entry is newest_before:
                return
            filename, _, line = (entry.source or "").rpartition(":")
            if filename.endswith(graph.filename):
                site = graph.program.sites.get(int(line), Site())
                entry.source = site.source or graph.caller
                entry.model, entry.module = graph.owner(site) or (entry.model, entry.module)


def _calling_site(graph: _Graph) -> Site | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename.endswith(graph.filename):
            return graph.program.sites.get(frame.f_lineno, Site())
        frame = frame.f_back
    return None


def _argument(name: str, value: object, access: Access, holds: Holds) -> Argument:
    if name.startswith(private.WORKSPACES):
        return Argument(name, value, is_read=False)
    if holds is Holds.LEFTOVERS:
        is_read = access.reads(name)
    else:  # a kernel that stores into a live buffer may keep a part of it
        is_read = holds not in (Holds.NOTHING, Holds.SCRATCH)
    return Argument(name, value, is_read, access.writes(name))


def _without_own_results(arguments: list[Argument]) -> list[Argument]:
    """A fused kernel may fill the parts of a concatenation and then read the whole."""
    filled = {_memory(each) for each in arguments if each.is_written and not each.is_read} - {None}
    return [replace(each, is_read=False) if _memory(each) in filled else each for each in arguments]


def _memory(argument: Argument) -> torch.UntypedStorage | None:
    value = argument.value
    return value.untyped_storage() if isinstance(value, torch.Tensor) and is_dense(value) else None


def _spelled(config: dict[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())
