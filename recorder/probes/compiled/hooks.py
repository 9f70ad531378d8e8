"""Put the hooks on Inductor, Triton and CUDA graphs."""

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level

from ...core.session import Session
from ...torch_compat import inductor as private
from ...torch_compat.eager import MODES_ALLOW_COMPILING
from ..ops.mode_effects import RECOMPILED
from ..ops.probe import OpCapture
from .cuda_graphs import CudaGraphCapture
from .custom import CustomKernels
from .generated import GeneratedKernels
from .graphs import GraphCapture
from .imports import LatePatches
from .kernel_records import KernelRecorder
from .results import Results
from .updates import CompiledUpdates


def install(session: Session, ops: OpCapture | None, updates: CompiledUpdates) -> None:
    kernel_recorder, results, late = (
        KernelRecorder(session, ops),
        Results(session),
        LatePatches(session),
    )
    generated = GeneratedKernels(kernel_recorder)
    late.install()
    # At every level, since a graph may be where a step begins or ends.
    late.patch(
        *private.GRAPH, "__call__", GraphCapture(kernel_recorder, generated, updates, results).wrap
    )
    if session.options.level > Level.STEP:
        CudaGraphCapture(kernel_recorder, results).install()
    if ops is None:
        return
    if not MODES_ALLOW_COMPILING:
        _report_recompiles(session)
    custom = CustomKernels(kernel_recorder)
    custom.install()
    late.patch(*private.GENERATED_TRITON, "run", generated.wrap_triton)
    for module, owner in private.USER_TRITON:
        late.patch(module, owner, "run", custom.wrap_triton)
    for module, owner, method in private.TRIALS:
        late.patch(module, owner, method, custom.wrap_trials)


def _report_recompiles(session: Session) -> None:
    """In torch 2.6 a dispatch mode fails Dynamo's guards, and stays on while it compiles again."""
    known = private.compiled_graphs()

    def check(step: int, _: object) -> None:
        nonlocal known
        before, known = known, private.compiled_graphs()
        if known > before and session.options.level_at(step) is Level.KERNEL:
            session.sink.caveat(CaveatKind.PERTURBED, RECOMPILED)

    session.steps.before_write.append(check)
